//! What is saved: a position, and all that identifies the stream in which it lies.

mod fingerprint;
mod overflows;
mod position;
mod replan;
mod saved;
mod source;
mod stored;
mod v1;

pub use fingerprint::{Fingerprint, Stamp};
pub use position::{EpochLength, Position, SourceCursor, WindowStart};
pub use replan::History;
pub use saved::{SavedDeal, State};
pub use source::{SavedBy, SavedSource};
pub use stored::{parse, save};
#[cfg(feature = "daemon")]
pub use {
    fingerprint::{DataChange, DataPart},
    overflows::Overflows,
    position::outside_the_data,
    replan::{FormerRun, LeftAt, RemovedSource, Replan, SourceStart},
    source::{SavedEntry, SavedEntrySteering, SavedList, SavedSteering},
    stored::MAX_STATE_BYTES,
};

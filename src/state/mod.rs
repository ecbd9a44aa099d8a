//! What is saved: a position, and all that identifies the stream in which it lies.

mod fingerprint;
mod overflows;
mod position;
mod replan;
mod saved;
mod source;
mod stored;
mod v1;

pub use fingerprint::{DataChange, DataPart, Fingerprint, Stamp};
pub use overflows::Overflows;
pub use position::{EpochLength, Position, SourceCursor, WindowStart, outside_the_data};
pub use replan::{FormerRun, History, LeftAt, RemovedSource, Replan, SourceStart};
pub use saved::{SavedDeal, State};
pub use source::{SavedBy, SavedEntry, SavedEntrySteering, SavedList, SavedSource, SavedSteering};
pub use stored::{MAX_STATE_BYTES, parse, save};

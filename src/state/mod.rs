//! What is saved: a position, and what identifies the stream that it lies in.

mod fingerprint;
mod position;
mod saved;
mod stored;

#[cfg(feature = "daemon")]
pub use fingerprint::{DataChange, DataPart};
pub use fingerprint::{Fingerprint, Stamp};
pub use position::{EpochLength, Position, SourceCursor, WindowStart};
pub use saved::Saved;
pub use stored::{parse, save};
#[cfg(feature = "daemon")]
pub use {position::outside_the_data, stored::State};

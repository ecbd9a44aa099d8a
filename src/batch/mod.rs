//! A batch: its compact form, its fields, and how both ends find them in a slot.

mod compact;
mod expand;
mod flat;
mod layout;
mod ledger;
mod masks;
mod tally;

pub use compact::CompactBatch;
pub use expand::expand;
pub use flat::Flat;
pub use layout::{Array, HEADER_BYTES, Header, Note, Shape};
pub use ledger::Ledger;
pub use tally::{Stage, Tally, Waits};
#[cfg(feature = "daemon")]
pub use {expand::IGNORED_LABEL, layout::slot_bytes};

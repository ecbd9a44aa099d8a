//! A batch: its compact form, its fields, and how both ends find them in a slot.

mod compact;
mod expand;
mod field;
mod flat;
mod layout;
mod masks;
mod tally;

pub use compact::CompactBatch;
pub use expand::expand;
pub use field::{Dtype, Field, Form, IGNORED_LABEL, JobFields, MOST_CARRIED};
pub use flat::Flat;
pub use layout::{Array, BLOCK_TOKENS, HEADER_BYTES, Header, Note, Shape, slot_bytes};

/// The most batches that a GPU reader takes from its ring before its trainer asks for them.
pub const MOST_BATCHES_AHEAD: usize = 16;

//! A block of a run: records that have been cut out in order, and can be parsed by any worker.

use std::ops::Range;

use crate::error::Result;
use crate::record::ids::Columns;

#[derive(Default)]
pub struct Chunk {
    pub bytes: Vec<u8>,
    /// Each record with its offset, as in [`Locator`](super::Locator).
    pub entries: Vec<(u64, Entry)>,
    /// About how much of the file was used up for it.
    pub stored_bytes: u64,
    /// Whether the run ends with it.
    pub is_last: bool,
}

pub enum Entry {
    /// A range of the chunk's bytes.
    Bytes(Range<usize>),
    /// Likewise, of a table's row that was written as JSON.
    Json(Range<usize>),
    Ids(Columns),
    Bad(String),
}

/// Gives a run's chunks in order. It is not called again after the last, or after an error.
pub trait Decoder: Send {
    fn next_chunk(&mut self) -> Result<Chunk>;
}

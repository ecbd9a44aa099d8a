//! The line of each record of a plain text file, whose blocks are read without knowing theirs.

use serde::{Deserialize, Serialize};

use crate::blocks::{Block, Source};
use crate::format::{Lookup, RecordPlace};

/// Follows the blocks in file order. It is part of a checkpoint, so that a restart changes no byte.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct LineCounter {
    /// The file of the last document.
    file: Option<u32>,
    /// The line that its next block starts with, unless this shard began too far into it to count.
    line: Option<u64>,
}

impl LineCounter {
    /// The place of a document of the next block.
    pub fn place(&mut self, source: &Source, block: &Block, index: usize) -> RecordPlace {
        let (place @ RecordPlace::Byte(_), at) = (block.place(index), block.locator(index)) else {
            return block.place(index);
        };
        let before = block.places.records_before(at.offset) as u64;
        if self.file.replace(at.file) != Some(at.file) {
            self.line = match (at.offset > 0).then(|| source.place(at, Lookup::IfNear)) {
                None => Some(1),
                Some(RecordPlace::Line(line)) => Some(line - before),
                Some(_) => None,
            };
        }
        self.line.map_or(place, |first| RecordPlace::Line(first + before))
    }

    /// Moves past a block.
    pub fn pass(&mut self, block: &Block) {
        self.line = self.line.map(|line| line + block.places.records_before(u64::MAX) as u64);
    }
}

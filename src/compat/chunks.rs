//! One document to chunks, cut as the daemon cuts a document that is longer than a row.

use serde::Deserialize;

use super::reply::CompatReply;
use crate::pack::Segment;

#[derive(Clone, Copy, Deserialize)]
pub struct Chunking {
    pub size: u32,
    pub overlap: u32,
    /// Whether a last chunk of fewer than `size` tokens is left out.
    pub drop_short: bool,
}

impl Chunking {
    /// The chunks of a document of `len` tokens.
    pub fn of(self, len: u32) -> impl Iterator<Item = Segment> {
        assert!(self.overlap < self.size, "the chunks would never end");
        let least = if self.drop_short { self.size } else { 1 };
        let pieces = Segment::new(0, 0, len).split(self.size, self.overlap);
        pieces.filter(move |piece| piece.len >= least)
    }

    pub fn count(self, len: u32) -> u64 {
        self.of(len).count() as u64
    }

    pub fn nth(self, len: u32, nth: u64) -> Segment {
        self.of(len).nth(nth as usize).expect("the chunk was counted")
    }

    /// Replies with two arrays: where each chunk starts, and where it ends.
    pub fn bounds(self, len: u32) -> CompatReply {
        let bounds = |chunk: Segment| (i64::from(chunk.start), i64::from(chunk.start + chunk.len));
        let (starts, ends): (Vec<_>, Vec<_>) = self.of(len).map(bounds).unzip();
        CompatReply::default().with(starts).with(ends)
    }
}

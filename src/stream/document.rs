//! A document as packing sees it: by its length alone.

use std::num::NonZeroU32;

use crate::error::Result;
use crate::job::{Job, Overflow, Packing};

/// A document of one of a window's blocks.
#[derive(Clone, Copy)]
pub struct Document {
    pub block: u32,
    pub index: u32,
    /// It is above 0 only if a replan has left a part of the document to deliver. Then `len` is the
    /// part's length.
    pub start: u32,
    pub len: u32,
    /// Only a conversation or a completion has it. It is `len` if nothing is trained on.
    pub first_target: Option<NonZeroU32>,
    /// That of its entry of `data`. It matters only if the document is longer than a row.
    pub overflow: Overflow,
    /// It is drawn like a dropped document, so that a cursor or a backlog counts it whatever
    /// `exclude` and `keep` say.
    pub omitted: Option<Omitted>,
}

/// Why a document does not come in this pass.
#[derive(Clone, Copy, PartialEq)]
pub enum Omitted {
    Excluded,
    /// It has lost the draw of `keep`.
    Unkept,
}

impl Document {
    /// A whole document, apart from any block.
    pub fn whole(len: u32, first_target: Option<NonZeroU32>) -> Self {
        Self {
            block: 0,
            index: 0,
            start: 0,
            len,
            first_target,
            omitted: None,
            overflow: Overflow::Auto,
        }
    }

    /// How many of its tokens are delivered.
    pub fn kept(&self, job: &Job) -> u32 {
        let (fits, target) = (self.len.min(job.seq_len), self.first_target.map(u32::from));
        match (job.packing, self.overflow, target) {
            _ if self.omitted.is_some() => 0,
            (.., Some(target)) if target >= self.len => 0,
            (Packing::Crop, ..) | (_, Overflow::Truncate, None) => fits,
            (_, Overflow::Auto | Overflow::Truncate, Some(target)) if target < fits => fits,
            (_, Overflow::Auto | Overflow::Truncate, Some(_)) => 0,
            (_, Overflow::Drop, _) if self.len > fits => 0,
            _ => self.len,
        }
    }
}

/// The source of a block, and the pass over it in which the block was drawn.
#[derive(Clone, Copy)]
pub struct BlockOrigin {
    pub source: usize,
    pub pass: u64,
}

/// An epoch's documents, in source order.
pub trait Documents {
    /// The next document, without moving on; `None` at the epoch's end.
    fn peek(&mut self) -> Result<Option<Document>>;

    /// Moves past the document just peeked, of which the window keeps `kept_tokens`.
    fn advance(&mut self, kept_tokens: u32);

    /// Whether the weights have changed, or have just settled, so that the window must end here.
    fn ends_window(&self) -> bool {
        false
    }

    /// The origin of each block that documents have come from. It may be empty if all are of one pass.
    fn origins(&self) -> &[BlockOrigin] {
        &[]
    }
}

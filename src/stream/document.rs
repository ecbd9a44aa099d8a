//! A document as packing sees it: by its length alone.

use std::num::NonZeroU32;
use std::ops::Range;

use crate::blocks::{Block, Corpus, DrawnTokens};
use crate::error::Result;
use crate::job::{Job, Overflow, Packing};
use crate::pack::Segment;
use crate::transform::Piece;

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
            // Each side of a pair that is cut must keep a target.
            (_, Overflow::Truncate, Some(target)) if job.has_pairs() && target < fits / 2 => fits,
            _ if job.has_pairs() && self.len > fits => 0,
            (.., Some(target)) if target >= self.len => 0,
            (Packing::Crop, ..) | (_, Overflow::Truncate, None) => fits,
            (_, Overflow::Auto | Overflow::Truncate, Some(target)) if target < fits => fits,
            (_, Overflow::Auto | Overflow::Truncate, Some(_)) => 0,
            (_, Overflow::Drop, _) if self.len > fits => 0,
            _ => self.len,
        }
    }

    /// What a transform gets of it in one pass.
    pub fn drawn<'a>(
        &self,
        corpus: &Corpus,
        block: &'a Block,
        epoch_and_pass: [u64; 2],
    ) -> DrawnTokens<'a> {
        let (index, tokens) =
            (self.index as usize, self.start..self.start + self.kept(&corpus.job));
        let (is_too_long, overflow) =
            (self.len > corpus.job.seq_len, corpus.overflow(block, index));
        // No first token has loss, so ids whose labels say only that are text.
        let is_example = block.untrained(index, u32::from(!corpus.has_examples)).next().is_some();
        DrawnTokens { block, index, is_example, tokens, is_too_long, overflow, epoch_and_pass }
    }
}

/// What a transform has made of each of a window's documents. One that has no pieces stays as it is.
#[derive(Default)]
pub struct WindowPieces(pub Vec<Vec<Piece>>);

impl WindowPieces {
    pub fn of_document(&self, document: u32) -> &[Piece] {
        self.0.get(document as usize).map_or(&[], Vec::as_slice)
    }

    /// The piece that a segment is. Then the segment has the piece's length, and starts where that does.
    pub fn of(&self, segment: &Segment) -> Option<&Piece> {
        let own = self.of_document(segment.document);
        own.get(own.partition_point(|piece| piece.covers.start < segment.start))
    }

    /// The tokens of its document that a segment delivers for the first time.
    pub fn covered_by(&self, segment: &Segment) -> Range<u32> {
        let plain = segment.start + segment.repeated..segment.start + segment.len;
        self.of(segment).map_or(plain, |piece| piece.covers.clone())
    }
}

/// The source of a block, and the pass over it in which the block was drawn.
#[derive(Clone, Copy)]
pub struct BlockOrigin {
    pub source: usize,
    /// The epoch whose order the source is in.
    pub epoch: u64,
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

    /// What the job's transform makes of some documents that it has given.
    fn transform(&self, documents: &[Document]) -> Result<WindowPieces>;
}

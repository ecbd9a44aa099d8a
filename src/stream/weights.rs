//! The weights of a window's targets. docs/internals/objectives.md specifies them.

use std::ops::Range;

use super::document::{Document, WindowPieces};
use crate::blocks::{Block, Corpus};
use crate::job::{LossPer, Packing};
use crate::pack::{Rows, Segment};
use crate::transform::Piece;

/// A segment with what its weights depend on.
#[derive(Clone, Copy)]
pub struct WeighedSegment<'a> {
    pub segment: &'a Segment,
    /// Its document's factor, and the weights of that one's turns.
    pub factor: f64,
    pub turns: &'a [(u32, f32)],
}

impl WeighedSegment<'_> {
    /// The weight at its start, and at each token where that changes, counted from its start.
    pub fn changes(self) -> impl Iterator<Item = (u32, f32)> {
        let Self { segment: &Segment { start, len, .. }, factor, turns } = self;
        let later = turns.partition_point(|turn| turn.0 <= start);
        let first = (start, later.checked_sub(1).map_or(1.0, |at| turns[at].1));
        let inside = turns[later..].iter().copied().take_while(move |turn| turn.0 < start + len);
        let weigh = move |(at, turn): (u32, f32)| (at - start, (factor * f64::from(turn)) as f32);
        std::iter::once(first).chain(inside).map(weigh)
    }

    /// The sum of the weights of some runs of its tokens, which are in order.
    pub fn sum(self, runs: impl Iterator<Item = Range<u32>>) -> f64 {
        let (mut changes, mut weight, mut sum) = (self.changes().peekable(), 0.0, 0.0);
        for Range { mut start, end } in runs {
            while let Some((at, next)) = changes.next_if(|change| change.0 < end) {
                sum += weight * f64::from(at.saturating_sub(start));
                (start, weight) = (start.max(at), next.into());
            }
            sum += weight * f64::from(end - start);
        }
        sum
    }
}

/// The runs of a segment that its document trains on, counted from the segment's start. If it is a
/// transform's `piece`, they are that one's.
pub fn trained_runs<'a>(
    block: &'a Block,
    index: usize,
    segment: &Segment,
    piece: Option<&'a Piece>,
) -> impl Iterator<Item = Range<u32>> + use<'a> {
    let (start, end) = (segment.start, segment.start + segment.len);
    let mut from = start + segment.untrained();
    let gaps = block.untrained(index, from).take_while(move |gap| gap.start < end);
    let own = gaps.chain(std::iter::once(end..end)).filter_map(move |gap| {
        let run = std::mem::replace(&mut from, gap.end)..gap.start;
        (!run.is_empty()).then(|| run.start - start..run.end - start)
    });
    own.take_while(move |_| piece.is_none()).chain(piece.into_iter().flat_map(Piece::targets))
}

/// What the settings multiply each document's targets by, or nothing if they weigh none.
pub fn factors<'a>(
    corpus: &Corpus,
    documents: &[Document],
    (rows, pieces): (&Rows, &WindowPieces),
    block_of: impl Fn(&Document) -> &'a Block,
) -> Vec<f64> {
    let job = &corpus.job;
    if !job.is_weighted() {
        return Vec::new();
    }
    let weights = documents.iter().map(|it| corpus.loss_weight(block_of(it), it.index as usize));
    if job.loss_per == LossPer::Token {
        return weights.collect();
    }
    let sum_of = |document: &Document, segment: &Segment, piece| {
        let (block, index) = (block_of(document), document.index as usize);
        let turns = &block.values(index).turn_weights;
        WeighedSegment { segment, factor: 1.0, turns }
            .sum(trained_runs(block, index, segment, piece))
    };
    let mut sums = vec![0.0; documents.len()];
    for segment in rows.segments() {
        sums[segment.document as usize] +=
            sum_of(&documents[segment.document as usize], segment, pieces.of(segment));
    }
    // Other windows may have some of a document. Then it counts as if it had not been cut.
    for (sum, document) in sums.iter_mut().zip(documents) {
        let whole = block_of(document).document_len(document.index as usize);
        if document.len < whole && job.masking().is_some() {
            // The other parts' targets are not known here, so each part weighs as its length.
            *sum *= f64::from(whole) / f64::from(document.len);
        } else if document.len < whole {
            *sum = sum_of(document, &Segment::new(0, 0, whole), None);
        } else if job.packing == Packing::Concat {
            *sum = sum_of(document, &Segment::new(0, 0, document.kept(job)), None);
        }
    }
    weights.zip(sums).map(|(weight, sum)| if sum > 0.0 { weight / sum } else { 0.0 }).collect()
}

//! A window: the documents that are shuffled and packed together, and their rows.

use std::ops::Range;
use std::sync::Arc;

use super::arrangement::Arrangement;
use super::document::{Document, WindowPieces};
use super::draw::{Draw, Drawn, Queues};
use super::plan::Plan;
use super::sides;
use super::weights::{self, WeighedSegment, trained_runs};
use crate::batch::CompactBatch;
use crate::blocks::{Block, Source};
use crate::error::Result;
use crate::ledger::Ledger;
use crate::pack::{Rows, Segment};
use crate::record::DocumentId;
use crate::state::{SourceCursor, WindowStart};
use crate::storage::Prefetched;
use crate::sync::{Promise, Waiter};

pub struct Window {
    blocks: Vec<Arc<Promise<Block>>>,
    documents: Vec<Document>,
    pub(super) pieces: WindowPieces,
    /// Whether any document has tokens without loss.
    has_untrained: bool,
    /// One for each document, or none if the job's settings weigh no targets.
    factors: Vec<f64>,
    /// Whether any segment may have carried values, or weights other than 1.
    has_values: bool,
    has_pairs: bool,
    /// The blocks that were read ahead, held so that the next window finds them done.
    pub(super) read_ahead: Queues,
    pub(super) rows: Rows,
    pub(super) ledger: Ledger,
    /// A digest of its documents' lengths and ids, which a state keeps.
    pub(super) digest: u64,
    /// Whether `overflow="auto"` would keep more or less of any of its documents.
    pub(super) differs_from_auto: bool,
    /// Each source's cursor at the window's end.
    pub(super) sources: Vec<SourceCursor>,
    /// The window after it, which may be the next epoch's first.
    pub(super) next: WindowStart,
    /// Whether the sources' limits end the stream with it. Then no reader goes on to `next`.
    pub(super) ends_stream: bool,
}

impl Window {
    pub(super) fn build(
        plan: &Plan,
        start: WindowStart,
        asked_for: &Queues,
        wanted: &dyn Waiter,
    ) -> Result<Self> {
        plan.check_epoch(&start)?;
        let mut draw = Draw::new(plan, &start, asked_for, wanted)?;
        let Arrangement { documents, pieces, rows, mut ledger, ends_epoch, carried } =
            Arrangement::make(&plan.corpus.job, &start, &mut draw)?;
        let Drawn {
            blocks,
            read_ahead,
            cursors: sources,
            digest,
            differs_from_auto,
            ledger: records,
        } = draw.finish()?;
        ledger += records;
        // A release that transformed otherwise would pack other rows.
        let digest = digest.wrapping_add(ledger.added_tokens);
        plan.corpus.sources.iter().try_for_each(|source| source.check_indexes())?;
        let ends_stream = ends_epoch && plan.ends_stream(&start, &sources);
        let next = if ends_epoch {
            WindowStart::of_epoch(start.epoch + 1, sources.len())
        } else {
            WindowStart { index: start.index + 1, carried, sources: sources.clone(), ..start }
        };
        let has_untrained =
            blocks.iter().any(|block| block.get().is_some_and(Block::has_untrained));
        let block_of = |it: &Document| blocks[it.block as usize].get().expect("it was read");
        let factors = weights::factors(&plan.corpus, &documents, (&rows, &pieces), block_of);
        let has_values = !factors.is_empty()
            || !plan.corpus.job.carry.is_empty()
            || blocks.iter().any(|block| block.get().is_some_and(Block::has_turn_weights));
        Ok(Self {
            blocks,
            factors,
            has_values,
            has_pairs: plan.corpus.job.has_pairs(),
            documents,
            pieces,
            has_untrained,
            read_ahead,
            rows,
            ledger,
            digest,
            differs_from_auto,
            sources,
            next,
            ends_stream,
        })
    }

    /// Starts to bring a row's tokens into the processor's cache.
    pub(super) fn warm_row(&self, row: usize) {
        for segment in self.plain_segments(row) {
            let (block, index) = self.document_of(segment);
            block.warm(index, segment.start..segment.start + segment.len);
        }
    }

    /// Adds one of its rows to a batch, and to `files` those that it read, which must be checked.
    pub(super) fn copy_row<'a>(
        &'a self,
        row: usize,
        batch: &mut CompactBatch,
        files: &mut Vec<(&'a Source, u32)>,
    ) -> Result<()> {
        for ref segment in self.segments(row) {
            let (block, index) = self.document_of(segment);
            let tokens = segment.start..segment.start + segment.len;
            let id = block.document_id(index).map_or(0, DocumentId::value);
            let piece = self.pieces.of(segment);
            batch.push_segment(block.source, id, self.targets(segment), |ids| {
                let append = |tokens, ids: &mut _| block.append_unchecked(index, tokens, ids);
                match piece {
                    Some(piece) => piece.append_to(ids, append),
                    None => append(tokens, ids),
                }
            })?;
            if let Some(originals) = piece.and_then(|piece| piece.originals.as_deref()) {
                batch.add_originals(originals);
            }
            if self.has_values {
                batch.add_values(&block.values(index).carried, self.weighed(segment).changes());
            }
            files.extend(block.stored_in(index).filter(|_| piece.is_none()));
        }
        batch.end_row();
        Ok(())
    }

    /// Starts to fetch what [`Self::copy_row`] will read from remote files.
    pub(super) fn prefetch_row(&self, row: usize) -> impl Iterator<Item = Prefetched> {
        self.plain_segments(row).map(|segment| {
            let (block, index) = self.document_of(segment);
            block.prefetch(index, segment.start..segment.start + segment.len)
        })
    }

    /// A row's segments as a reader gets them.
    pub(super) fn segments(&self, row: usize) -> impl Iterator<Item = Segment> {
        self.rows.row(row).iter().flat_map(|packed| {
            sides::delivered(self.has_pairs.then(|| self.document_of(packed)), *packed)
        })
    }

    /// The document of each of a row's segments, as its block and its index there.
    pub(super) fn origins(&self, row: usize) -> impl Iterator<Item = (&Block, usize)> {
        self.segments(row).map(|segment| self.document_of(&segment))
    }

    /// The number of a row's tokens that are trained on.
    pub(super) fn count_targets(&self, row: usize) -> u64 {
        let count = |segment: &Segment| match self.pieces.of(segment) {
            Some(piece) if !self.has_values => u64::from(piece.count_targets()),
            None if !self.has_values && !self.has_untrained => u64::from(segment.targets()),
            _ => self.targets(segment).map(|run| run.len() as u64).sum(),
        };
        self.segments(row).map(|it| count(&it)).sum()
    }

    /// The sum of the weights of a row's targets, unless it is known that all are 1.
    pub(super) fn weigh_targets(&self, row: usize) -> Option<f64> {
        let weigh = |segment| self.weighed(&segment).sum(self.targets(&segment));
        self.has_values.then(|| self.segments(row).map(weigh).sum())
    }

    /// The first document of a row that has a turn with a weight.
    pub(super) fn find_weighted_turn(&self, row: usize) -> Option<(&Block, usize)> {
        let is_it =
            |(block, index): &(&Block, usize)| !block.values(*index).turn_weights.is_empty();
        self.has_values.then(|| self.origins(row).find(is_it))?
    }

    pub(super) fn has_margin(&self, row: usize) -> bool {
        self.has_pairs && self.origins(row).any(|(block, index)| block.values(index).has_margin)
    }

    fn weighed<'a>(&'a self, segment: &'a Segment) -> WeighedSegment<'a> {
        let (block, index) = self.document_of(segment);
        let factor = self.factors.get(segment.document as usize).copied().unwrap_or(1.0);
        WeighedSegment { segment, factor, turns: &block.values(index).turn_weights }
    }

    /// The runs of a segment that are trained on, counted from its start. A weight of 0 leaves none.
    fn targets(&self, segment: &Segment) -> impl Iterator<Item = Range<u32>> {
        let (block, index) = self.document_of(segment);
        let has_weight = self.factors.get(segment.document as usize) != Some(&0.0);
        trained_runs(block, index, segment, self.pieces.of(segment)).take_while(move |_| has_weight)
    }

    /// Those of a row's segments whose tokens are still in their blocks.
    fn plain_segments(&self, row: usize) -> impl Iterator<Item = &Segment> {
        self.rows.row(row).iter().filter(|it| self.pieces.of_document(it.document).is_empty())
    }

    fn document_of(&self, segment: &Segment) -> (&Block, usize) {
        let document = &self.documents[segment.document as usize];
        (self.blocks[document.block as usize].get().expect("it was read"), document.index as usize)
    }
}

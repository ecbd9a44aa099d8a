//! One source's blocks, for those who want documents and not rows.

use std::sync::Arc;

use super::block::Block;
use super::corpus::Corpus;
use super::reader::{End, QueuedBlock, SourceReader, blocks_ahead};
use crate::error::Result;
use crate::order::Shuffle;
use crate::sync::{Promise, Waiter};

/// One source's blocks, tokenized by the workers, for those who want documents and not rows.
pub struct Scan<'a> {
    reader: SourceReader<'a>,
    current: Option<Arc<Promise<Block>>>,
    /// The lane of the last block. Under a shuffle, lane 0 has the blocks that can be read alone.
    pub lane: usize,
}

impl<'a> Scan<'a> {
    /// The first source's first pass in the first epoch, which without `shuffle` is in file order.
    pub fn new(corpus: &'a Arc<Corpus>) -> Self {
        Self::of_source(corpus, 0)
    }

    pub fn of_source(corpus: &'a Arc<Corpus>, source: usize) -> Self {
        Self::part_of(corpus, source, 0, None).expect("every pass has a start")
    }

    /// The part of the first source's pass from one block number up to another.
    pub fn between(corpus: &'a Arc<Corpus>, start: u64, end: Option<u64>) -> Result<Self> {
        Self::part_of(corpus, 0, start, end)
    }

    fn part_of(
        corpus: &'a Arc<Corpus>,
        source: usize,
        start: u64,
        end: Option<u64>,
    ) -> Result<Self> {
        let (seed, has_short_epochs) = (corpus.job.seed, corpus.job.epoch_tokens.is_some());
        let order = Shuffle { seed, epoch: 0, source: source as u64, pass: 0, has_short_epochs };
        let reader =
            SourceReader::new(corpus, source, order, start, end.map_or(End::Pass, End::Before))?;
        Ok(Self { reader, current: None, lane: 0 })
    }

    /// The next block, or the error with which it stops the job.
    pub fn next(&mut self, waiter: &dyn Waiter) -> Result<Option<&Block>> {
        self.reader.fill(blocks_ahead(self.reader.corpus, self.reader.source));
        self.reader.wait(waiter)?;
        self.lane = self.reader.current().map_or(0, QueuedBlock::lane);
        self.current = self.reader.pop();
        self.reader.fill(0.0);
        let Some(block) = self.current.as_deref().and_then(Promise::get) else { return Ok(None) };
        self.reader.check(block).map(|()| Some(block))
    }

    /// After `next`, the block number from which a new scan would go on; `None` at the end.
    pub fn next_block_number(&self) -> Option<u64> {
        self.reader.current().map(|queued| queued.block_number)
    }
}

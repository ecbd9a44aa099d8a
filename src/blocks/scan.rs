//! One source's blocks, for those who want documents and not rows.

use std::sync::Arc;

use super::block::Block;
use super::corpus::Corpus;
use super::reader::{End, Feed, blocks_ahead};
use crate::error::Result;
use crate::order::Shuffle;
use crate::sync::{Patience, Promise};

/// One source's blocks, tokenized by the workers, for those who want documents and not rows.
pub struct Scan<'a> {
    feed: Feed<'a>,
    current: Option<Arc<Promise<Block>>>,
}

impl<'a> Scan<'a> {
    /// The first source's first pass in the first epoch, which without `shuffle` is in file order.
    pub fn new(corpus: &'a Arc<Corpus>) -> Self {
        Self::of_source(corpus, 0)
    }

    pub fn of_source(corpus: &'a Arc<Corpus>, source: usize) -> Self {
        Self::part_of(corpus, source, 0, None).expect("every pass has a start")
    }

    /// The part of the first source's pass from one waypoint up to another.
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
        let feed = Feed::new(corpus, source, order, start, end.map_or(End::Pass, End::Waypoint))?;
        Ok(Self { feed, current: None })
    }

    /// The next block, or the error with which it stops the job.
    pub fn next(&mut self, patience: Patience) -> Result<Option<&Block>> {
        self.feed.fill(blocks_ahead(self.feed.corpus, self.feed.source));
        self.feed.wait(patience)?;
        self.current = self.feed.pop();
        self.feed.fill(0.0);
        let Some(block) = self.current.as_deref().and_then(Promise::get) else { return Ok(None) };
        self.feed.check(block).map(|()| Some(block))
    }

    /// After `next`, the waypoint from which a new scan would go on; `None` at the end.
    pub fn next_waypoint(&self) -> Option<u64> {
        self.feed.current().map(|queued| queued.waypoint)
    }
}

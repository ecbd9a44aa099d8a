//! One source's blocks in the order of the stream, asked for ahead of their use.

use std::collections::VecDeque;
use std::sync::Arc;

use super::Stream;
use super::block::Block;
use super::draw::outside_the_data;
use super::shared::{Patience, Promise};
use crate::error::{Result, fail};
use crate::job::OnError;
use crate::order::Rng;
use crate::source::Blocks;

/// Blocks in flight for each worker, over all sources. Several, so one slow block idles nobody.
pub const BLOCKS_AHEAD_PER_WORKER: usize = 6;

/// Where a feed stops.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum End {
    Pass,
    /// Before the block with this place.
    Place(u64),
    /// The source starts again, in a new order.
    Never,
}

pub struct Feed<'a> {
    stream: &'a Arc<Stream>,
    source: usize,
    epoch: u64,
    end: End,
    /// The pass that the read-ahead has reached, and the rest of it, if it goes on.
    pass: u64,
    blocks: Option<Blocks<'a>>,
    /// The block in use, and those after it.
    pub queue: VecDeque<Queued>,
}

pub struct Queued {
    pub pass: u64,
    pub place: u64,
    pub block: Arc<Promise<Block>>,
}

impl<'a> Feed<'a> {
    pub fn new(
        stream: &'a Arc<Stream>,
        source: usize,
        [epoch, pass, place]: [u64; 3],
        end: End,
    ) -> Result<Self> {
        let mut feed =
            Self { stream, source, epoch, end, pass, blocks: None, queue: VecDeque::new() };
        feed.blocks = Some(feed.walk(place).ok_or_else(outside_the_data)?);
        Ok(feed)
    }

    /// Asks for blocks until the queue has more than `count`, or the feed ends.
    pub fn fill(&mut self, count: f64) {
        while self.queue.len() as f64 <= count
            && let Some(blocks) = &mut self.blocks
        {
            let mut next = blocks.next();
            if next.is_none() && self.end == End::Never {
                self.pass += 1;
                self.blocks = self.walk(0);
                next = self.blocks.as_mut().and_then(Iterator::next);
            }
            match next.filter(|&(place, _)| self.end != End::Place(place)) {
                Some((place, block)) => {
                    let block = self.stream.block(self.source, block);
                    self.queue.push_back(Queued { pass: self.pass, place, block });
                }
                None => self.blocks = None,
            }
        }
    }

    /// The error with which a block stops the job, once its documents have been used.
    pub fn check(&self, block: &Block) -> Result<()> {
        if let Some(failure) = &block.failure {
            return Err(failure.clone());
        }
        if let (Some(bad), OnError::Fail) = (&block.first_bad, self.stream.job.on_error) {
            let place = self.stream.sources[self.source].error_at(bad.locator, &bad.cause);
            fail!(Data, "{place}. Correct it, or set on_error=\"skip\" to skip such records");
        }
        Ok(())
    }

    fn walk(&self, place: u64) -> Option<Blocks<'a>> {
        let (job, at) = (&self.stream.job, [self.epoch, self.source as u64, self.pass]);
        let seeds = |purpose| Rng::new(job.seed, purpose, &at);
        self.stream.sources[self.source].walk(job.shuffle.then_some(&seeds), place)
    }
}

/// The first source's blocks, tokenized by the workers, for those who want documents and not rows.
pub struct Scan<'a> {
    feed: Feed<'a>,
    current: Option<Queued>,
}

impl<'a> Scan<'a> {
    /// The first epoch's first pass, which without `shuffle` is in file order.
    pub fn new(stream: &'a Arc<Stream>) -> Self {
        Self::between(stream, 0, None).expect("every pass has a start")
    }

    /// The part of it from one place up to another.
    pub fn between(stream: &'a Arc<Stream>, start: u64, end: Option<u64>) -> Result<Self> {
        let feed = Feed::new(stream, 0, [0, 0, start], end.map_or(End::Pass, End::Place))?;
        Ok(Self { feed, current: None })
    }

    /// The next block, or the error with which it stops the job.
    pub fn next(&mut self, patience: Patience) -> Result<Option<&Block>> {
        self.feed.fill((BLOCKS_AHEAD_PER_WORKER * self.feed.stream.workers()) as f64);
        self.current = self.feed.queue.pop_front();
        let Some(current) = &self.current else { return Ok(None) };
        let block = current.block.wait(patience)?;
        self.feed.check(block).map(|()| Some(block))
    }

    /// After `next`, the place from which a new scan would go on; `None` at the end.
    pub fn next_place(&self) -> Option<u64> {
        self.feed.queue.front().map(|queued| queued.place)
    }
}

//! One source's blocks in the order of the stream, asked for ahead of their use.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use super::Stream;
use super::block::Block;
use super::draw::outside_the_data;
use super::shared::{self, Patience, Promise};
use crate::error::{Result, fail};
use crate::job::OnError;
use crate::order::Rng;
use crate::source::Blocks;

/// Blocks in flight for each worker, over all sources.
pub const BLOCKS_AHEAD_PER_WORKER: u64 = 6;
/// Behind a slow block a source may get this far ahead: 16 MiB of text for each worker.
const MOST_BLOCKS_AHEAD_PER_WORKER: u64 = 64;
/// Longer than a block takes, and shorter than a worker's blocks in flight do.
const SLOW_BLOCK: Duration = Duration::from_millis(5);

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
    queue: VecDeque<Queued>,
    /// Of all in the queue.
    weight: u64,
}

pub struct Queued {
    pub pass: u64,
    pub place: u64,
    pub block: Arc<Promise<Block>>,
    /// In ordinary blocks.
    weight: u64,
}

impl<'a> Feed<'a> {
    pub fn new(
        stream: &'a Arc<Stream>,
        source: usize,
        [epoch, pass, place]: [u64; 3],
        end: End,
    ) -> Result<Self> {
        let mut feed = Self {
            stream,
            source,
            epoch,
            end,
            pass,
            blocks: None,
            queue: VecDeque::new(),
            weight: 0,
        };
        feed.blocks = Some(feed.walk(place).ok_or_else(outside_the_data)?);
        Ok(feed)
    }

    /// Asks for blocks until the queue weighs more than `weight`, or the feed ends. However large
    /// the files that are one block, each worker gets one.
    pub fn fill(&mut self, weight: f64) {
        let capped =
            |feed: &Self| feed.weight.min(feed.queue.len() as u64 * BLOCKS_AHEAD_PER_WORKER);
        while capped(self) as f64 <= weight && self.ask() {}
    }

    /// Asks for one more block, if there is one.
    pub fn ask(&mut self) -> bool {
        let Some(blocks) = &mut self.blocks else { return false };
        let mut next = blocks.next();
        if next.is_none() && self.end == End::Never {
            self.pass += 1;
            self.blocks = self.walk(0);
            next = self.blocks.as_mut().and_then(Iterator::next);
        }
        let Some((place, block)) = next.filter(|&(place, _)| self.end != End::Place(place)) else {
            self.blocks = None;
            return false;
        };
        let weight = self.stream.sources[self.source].weight_of(&block);
        let block = self.stream.block(self.source, block);
        self.queue.push_back(Queued { pass: self.pass, place, block, weight });
        self.weight += weight;
        true
    }

    pub fn current(&self) -> Option<&Queued> {
        self.queue.front()
    }

    /// Waits for the current block. While that is slow, the workers are given more behind it.
    pub fn wait(&mut self, patience: Patience) -> Result<()> {
        let Some(current) = self.current().filter(|it| it.block.get().is_none()) else {
            return Ok(());
        };
        let (current, workers) = (current.block.clone(), self.stream.workers() as u64);
        let [usual, most] =
            [BLOCKS_AHEAD_PER_WORKER, MOST_BLOCKS_AHEAD_PER_WORKER].map(|it| it * workers);
        let in_flight = self.weight.min(usual);
        while self.blocks.is_some() && self.weight < most {
            shared::check(patience)?;
            if current.wait_at_most(SLOW_BLOCK).is_some() {
                break;
            }
            let finished = self.queue.iter().filter(|queued| queued.block.get().is_some());
            let finished = finished.map(|queued| queued.weight).sum::<u64>();
            while self.weight < (finished + in_flight).min(most) && self.ask() {}
        }
        current.wait(patience).map(drop)
    }

    /// Moves past the current block.
    pub fn pop(&mut self) -> Option<Arc<Promise<Block>>> {
        let Queued { block, weight, .. } = self.queue.pop_front()?;
        self.weight -= weight;
        Some(block)
    }

    /// The current block, and those asked for after it.
    pub fn into_blocks(self) -> Vec<Arc<Promise<Block>>> {
        self.queue.into_iter().map(|queued| queued.block).collect()
    }

    /// The error with which a block stops the job, once its documents have been used.
    pub fn check(&self, block: &Block) -> Result<()> {
        if let Some(failure) = &block.failure {
            return Err(failure.clone());
        }
        if let (Some(bad), OnError::Fail) = (&block.first_bad, self.stream.job.on_error) {
            let place = self.stream.sources[self.source].error_of(bad);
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
    current: Option<Arc<Promise<Block>>>,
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
        self.feed.fill((BLOCKS_AHEAD_PER_WORKER * self.feed.stream.workers() as u64) as f64);
        self.feed.wait(patience)?;
        self.current = self.feed.pop();
        let Some(block) = self.current.as_deref().and_then(Promise::get) else { return Ok(None) };
        self.feed.check(block).map(|()| Some(block))
    }

    /// After `next`, the place from which a new scan would go on; `None` at the end.
    pub fn next_place(&self) -> Option<u64> {
        self.feed.current().map(|queued| queued.place)
    }
}

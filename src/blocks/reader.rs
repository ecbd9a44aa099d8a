//! One source's blocks in the order of the stream, asked for ahead of their use.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use super::block::Block;
use super::corpus::Corpus;
use super::source::SourcePass;
use crate::error::{Result, fail};
use crate::job::OnError;
use crate::order::{NumberedBlock, Shuffle};
use crate::state::outside_the_data;
use crate::sync::{Promise, Waiter};

/// Blocks in flight for each worker, over all sources.
const BLOCKS_AHEAD_PER_WORKER: u64 = 6;
/// Behind a slow block a source may get this far ahead: 16 MiB of text for each worker.
const MOST_BLOCKS_AHEAD_PER_WORKER: u64 = 64;
/// Further parts of a large slice in flight for each worker.
const PARTS_AHEAD_PER_WORKER: usize = 2;
/// Longer than a block takes, and shorter than a worker's blocks in flight do.
const SLOW_BLOCK: Duration = Duration::from_millis(5);

/// Where a source's reader stops.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum End {
    Pass,
    /// It stops before the block with this number.
    Before(u64),
    /// The source starts again, in a new order.
    Never,
}

pub struct SourceReader<'a> {
    pub(super) corpus: &'a Arc<Corpus>,
    pub(super) source: usize,
    /// The seed's coordinates for the pass that the read-ahead has reached.
    order: Shuffle,
    end: End,
    /// The rest of that pass, if the reader goes on.
    pass_left: Option<SourcePass<'a>>,
    part_stride: u64,
    /// The block in use, and those after it.
    queue: VecDeque<QueuedBlock>,
    /// The sum of the weights in the queue.
    weight: u64,
    latest: Latest,
}

/// The block that each lane was last asked for, and its last further part. They hold the decoders
/// that the lane goes on with.
type Latest = HashMap<(usize, bool), Arc<Promise<Block>>>;

/// The blocks that one window's reader has asked for, which the next window's takes over.
#[derive(Default)]
pub struct QueuedBlocks {
    _queue: Vec<Arc<Promise<Block>>>,
    /// How many of the pass's blocks are in the queue, not counting their further parts.
    count: usize,
    latest: Latest,
}

pub struct QueuedBlock {
    pub pass: u64,
    pub block_number: u64,
    pub block: Arc<Promise<Block>>,
    name: NumberedBlock,
    /// Its cost in time and memory, where an ordinary block has 1.
    weight: u64,
}

impl QueuedBlock {
    pub fn lane(&self) -> usize {
        self.name.lane
    }
}

/// The blocks that a source has in flight if it is the job's only one.
pub fn blocks_ahead(corpus: &Corpus, source: usize) -> f64 {
    let cached = corpus.cached.as_ref().filter(|cached| cached.serves(source));
    let (source, workers) = (&corpus.sources[source], corpus.workers());
    let is_all_stored = || source.has_stored_documents() && source.bytes_to_tokenize() == 0;
    let usual = match source.is_remote() && !is_all_stored() {
        true => super::remote::blocks_ahead(source, workers),
        false => BLOCKS_AHEAD_PER_WORKER * workers as u64,
    };
    usual.max(cached.map_or(0, |cached| cached.blocks_ahead() as u64)) as f64
}

impl<'a> SourceReader<'a> {
    /// Starts at the block that has the number `start`, in the pass that `order` names.
    pub fn new(
        corpus: &'a Arc<Corpus>,
        source: usize,
        order: Shuffle,
        start: u64,
        end: End,
    ) -> Result<Self> {
        let pass_left = start_pass(corpus, source, order, start).ok_or_else(outside_the_data)?;
        Ok(Self {
            corpus,
            source,
            order,
            end,
            part_stride: pass_left.part_stride,
            pass_left: Some(pass_left),
            queue: VecDeque::new(),
            weight: 0,
            latest: Latest::new(),
        })
    }

    /// Asks again for all that an earlier reader had asked for. A block that was dropped would have to
    /// be decoded again from its file's start.
    pub fn take_over(&mut self, queued: &QueuedBlocks) {
        self.latest.clone_from(&queued.latest);
        for _ in 0..queued.count {
            self.ask();
        }
        self.ask_for_parts();
    }

    /// Asks for blocks until the queue weighs more than `weight`, or the reader ends. However large
    /// the files that are one block, each worker gets one, as far as memory allows.
    pub fn fill(&mut self, weight: f64) {
        let most = self.corpus.budget.read_ahead();
        let capped =
            |reader: &Self| reader.weight.min(reader.queue.len() as u64 * BLOCKS_AHEAD_PER_WORKER);
        while capped(self) as f64 <= weight
            && (self.weight < most || self.queue.len() < 2)
            && self.ask()
        {}
    }

    /// Asks for one more block, if there is one.
    fn ask(&mut self) -> bool {
        let Some(pass_left) = &mut self.pass_left else { return false };
        let mut next = pass_left.next();
        if next.is_none() && self.end == End::Never {
            self.order.pass += 1;
            self.pass_left = start_pass(self.corpus, self.source, self.order, 0);
            next = self.pass_left.as_mut().and_then(Iterator::next);
        }
        let Some(name) = next.filter(|name| self.end != End::Before(name.block_number)) else {
            self.pass_left = None;
            return false;
        };
        self.enqueue(self.queue.len(), self.order.pass, name);
        true
    }

    /// If the current block goes on, asks for some further parts. Those that it lacks come out empty.
    fn ask_for_parts(&mut self) {
        let continues =
            |queued: &&QueuedBlock| queued.block.get().is_some_and(|block| block.continues);
        let Some(QueuedBlock { pass, name, .. }) = self.current().filter(continues) else {
            return;
        };
        let (pass, name) = (*pass, name.clone());
        let asked = self.queue.iter().skip(1).take_while(|queued| queued.name.part > 0).count();
        for ahead in asked + 1..=PARTS_AHEAD_PER_WORKER * self.corpus.workers() {
            self.enqueue(
                ahead,
                pass,
                NumberedBlock { part: name.part + ahead as u64, ..name.clone() },
            );
        }
    }

    fn enqueue(&mut self, at: usize, pass: u64, name: NumberedBlock) {
        let source = &self.corpus.sources[self.source];
        let (id, block_number) =
            (source.block_of(&name), name.block_number + name.part * self.part_stride);
        let shuffle = self.corpus.job.shuffle.then_some(Shuffle { pass, ..self.order });
        let (weight, block) = (source.weight_of(&id), self.corpus.block(self.source, id, shuffle));
        self.latest.insert((name.lane, name.part > 0), block.clone());
        self.queue.insert(at, QueuedBlock { pass, block_number, block, name, weight });
        self.weight += weight;
    }

    pub fn current(&self) -> Option<&QueuedBlock> {
        self.queue.front()
    }

    /// Waits for the current block. While that is slow, the workers are given more behind it.
    pub fn wait(&mut self, waiter: &dyn Waiter) -> Result<()> {
        let Some(current) = self.current().filter(|it| it.block.get().is_none()) else {
            self.ask_for_parts();
            return Ok(());
        };
        let (current, workers) = (current.block.clone(), self.corpus.workers() as u64);
        current.note_awaited();
        // Waking this thread costs more than its work on a block, so it sleeps until several are done.
        self.queue[self.queue.len() / 3].block.wait_at_most(SLOW_BLOCK, waiter)?;
        let [usual, most] =
            [BLOCKS_AHEAD_PER_WORKER, MOST_BLOCKS_AHEAD_PER_WORKER].map(|it| it * workers);
        let (in_flight, most) = (self.weight.min(usual), most.min(self.corpus.budget.read_ahead()));
        while self.pass_left.is_some() && self.weight < most {
            if current.wait_at_most(SLOW_BLOCK, waiter)?.is_some() {
                break;
            }
            let finished = self.queue.iter().filter(|queued| queued.block.get().is_some());
            let finished = finished.map(|queued| queued.weight).sum::<u64>();
            while self.weight < (finished + in_flight).min(most) && self.ask() {}
        }
        current.wait(waiter)?;
        self.ask_for_parts();
        Ok(())
    }

    /// Moves past the current block.
    pub fn pop(&mut self) -> Option<Arc<Promise<Block>>> {
        let QueuedBlock { block, weight, .. } = self.queue.pop_front()?;
        self.weight -= weight;
        Some(block)
    }

    pub fn into_queued(self) -> QueuedBlocks {
        let later_parts = self.queue.iter().skip(1).filter(|queued| queued.name.part > 0).count();
        let (count, latest) = (self.queue.len() - later_parts, self.latest);
        QueuedBlocks {
            _queue: self.queue.into_iter().map(|queued| queued.block).collect(),
            count,
            latest,
        }
    }

    /// The error with which a block stops the job, once its documents have been used.
    pub fn check(&self, block: &Block) -> Result<()> {
        if let Some(failure) = &block.failure {
            return Err(failure.clone());
        }
        if let (Some(bad), OnError::Fail) = (&block.first_bad, self.corpus.job.on_error) {
            let error = self.corpus.sources[self.source].error_of(bad);
            fail!(Data, "{error}. Correct it, or set on_error=\"skip\" to skip such records");
        }
        Ok(())
    }
}

fn start_pass(
    corpus: &Corpus,
    source: usize,
    order: Shuffle,
    block_number: u64,
) -> Option<SourcePass<'_>> {
    corpus.sources[source].pass(corpus.job.shuffle.then_some(order), block_number)
}

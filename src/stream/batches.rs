//! One reader's batches, made compact from the rows that it is dealt.
//!
//! Stored tokens cost a read for each segment, so the workers build those batches ahead, several at
//! a time, and slow storage is waited for in parallel. Tokens in memory are copied when they are
//! needed, unless there are so many workers that they would wait for the reader's thread to do that.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use super::cursor::tokens_in;
use super::dealer::{Dealer, Dealt};
use super::windows::{PromisedWindow, Stream};
use crate::batch::{CompactBatch, Header, Note};
use crate::blocks::Block;
use crate::error::{Result, contain_panic, fail};
use crate::job::ReaderSettings;
use crate::ledger::Stage;
use crate::state::Position;
use crate::storage::Prefetched;
use crate::sync::{Promise, Unpoisoned, Waiter};

/// The batches of one task have about this many tokens, which makes handing it over cheap.
const TOKENS_A_TASK: u64 = 1 << 17;
const MOST_TASKS_AHEAD: usize = 8;
/// About this many workers tokenize as fast as one thread copies and expands their tokens.
const MANY_WORKERS: usize = 6;

pub struct Batches {
    builder: Arc<BatchBuilder>,
    dealer: Dealer,
    /// The batch that was last returned, then those that are built, and then those that are dealt.
    last: Option<Built>,
    built: VecDeque<Result<Built>>,
    tasks: VecDeque<Arc<BatchTask>>,
}

/// The contents of one slot.
pub struct Delivery<'a> {
    pub header: Header,
    pub note: Option<Note>,
    /// `None` marks the end of an epoch.
    pub batch: Option<&'a CompactBatch>,
}

struct BatchBuilder {
    stream: Arc<Stream>,
    reader: ReaderSettings,
    has_stored: bool,
    /// Whether some of those tokens come over the network.
    has_remote_tokens: bool,
}

struct Built {
    dealt: Dealt,
    compact: CompactBatch,
}

/// Whoever takes `dealt` first builds it, so a reader never waits for the workers to be free.
struct BatchTask {
    dealt: Mutex<Option<Vec<Dealt>>>,
    built: Promise<Mutex<Vec<Result<Built>>>>,
    tokens: Prefetched,
}

impl Batches {
    /// Nothing is read until a batch is asked for. `window` is the position's, if it is built already.
    pub fn new(
        stream: Arc<Stream>,
        reader: ReaderSettings,
        position: Position,
        window: Option<PromisedWindow>,
    ) -> Result<Self> {
        let dealer = Dealer::new(stream.clone(), reader.clone(), position, window)?;
        let has_stored = stream.corpus.reads_tokens_late();
        let mut sources = stream.corpus.sources.iter();
        let has_remote_tokens = sources.any(|it| it.is_remote() && it.has_stored_documents());
        let builder = Arc::new(BatchBuilder { stream, reader, has_stored, has_remote_tokens });
        Ok(Self { builder, dealer, last: None, built: VecDeque::new(), tasks: VecDeque::new() })
    }

    pub fn next(&mut self, waiter: &dyn Waiter) -> Result<Delivery<'_>> {
        // The last batch must not keep its window while the next one is built.
        let spare = self.last.take().map(|last| last.compact).unwrap_or_default();
        if self.built.is_empty()
            && let Some(task) = self.tasks.pop_front()
        {
            self.deal_ahead(waiter)?;
            if self.builder.has_stored && task.built.get().is_none() {
                waiter.before_read()?;
                task.tokens.wait(waiter)?;
            }
            self.builder.finish(&task);
            self.built.extend(task.built.wait(waiter)?.lock().unpoisoned().drain(..));
        }
        let built = match self.built.pop_front() {
            Some(built) => built?,
            None => {
                let dealt = self.dealer.next(waiter)?;
                let tokens = self.builder.prefetch(std::slice::from_ref(&dealt));
                self.deal_ahead(waiter)?;
                if self.builder.has_stored {
                    waiter.before_read()?;
                    tokens.wait(waiter)?;
                }
                self.builder.build(dealt, spare)?
            }
        };
        let Built { dealt: Dealt { header, note, .. }, compact } = self.last.insert(built);
        let batch = (header.ends_epoch == 0).then_some(&*compact);
        Ok(Delivery { header: *header, note: note.take(), batch })
    }

    /// Keeps each window for this many steps after it has been left, for ranks that are behind.
    pub fn keep_windows_for(&mut self, steps: u64) {
        self.dealer.keep_windows_for(steps);
    }

    /// The document of each segment of the last batch, as its block and its index there.
    pub fn origins(&self) -> impl Iterator<Item = (&Block, usize)> {
        let rows = self.last.iter().flat_map(|last| last.dealt.rows.iter().flatten());
        rows.flat_map(|(window, row)| window.origins(*row))
    }

    fn deal_ahead(&mut self, waiter: &dyn Waiter) -> Result<()> {
        let BatchBuilder { stream, reader, has_stored, has_remote_tokens } = &*self.builder;
        let batch_tokens =
            u64::from(reader.micro_batch_size) * u64::from(stream.corpus.job.seq_len);
        let threads = stream.corpus.fetchers.as_ref().filter(|_| *has_remote_tokens);
        let threads = threads.unwrap_or(&stream.corpus.pool);
        let builds_ahead = *has_stored || stream.corpus.workers() >= MANY_WORKERS;
        let most = if builds_ahead { (2 * threads.size()).min(MOST_TASKS_AHEAD) } else { 0 };
        while self.tasks.len() < most && self.dealer.is_ready() {
            let mut dealt = Vec::new();
            while (dealt.len() as u64) * batch_tokens < TOKENS_A_TASK && self.dealer.is_ready() {
                dealt.push(self.dealer.next(waiter)?);
            }
            let tokens = self.builder.prefetch(&dealt);
            let task = Arc::new(BatchTask {
                dealt: Some(dealt).into(),
                built: Promise::default(),
                tokens,
            });
            let (builder, wanted) = (self.builder.clone(), Arc::downgrade(&task));
            threads.run(move |_| {
                if let Some(task) = wanted.upgrade() {
                    builder.finish(&task);
                }
            });
            self.tasks.push_back(task);
        }
        Ok(())
    }
}

impl BatchBuilder {
    /// Asks for all of these batches' remote segments at once.
    fn prefetch(&self, dealt: &[Dealt]) -> Prefetched {
        if !self.has_remote_tokens {
            return Prefetched::default();
        }
        let rows = dealt.iter().flat_map(|dealt| dealt.rows.iter().flatten());
        rows.flat_map(|(window, row)| window.prefetch_row(*row)).collect()
    }

    fn finish(&self, task: &BatchTask) {
        let Some(dealt) = task.dealt.lock().unpoisoned().take() else { return };
        let started = Instant::now();
        let build = |dealt| contain_panic(|| self.build(dealt, CompactBatch::default()));
        task.built.keep(Mutex::new(dealt.into_iter().map(build).collect()));
        self.stream.corpus.effort.add(Stage::Read, started.elapsed());
    }

    fn build(&self, mut dealt: Dealt, mut compact: CompactBatch) -> Result<Built> {
        if dealt.header.ends_epoch != 0 {
            return Ok(Built { dealt, compact });
        }
        let width = self.reader.alignment.map_or(self.stream.corpus.job.seq_len, |alignment| {
            let rows = dealt.rows.iter().flatten();
            let longest = rows.map(|(window, row)| tokens_in(window.rows.row(*row))).max();
            longest.unwrap_or(0).max(1).next_multiple_of(alignment)
        });
        let corpus = &self.stream.corpus;
        compact.begin(width, corpus.tokenizer.pad_id(), corpus.job.masking().is_some());
        compact.reserve(dealt.rows.len());
        // Segments lie far apart in memory, and in this loop the waits for them overlap.
        dealt.rows.iter().flatten().for_each(|(window, row)| window.warm_row(*row));
        let mut files = Vec::new();
        for row in &dealt.rows {
            match row {
                Some((window, row)) => window.copy_row(*row, &mut compact, &mut files)?,
                None => compact.end_row(),
            }
        }
        files.dedup_by_key(|&mut (source, file)| (std::ptr::from_ref(source), file));
        files.into_iter().try_for_each(|(source, file)| source.check_stored(file))?;
        if let Some(most) = self.reader.max_segments
            && let Err(segments) = compact.fill_segments(most)
        {
            fail!(
                Settings,
                "a batch of step {} has {segments} segments, its rows' padding included, and \
                 max_segments is {most}: raise it. A saved state still loads after that",
                dealt.header.step
            );
        }
        if self.reader.form.of_job.has_pairs {
            compact.pair_segments(self.reader.max_segments.map(|most| most / 2));
        }
        compact.finish(self.reader.cp_rank, self.reader.cp_size);
        dealt.header = Header {
            shape: compact.shape(),
            max_seqlen: compact.max_seqlen(),
            num_tokens: compact.num_tokens(),
            num_targets: compact.num_targets(),
            ..dealt.header
        };
        Ok(Built { dealt, compact })
    }
}

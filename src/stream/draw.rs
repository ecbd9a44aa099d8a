//! Documents in source order: block by block within a source, and by the schedule among sources.

use std::collections::HashMap;
use std::sync::Arc;

use super::backlog::{Backlog, Owed};
use super::chances;
use super::document::{BlockOrigin, Document, Documents, WindowPieces};
use super::empty_source;
use super::long_examples::LongExamples;
use super::pieces;
use super::plan::{Plan, baseline};
use crate::blocks::{Block, QueuedBlock, QueuedBlocks, SourceReader, blocks_ahead};
use crate::error::{Error, Result};
use crate::frozen::{LEAD_DIVISOR, SHORT_DOCUMENT_TOKENS};
use crate::job::{Limits, Overflow};
use crate::ledger::{Counts, Ledger};
use crate::order::{Schedule, scramble};
use crate::state::outside_the_data;
use crate::state::{SourceCursor, WindowStart};
use crate::sync::{Promise, Waiter};

/// A source that is this many blocks ahead need not ask for more until it has finished one.
const AMPLE_LEAD: f64 = 4.0;

pub struct Draw<'a> {
    plan: &'a Plan,
    waiter: &'a dyn Waiter,
    draws: Vec<SourceDraw<'a>>,
    schedule: Schedule<'a>,
    /// The stream's tokens at which the epoch and the window must end.
    epoch_end: u64,
    window_end: u64,
    /// The tokens of a whole epoch, or `None` if it was begun by a replan.
    epoch_tokens: Option<u64>,
    /// The mark of the document that was last peeked at, and a digest of those that were taken.
    peeked: u64,
    digest: u64,
    /// The blocks that documents were taken from, and the counts of those left behind.
    blocks: Vec<Arc<Promise<Block>>>,
    ledger: Ledger,
    /// The origin of each of those blocks.
    origins: Vec<BlockOrigin>,
    /// The empty blocks of sources that repeat, which their next passes would read again.
    empty: HashMap<*const Promise<Block>, Arc<Promise<Block>>>,
    /// The first record that was skipped, to explain a source that gives nothing.
    first_skipped: Option<(usize, Arc<Promise<Block>>)>,
    long_examples: LongExamples,
    differs_from_auto: bool,
}

/// One source's cursor and its read-ahead.
struct SourceDraw<'a> {
    cursor: SourceCursor,
    first_pass: u64,
    limits: Limits,
    /// The epoch whose order it is in.
    epoch: u64,
    /// What a replan has left the source to deliver, of the documents that had been drawn.
    backlog: &'a Backlog,
    /// The part of a long document that it waits for, out of 2^64.
    part_to_wait_for: Option<u64>,
    /// A source is empty if its count still equals `baseline_tokens` after `clear_pass`.
    baseline_tokens: u64,
    clear_pass: u64,
    /// The documents and records of the blocks that it has left, to explain why it gives nothing.
    passed: Counts,
    reader: SourceReader<'a>,
    /// The source's share of the read-ahead, in blocks. It is often a small fraction of one.
    lead: f64,
    /// The current block's index in `Draw::blocks`, once a document has been taken from it.
    kept_as: Option<u32>,
}

/// Each source's current block and those asked for after it, which the next window starts with.
pub type Queues = Arc<[QueuedBlocks]>;

/// What a finished draw leaves to its window.
pub struct Drawn {
    pub blocks: Vec<Arc<Promise<Block>>>,
    pub read_ahead: Queues,
    pub cursors: Vec<SourceCursor>,
    /// A digest of the documents that were taken, and of the one before each cursor.
    pub digest: u64,
    pub differs_from_auto: bool,
    pub ledger: Ledger,
}

impl<'a> Draw<'a> {
    pub fn new(
        plan: &'a Plan,
        start: &WindowStart,
        asked_for: &Queues,
        waiter: &'a dyn Waiter,
    ) -> Result<Self> {
        plan.corpus.check_decoders_fit()?;
        let (baseline, epoch_tokens) = baseline(&plan.corpus.job, &plan.replan, start);
        let epoch_end = plan
            .corpus
            .job
            .epoch_tokens
            .map_or(u64::MAX, |all| baseline.clock + all.saturating_sub(epoch_tokens));
        let replanned =
            (start.follows_replan() && plan.corpus.job.is_mixture()).then_some(baseline.clock);
        let schedule = plan.schedule(start, &start.sources);

        let draw = |((source, &cursor), limits): ((usize, &SourceCursor), Limits)| {
            let order = plan.shuffle(source, start);

            let mut reader =
                SourceReader::new(&plan.corpus, source, order, cursor.block, plan.end())?;
            // A new epoch starts elsewhere, and needs none of the last one's decoders.
            if let Some(queued) = asked_for.get(source).filter(|_| start.index > 0) {
                reader.take_over(queued);
            }
            let lead = blocks_ahead(&plan.corpus, source) * schedule.share(source);
            let replanned_at = Some(&plan.replan.starts[source]).filter(|_| start.follows_replan());
            let mut draw = SourceDraw {
                cursor,
                first_pass: cursor.pass,
                limits,
                epoch: order.epoch,
                backlog: plan.backlog(source, start),
                part_to_wait_for: plan.part_to_wait_for(source, start),
                baseline_tokens: replanned_at.map_or(0, |it| it.cursor.tokens),
                clear_pass: replanned_at.map_or(0, |it| it.clear_pass),
                passed: Counts::default(),
                reader,
                lead,
                kept_as: None,
            };
            draw.read_ahead();
            let found = draw.reader.current().map(|queued| (queued.pass, queued.block_number));
            let is_astray = cursor.document > 0 && found != Some((cursor.pass, cursor.block));
            if is_astray || cursor.backlog > draw.backlog.len() {
                return Err(outside_the_data());
            }
            Ok(draw)
        };
        let sources = start.sources.iter().enumerate().zip(plan.limits(start));
        Ok(Self {
            plan,
            waiter,
            draws: sources.map(draw).collect::<Result<_>>()?,
            epoch_end,
            window_end: plan.phases.window_end(schedule.clock(), replanned),
            schedule,
            epoch_tokens: plan.corpus.job.epoch_tokens.filter(|_| !start.follows_replan()),
            peeked: 0,
            digest: 0,
            blocks: Vec::new(),
            ledger: Ledger::default(),
            origins: Vec::new(),
            empty: HashMap::new(),
            first_skipped: None,
            long_examples: LongExamples::default(),
            differs_from_auto: false,
        })
    }

    /// The source that the next document comes from.
    pub fn due(&self) -> usize {
        self.schedule.due()
    }

    pub fn cursor(&self, source: usize) -> SourceCursor {
        self.draws[source].cursor
    }

    pub fn finish(mut self) -> Result<Drawn> {
        // This waits for the window's end, so that the message can tell of all its examples.
        self.long_examples.check(&self.plan.corpus)?;
        // A source that gave nothing here has a cursor too, which must still mean the same document.
        for (source, draw) in self.draws.iter().enumerate() {
            let has_weight = self.plan.phases.iter().any(|phase| phase.weights[source] > 0);
            if let Some(last) = draw.cursor.document.checked_sub(1).filter(|_| has_weight) {
                self.digest = scramble(self.digest ^ draw.mark_at(last as usize, self.waiter)?);
            }
        }
        let cursors = self.draws.iter().map(|draw| draw.cursor).collect();
        let read_ahead = self.draws.into_iter().map(|draw| draw.reader.into_queued()).collect();
        Ok(Drawn {
            blocks: self.blocks,
            read_ahead,
            cursors,
            digest: self.digest,
            differs_from_auto: self.differs_from_auto,
            ledger: self.ledger,
        })
    }

    fn leave_block(&mut self, source: usize) -> Result<()> {
        let draw = &mut self.draws[source];
        let promise = draw.reader.pop().expect("the cursor has a block");
        let block = promise.get().expect("it was waited for");
        draw.reader.check(block)?;
        if block.first_bad.is_some() {
            self.first_skipped.get_or_insert((source, promise.clone()));
        }
        if draw.cursor.document > block.document_count() as u64 {
            return Err(outside_the_data());
        }
        self.ledger += block.ledger;
        let documents = block.document_count() as u64;
        draw.passed += Counts { documents, ..Counts::of_records(&block.ledger) };
        draw.cursor.document = 0;
        // Work that never has to wait must still stop when its reader has gone.
        if draw.kept_as.take().is_none() {
            if draw.cursor.pass > draw.first_pass + 1 {
                self.empty.insert(Arc::as_ptr(&promise), promise.clone());
            }
            self.waiter.check()?;
        }
        draw.read_ahead();
        Ok(())
    }

    /// Takes out a source that has reached a limit. The others get its share of the read-ahead too.
    fn stop(&mut self, source: usize) {
        if self.schedule.stop(source) {
            self.window_end = 0;
        }
        for (source, draw) in self.draws.iter_mut().enumerate() {
            draw.lead = blocks_ahead(&self.plan.corpus, source) * self.schedule.share(source);
        }
    }

    /// Takes out a source that has no held-out documents, as long as another has some.
    fn stop_empty(&mut self, source: usize) -> Result<()> {
        let cursor = &mut self.draws[source].cursor;
        (cursor.pass, cursor.block) = (cursor.pass + 1, 0);
        self.stop(source);
        let has_nothing = self.draws.iter().all(|draw| draw.cursor.tokens == 0);
        if self.schedule.has_ended() && has_nothing { Err(self.nothing_in(source)) } else { Ok(()) }
    }

    /// Without this error, an endless stream would search its files for ever.
    fn nothing_in(&self, source: usize) -> Error {
        let skipped = self.first_skipped.as_ref().filter(|skipped| skipped.0 == source);
        let first_bad = skipped.and_then(|(_, promise)| promise.get()?.first_bad.as_ref());
        let passed = self.draws[source].passed;
        empty_source::explain(&self.plan.corpus, source, passed, first_bad, self.differs_from_auto)
    }
}

impl Documents for Draw<'_> {
    fn peek(&mut self) -> Result<Option<Document>> {
        if self.schedule.clock() >= self.epoch_end {
            return Ok(None);
        }
        while !self.schedule.has_ended() {
            let source = self.schedule.due();
            let draw = &mut self.draws[source];
            if draw.kept_as.is_none() {
                if draw.is_barren() {
                    if self.plan.is_held_out && draw.has_no_documents() {
                        self.stop_empty(source)?;
                        continue;
                    }
                    self.long_examples.check(&self.plan.corpus)?;
                    if !chances::was_unlucky(&self.plan.corpus, source, self.waiter)? {
                        return Err(self.nothing_in(source));
                    }
                    draw.clear_pass = u64::MAX;
                }
                if let Some(at) = draw.reader.current()
                    && draw.limits.are_reached(at.pass, draw.cursor.tokens)
                {
                    (draw.cursor.pass, draw.cursor.block) = (at.pass, at.block_number);
                    self.stop(source);
                    continue;
                }
                draw.reader.wait(self.waiter)?;
            }
            let Some(QueuedBlock { pass, block_number, block: promise, .. }) =
                draw.reader.current()
            else {
                return Ok(None);
            };
            (draw.cursor.pass, draw.cursor.block) = (*pass, *block_number);
            let block = promise.get().expect("it was waited for");
            let index = draw.cursor.document as usize;
            if index >= block.document_count() {
                self.leave_block(source)?;
                continue;
            }
            let whole = block.document_len(index);
            let (start, len, first_target) = match draw.owed() {
                Owed::Whole => (
                    0,
                    whole,
                    self.plan.corpus.has_examples.then(|| block.first_target(index)).flatten(),
                ),
                Owed::Nothing => {
                    draw.step();
                    continue;
                }
                Owed::Part { start, end, .. } => match end.unwrap_or(whole) {
                    end if start < end && end <= whole => (start, end - start, None),
                    _ => return Err(outside_the_data()),
                },
            };
            let omitted =
                chances::omitted(block, index, self.plan.corpus.job.seed, [draw.epoch, *pass]);
            let corpus = &*self.plan.corpus;
            let is_too_long = len > corpus.job.seq_len;
            let overflow = if is_too_long { corpus.overflow(block, index) } else { Overflow::Auto };
            let document = Document {
                block: 0,
                index: index as u32,
                start,
                len,
                first_target,
                omitted,
                overflow,
            };
            if let Some(part) = draw.part_to_wait_for {
                let kept = u64::from(document.kept(&self.plan.corpus.job));
                let delay = ((u128::from(kept) * u128::from(part)) >> 64) as u64;
                if is_long(kept, &self.schedule, self.epoch_tokens) && self.schedule.postpone(delay)
                {
                    continue;
                }
            }
            if is_too_long && omitted.is_none() {
                let unset = Document { overflow: Overflow::Auto, ..document };
                self.differs_from_auto |= document.kept(&corpus.job) != unset.kept(&corpus.job);
                if len == whole {
                    self.long_examples.add(corpus, block, index);
                }
            }
            self.peeked = block.document_mark(index);
            let block = *draw.kept_as.get_or_insert_with(|| {
                self.blocks.push(promise.clone());
                self.origins.push(BlockOrigin { source, epoch: draw.epoch, pass: *pass });
                self.blocks.len() as u32 - 1
            });
            if draw.lead < AMPLE_LEAD {
                draw.read_ahead();
            }
            return Ok(Some(Document { block, ..document }));
        }
        Ok(None)
    }

    fn ends_window(&self) -> bool {
        self.schedule.clock() >= self.window_end
    }

    fn origins(&self) -> &[BlockOrigin] {
        &self.origins
    }

    fn transform(&self, documents: &[Document]) -> Result<WindowPieces> {
        pieces::transform(&self.plan.corpus, (&self.blocks, &self.origins), documents, self.waiter)
    }

    fn advance(&mut self, kept_tokens: u32) {
        let source = self.schedule.due();
        let draw = &mut self.draws[source];
        self.ledger.continued_documents +=
            u64::from(matches!(draw.owed(), Owed::Part { is_last: true, .. }));
        draw.step();
        draw.cursor.tokens += u64::from(kept_tokens);
        self.digest = scramble(self.digest ^ self.peeked).wrapping_add(kept_tokens.into());
        self.schedule.advance(kept_tokens.into());
        if draw.limits.are_reached(draw.cursor.pass, draw.cursor.tokens) {
            self.stop(source);
        }
    }
}

/// Whether `tokens` would take the due source well past its share. That is measured by its part of an
/// epoch, or after a replan by what it has given since, as nobody knows when the next will come.
fn is_long(tokens: u64, schedule: &Schedule, epoch_tokens: Option<u64>) -> bool {
    let source = schedule.due();
    let to_give =
        || epoch_tokens.map_or(schedule.given(source), |all| schedule.part_of(all, source));
    tokens > SHORT_DOCUMENT_TOKENS && tokens > to_give() / LEAD_DIVISOR
}

impl SourceDraw<'_> {
    /// The mark of a document of the current block.
    fn mark_at(&self, index: usize, waiter: &dyn Waiter) -> Result<u64> {
        let block = self.reader.current().ok_or_else(outside_the_data)?.block.wait(waiter)?;
        if index >= block.document_count() {
            self.reader.check(block)?;
            return Err(outside_the_data());
        }
        Ok(block.document_mark(index))
    }

    /// What is still to be delivered of the document at the cursor.
    fn owed(&self) -> Owed {
        self.backlog.get(self.cursor.backlog)
    }

    /// Moves past what is owed at the cursor, which may be one of several parts of a document.
    fn step(&mut self) {
        self.cursor.document += u64::from(!self.owed().goes_on());
        self.cursor.backlog = (self.cursor.backlog + 1).min(self.backlog.len());
    }

    /// Whether a whole pass has given no token.
    fn is_barren(&self) -> bool {
        let has_passed = |at: &QueuedBlock| at.pass > self.clear_pass;
        self.cursor.tokens == self.baseline_tokens
            && self.reader.current().map_or(self.cursor.tokens == 0, has_passed)
    }

    /// Whether a source that is barren has no record, or has those of its other split.
    fn has_no_documents(&self) -> bool {
        let Counts { documents, bad_records, held_out_records, .. } = self.passed;
        let is_divided = documents + bad_records == 0 && held_out_records > 0;
        self.cursor.tokens == 0 && (is_divided || self.passed == Counts::default())
    }

    /// Asks for the next blocks, further as more of the current one is used.
    fn read_ahead(&mut self) {
        self.reader.fill(0.0);
        let current = self.reader.current().and_then(|queued| queued.block.get());
        let documents = current.map_or(f64::INFINITY, |block| block.document_count().max(1) as f64);
        self.reader.fill((self.cursor.document as f64 / documents).min(1.0) + self.lead);
    }
}

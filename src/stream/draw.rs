//! Documents in source order: block by block within a source, and by the schedule among sources.

use std::collections::HashMap;
use std::sync::Arc;

use super::document::{Document, Documents, Origin};
use super::plan::Plan;
use super::replan::Owed;
use crate::blocks::{Block, End, Feed, Leftover, Queued, blocks_ahead};
use crate::error::{Error, Result, error};
use crate::job::Overflow;
use crate::ledger::{Counts, Ledger};
use crate::order::Schedule;
use crate::state::outside_the_data;
use crate::state::{SourceCursor, WindowStart};
use crate::sync::{Patience, Promise};

/// A source that is this many blocks ahead need not ask for more until it has finished one.
const AMPLE_LEAD: f64 = 4.0;

pub struct Draw<'a> {
    plan: &'a Plan,
    patience: Patience<'a>,
    taps: Vec<Tap<'a>>,
    schedule: Schedule<'a>,
    /// The stream's tokens at which the epoch and the window must end.
    epoch_end: u64,
    window_end: u64,
    /// The blocks that documents were taken from, and the counts of those left behind.
    blocks: Vec<Arc<Promise<Block>>>,
    ledger: Ledger,
    /// Beside each of those blocks.
    origins: Vec<Origin>,
    /// The empty blocks of sources that repeat, which their next passes would read again.
    empty: HashMap<*const Promise<Block>, Arc<Promise<Block>>>,
    /// The first record that was skipped, to explain a source that gives nothing.
    first_skipped: Option<(usize, Arc<Promise<Block>>)>,
}

/// One source's cursor and its read-ahead.
struct Tap<'a> {
    cursor: SourceCursor,
    first_pass: u64,
    /// What a replan has left the source to deliver, of the documents that had been drawn.
    backlog: &'a [Owed],
    /// A source whose tokens still stand at this after this pass gives none.
    outset_tokens: u64,
    clear_pass: u64,
    feed: Feed<'a>,
    /// The source's share of the read-ahead, in blocks. It is often a small fraction of one.
    lead: f64,
    /// The current block's index in `Draw::blocks`, once a document has been taken from it.
    kept_as: Option<u32>,
}

/// Each source's current block and those asked for after it, which the next window starts with.
pub type ReadAhead = Arc<[Leftover]>;

/// What a finished draw leaves to its window.
pub struct Drawn {
    pub blocks: Vec<Arc<Promise<Block>>>,
    pub read_ahead: ReadAhead,
    pub cursors: Vec<SourceCursor>,
    pub ledger: Ledger,
}

impl<'a> Draw<'a> {
    pub fn new(
        plan: &'a Plan,
        start: &WindowStart,
        asked_for: &ReadAhead,
        patience: Patience<'a>,
    ) -> Result<Self> {
        plan.corpus.check_decoders_fit()?;
        let (outset, epoch_tokens) = plan.replan.outset(&plan.corpus.job, start);
        let epoch_end = plan
            .corpus
            .job
            .epoch_tokens
            .map_or(u64::MAX, |all| outset.clock + all.saturating_sub(epoch_tokens));
        let replanned =
            (start.follows_replan() && plan.corpus.job.is_mixture()).then_some(outset.clock);
        let tokens = start.sources.iter().map(|cursor| cursor.tokens).collect();
        let schedule = Schedule::new(&plan.phases, outset, tokens);
        // Sources start again when they end, unless that is what ends the epoch.
        let cycles = plan.corpus.job.is_mixture() || plan.corpus.job.epoch_tokens.is_some();
        let tap = |(source, &cursor): (usize, &SourceCursor)| {
            let order = plan.replan.shuffle(&plan.corpus.job, source, start);
            let end = if cycles { End::Never } else { End::Pass };
            let mut feed = Feed::new(&plan.corpus, source, order, cursor.block, end)?;
            // A new epoch starts elsewhere, and needs none of the last one's decoders.
            if let Some(leftover) = asked_for.get(source).filter(|_| start.index > 0) {
                feed.take_over(leftover);
            }
            let lead = blocks_ahead(&plan.corpus, source) * schedule.share(source);
            let bookmark = Some(&plan.replan.bookmarks[source]).filter(|_| start.follows_replan());
            let mut tap = Tap {
                cursor,
                first_pass: cursor.pass,
                backlog: bookmark.map_or(&[], |it| &it.backlog.0),
                outset_tokens: bookmark.map_or(0, |it| it.cursor.tokens),
                clear_pass: bookmark.map_or(0, |it| it.clear_pass),
                feed,
                lead,
                kept_as: None,
            };
            tap.read_ahead();
            let found = tap.feed.current().map(|queued| (queued.pass, queued.waypoint));
            let is_astray = cursor.document > 0 && found != Some((cursor.pass, cursor.block));
            if is_astray || cursor.backlog > tap.backlog.len() as u64 {
                return Err(outside_the_data());
            }
            Ok(tap)
        };
        Ok(Self {
            plan,
            patience,
            taps: start.sources.iter().enumerate().map(tap).collect::<Result<_>>()?,
            epoch_end,
            window_end: plan.phases.window_end(schedule.clock(), replanned),
            schedule,
            blocks: Vec::new(),
            ledger: Ledger::default(),
            origins: Vec::new(),
            empty: HashMap::new(),
            first_skipped: None,
        })
    }

    /// The source that the next document comes from.
    pub fn due(&self) -> usize {
        self.schedule.due()
    }

    pub fn cursor(&self, source: usize) -> SourceCursor {
        self.taps[source].cursor
    }

    pub fn finish(self) -> Drawn {
        let cursors = self.taps.iter().map(|tap| tap.cursor).collect();
        let read_ahead = self.taps.into_iter().map(|tap| tap.feed.into_leftover()).collect();
        Drawn { blocks: self.blocks, read_ahead, cursors, ledger: self.ledger }
    }

    fn leave_block(&mut self, source: usize) -> Result<()> {
        let tap = &mut self.taps[source];
        let promise = tap.feed.pop().expect("the cursor has a block");
        let block = promise.get().expect("it was waited for");
        tap.feed.check(block)?;
        if block.first_bad.is_some() {
            self.first_skipped.get_or_insert((source, promise.clone()));
        }
        if tap.cursor.document > block.document_count() as u64 {
            return Err(outside_the_data());
        }
        self.ledger += block.ledger;
        tap.cursor.document = 0;
        // Work that never has to wait must still stop when its reader has gone.
        if tap.kept_as.take().is_none() {
            if tap.cursor.pass > tap.first_pass + 1 {
                self.empty.insert(Arc::as_ptr(&promise), promise.clone());
            }
            self.patience.check()?;
        }
        tap.read_ahead();
        Ok(())
    }

    /// Without this error, an endless stream would search its files for ever.
    fn nothing_in(&self, source: usize) -> Error {
        let files = &self.plan.corpus.sources[source];
        let skipped = self.first_skipped.as_ref().filter(|skipped| skipped.0 == source);
        let example = skipped.and_then(|(_, promise)| promise.get()?.first_bad.as_ref());
        let cause = match example.map(|bad| files.error_of(bad)) {
            Some(bad) => format!("every record is bad, empty or dropped; for instance {bad}"),
            None if let Some(cause) = Counts::of_records(&self.ledger).left_out_cause() => cause,
            None if self.plan.corpus.has_examples => {
                "every example is dropped: none has an assistant's turn or a completion that fits \
                 in seq_len"
                    .to_owned()
            }
            None if self.plan.corpus.job.overflow == Overflow::Drop => {
                "every document is empty, or longer than seq_len and dropped".to_owned()
            }
            None => "it has no records, or only empty ones".to_owned(),
        };
        error!(Data, "{} gives no tokens: {cause}", files.name())
    }
}

impl Documents for Draw<'_> {
    fn peek(&mut self) -> Result<Option<Document>> {
        if self.schedule.clock() >= self.epoch_end {
            return Ok(None);
        }
        let source = self.schedule.due();
        loop {
            let tap = &mut self.taps[source];
            if tap.kept_as.is_none() {
                if tap.is_barren() {
                    return Err(self.nothing_in(source));
                }
                tap.feed.wait(self.patience)?;
            }
            let Some(Queued { pass, waypoint, block: promise, .. }) = tap.feed.current() else {
                return Ok(None);
            };
            (tap.cursor.pass, tap.cursor.block) = (*pass, *waypoint);
            let block = promise.get().expect("it was waited for");
            let index = tap.cursor.document as usize;
            if index >= block.document_count() {
                self.leave_block(source)?;
                continue;
            }
            let whole = block.document_len(index);
            let (start, len, first_target) = match tap.owed() {
                Owed::Whole => (
                    0,
                    whole,
                    self.plan.corpus.has_examples.then(|| block.first_target(index)).flatten(),
                ),
                Owed::Nothing => {
                    tap.step();
                    continue;
                }
                Owed::Part { start, end, .. } => match end.unwrap_or(whole) {
                    end if start < end && end <= whole => (start, end - start, None),
                    _ => return Err(outside_the_data()),
                },
            };
            let block = *tap.kept_as.get_or_insert_with(|| {
                self.blocks.push(promise.clone());
                self.origins.push(Origin { source, pass: *pass });
                self.blocks.len() as u32 - 1
            });
            if tap.lead < AMPLE_LEAD {
                tap.read_ahead();
            }
            return Ok(Some(Document { block, index: index as u32, start, len, first_target }));
        }
    }

    fn ends_window(&self) -> bool {
        self.schedule.clock() >= self.window_end
    }

    fn origins(&self) -> &[Origin] {
        &self.origins
    }

    fn advance(&mut self, kept_tokens: u32) {
        let tap = &mut self.taps[self.schedule.due()];
        self.ledger.continued_documents +=
            u64::from(matches!(tap.owed(), Owed::Part { is_last: true, .. }));
        tap.step();
        tap.cursor.tokens += u64::from(kept_tokens);
        self.schedule.advance(kept_tokens.into());
    }
}

impl Tap<'_> {
    /// What is still to be delivered of the document at the cursor.
    fn owed(&self) -> Owed {
        self.backlog.get(self.cursor.backlog as usize).copied().unwrap_or(Owed::Whole)
    }

    /// Moves past what is owed at the cursor, which may be one of several parts of a document.
    fn step(&mut self) {
        self.cursor.document += u64::from(!self.owed().goes_on());
        self.cursor.backlog = (self.cursor.backlog + 1).min(self.backlog.len() as u64);
    }

    /// Whether a whole pass has given no token.
    fn is_barren(&self) -> bool {
        let has_passed = |at: &Queued| at.pass > self.clear_pass;
        self.cursor.tokens == self.outset_tokens
            && self.feed.current().map_or(self.cursor.tokens == 0, has_passed)
    }

    /// Asks for the next blocks, further as more of the current one is used.
    fn read_ahead(&mut self) {
        self.feed.fill(0.0);
        let current = self.feed.current().and_then(|queued| queued.block.get());
        let documents = current.map_or(f64::INFINITY, |block| block.document_count().max(1) as f64);
        self.feed.fill((self.cursor.document as f64 / documents).min(1.0) + self.lead);
    }
}

//! One reader's batches: steps of rows, dealt to its rank and made compact.

use std::sync::Arc;

use super::cursor::{Cursor, RowRun, tokens_in};
use super::{Patience, Stream};
use crate::batch::{CompactBatch, Header, Ledger, Note};
use crate::error::{Result, fail};
use crate::job::{ReaderSettings, Tail};
use crate::order::{Position, WindowStart};
use crate::pack::{Deal, attention_cost};
use crate::source::Locator;

pub struct Batches {
    stream: Arc<Stream>,
    reader: ReaderSettings,
    cursor: Cursor,
    /// Where the next batch comes from. The cursor is already at the end of that step.
    position: Position,
    /// The step of the last batch.
    step: Option<Step>,
    compact: CompactBatch,
}

/// A step's rows, and which of them are this reader's.
struct Step {
    rows: RowRun,
    /// Indices into `rows`, batch after batch. Those past its end are filler.
    mine: Vec<usize>,
    micro_steps: u32,
    targets: u64,
}

/// The contents of one slot.
pub struct Delivery<'a> {
    pub header: Header,
    pub note: Option<Note>,
    /// `None` marks the end of an epoch.
    pub batch: Option<&'a CompactBatch>,
}

impl Batches {
    /// Starts to build the first window at once.
    pub fn new(stream: Arc<Stream>, reader: ReaderSettings, position: Position) -> Result<Self> {
        reader.check_against(stream.job.seq_len)?;
        if !position.is_plausible(stream.sources.len(), reader.max_micro_steps()) {
            return Err(super::draw::outside_the_data());
        }
        let cursor = Cursor::new(stream.clone(), position.window.clone(), position.row);
        Ok(Self { stream, reader, cursor, position, step: None, compact: CompactBatch::default() })
    }

    pub fn next(&mut self, patience: Patience) -> Result<Delivery<'_>> {
        let begun = self.step.take().filter(|_| self.position.micro_step > 0);
        let is_new = begun.is_none();
        let step = if is_new { self.next_step(patience)? } else { begun };
        let is_batch = step.is_some();
        let mut header = match &step {
            Some(step) => self.fill(step)?,
            None => {
                Header { ends_epoch: 1, epoch: self.position.window.epoch, ..Header::default() }
            }
        };
        let dealt = step.as_ref().filter(|_| is_new).map_or(0, |step| step.rows.tokens);
        // A step that is resumed in the middle was counted where it began.
        header.delivered_tokens = if header.micro_step == 0 { dealt } else { 0 };
        header.passed_tokens =
            std::mem::take(&mut self.cursor.passed_tokens) + dealt - header.delivered_tokens;
        header.buffered_tokens = self.cursor.buffered_tokens;
        self.step = step;

        let mut moved_window = false;
        if is_batch && header.ends_step == 0 {
            self.position.micro_step += 1;
        } else {
            moved_window = self.position.window != self.cursor.start;
            self.position.window.clone_from(&self.cursor.start);
            self.position.row = self.cursor.row;
            self.position.step = if is_batch { self.position.step + 1 } else { 0 };
            self.position.micro_step = 0;
        }
        header.next_row = self.position.row;
        header.next_step = self.position.step;
        header.next_micro_step = self.position.micro_step;

        let ledger = std::mem::take(&mut self.cursor.ledger);
        let note = (moved_window || ledger != Ledger::default()).then(|| Note {
            window: self.position.window.clone(),
            ledger,
            sources: self.cursor.sources.clone(),
        });
        Ok(Delivery { header, note, batch: is_batch.then_some(&self.compact) })
    }

    /// The source and the record of each segment of the last batch.
    pub fn origins(&self) -> impl Iterator<Item = (usize, Locator)> {
        self.step.iter().flat_map(|step| {
            let batch = (self.position.micro_step + step.micro_steps - 1) % step.micro_steps;
            let size = self.reader.micro_batch_size as usize;
            let rows = step.mine[batch as usize * size..][..size].iter();
            rows.filter_map(|&row| step.rows.locate(row))
                .flat_map(|(window, row)| window.origins(row))
        })
    }

    /// The next step, or `None` with the cursor moved to the next epoch.
    fn next_step(&mut self, patience: Patience) -> Result<Option<Step>> {
        let reader = &self.reader;
        let rows = self.cursor.take(reader.step_size, patience)?;
        if !is_step(&rows, reader) {
            self.cursor.ledger.tail_rows += rows.len() as u64;
            self.cursor.ledger.tail_tokens += rows.tokens;
            self.cursor.next_epoch(patience)?;
            return Ok(None);
        }
        let micro_steps = reader.micro_steps(rows.len() as u32);
        if self.position.micro_step >= micro_steps {
            return Err(super::draw::outside_the_data());
        }
        let deal = Deal {
            world_size: reader.world_size as usize,
            micro_steps: micro_steps as usize,
            micro_batch_size: reader.micro_batch_size as usize,
        };
        let mine = if reader.balance && reader.world_size > 1 {
            deal.balanced(
                reader.rank as usize,
                &rows.iter().map(attention_cost).collect::<Vec<_>>(),
            )
        } else {
            deal.in_order(reader.rank as usize)
        };
        let located = (0..rows.len()).filter_map(|row| rows.locate(row));
        let targets = located.map(|(window, row)| window.count_targets(row)).sum();
        Ok(Some(Step { rows, mine, micro_steps, targets }))
    }

    /// Builds the compact batch at the current position.
    fn fill(&mut self, step: &Step) -> Result<Header> {
        let (reader, batch) = (&self.reader, &mut self.compact);
        let micro_step = self.position.micro_step;
        let size = reader.micro_batch_size as usize;
        let rows = &step.mine[micro_step as usize * size..][..size];
        let width = reader.alignment.map_or(self.stream.job.seq_len, |alignment| {
            let longest = rows.iter().map(|&row| tokens_in(step.rows.segments(row))).max();
            longest.unwrap_or(0).max(1).next_multiple_of(alignment)
        });
        batch.begin(width, self.stream.tokenizer.pad_id());
        let mut files = Vec::new();
        for &row in rows {
            match step.rows.locate(row) {
                Some((window, row)) => window.copy_row(row, batch, &mut files)?,
                None => batch.end_row(),
            }
        }
        files.dedup_by_key(|&mut (source, file)| (std::ptr::from_ref(source), file));
        files.into_iter().try_for_each(|(source, file)| source.check_stored(file))?;
        batch.finish(reader.cp_rank, reader.cp_size);
        Ok(Header {
            shape: batch.shape(),
            epoch: step.rows.epoch,
            step: self.position.step,
            step_targets: step.targets,
            micro_step,
            ends_step: u32::from(micro_step + 1 == step.micro_steps),
            max_seqlen: batch.max_seqlen(),
            num_rows: rows.iter().filter(|&&row| row < step.rows.len()).count() as u32,
            num_tokens: batch.num_tokens(),
            num_targets: batch.num_targets(),
            ..Header::default()
        })
    }
}

/// The steps in an epoch and one rank's batches in them, found by packing all of it.
pub fn count_steps(
    stream: Arc<Stream>,
    reader: &ReaderSettings,
    epoch: u64,
    patience: Patience,
) -> Result<[u64; 2]> {
    if stream.job.repeat {
        fail!(Settings, "a stream with repeat has no end, so its steps cannot be counted");
    }
    let start = WindowStart::of_epoch(epoch, stream.sources.len());
    let (mut cursor, mut steps, mut batches) = (Cursor::new(stream, start, 0), 0, 0);
    loop {
        let rows = cursor.take(reader.step_size, patience)?;
        if !is_step(&rows, reader) {
            return Ok([steps, batches]);
        }
        steps += 1;
        batches += u64::from(reader.micro_steps(rows.len() as u32));
    }
}

/// Whether the rows are delivered. If not, their epoch is over.
fn is_step(rows: &RowRun, reader: &ReaderSettings) -> bool {
    rows.len() > 0 && !(rows.is_short && reader.tail == Tail::Drop)
}

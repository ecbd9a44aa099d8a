//! Steps of rows, dealt to one reader's rank a batch at a time.

use std::ops::Range;
use std::sync::Arc;

use super::cursor::{Cursor, RowRun};
use super::steps::{batches_in, check_position, is_step, size_at};
use super::window::Window;
use super::windows::{PromisedWindow, Stream};
use crate::batch::{Field, Header, Note};
use crate::error::{Result, fail};
use crate::format::Lookup;
use crate::job::{ReaderSettings, StepSize};
use crate::ledger::Ledger;
use crate::pack::{Deal, attention_cost};
use crate::state::{Position, outside_the_data};
use crate::sync::Waiter;

pub struct Dealer {
    reader: ReaderSettings,
    cursor: Cursor,
    /// Where the next batch comes from. The cursor is already at the end of that step.
    position: Position,
    /// The step of the last batch.
    step: Option<DealtStep>,
    /// The digest of the cursor's position.
    next_digest: Option<u64>,
}

/// A step's rows, and which of them are this reader's.
struct DealtStep {
    rows: RowRun,
    /// Indices into `rows`, batch after batch. Those past its end are filler.
    mine: Vec<usize>,
    micro_steps: u32,
    targets: u64,
    pairs: u64,
    has_margin: bool,
    /// The sum of their weights, if any may be other than 1.
    weight: Option<f64>,
}

/// A window, and the number of one of its rows.
pub type WindowRow = (Arc<Window>, usize);

/// A batch whose rows are chosen and not yet read, or the end of an epoch.
pub struct Dealt {
    /// Its shape and its counts of tokens are filled in later.
    pub header: Header,
    pub note: Option<Note>,
    /// `None` is filler.
    pub rows: Vec<Option<WindowRow>>,
}

/// For each of some ranks, its indices into a step's rows, batch after batch.
pub fn deal(
    rows: &RowRun,
    reader: &ReaderSettings,
    micro_steps: u32,
    ranks: Range<u32>,
) -> Vec<Vec<usize>> {
    let ranks = ranks.start as usize..ranks.end as usize;
    let deal = Deal {
        world_size: reader.world_size as usize,
        micro_steps: micro_steps as usize,
        micro_batch_size: reader.micro_batch_size as usize,
    };
    match reader.balance && reader.world_size > 1 {
        true => deal.balanced_for(ranks, &Vec::from_iter(rows.iter().map(attention_cost))),
        false => ranks.map(|rank| deal.in_order(rank)).collect(),
    }
}

impl Dealer {
    /// `window` is the position's, if it is being built already.
    pub fn new(
        stream: Arc<Stream>,
        reader: ReaderSettings,
        position: Position,
        window: Option<PromisedWindow>,
    ) -> Result<Self> {
        check_position(&stream, &reader, &position)?;
        let mut cursor = Cursor::new(stream, position.window.clone(), position.row);
        cursor.current = window;
        Ok(Self { reader, cursor, position, step: None, next_digest: None })
    }

    pub fn next(&mut self, waiter: &dyn Waiter) -> Result<Dealt> {
        let begun = self.step.take().filter(|_| self.position.micro_step > 0);
        let is_new = begun.is_none();
        let step = if is_new { self.next_step(waiter)? } else { begun };
        let is_batch = step.is_some();
        let (mut header, rows) = match &step {
            Some(step) => self.batch_of(step),
            None => {
                let epoch = self.position.window.epoch;
                (Header { ends_epoch: 1, epoch, ..Header::default() }, Vec::new())
            }
        };
        let dealt = step.as_ref().filter(|_| is_new).map_or(0, |step| step.rows.tokens);
        // A step that is resumed in the middle was counted where it began.
        header.delivered_tokens = if header.micro_step == 0 { dealt } else { 0 };
        header.passed_tokens =
            std::mem::take(&mut self.cursor.passed_tokens) + dealt - header.delivered_tokens;
        header.buffered_tokens = self.cursor.buffered_tokens;
        let digest = self.next_digest;
        self.step = step;

        let mut moved_window = false;
        if is_batch && header.ends_step == 0 {
            self.position.micro_step += 1;
        } else {
            moved_window =
                self.position.window != self.cursor.start || self.position.digest != digest;
            self.position.digest = digest;
            self.position.window.clone_from(&self.cursor.start);
            self.position.row = self.cursor.row;
            self.position.step += u64::from(is_batch);
            self.position.micro_step = 0;
        }
        header.next_row = self.position.row;
        header.next_step = self.position.step;
        header.next_micro_step = self.position.micro_step;

        let ledger = std::mem::take(&mut self.cursor.ledger);
        let note = (moved_window || ledger != Ledger::default()).then(|| Note {
            window: self.position.window.clone(),
            digest: self.position.digest,
            ledger,
            sources: self.cursor.sources.clone(),
        });
        Ok(Dealt { header, note, rows })
    }

    pub fn keep_windows_for(&mut self, steps: u64) {
        self.cursor.kept_steps = steps;
    }

    /// Whether `next` would give a batch without waiting for a window.
    pub fn is_ready(&self) -> bool {
        let has_begun = self.step.is_some() && self.position.micro_step > 0;
        has_begun || self.cursor.has_more_than(self.step_size())
    }

    fn step_size(&self) -> StepSize {
        size_at(&self.cursor.stream, &self.reader, &self.position)
    }

    /// The next step, or `None` with the cursor moved to the next epoch, if there is one.
    fn next_step(&mut self, waiter: &dyn Waiter) -> Result<Option<DealtStep>> {
        let (reader, size) = (&self.reader, self.step_size());
        let rows = self.cursor.take(size, waiter)?;
        if !is_step(&rows, reader) {
            self.cursor.ledger.tail_rows += rows.len() as u64;
            self.cursor.ledger.tail_tokens += rows.tokens;
            if self.cursor.next_epoch(waiter)? {
                self.position.step = 0;
            }
            self.next_digest = self.cursor.digest(waiter)?;
            return Ok(None);
        }
        let micro_steps = batches_in(&rows, size, reader);
        if self.position.micro_step >= micro_steps {
            return Err(outside_the_data());
        }
        let mine = deal(&rows, reader, micro_steps, reader.rank..reader.rank + 1).swap_remove(0);
        let located = || (0..rows.len()).filter_map(|row| rows.locate(row));
        let has_margin = located().any(|(window, row)| window.has_margin(row));
        let targets = located().map(|(window, row)| window.count_targets(row)).sum();
        let weight = self.weigh(&rows)?;
        let has_pairs = self.reader.form.of_job.has_pairs;
        let pairs = if has_pairs { rows.iter().map(|row| row.len() as u64).sum() } else { 0 };
        self.next_digest = self.cursor.digest(waiter)?;
        Ok(Some(DealtStep { rows, mine, micro_steps, targets, pairs, has_margin, weight }))
    }

    /// Only the data shows that turns have weights, so every rank without `loss_mask` fails here.
    fn weigh(&self, rows: &RowRun) -> Result<Option<f64>> {
        let corpus = &self.cursor.stream.corpus;
        let located = || (0..rows.len()).filter_map(|row| rows.locate(row));
        if !self.reader.form.of_job.is_weighted {
            let turn = located().find_map(|(window, row)| window.find_weighted_turn(row));
            let Some((block, index)) = turn else { return Ok(None) };
            if !self.reader.form.has(Field::LossMask) {
                fail!(
                    Data,
                    "{}: an answer has a weight, which only \"loss_mask\" can hold: add that to \
                     fields, or set loss_weight=1, which does. Or, to train on it in full, add a key \
                     such as \"weight\" to ignore_fields",
                    corpus.sources[block.source].describe(block.locator(index), Lookup::IfNear)
                );
            }
        }
        let weigh = |(window, row): (&Arc<Window>, usize)| {
            window.weigh_targets(row).unwrap_or_else(|| window.count_targets(row) as f64)
        };
        Ok(Some(located().map(weigh).sum()))
    }

    /// The header and the rows of the batch at the current position.
    fn batch_of(&self, step: &DealtStep) -> (Header, Vec<Option<WindowRow>>) {
        let (micro_step, size) = (self.position.micro_step, self.reader.micro_batch_size as usize);
        let rows = step.mine[micro_step as usize * size..][..size].iter();
        let owned = |(window, row): (&Arc<Window>, usize)| (window.clone(), row);
        let rows: Vec<_> = rows.map(|&row| step.rows.locate(row).map(owned)).collect();
        let header = Header {
            epoch: step.rows.epoch,
            step: self.position.step,
            step_targets: step.targets,
            step_pairs: step.pairs,
            has_margin: step.has_margin.into(),
            step_weight: step.weight.unwrap_or(step.targets as f64),
            is_weighted: step.weight.is_some().into(),
            micro_step,
            ends_step: u32::from(micro_step + 1 == step.micro_steps),
            num_rows: rows.iter().flatten().count() as u32,
            ..Header::default()
        };
        (header, rows)
    }
}

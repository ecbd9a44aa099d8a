//! A reader's steps, where their rows are not dealt: how large they are, how many, and what follows.

use std::sync::Arc;

use super::cursor::{Cursor, RowRun};
use super::windows::{PromisedWindow, Stream};
use crate::error::{Result, fail};
use crate::job::{ReaderSettings, StepSize, StepSizes, Tail};
use crate::state::{EpochLength, Position, outside_the_data};
use crate::sync::Waiter;

/// Fails unless the reader can read the stream from there.
pub fn check_position(stream: &Stream, reader: &ReaderSettings, at: &Position) -> Result<()> {
    reader.check_against(stream.corpus.job.seq_len)?;
    stream.corpus.check_windows_fit()?;
    match at.is_plausible(stream.corpus.sources.len(), reader.max_micro_steps()) {
        true => Ok(()),
        false => Err(outside_the_data()),
    }
}

pub fn size_at(stream: &Stream, reader: &ReaderSettings, position: &Position) -> StepSize {
    reader.step_sizes.at(position.ramp_step(stream.corpus.job.repeat))
}

/// Whether the rows are delivered. If not, their epoch is over.
pub fn is_step(rows: &RowRun, reader: &ReaderSettings) -> bool {
    rows.len() > 0 && !(rows.is_short && reader.tail == Tail::Drop)
}

/// The batches that one rank gets in a step that was taken with this `size`.
pub fn batches_in(rows: &RowRun, size: StepSize, reader: &ReaderSettings) -> u32 {
    reader.batches_of(match size {
        StepSize::Rows(with_filler) => with_filler.into(),
        StepSize::Tokens(_) => rows.len() as u64,
    }) as u32
}

/// The steps in an epoch and one rank's batches in them, found by packing all of it. If it
/// `follows_replan`, the steps before the replan count as if they had this reader's sizes.
pub fn count_steps(
    stream: Arc<Stream>,
    reader: &ReaderSettings,
    epoch: u64,
    follows_replan: bool,
    waiter: &dyn Waiter,
) -> Result<EpochLength> {
    let job = &stream.corpus.job;
    if job.is_endless() {
        fail!(Settings, "a stream with repeat has no end, so its steps cannot be counted");
    }
    let mut at = match follows_replan {
        true => stream.plan.replan.position(),
        false => Position::of_epoch(epoch, stream.corpus.sources.len()),
    };
    let (first, ramp) =
        (Position { step: 0, ..at.clone() }, reader.step_sizes.in_full_rows(job.seq_len));
    // Filler completes each step of tokens, where a step of rows needs none.
    let mut batches = match reader.step_sizes {
        StepSizes::Rows(_) => reader.batches_of(first.after_steps(at.step, &ramp, job.repeat).row),
        StepSizes::Tokens(_) => at.step.saturating_mul(reader.batches_of(ramp.at(0).into())),
    };
    let mut cursor = Cursor::new(stream.clone(), first.window, 0);
    loop {
        let size = size_at(&stream, reader, &at);
        let rows = cursor.take(size, waiter)?;
        if !is_step(&rows, reader) {
            return Ok(EpochLength { steps: at.step, batches });
        }
        at.step += 1;
        batches = batches.saturating_add(batches_in(&rows, size, reader).into());
    }
}

/// The start of the step that is `steps` after that of `from`, and its window if that was built.
/// Steps of tokens have no fixed number of rows, so they are packed, up to their epoch's end at most.
pub fn skip_steps(
    stream: &Arc<Stream>,
    reader: &ReaderSettings,
    from: Position,
    steps: u64,
    waiter: &dyn Waiter,
) -> Result<(Position, Option<PromisedWindow>)> {
    check_position(stream, reader, &from)?;
    let size = match &reader.step_sizes {
        StepSizes::Rows(ramp) => {
            return Ok((from.after_steps(steps, ramp, stream.corpus.job.repeat), None));
        }
        &StepSizes::Tokens(tokens) => StepSize::Tokens(tokens),
    };
    let mut cursor = Cursor::new(stream.clone(), from.window.clone(), from.row);
    let (mut to, mut window) = (Position { micro_step: 0, ..from }, None);
    for _ in 0..steps {
        if !is_step(&cursor.take(size, waiter)?, reader) {
            break;
        }
        to.window.clone_from(&cursor.start);
        (to.row, to.step, to.digest) = (cursor.row, to.step + 1, cursor.digest(waiter)?);
        window.clone_from(&cursor.current);
    }
    Ok((to, window))
}

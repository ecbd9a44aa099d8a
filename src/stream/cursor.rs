//! One reader's walk over the stream's rows, from window to window.

use std::collections::VecDeque;
use std::sync::Arc;

use super::window::Window;
use super::windows::{PromisedWindow, Stream};
use crate::error::Result;
use crate::job::StepSize;
use crate::ledger::Ledger;
use crate::pack::Segment;
use crate::state::{SourceCursor, WindowStart};
use crate::sync::Waiter;

/// A cursor holds the window that it is in, and has the next one built meanwhile.
pub struct Cursor {
    pub stream: Arc<Stream>,
    pub start: WindowStart,
    /// Rows from `start`. It may point past the window, which is then walked over.
    pub row: u64,
    /// It is `None` until rows are asked for, so that no window is built for a position never read.
    pub current: Option<PromisedWindow>,
    /// It is set once `current` has been entered. At the stream's end the two are the same.
    ahead: Option<PromisedWindow>,
    /// The number of steps for which a window is kept after it has been left, for ranks that are
    /// behind.
    pub kept_steps: u64,
    /// The windows that are kept, each with the value of `steps` at which it is let go.
    behind: VecDeque<(u64, PromisedWindow)>,
    steps: u64,
    /// The counts of the windows entered, and the tokens in those of their rows that lay before the
    /// cursor, until someone takes them.
    pub ledger: Ledger,
    pub passed_tokens: u64,
    /// The tokens in the current window's remaining rows.
    pub buffered_tokens: u64,
    /// Each source's cursor at the end of the last window that was entered.
    pub sources: Vec<SourceCursor>,
}

/// Consecutive rows, which keep their windows alive.
#[derive(Default)]
pub struct RowRun {
    windows: Vec<Arc<Window>>,
    /// An index into `windows`, and a row of that window.
    rows: Vec<(u32, usize)>,
    pub tokens: u64,
    /// The epoch of the first row.
    pub epoch: u64,
    /// Whether the epoch ended before the run had the size that was asked for.
    pub is_short: bool,
}

/// A row's tokens, without padding.
pub fn tokens_in(row: &[Segment]) -> u32 {
    row.iter().map(|segment| segment.len).sum()
}

impl RowRun {
    pub fn len(&self) -> usize {
        self.rows.len()
    }

    /// A row's window and its number there, or `None` past the run's end.
    pub fn locate(&self, index: usize) -> Option<(&Arc<Window>, usize)> {
        self.rows.get(index).map(|&(window, row)| (&self.windows[window as usize], row))
    }

    pub fn segments(&self, index: usize) -> &[Segment] {
        self.locate(index).map_or(&[], |(window, row)| window.rows.row(row))
    }

    pub fn iter(&self) -> impl Iterator<Item = &[Segment]> {
        (0..self.len()).map(|index| self.segments(index))
    }
}

impl Cursor {
    pub fn new(stream: Arc<Stream>, start: WindowStart, row: u64) -> Self {
        Self {
            current: None,
            ahead: None,
            kept_steps: 0,
            behind: VecDeque::new(),
            steps: 0,
            ledger: Ledger::default(),
            passed_tokens: 0,
            buffered_tokens: 0,
            sources: start.sources.clone(),
            stream,
            start,
            row,
        }
    }

    /// The next step's rows, or fewer at an epoch's end.
    pub fn take(&mut self, size: StepSize, waiter: &dyn Waiter) -> Result<RowRun> {
        self.steps += 1;
        while self.behind.pop_front_if(|(until, _)| *until <= self.steps).is_some() {}
        let mut run = RowRun::default();
        let (StepSize::Rows(mut missing) | StepSize::Tokens(mut missing)) = size;
        while missing > 0 {
            let window = self.enter(waiter)?;
            let len = window.rows.len() as u64;
            if self.row < len {
                if run.len() == 0 {
                    run.epoch = self.start.epoch;
                }
                run.windows.push(window.clone());
            }
            while missing > 0 && self.row < len {
                let row = self.row as usize;
                let tokens = tokens_in(window.rows.row(row));
                run.tokens += u64::from(tokens);
                self.buffered_tokens -= u64::from(tokens);
                missing = missing.saturating_sub(match size {
                    StepSize::Rows(_) => 1,
                    StepSize::Tokens(_) => tokens,
                });
                run.rows.push((run.windows.len() as u32 - 1, row));
                self.row += 1;
            }
            if self.row >= len {
                if window.next.epoch != self.start.epoch && !self.stream.corpus.job.joins_epochs() {
                    break;
                }
                self.move_on(&window, self.row - len);
                waiter.check()?;
            }
        }
        Ok(RowRun { is_short: missing > 0, ..run })
    }

    /// Whether the next step would end inside the current window.
    pub fn has_more_than(&self, size: StepSize) -> bool {
        let Some(Ok(window)) =
            self.ahead.as_ref().and(self.current.as_deref()).and_then(|it| it.get())
        else {
            return false;
        };
        match size {
            StepSize::Rows(rows) => self.row + u64::from(rows) < window.rows.len() as u64,
            StepSize::Tokens(tokens) => {
                self.buffered_tokens > u64::from(tokens) + u64::from(self.stream.corpus.job.seq_len)
            }
        }
    }

    /// Goes to the next epoch's start, after `take` has come up short. At the stream's end it stays,
    /// and returns false.
    pub fn next_epoch(&mut self, waiter: &dyn Waiter) -> Result<bool> {
        let window = self.enter(waiter)?;
        if window.ends_stream {
            self.row = window.rows.len() as u64;
        } else {
            self.move_on(&window, 0);
        }
        Ok(!window.ends_stream)
    }

    /// The digest that a position has at the cursor. At a window's very start that means a wait for it.
    pub fn digest(&mut self, waiter: &dyn Waiter) -> Result<Option<u64>> {
        if self.start.index == 0 && self.row == 0 {
            return Ok(None);
        }
        Ok(self.built(waiter)?.as_ref().ok().map(|window| window.digest))
    }

    fn built(&mut self, waiter: &dyn Waiter) -> Result<&Result<Arc<Window>>> {
        self.current.get_or_insert_with(|| self.stream.window(&self.start)).wait(waiter)
    }

    fn enter(&mut self, waiter: &dyn Waiter) -> Result<Arc<Window>> {
        let window = self.built(waiter)?.clone()?;
        if self.ahead.is_none() {
            self.ahead = match window.ends_stream {
                true => self.current.clone(),
                false => Some(self.stream.window_after(&window)),
            };
            self.sources.clone_from(&window.sources);
            self.ledger += window.ledger;
            // A document that two windows share is counted in the second, and begins in the first.
            self.ledger.tokens += u64::from(window.next.carried);
            self.ledger.tokens -= u64::from(self.start.carried);
            for row in 0..window.rows.len() {
                let is_passed = (row as u64) < self.row;
                let sum =
                    if is_passed { &mut self.passed_tokens } else { &mut self.buffered_tokens };
                *sum += u64::from(tokens_in(window.rows.row(row)));
            }
        }
        Ok(window)
    }

    fn move_on(&mut self, window: &Window, row: u64) {
        let next = self.ahead.take().expect("entering a window asks for the next");
        let left = self.current.replace(next);
        // The windows that a resume or a skip walks over are no rank's next.
        if self.kept_steps > 0 && row == 0 {
            self.behind.extend(left.map(|left| (self.steps + self.kept_steps, left)));
        }
        self.start.clone_from(&window.next);
        self.row = row;
    }
}

//! Positions in a stream. They are small, and reaching one costs one window however far in it is.

use serde::{Deserialize, Serialize};

use crate::error::{Error, error};
use crate::job::Ramp;

/// How far one source has been read in this epoch.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(from = "[u64; 5]", into = "[u64; 5]")]
pub struct SourceCursor {
    /// Whole passes over the source. Only mixtures and `epoch_tokens` make more than one an epoch.
    pub pass: u64,
    /// The block's number in this pass. For plain lines, that is its index in the pass's order.
    pub block: u64,
    /// The next document in that block.
    pub document: u64,
    /// The tokens that the source has given, less those cut or dropped.
    pub tokens: u64,
    /// How far the source is through the backlog that a replan has left it.
    pub backlog: u64,
}

impl From<[u64; 5]> for SourceCursor {
    fn from([pass, block, document, tokens, backlog]: [u64; 5]) -> Self {
        Self { pass, block, document, tokens, backlog }
    }
}

impl From<SourceCursor> for [u64; 5] {
    fn from(SourceCursor { pass, block, document, tokens, backlog }: SourceCursor) -> Self {
        [pass, block, document, tokens, backlog]
    }
}

/// All that is needed to build a window.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct WindowStart {
    pub epoch: u64,
    /// The window's number in its epoch, which seeds its shuffles.
    pub index: u64,
    /// Tokens of the first document that completed the previous window's last `concat` row.
    pub carried: u32,
    pub sources: Vec<SourceCursor>,
}

impl WindowStart {
    /// Windows are numbered from here on between a replan and its epoch's end.
    pub const AFTER_REPLAN: u64 = 1 << 40;

    pub fn follows_replan(&self) -> bool {
        self.index >= Self::AFTER_REPLAN
    }

    pub fn of_epoch(epoch: u64, sources: usize) -> Self {
        Self { epoch, index: 0, carried: 0, sources: vec![SourceCursor::default(); sources] }
    }
}

/// Where a reader's next batch comes from.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Position {
    pub window: WindowStart,
    /// Rows from the window's start to the step's. After skipped steps it may pass the window's end.
    pub row: u64,
    pub step: u64,
    /// The batches of this step that were already returned.
    pub micro_step: u32,
    /// A digest of the window's documents, by which a resume knows that it finds the same ones. It
    /// is `None` until an epoch's first step has ended, and if the window cannot be built.
    pub digest: Option<u64>,
}

impl Position {
    /// Counts stay below this, so that no sum of them overflows.
    pub const MAX_COUNT: u64 = 1 << 62;

    pub fn of_epoch(epoch: u64, sources: usize) -> Self {
        let window = WindowStart::of_epoch(epoch, sources);
        Self { window, row: 0, step: 0, micro_step: 0, digest: None }
    }

    /// Whether anything of its epoch lies before it.
    pub fn is_inside_epoch(&self) -> bool {
        self.window.index > 0 || self.row > 0 || self.micro_step > 0
    }

    /// Unless the job `repeats`, steps are numbered anew in each epoch, and those of later epochs lie
    /// past any ramp.
    pub fn counts_for_ramp(&self, repeats: bool) -> bool {
        repeats || self.window.epoch == 0
    }

    /// The number by which a ramp knows this step.
    pub fn ramp_step(&self, repeats: bool) -> u64 {
        if self.counts_for_ramp(repeats) { self.step } else { Ramp::MAX_STEP }
    }

    /// The start of the step that is `steps` after this one's.
    pub fn after_steps(&self, steps: u64, ramp: &Ramp, repeats: bool) -> Self {
        let first = self.ramp_step(repeats);
        Self {
            window: self.window.clone(),
            row: self.row.saturating_add(ramp.rows_in(first..first.saturating_add(steps))),
            step: self.step.saturating_add(steps),
            micro_step: 0,
            digest: self.digest,
        }
    }

    /// Whether a position from outside has this shape and numbers that are safe to count on from.
    pub fn is_plausible(&self, sources: usize, micro_steps: u32) -> bool {
        let cursors = &self.window.sources;
        let tokens = cursors.iter().fold(0, |sum: u64, cursor| sum.saturating_add(cursor.tokens));
        let counts = [self.window.epoch, self.window.index, self.row, self.step, tokens];
        let mut counts =
            counts.into_iter().chain(cursors.iter().flat_map(|&c| <[u64; 5]>::from(c)));
        cursors.len() == sources
            && self.micro_step < micro_steps
            && counts.all(|count| count < Self::MAX_COUNT)
    }
}

/// An epoch's steps, and the batches that one rank gets in them.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(from = "[u64; 2]", into = "[u64; 2]")]
pub struct EpochLength {
    pub steps: u64,
    pub batches: u64,
}

impl From<[u64; 2]> for EpochLength {
    fn from([steps, batches]: [u64; 2]) -> Self {
        Self { steps, batches }
    }
}

impl From<EpochLength> for [u64; 2] {
    fn from(length: EpochLength) -> Self {
        [length.steps, length.batches]
    }
}

pub fn outside_the_data() -> Error {
    error!(State, "the saved position is not in this data: the state or the files were edited")
}

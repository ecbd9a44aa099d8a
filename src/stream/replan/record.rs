//! What a replan leaves in every later state: where each source goes on, and where the clock stood.
//!
//! Its JSON is part of the saved state, which docs/stream.md specifies.

use serde::{Deserialize, Serialize};

use super::backlog::Backlog;
use super::roster::Member;
use crate::error::{Result, damaged_state};
use crate::job::{Job, MAX_SHUFFLE_FILES, Settings};
use crate::order::{Baseline, Shuffle, widths};
use crate::state::{Position, SourceCursor, WindowStart};

#[derive(Clone, Serialize, Deserialize)]
pub struct Replan {
    /// The first batch after it has this epoch and step, and comes from the window of this number.
    pub epoch: u64,
    pub step: u64,
    pub window: u64,
    /// The tokens that had been delivered, in the whole run and in this epoch.
    pub clock: u64,
    pub epoch_tokens: u64,
    /// One for each of the job's sources.
    pub bookmarks: Vec<Bookmark>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub absent: Vec<Absent>,
}

/// Where a source goes on, with all that decides its order, as that must outlast the job.
#[derive(Clone, Serialize, Deserialize)]
pub struct Bookmark {
    /// Stands for the source in its generators' seeds. It starts as the source's index in the job.
    pub number: u64,
    /// How many shards it reads side by side.
    pub width: u64,
    /// The epoch in whose order `cursor` lies, and whether that had `epoch_tokens`.
    pub epoch: u64,
    pub is_short: bool,
    pub cursor: SourceCursor,
    /// A pass that the backlog does not reach. A source that has given nothing by its end never will.
    pub clear_pass: u64,
    #[serde(default, skip_serializing_if = "Backlog::is_empty")]
    pub backlog: Backlog,
}

/// A source that has left the job, and may return.
#[derive(Clone, Serialize, Deserialize)]
pub struct Absent {
    pub member: Member,
    #[serde(flatten)]
    pub left_at: LeftAt,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum LeftAt {
    Bookmark(Bookmark),
    /// A job's only source needs no other to find its bookmark, so that waits until it returns.
    Run(Box<Run>),
}

/// How far a run had come, and what shaped its rows apart from its sources.
#[derive(Clone, Serialize, Deserialize)]
pub struct Run {
    pub settings: Settings,
    pub tokenizer: String,
    pub position: Position,
    /// The run's own last replan, without its absent sources.
    pub replan: Option<Replan>,
}

impl Bookmark {
    /// The start of an epoch, for the job's source with this index.
    pub fn fresh(job: &Job, source: usize, width: u64, epoch: u64) -> Self {
        Self {
            number: source as u64,
            width,
            epoch,
            is_short: job.epoch_tokens.is_some(),
            cursor: SourceCursor::default(),
            clear_pass: 0,
            backlog: Backlog::default(),
        }
    }

    /// Whether any of its tokens have been delivered. If not, it may as well start afresh.
    pub fn has_begun(&self) -> bool {
        self.cursor.tokens > 0
    }
}

impl Replan {
    /// What stands in for a replan in a run that has had none.
    pub fn none(job: &Job) -> Self {
        let widths = widths(job).into_iter().enumerate();
        let bookmarks =
            widths.map(|(source, width)| Bookmark::fresh(job, source, width, 0)).collect();
        Self {
            epoch: 0,
            step: 0,
            window: 0,
            clock: 0,
            epoch_tokens: 0,
            bookmarks,
            absent: Vec::new(),
        }
    }

    /// From a state whose job has this many sources.
    pub fn parse(text: &str, sources: usize) -> Result<Self> {
        let replan: Self = serde_json::from_str(text).map_err(|cause| damaged_state(&cause))?;
        let is_sound =
            replan.is_plausible(sources) && replan.absent.iter().all(Absent::is_plausible);
        is_sound.then_some(replan).ok_or_else(|| damaged_state(&"its replan is impossible"))
    }

    pub fn to_text(&self) -> String {
        serde_json::to_string(self).expect("a replan is plain data")
    }

    /// Where the first batch after it comes from.
    pub fn position(&self) -> Position {
        let sources = self.bookmarks.iter().map(|bookmark| bookmark.cursor).collect();
        let window = WindowStart { epoch: self.epoch, index: self.window, carried: 0, sources };
        Position { window, row: 0, step: self.step, micro_step: 0 }
    }

    /// The point from which a window's shares are counted, and the tokens of its epoch before that.
    pub fn baseline(&self, job: &Job, start: &WindowStart) -> (Baseline, u64) {
        if start.follows_replan() {
            let tokens = self.bookmarks.iter().map(|bookmark| bookmark.cursor.tokens).collect();
            return (Baseline { clock: self.clock, tokens }, self.epoch_tokens);
        }
        let each = job.epoch_tokens.unwrap_or(0);
        let clock = match start.epoch.checked_sub(self.epoch + 1) {
            Some(between) => (self.clock + each.saturating_sub(self.epoch_tokens))
                .saturating_add(between.saturating_mul(each)),
            None => start.epoch.saturating_mul(each),
        };
        (
            Baseline {
                clock: clock.min(Position::MAX_COUNT),
                tokens: vec![0; start.sources.len()],
            },
            0,
        )
    }

    /// What a source's order comes from, in the pass in which a window starts.
    pub fn shuffle(&self, job: &Job, source: usize, start: &WindowStart) -> Shuffle {
        let bookmark = &self.bookmarks[source];
        let (epoch, has_short_epochs) = match start.follows_replan() {
            true => (bookmark.epoch, bookmark.is_short),
            false => (start.epoch, job.epoch_tokens.is_some()),
        };
        let pass = start.sources[source].pass;
        Shuffle { seed: job.seed, epoch, source: bookmark.number, pass, has_short_epochs }
    }

    fn is_plausible(&self, sources: usize) -> bool {
        self.position().is_plausible(sources, 1)
            && self.clock.max(self.epoch_tokens) < Position::MAX_COUNT
            && self
                .bookmarks
                .iter()
                .all(|bookmark| (1..=MAX_SHUFFLE_FILES).contains(&bookmark.width))
    }
}

impl Absent {
    fn is_plausible(&self) -> bool {
        match &self.left_at {
            LeftAt::Bookmark(bookmark) => (1..=MAX_SHUFFLE_FILES).contains(&bookmark.width),
            LeftAt::Run(run) => {
                run.position.is_plausible(1, 1)
                    && run.replan.as_ref().is_none_or(|it| it.is_plausible(1))
            }
        }
    }
}

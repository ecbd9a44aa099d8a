//! What a replan leaves in every later state: where each source goes on, and where the clock stood.

use serde::{Deserialize, Serialize};

use super::position::{Position, SourceCursor, WindowStart};
use super::source::{SavedBy, SavedSource};
use crate::job::{MAX_SHUFFLE_FILES, Settings};

/// What a run's past adds to its job, in deciding its rows.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct History {
    /// The run's last replan.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub replan: Option<Replan>,
    /// A run of 0.1 or 0.2 goes on as it began: a long document does not wait for its source's
    /// share to be due.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub draws_at_once: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Replan {
    /// The first batch after it has this epoch and step, and comes from the window of this number.
    pub epoch: u64,
    pub step: u64,
    pub window: u64,
    /// The tokens that had been delivered, in the whole run and in this epoch.
    pub clock: u64,
    pub epoch_tokens: u64,
    /// There is one for each of the job's sources.
    pub starts: Vec<SourceStart>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub removed: Vec<RemovedSource>,
}

/// Where a source goes on after a replan, with all that decides its order, which outlasts the job.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SourceStart {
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
    /// The epochs that the source has had to itself, each of which was a pass.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub earlier_passes: u64,
    /// Whether it was read in earlier epochs of `epoch_tokens`, of which no count is kept.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub had_short_epochs: bool,
    /// What is still owed of the documents that had been drawn. It stays packed, as only the daemon
    /// reads it.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub backlog: String,
}

/// A source that has left the job, and may return.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RemovedSource {
    pub source: SavedSource,
    pub saved_by: SavedBy,
    pub left_at: LeftAt,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum LeftAt {
    Start(SourceStart),
    /// A job's only source keeps its old position. Its start is worked out if it returns, so its
    /// files are not needed to remove it.
    Run(Box<FormerRun>),
}

/// How far a run had come, and what shaped its rows apart from its sources.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct FormerRun {
    pub settings: Settings,
    pub tokenizer: String,
    pub position: Position,
    /// Its own last replan is kept without that one's removed sources.
    pub history: History,
}

fn is_zero(count: &u64) -> bool {
    *count == 0
}

impl SourceStart {
    /// Whether any of its tokens have been delivered. If not, it may as well start afresh.
    pub fn has_begun(&self) -> bool {
        self.cursor.tokens > 0
    }

    fn is_plausible(&self) -> bool {
        let counts = <[u64; 5]>::from(self.cursor).into_iter().chain([self.epoch, self.clear_pass]);
        (1..=MAX_SHUFFLE_FILES).contains(&self.width) && counts.max() < Some(Position::MAX_COUNT)
    }
}

impl Replan {
    /// Where the first batch after it comes from.
    pub fn position(&self) -> Position {
        let sources = self.starts.iter().map(|start| start.cursor).collect();
        let window = WindowStart { epoch: self.epoch, index: self.window, carried: 0, sources };
        Position { window, row: 0, step: self.step, micro_step: 0, digest: None }
    }

    fn is_plausible(&self, sources: usize) -> bool {
        self.position().is_plausible(sources, 1)
            && self.clock.max(self.epoch_tokens) < Position::MAX_COUNT
            && self.starts.iter().all(SourceStart::is_plausible)
            && self.removed.iter().all(RemovedSource::is_plausible)
    }
}

impl History {
    /// Whether a position from outside can lie in a run with this history, and is safe to count on from.
    pub(super) fn is_plausible_at(&self, position: &Position) -> bool {
        let sources = position.window.sources.len();
        let fits = |replan: &Replan| replan.is_plausible(sources);
        sources > 0
            && position.is_plausible(sources, u32::MAX)
            && self.replan.as_ref().map_or(!position.window.follows_replan(), fits)
    }
}

impl RemovedSource {
    fn is_plausible(&self) -> bool {
        self.source.is_plausible()
            && match &self.left_at {
                LeftAt::Start(start) => start.is_plausible(),
                LeftAt::Run(run) => {
                    run.position.is_plausible(1, 1) && run.history.is_plausible_at(&run.position)
                }
            }
    }
}

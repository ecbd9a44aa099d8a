//! A reader's terms: all that must be equal on every rank for the ranks to share out one stream.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::Reader;
use crate::error::{Result, error, fail};
use crate::state::{Fingerprint, History, Position, State};
use crate::text::digest;

/// The reader settings that decide which rank gets which tokens.
const DEAL_SETTINGS: [&str; 7] = [
    "balance",
    "cp_size",
    "global_batch_size",
    "global_batch_tokens",
    "micro_batch_size",
    "tail",
    "world_size",
];

/// What one rank tells the others.
#[derive(Serialize, Deserialize)]
pub struct Terms {
    rank: u32,
    /// This is equal on two ranks exactly if they agree in all but their positions.
    id: String,
    /// The stream's fingerprint, with the deal's settings among its own.
    fingerprint: Fingerprint,
    /// The commit of each data set on the hub.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    commits: BTreeMap<String, String>,
    position: RankPosition,
}

/// Where a rank's next batch comes from. It holds nothing that depends on where the files lie.
#[derive(Serialize, Deserialize)]
struct RankPosition {
    epoch: u64,
    step: u64,
    micro_step: u32,
    window: u64,
    row: u64,
    /// A digest of how far each source had been read at the window's start.
    cursors: String,
    /// A digest of what the run's past adds to its job.
    history: String,
}

impl RankPosition {
    fn new(position: Position, mut history: History) -> Self {
        // Removed sources give no rows, and each machine has its own paths for them.
        if let Some(replan) = &mut history.replan {
            replan.removed.clear();
        }
        let Position { window, row, step, micro_step, .. } = position;
        let [cursors, history] = [serde_json::to_string(&window), serde_json::to_string(&history)]
            .map(|text| digest([text.expect("a state is plain data")]));
        Self { epoch: window.epoch, step, micro_step, window: window.index, row, cursors, history }
    }

    /// What differs from `other`, in words.
    fn difference(&self, other: &Self, is_endless: bool) -> Option<&'static str> {
        let mut both = [self, other];
        both.sort_by_key(|it| (it.epoch, it.window));
        let [earlier, later] = both;
        // A rank that has skipped steps still counts its rows from the window where it was.
        let may_be_same_row = match (earlier.epoch, earlier.window) == (later.epoch, later.window) {
            true => earlier.row == later.row && earlier.cursors == later.cursors,
            false => earlier.row > later.row,
        };
        if (self.step, self.micro_step) != (other.step, other.micro_step)
            || self.epoch != other.epoch && !(is_endless && may_be_same_row)
        {
            Some("are at different positions")
        } else if self.history != other.history {
            Some("go on from different replans, or from runs of different releases")
        } else {
            (!may_be_same_row).then_some("have come to different rows in equally many steps")
        }
    }
}

impl fmt::Display for RankPosition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.micro_step > 0 {
            write!(f, "batch {} of ", self.micro_step)?;
        }
        write!(f, "step {} of epoch {}", self.step, self.epoch)
    }
}

impl Terms {
    /// The reader's terms as they are now.
    pub fn of(reader: &Reader) -> Self {
        let State { mut fingerprint, history, position, .. } = reader.state();
        let settings = &reader.describe()["settings"];
        fingerprint
            .settings
            .extend(DEAL_SETTINGS.map(|name| (name.into(), settings[name].clone())));
        let rank = u32::deserialize(&settings["rank"]).expect("a reader has a rank");
        let commits: BTreeMap<String, String> =
            Deserialize::deserialize(&reader.stats()["commits"]).expect("commits are text");
        let id = commits.values().fold(fingerprint.id(), |id, commit| digest([&id, commit]));
        Self { rank, id, fingerprint, commits, position: RankPosition::new(position, history) }
    }

    /// The form in which they travel to other ranks.
    pub fn to_json(&self) -> Value {
        serde_json::to_value(self).expect("terms are plain data")
    }

    /// Fails with what differs, unless another rank's terms, given as JSON, agree with these.
    pub fn compare(&self, other: &str) -> Result<()> {
        let other: Self = serde_json::from_str(other).map_err(|cause| {
            error!(Settings, "these are not a rank's terms ({cause}): pass them on unchanged")
        })?;
        if !self.commits.values().eq(other.commits.values()) {
            let shown = |terms: &Self| serde_json::json!(terms.commits);
            fail!(
                Settings,
                "the ranks read different commits of the hub: rank {} has {}, and rank {} has {}. \
                 Start again, or name one commit, as in hf://datasets/ORG/NAME@COMMIT",
                other.rank,
                shown(&other),
                self.rank,
                shown(self)
            );
        }
        let changes = self.fingerprint.changes_since(&other.fingerprint);
        if changes.is_empty() {
            return self.compare_positions(&other);
        }
        fail!(
            Settings,
            "the ranks do not share one stream. Going from rank {} to this one, rank {}: {}. \
             Give every rank the same data, tokenizer and settings; a loader that one process \
             reads alone needs rank=0 and world_size=1",
            other.rank,
            self.rank,
            changes.join("; ")
        )
    }

    fn compare_positions(&self, other: &Self) -> Result<()> {
        let is_endless = self.fingerprint.repeats();
        let Some(difference) = self.position.difference(&other.position, is_endless) else {
            return Ok(());
        };
        fail!(
            Settings,
            "the ranks {difference}, so rows would be repeated and lost: rank {} reads from {}, \
             and this one, rank {}, from {}. Load the same state on every rank, and call \
             set_epoch, skip_steps and rewind on all of them alike; a loader that one process \
             reads alone needs rank=0 and world_size=1",
            other.rank,
            other.position,
            self.rank,
            self.position
        )
    }
}

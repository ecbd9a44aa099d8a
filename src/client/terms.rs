//! A reader's terms: all that must be equal on every rank for the ranks to share out one stream.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::Reader;
use crate::error::{Result, error, fail};
use crate::state::Fingerprint;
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
    /// Equal on two ranks exactly if they agree.
    id: String,
    /// The stream's fingerprint, with the deal's settings among its own.
    fingerprint: Fingerprint,
    /// The commit of each data set on the hub.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    commits: BTreeMap<String, String>,
}

impl Terms {
    /// The reader's terms as they are now.
    pub fn of(reader: &Reader) -> Self {
        let mut fingerprint = reader.fingerprint().clone();
        let settings = &reader.describe()["settings"];
        fingerprint
            .settings
            .extend(DEAL_SETTINGS.map(|name| (name.into(), settings[name].clone())));
        let rank = u32::deserialize(&settings["rank"]).expect("a reader has a rank");
        let commits: BTreeMap<String, String> =
            Deserialize::deserialize(&reader.stats()["commits"]).expect("commits are text");
        let id = commits.values().fold(fingerprint.id(), |id, commit| digest([&id, commit]));
        Self { rank, id, fingerprint, commits }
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
            return Ok(());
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
}

//! What identifies a stream, in parts, so that a mismatch can say what changed.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Job, Overflow, Settings};
use crate::error::{Result, fail};
use crate::text::digest;

/// Rises whenever equal data and settings would give other rows; see docs/stream.md.
const STREAM_VERSION: u32 = 1;

/// The settings that shape rows, apart from those that act through the data or the tokenizer.
/// `on_error` is left out, so that a run stopped by a bad record can resume with it skipped.
/// A setting added later belongs here only when it is not at its default, or old states would fail.
const ROW_SETTINGS: [&str; 9] = [
    "epoch_tokens",
    "overflow",
    "overlap",
    "packing",
    "repeat",
    "seed",
    "seq_len",
    "shuffle",
    "shuffle_tokens",
];

/// Equal fingerprints mean equal rows.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Fingerprint {
    pub stream_version: u32,
    /// A digest of relative paths, sizes, keys and weights.
    pub data: String,
    /// A digest of the tokenizer's files and of the special tokens in use.
    pub tokenizer: String,
    pub settings: Settings,
}

impl Fingerprint {
    pub fn new(job: &Job, data: String, tokenizer: String, has_examples: bool) -> Self {
        let mut settings = job.to_settings();
        settings.retain(|name, _| ROW_SETTINGS.contains(&name.as_str()));
        if job.overflow == Overflow::Auto && !has_examples {
            settings["overflow"] = "split".into();
        }
        Self { stream_version: STREAM_VERSION, data, tokenizer, settings }
    }

    /// The whole fingerprint as one string.
    pub fn id(&self) -> String {
        let mut settings: Vec<_> =
            self.settings.iter().map(|(name, value)| format!("{name}={value}")).collect();
        settings.sort();
        let head = [self.stream_version.to_string(), self.data.clone(), self.tokenizer.clone()];
        digest(head.into_iter().chain(settings))
    }

    /// Fails unless a state with the fingerprint `saved` belongs here. `detail` is a sentence on
    /// what has happened to the data.
    pub fn check_state(&self, saved: &Self, detail: Option<String>) -> Result<()> {
        let changes = self.changes_since(saved);
        if changes.is_empty() {
            return Ok(());
        }
        fail!(
            State,
            "the state belongs to another stream: {}. {}Restore that, or start without the state",
            changes.join("; "),
            detail.map_or(String::new(), |detail| detail + ". ")
        )
    }

    /// What is different now from `before`, in words. Empty if nothing is.
    pub fn changes_since(&self, before: &Self) -> Vec<String> {
        let mut changes = Vec::new();
        if self.stream_version != before.stream_version {
            let (was, is) = (before.stream_version, self.stream_version);
            changes.push(format!("the stream version was {was} and is {is}"));
        }
        if self.data != before.data {
            changes.push(
                "the data differs (file names, sizes, format, text_key or weights)".to_owned(),
            );
        }
        if self.tokenizer != before.tokenizer {
            changes.push(
                "the tokenizer differs (its files, eos, pad_id, split_special_tokens, \
                 chat_template or train_on)"
                    .to_owned(),
            );
        }
        let names: BTreeSet<_> = self.settings.keys().chain(before.settings.keys()).collect();
        for name in names {
            let [was, is] = [before, self].map(|it| it.settings.get(name).unwrap_or(&Value::Null));
            if was != is {
                changes.push(format!("{name} was {was} and is {is}"));
            }
        }
        changes
    }
}

/// Digests of the versions of a job's files. States leave it out, so that data can be copied.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Stamp {
    pub modified: String,
    pub inodes: String,
    pub status_changed: String,
}

impl Stamp {
    /// What has happened to the files since `before`, by the rule that holds for a single file.
    pub fn change_since(&self, before: &Self) -> Option<&'static str> {
        if self.modified != before.modified {
            return Some("a file was modified");
        }
        let is_replaced =
            self.inodes != before.inodes && self.status_changed != before.status_changed;
        is_replaced.then_some("a file was replaced")
    }
}

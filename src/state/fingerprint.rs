//! What identifies a stream, in parts, so that a mismatch can say what changed.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::overflows::Overflows;
use crate::error::{Result, fail};
use crate::job::{Job, Limits, Objective, Settings, StreamVersion};
use crate::text::{digest, excerpt};

/// The settings that shape rows, apart from those that act through the data or the tokenizer.
/// `on_error` is left out, so that a run stopped by a bad record can resume with it skipped.
/// The list never grows, because a state gains no keys: later settings go into a [`DataPart`].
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

/// Those of them that decide the order of a source's documents. A replan may change the others.
const ORDER_SETTINGS: [&str; 2] = ["seed", "shuffle"];

/// No release writes nearly this many facts, and a damaged state must not fill memory with them.
const MAX_FACTS: usize = 64;

/// A sentence on what has happened to a state's data.
pub struct DataChange {
    pub sentence: String,
    /// Whether `replan=True` would accept this change.
    pub is_of_plan: bool,
}

/// Equal fingerprints mean equal rows, in runs that have had no replan.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Fingerprint {
    pub stream_version: u32,
    pub data: DataPart,
    /// A digest of the tokenizer's files and of the special tokens in use.
    pub tokenizer: String,
    pub settings: Settings,
}

/// What a fingerprint says of the data. As text it is the digest, then `name=value` for each fact.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "String", into = "String")]
pub struct DataPart {
    /// A digest of the files' relative paths, sizes and keys, and of the weights.
    pub digest: String,
    /// Settings that act through the data, and what helps to tell how the files have changed.
    /// Version 1 has only the limits, `exclude` and `keep`.
    pub facts: BTreeMap<String, String>,
}

impl From<DataPart> for String {
    fn from(part: DataPart) -> Self {
        part.to_string()
    }
}

impl From<String> for DataPart {
    fn from(text: String) -> Self {
        let (digest, facts) = text.split_once(' ').unwrap_or((&text, ""));
        let facts = facts.split(' ').take(MAX_FACTS).filter_map(|fact| fact.split_once('='));
        let facts = facts.map(|(name, value)| (name.to_owned(), value.to_owned())).collect();
        Self { digest: digest.to_owned(), facts }
    }
}

impl DataPart {
    pub fn number(&self, name: &str) -> Option<u64> {
        self.facts.get(name)?.parse().ok()
    }

    fn changes_since(&self, before: &Self) -> Vec<String> {
        let change = |name| {
            let (was, is) = (before.number(name)?, self.number(name)?);
            (was != is).then_some((was, is))
        };
        let width =
            change("shuffle_files").map(|(was, is)| format!("shuffle_files was {was} and is {is}"));
        let spelled = |name| {
            let unset = if name == "objective" { Objective::default().name() } else { "none" };
            let [was, is] = [before, self].map(|it| it.facts.get(name).map_or(unset, |it| it));
            (was != is).then(|| format!("{name} was {} and is {}", excerpt(was), excerpt(is)))
        };
        let differs = |name: &&str| before.facts.get(*name) != self.facts.get(*name);
        let fim = differs(&"fim").then(|| "fim_rate, fim_spm_rate or fim_tokens differs".into());
        let steering = ["exclude", "keep", "carry", "loss_weight", "loss_per"]
            .into_iter()
            .filter(differs)
            .map(|it| format!("{it} differs"));
        let spelled =
            Limits::NAMES.into_iter().chain(["objective", "mask_rate"]).filter_map(spelled);
        let settings = Vec::from_iter(width.into_iter().chain(spelled).chain(steering).chain(fim));
        let files = match change("files") {
            Some((was, is)) => Some(format!("the data differs (it had {was} files and has {is})")),
            None => (self.digest != before.digest || (self != before && settings.is_empty())).then(
                || "the data differs (file names, sizes, format, text_key or weights)".into(),
            ),
        };
        files.into_iter().chain(settings).collect()
    }
}

impl fmt::Display for DataPart {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.digest)?;
        self.facts.iter().try_for_each(|(name, value)| write!(f, " {name}={value}"))
    }
}

impl Fingerprint {
    /// The version in which `job` goes on from here: this one's, unless the job names another.
    pub fn version_under(&self, job: &Job) -> StreamVersion {
        job.stream_version.or(StreamVersion::new(self.stream_version)).unwrap_or(job.version())
    }

    pub fn new(job: &Job, data: DataPart, tokenizer: String, has_examples: bool) -> Self {
        let mut settings = job.to_settings();
        settings.retain(|name, _| ROW_SETTINGS.contains(&name.as_str()));
        Overflows::of(job, has_examples).write(&mut settings);
        Self { stream_version: job.version().number(), data, tokenizer, settings }
    }

    /// Whether the job has `repeat`, under which steps count on across epochs.
    pub fn repeats(&self) -> bool {
        self.settings.get("repeat") == Some(&Value::Bool(true))
    }

    /// The whole fingerprint as one string.
    pub fn id(&self) -> String {
        let mut settings: Vec<_> =
            self.settings.iter().map(|(name, value)| format!("{name}={value}")).collect();
        settings.sort();
        let head = [self.stream_version.to_string(), self.data.to_string(), self.tokenizer.clone()];
        digest(head.into_iter().chain(settings))
    }

    /// Fails unless a state with the fingerprint `saved` belongs here, and its data has not changed.
    pub fn check_state(&self, saved: &Self, data: Option<DataChange>) -> Result<()> {
        let mut changes = self.changes_since(saved);
        if changes.is_empty() && data.is_none() {
            return Ok(());
        }
        changes.extend(changes.is_empty().then(|| "the sources differ".into()));
        let is_of_plan = self.changes_of_order(saved).is_empty()
            && data.as_ref().map_or(self.tokenizer == saved.tokenizer, |data| data.is_of_plan);
        fail!(
            State,
            "the state belongs to another stream: {}. {}Restore that, or start without the state{}",
            changes.join("; "),
            data.map_or(String::new(), |data| data.sentence + ". "),
            if is_of_plan {
                ", or load it with replan=True to go on under the new plan"
            } else {
                ""
            }
        )
    }

    /// Those of the changes since `before` that no replan can make: another objective, or another
    /// order of a source's documents.
    pub fn changes_of_order(&self, before: &Self) -> Vec<String> {
        let [mut is, mut was] = [self, before].map(|it| it.data.clone());
        is.facts.remove("objective");
        was.facts.retain(|name, _| {
            name == "objective" || (name == "shuffle_files" && is.facts.contains_key(name))
        });
        let data = DataPart { facts: is.facts.into_iter().chain(was.facts).collect(), ..is };
        let mut earlier = Self { stream_version: before.stream_version, data, ..self.clone() };
        for name in ORDER_SETTINGS {
            earlier.settings[name] = before.settings.get(name).cloned().unwrap_or_default();
        }
        self.changes_since(&earlier)
    }

    /// What is different now from `before`, in words. Empty if nothing is.
    pub fn changes_since(&self, before: &Self) -> Vec<String> {
        let mut changes = Vec::new();
        if self.stream_version != before.stream_version {
            let (was, is) = (before.stream_version, self.stream_version);
            let cure =
                if was > StreamVersion::NEWEST.number() { " (upgrade batchring)" } else { "" };
            changes.push(format!("stream_version was {was} and is {is}{cure}"));
        } else {
            changes.extend(self.data.changes_since(&before.data));
        }
        if self.tokenizer != before.tokenizer {
            changes.push(
                "the tokenizer differs (its files, bos, eos, pad_id, split_special_tokens, \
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
pub struct Stamp {
    pub modified: String,
    pub inodes: String,
    pub status_changed: String,
    /// Modes, owners and numbers of links.
    pub statuses: String,
}

impl Stamp {
    /// What has happened to the files since `before`, by the rule that holds for a single file.
    pub fn change_since(&self, before: &Self) -> Option<&'static str> {
        if self.modified != before.modified {
            return Some("a file was modified");
        }
        if self.status_changed == before.status_changed {
            None
        } else if self.inodes != before.inodes {
            Some("a file was replaced")
        } else {
            (self.statuses == before.statuses).then_some("a file was modified")
        }
    }
}

//! How a fingerprint holds `overflow`, which each entry of `data` may have its own of.
//!
//! A state gains no keys, so they are one text: one value for all entries, or each entry's with
//! commas between.

use serde::Deserialize;
use serde_json::Value;

use crate::job::{Job, Overflow, Settings};

const KEY: &str = "overflow";

#[derive(PartialEq)]
pub struct Overflows(pub Vec<Overflow>);

impl Overflows {
    /// Without examples, `"auto"` gives the rows of `"split"`, and counts as that.
    pub fn of(job: &Job, has_examples: bool) -> Self {
        let each = (0..job.data.len()).map(|entry| match job.overflow_of(entry) {
            Overflow::Auto if !has_examples => Overflow::Split,
            other => other,
        });
        Self(each.collect())
    }

    pub fn read(settings: &Settings) -> Option<Self> {
        let each = settings.get(KEY)?.as_str()?.split(',');
        each.map(|it| Overflow::deserialize(Value::from(it)).ok()).collect::<Option<_>>().map(Self)
    }

    pub fn write(&self, settings: &mut Settings) {
        let are_alike = self.0.windows(2).all(|pair| pair[0] == pair[1]);
        let each = self.0.iter().take(if are_alike { 1 } else { usize::MAX });
        let names = Vec::from_iter(each.map(|it| serde_json::json!(it)));
        let text = Vec::from_iter(names.iter().filter_map(Value::as_str)).join(",");
        settings.insert(KEY.into(), text.into());
    }

    pub fn of_entry(&self, entry: usize) -> Overflow {
        self.0.get(entry).or(self.0.first()).copied().unwrap_or(Overflow::Auto)
    }

    /// Whether these differ from those `before`, and only where those were `unset`.
    pub fn only_set(&self, before: &Self, unset: Overflow) -> bool {
        let entries = 0..self.0.len().max(before.0.len());
        let mut changed = entries.filter(|&at| self.of_entry(at) != before.of_entry(at)).peekable();
        changed.peek().is_some() && changed.all(|at| before.of_entry(at) == unset)
    }
}

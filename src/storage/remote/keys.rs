//! What is known of a store's keys, so that listing a job asks nothing twice.

use std::collections::{BTreeMap, HashSet};

use super::store::KeyKind;
use crate::storage::path::Reach;

#[derive(Default)]
pub struct KnownKeys {
    /// A key that was looked up and is not there has `None`.
    entries: BTreeMap<String, Option<KeyKind>>,
    /// The folders whose own entries are all known.
    levels: HashSet<String>,
    /// The folders below which everything is known.
    trees: HashSet<String>,
}

impl KnownKeys {
    /// What is at `key`, if that is known.
    pub fn get(&self, key: &str) -> Option<Option<KeyKind>> {
        let is_absent = || !key.is_empty() && self.has_listed(parent(key), Reach::Entries);
        self.entries.get(key).copied().or_else(|| is_absent().then_some(None))
    }

    pub fn note(&mut self, key: &str, entry: Option<KeyKind>) {
        self.entries.insert(key.to_owned(), entry);
    }

    pub fn has_listed(&self, folder: &str, reach: Reach) -> bool {
        (reach == Reach::Entries && self.levels.contains(folder))
            || ancestors(folder).any(|above| self.trees.contains(above))
    }

    pub fn note_listing(&mut self, folder: &str, reach: Reach, entries: Vec<(String, KeyKind)>) {
        let is_flat = entries.iter().all(|(_, entry)| matches!(entry, KeyKind::File(_)));
        let listed =
            if reach == Reach::Tree || is_flat { &mut self.trees } else { &mut self.levels };
        listed.insert(folder.to_owned());
        for (key, entry) in entries {
            // A bucket has no folders but those that its keys imply. Some tools mark one with an
            // empty file of its name.
            for above in ancestors(parent(&key)) {
                if !matches!(self.entries.get(above), Some(Some(KeyKind::Folder))) {
                    self.note(above, Some(KeyKind::Folder));
                }
            }
            let known = self.entries.entry(key).or_default();
            if !matches!(known, Some(KeyKind::Folder)) {
                *known = Some(entry);
            }
        }
    }

    /// What is in a folder that has been listed.
    pub fn within(&self, folder: &str, reach: Reach) -> Vec<(String, KeyKind)> {
        let prefix = prefix_of(folder);
        let below = self.entries.range(prefix.clone()..);
        below
            .take_while(|(key, _)| key.starts_with(&prefix))
            .filter(|(key, _)| !key.is_empty() && (reach == Reach::Tree || parent(key) == folder))
            .filter_map(|(key, entry)| Some((key.clone(), (*entry)?)))
            .collect()
    }
}

/// What every key in `folder` starts with.
pub fn prefix_of(folder: &str) -> String {
    if folder.is_empty() { String::new() } else { format!("{folder}/") }
}

pub fn parent(key: &str) -> &str {
    key.rsplit_once('/').map_or("", |(folder, _)| folder)
}

/// `key` and each folder above it, up to the root, whose key is empty.
fn ancestors(key: &str) -> impl Iterator<Item = &str> {
    std::iter::successors(Some(key), |key| (!key.is_empty()).then(|| parent(key)))
}

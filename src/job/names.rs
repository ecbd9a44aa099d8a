//! What a job's sources are called in states, statistics and `loader.sources`.

use std::collections::{HashMap, HashSet};

use super::{DataEntry, url};
use crate::error::{Result, fail};
use crate::text::excerpt;

/// Names go into every state and every metric.
const MAX_NAME_BYTES: usize = 256;

/// A `datasets.Dataset` that is in memory has no lasting path to be named after.
const IN_MEMORY: &str = "dataset";

pub fn check(entries: &[DataEntry]) -> Result<()> {
    let mut seen = HashSet::new();
    for name in entries.iter().filter_map(|entry| entry.name.as_deref()) {
        let shown = excerpt(name);
        if name.len() > MAX_NAME_BYTES {
            fail!(Settings, "data: the name {shown:?} is longer than {MAX_NAME_BYTES} bytes");
        }
        if !seen.insert(name) {
            fail!(Settings, "data: two entries have the name {shown:?}; give each its own");
        }
    }
    if seen.len() > 1 && entries.iter().all(|entry| entry.weight.is_none()) {
        fail!(
            Settings,
            "data: entries without weights are one source, which can have only one name. Give every \
             entry a weight to make each a source of its own"
        );
    }
    Ok(())
}

/// A distinct name for each entry. One that has none takes its path's last part, with as many of the
/// folders above as set it apart, and failing that a number.
pub fn of(entries: &[DataEntry]) -> Vec<String> {
    let paths: Vec<_> = entries.iter().map(lasting_path).collect();
    let given = entries.iter().map(|entry| entry.name.clone());
    let mut names: Vec<_> = given.collect();
    let mut taken: HashSet<_> = names.iter().flatten().cloned().collect();
    let deepest = paths.iter().map(|path| path.split('/').count()).max().unwrap_or(0);
    for parts in 1..=deepest {
        let mut paths_by_end = HashMap::<_, HashSet<_>>::new();
        let unnamed: Vec<_> = (0..names.len()).filter(|&at| names[at].is_none()).collect();
        for &at in &unnamed {
            paths_by_end.entry(end_of(&paths[at], parts)).or_default().insert(&paths[at]);
        }
        for at in unnamed {
            let end = end_of(&paths[at], parts);
            if paths_by_end[end].len() == 1 {
                let numbered = (2..).map(|number| format!("{end}#{number}"));
                let mut candidates = std::iter::once(end.to_owned()).chain(numbered);
                names[at] = candidates.find(|name| taken.insert(name.clone()));
            }
        }
    }
    names.into_iter().map(|name| name.expect("whole paths differ")).collect()
}

fn lasting_path(entry: &DataEntry) -> String {
    match entry.is_in_memory() {
        true => IN_MEMORY.to_owned(),
        false => url::without_secrets(&entry.path[0]).into_owned(),
    }
}

/// The last `parts` parts of a path.
fn end_of(path: &str, parts: usize) -> &str {
    let inner = path.strip_suffix('/').filter(|inner| !inner.is_empty()).unwrap_or(path);
    let slash = inner.rmatch_indices('/').nth(parts - 1).filter(|&(at, _)| at + 1 < inner.len());
    slash.map_or(path, |(at, _)| &inner[at + 1..])
}

//! What a state says of a job's data, so that it knows that data again after a move or a copy.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Read;
use std::path::Path;
use std::sync::Arc;

use serde_json::Value;

use super::{packed, saved_steering};
use crate::blocks::{Naming, Source};
use crate::catalog::Steering;
use crate::job::{DataEntry, Job, Limits, LossPer, Objective};
use crate::order::{Phases, integer_weights};
use crate::state::{DataPart, SavedEntry, SavedSource};
use crate::text::digest;

/// The fact of a job in which some entries split special tokens and others do not.
pub const SPLITTING_FACT: &str = "split_special_tokens";
/// An entry that takes more than this is packed.
const PLAIN_ENTRY_BYTES: usize = 1 << 10;
/// A longer one is left out, so that no state unpacks to more.
const MAX_ENTRY_BYTES: usize = 8 << 20;

/// The end of a file's name and a byte that checks it. The XOR of all files' tags is in the state, so
/// the tag of a single file that has gone is the difference.
pub type Tag = [u8; 32];

/// A file of the job, by its source and its index there.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct FileId {
    pub source: usize,
    pub file: usize,
}

/// The fingerprint's part for the data.
pub fn data_part(job: &Job, sources: &[Arc<Source>], phases: &Phases) -> DataPart {
    let mut part = DataPart {
        digest: digest_with(job, sources, phases, |_, size| Some(size)),
        facts: limit_facts(job),
    };
    part.facts.extend(steering_fact("exclude", sources, Steering::exclude_digest));
    part.facts.extend(steering_fact("keep", sources, Steering::keep_digest));
    part.facts.extend(steering_fact("fim", sources, Steering::fim_digest));
    part.facts.extend(steering_fact("loss_weight", sources, Steering::loss_weight_digest));
    part.facts.extend((!job.carry.is_empty()).then(|| ("carry".into(), digest(&job.carry))));
    let objective = (job.objective != Objective::default()).then(|| job.objective.name());
    part.facts.extend(objective.map(|name| ("objective".into(), name.into())));
    part.facts.extend(job.masking().map(|rate| ("mask_rate".into(), rate.to_string())));
    let is_by_document = job.loss_per == LossPer::Document;
    part.facts.extend(is_by_document.then(|| ("loss_per".into(), "document".into())));
    part.facts.extend(job.splitting_entries().map(|it| (SPLITTING_FACT.to_owned(), it)));
    if !job.version().slices_shards() {
        return part;
    }
    let files = || sources.iter().flat_map(|source| &source.listing.files);
    let names = files().map(|file| tag(Path::new(file.key().0))).fold(Tag::default(), xor);
    let has_lanes = job.shuffle && sources.iter().any(|source| source.lanes() > 0);
    let formats: BTreeSet<_> = sources.iter().flat_map(|source| source.formats()).collect();
    let facts = [
        ("formats", Vec::from_iter(formats).join("+").replace(" ", "")),
        ("files", files().count().to_string()),
        ("bytes", files().map(|file| file.size()).sum::<u64>().to_string()),
        ("names", names.iter().map(|byte| format!("{byte:02x}")).collect()),
    ];
    let facts = facts
        .into_iter()
        .chain(has_lanes.then(|| ("shuffle_files", job.shuffle_files.to_string())));
    part.facts.extend(facts.map(|(name, value)| (name.to_owned(), value)));
    part
}

/// Each limit that the job uses, with its value for every source.
fn limit_facts(job: &Job) -> BTreeMap<String, String> {
    let all = Vec::from_iter(job.limits().map(|limits| serde_json::json!(limits)));
    let fact = |name: &str| {
        let values = || all.iter().map(|limits| limits.get(name));
        let shown = Vec::from_iter(values().map(|it| it.map_or("none".into(), Value::to_string)));
        values().any(|it| it.is_some()).then(|| (name.to_owned(), shown.join(",")))
    };
    Limits::NAMES.into_iter().filter_map(fact).collect()
}

/// A digest of what a setting says for every source, if any has it.
fn steering_fact(
    name: &str,
    sources: &[Arc<Source>],
    of_source: fn(&Steering) -> Option<String>,
) -> Option<(String, String)> {
    let all = Vec::from_iter(sources.iter().map(|source| of_source(&source.steering)));
    let is_set = all.iter().any(Option::is_some);
    is_set.then(|| (name.to_owned(), digest(all.into_iter().map(Option::unwrap_or_default))))
}

/// The digest that the data would have if each file had the size that `size_of` gives, or were not there.
pub fn digest_with(
    job: &Job,
    sources: &[Arc<Source>],
    phases: &Phases,
    size_of: impl Fn(FileId, u64) -> Option<u64>,
) -> String {
    digest(sources.iter().enumerate().map(|(source, files)| {
        let files = files.digest(naming(job), |file, size| size_of(FileId { source, file }, size));
        let later = phases[1..].iter().map(|it| format!(" {}:{}", it.start, it.weights[source]));
        weighted(&files, phases[0].weights[source]) + &later.collect::<String>()
    }))
}

fn naming(job: &Job) -> Naming {
    if job.version().slices_shards() { Naming::Given } else { Naming::Found }
}

/// What one source adds to the data's digest, from the digest of its files and its first weight.
fn weighted(files: &str, weight: u64) -> String {
    format!("{files} {weight}")
}

pub fn tag(path: &Path) -> Tag {
    let (name, mut tag) = (path.file_name().unwrap_or_default().as_encoded_bytes(), Tag::default());
    let end = &name[name.len().saturating_sub(tag.len() - 1)..];
    tag[1..=end.len()].copy_from_slice(end);
    tag[0] = end.iter().fold(1, |check: u8, &byte| check.wrapping_mul(31).wrapping_add(byte));
    tag
}

pub fn xor(one: Tag, other: Tag) -> Tag {
    std::array::from_fn(|at| one[at] ^ other[at])
}

pub fn saved_sources(job: &Job, sources: &[Arc<Source>]) -> Vec<SavedSource> {
    let mut steering = saved_steering::save(sources).into_iter();
    let saved = |((entries, name), source): ((&[DataEntry], _), &Arc<Source>)| SavedSource {
        name,
        files: files_digest(job, source),
        content: source.content_digest(),
        weight: entries[0].weight.clone(),
        limits: entries[0].limits,
        split_special_tokens: match entries.iter().any(|it| it.split_special_tokens.is_some()) {
            true => entries.iter().map(|it| it.split_special_tokens).collect(),
            false => Vec::new(),
        },
        entry: saved_entry(entries),
        steering: steering.next().flatten(),
    };
    job.source_entries().zip(job.source_names()).zip(sources).map(saved).collect()
}

/// The digest that the data would have if `source` were the job's only one.
pub fn files_digest(job: &Job, source: &Source) -> String {
    alone(&source.digest(naming(job), |_, size| Some(size)))
}

/// The [`files_digest`] that `source` has if `holdout` hashes the whole content.
pub fn files_digest_by_content(job: &Job, source: &Source) -> String {
    alone(&source.digest_of_settings(naming(job), |_, size| Some(size)))
}

fn alone(files: &str) -> String {
    digest([weighted(files, integer_weights(&[1.0])[0])])
}

fn saved_entry(entries: &[DataEntry]) -> Option<SavedEntry> {
    let mut all: Vec<_> = entries.iter().map(DataEntry::for_a_state).collect::<Option<_>>()?;
    let data = if all.len() == 1 { all.remove(0) } else { Value::from(all) };
    let text = data.to_string();
    if text.len() <= PLAIN_ENTRY_BYTES {
        return Some(SavedEntry::Plain(data));
    }
    (text.len() <= MAX_ENTRY_BYTES).then(|| SavedEntry::Packed(packed::pack(text.as_bytes())))
}

/// The value of `data` that finds a saved source's files, if the state has it.
pub fn data_of(source: &SavedSource) -> Option<Value> {
    match source.entry.as_ref()? {
        SavedEntry::Plain(data) => Some(data.clone()),
        SavedEntry::Packed(text) => {
            serde_json::from_reader(packed::unpack(text)?.take(MAX_ENTRY_BYTES as u64)).ok()
        }
    }
}

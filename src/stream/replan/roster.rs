//! What a state says of each of its sources, and how those are found again in another job.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::error::{Result, damaged_state, fail};
use crate::job::{DataEntry, Weight};
use crate::order::integer_weights;
use crate::state::{DataPart, Saved};
use crate::stream::{Stream, saved_data};
use crate::text::digest;

/// An entry that takes more than this, such as a long list of URLs, is left out of a state.
const MAX_ENTRY_BYTES: usize = 1024;

/// A source as a state knows it.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Member {
    pub name: String,
    /// The digest that the data would have if this were the job's only source.
    pub files: String,
    /// Only a mixture's sources have these two. A replan that removes one reads it once more.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub weight: Option<Weight>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub entry: Option<Value>,
}

/// The roster's form in a state. The fingerprint has the rest of an only source.
#[derive(Serialize, Deserialize)]
#[serde(untagged)]
enum Stored {
    Only(String),
    Mixture(Vec<Member>),
}

/// The digest of the data of a job whose only source has `files` as its own digest.
fn digest_alone(files: &str) -> String {
    digest([saved_data::weighted(files, integer_weights(&[1.0])[0])])
}

/// The sources of a state, if it names them.
pub fn of_state(saved: &Saved) -> Result<Option<Vec<Member>>> {
    let Some(text) = &saved.roster else { return Ok(None) };
    let members = match serde_json::from_str(text).map_err(|cause| damaged_state(&cause))? {
        Stored::Only(name) => {
            let files = DataPart::parse(&saved.fingerprint.data).digest;
            vec![Member { name, files, weight: None, entry: None }]
        }
        Stored::Mixture(members) => members,
    };
    let is_weight = |it: &Weight| Weight::parse(&serde_json::json!(it)).is_ok();
    if members.is_empty()
        || members.len() != saved.position.window.sources.len()
        || !members.iter().flat_map(|it| &it.weight).all(is_weight)
    {
        return Err(damaged_state(&"its list of sources is impossible"));
    }
    Ok(Some(members))
}

impl Stream {
    /// The digest of each source's files.
    pub(super) fn file_digests(&self) -> impl Iterator<Item = String> {
        self.corpus
            .sources
            .iter()
            .map(|it| it.digest(saved_data::naming(&self.corpus.job), |_, size| Some(size)))
    }

    pub(in crate::stream) fn members(&self) -> Vec<Member> {
        let sources = self
            .corpus
            .job
            .source_entries()
            .zip(self.corpus.job.source_names())
            .zip(self.file_digests());
        let member = |((entries, name), files): ((&[DataEntry], _), String)| {
            let weight = entries[0].weight.clone();
            let entry = weight.as_ref().and_then(|_| entries[0].for_a_state());
            let entry = entry.filter(|entry| entry.to_string().len() <= MAX_ENTRY_BYTES);
            Member { name, files: digest_alone(&files), weight, entry }
        };
        sources.map(member).collect()
    }

    /// What a state says of this stream's sources.
    pub fn roster(&self) -> String {
        let stored = match self.corpus.job.is_mixture() {
            true => Stored::Mixture(self.members()),
            false => Stored::Only(self.corpus.job.source_names().remove(0)),
        };
        serde_json::to_string(&stored).expect("a roster is plain data")
    }
}

/// For each of the `present` sources, which of the `known` ones it is.
///
/// Names decide. But a default name changes when a path with the same end is added, so equal files at
/// the same path are the same source too.
pub fn pair(known: &[&Member], present: &[Member]) -> Result<Vec<Option<usize>>> {
    let (mut pairs, mut is_taken) = (vec![None; present.len()], vec![false; known.len()]);
    let by_name = |was: &Member, is: &Member| was.name == is.name;
    let by_entry = |was: &Member, is: &Member| was.entry.is_some() && was.entry == is.entry;
    let by_files_alone = |was: &Member, is: &Member| was.entry.is_none() || is.entry.is_none();
    for is_same in [by_name, by_entry, by_files_alone] as [fn(&Member, &Member) -> bool; 3] {
        for (at, was) in known.iter().enumerate() {
            let fits = |&index: &usize| {
                pairs[index].is_none()
                    && was.files == present[index].files
                    && is_same(was, &present[index])
            };
            match Vec::from_iter((0..present.len()).filter(|_| !is_taken[at]).filter(fits))[..] {
                [] => {}
                [index] => (pairs[index], is_taken[at]) = (Some(at), true),
                [one, other, ..] => fail!(
                    State,
                    "the state's source {:?} could be {:?} or {:?}, whose files have the same names \
                     and sizes: give the right one that name",
                    was.name,
                    present[one].name,
                    present[other].name
                ),
            }
        }
    }
    let left = known.iter().zip(is_taken).filter(|(_, is_taken)| !is_taken);
    for (was, _) in left {
        if present.iter().zip(&pairs).any(|(is, pair)| pair.is_none() && by_name(was, is)) {
            fail!(
                State,
                "the source {:?} has other files than when the state was saved (their names, sizes, \
                 format, keys or recipe), so its position means nothing in them. Restore its files and \
                 add new ones as a weighted source of their own, or give it a new name to start it afresh",
                was.name
            );
        }
    }
    Ok(pairs)
}

/// What has become of a state's sources, in words. Empty if they are the job's, in the job's order.
pub fn changes(known: &[Member], present: &[Member], pairs: &[Option<usize>]) -> Vec<String> {
    let removed = (0..known.len()).filter(|&at| !pairs.contains(&Some(at)));
    let mut changes: Vec<_> =
        removed.map(|at| format!("{:?} was removed", known[at].name)).collect();
    let shown =
        |weight: &Option<Weight>| weight.as_ref().map_or("not set".into(), Weight::to_string);
    for (Member { name, weight, .. }, pair) in present.iter().zip(pairs) {
        match pair.map(|at| &known[at].weight) {
            None => changes.push(format!("{name:?} was added")),
            Some(was) if was != weight => {
                changes.push(format!(
                    "the weight of {name:?} was {} and is {}",
                    shown(was),
                    shown(weight)
                ));
            }
            Some(_) => {}
        }
    }
    if !pairs.iter().flatten().is_sorted() {
        changes.push("the sources are in another order".into());
    }
    changes
}

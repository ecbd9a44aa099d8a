//! Which of a state's sources is which of a job's.

use crate::error::{Error, Result, error, fail};
use crate::job::Weight;
use crate::state::SavedSource;

/// For each of the `present` sources, which of the `known` ones it is.
///
/// Names decide. But a default name changes with the path, so equal files are the same source too if
/// they have the same path or the same content.
pub fn pair(known: &[&SavedSource], present: &[SavedSource]) -> Result<Vec<Option<usize>>> {
    let (mut pairs, mut is_taken) = (vec![None; present.len()], vec![false; known.len()]);
    let by_name = |was: &SavedSource, is: &SavedSource| was.name == is.name;
    let by_entry =
        |was: &SavedSource, is: &SavedSource| was.entry.is_some() && was.entry == is.entry;
    let by_content = SavedSource::agrees_in_content;
    // A job's only source is known by its files wherever they lie, as in a plain resume.
    let by_files_alone = |was: &SavedSource, is: &SavedSource| {
        [was, is].iter().any(|it| it.weight.is_none() || it.entry.is_none())
    };
    for is_same in [by_name, by_entry, by_content, by_files_alone]
        as [fn(&SavedSource, &SavedSource) -> bool; 4]
    {
        for (at, was) in known.iter().enumerate() {
            let fits = |&index: &usize| {
                pairs[index].is_none()
                    && was.files == present[index].files
                    && !was.differs_in_content(&present[index])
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
        let mut unpaired = present.iter().zip(&pairs).filter(|(_, pair)| pair.is_none());
        if let Some((is, _)) = unpaired.find(|(is, _)| by_name(was, is)) {
            if was.files == is.files {
                return Err(rewritten(was));
            }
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

pub fn rewritten(source: &SavedSource) -> Error {
    error!(
        State,
        "the files of {:?} have the names and sizes that they had when the state was saved, but other \
         content, so its position means nothing in them. Restore the files, or start without the state",
        source.name
    )
}

/// What has become of a state's sources, in words. Empty if they are the job's, in the job's order.
pub fn changes(
    known: &[SavedSource],
    present: &[SavedSource],
    pairs: &[Option<usize>],
) -> Vec<String> {
    let removed = (0..known.len()).filter(|&at| !pairs.contains(&Some(at)));
    let mut changes: Vec<_> =
        removed.map(|at| format!("{:?} was removed", known[at].name)).collect();
    let shown =
        |weight: &Option<Weight>| weight.as_ref().map_or("not set".into(), Weight::to_string);
    for (SavedSource { name, weight, .. }, pair) in present.iter().zip(pairs) {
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

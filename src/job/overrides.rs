//! Flags and keywords over a job file.
//!
//! Most replace what the file says. But whoever gives one may not know the file, so none may undo
//! in passing what keeps documents out of training.

use std::path::Path;

use serde_json::{Value, json};

use super::steering::ExcludeSetting;
use super::values::{Settings, Values, one_or_many};
use super::{data, limits, url};
use crate::error::{Result, fail};
use crate::text::excerpt;

/// These say together what a record is, so an entry that has one of them has them all.
const RECORD_KEYS: [&str; 4] = ["text_key", "messages_key", "prompt_key", "completion_key"];
/// Their defaults let in what the file keeps out, and a program's unset option arrives as null.
const NOT_FOR_NULL: [&str; 5] = ["where", "keep", "split", "max_passes", "max_tokens"];
/// An entry that replaces one of the file's need not have these.
const OF_ONE_ENTRY: [&str; 4] = ["path", "name", "weight", "exclude"];
#[rustfmt::skip]
const JINJA_WORDS: [&str; 10] = ["and", "or", "not", "in", "is", "if", "else", "true", "false", "none"];

/// The settings of a job `file` with those that are `given` over them, whose paths start at `base`.
pub fn put_over(mut file: Settings, mut given: Settings, base: &Path) -> Result<Settings> {
    if has_anywhere(&file, "exclude")
        && given.contains_key("id_key")
        && differs(&file, &given, "id_key")
    {
        fail!(
            Settings,
            "under another id_key, the ids in the job file's exclude would match no document: \
             change both in the file, or leave id_key out"
        );
    }
    match given.remove("data").filter(|data| !data.is_null()) {
        Some(data) => drop(file.insert("data".into(), replace_data(&file, data, &given, base)?)),
        None => check_entries(&mut file, &given)?,
    }
    check_replacements(&file, &given)?;
    join_exclude(&file, &mut given, base)?;
    file.extend(given);
    Ok(file)
}

fn entries_of(file: &Settings) -> impl Iterator<Item = &Settings> {
    file.get("data").into_iter().flat_map(one_or_many).filter_map(Value::as_object)
}

fn has_anywhere(file: &Settings, name: &str) -> bool {
    entries_of(file).chain([file]).any(|keys| keys.contains_key(name))
}

fn differs(one: &Settings, other: &Settings, name: &str) -> bool {
    Values::unchecked(one).get(name) != Values::unchecked(other).get(name)
}

/// Puts the lists that `file` excludes before those of `given`.
fn join_exclude(file: &Settings, given: &mut Settings, base: &Path) -> Result<()> {
    if let Some(mut joined) = ExcludeSetting::parse(&Values::unchecked(file), base)? {
        let added = ExcludeSetting::parse(&Values::unchecked(given), base)?;
        added.into_iter().for_each(|added| joined.add(added));
        given.insert("exclude".into(), json!(joined));
    }
    Ok(())
}

/// Refuses a setting that is `given` where an entry in the `file` would win over it. A limit that is
/// lower than an entry's takes its place.
fn check_entries(file: &mut Settings, given: &Settings) -> Result<()> {
    let entries = match file.get_mut("data") {
        Some(Value::Array(entries)) => entries,
        data => data.map_or(&mut [][..], std::slice::from_mut),
    };
    for entry in entries.iter_mut().filter_map(Value::as_object_mut) {
        limits::lower(entry, given);
        // An entry's `exclude` adds to the job's.
        for (name, value) in given.iter().filter(|(name, it)| !it.is_null() && *name != "exclude") {
            let is_rival = |own: &&String| {
                *own == name || [own, name].iter().all(|key| RECORD_KEYS.contains(&key.as_str()))
            };
            if let Some(own) =
                entry.keys().find(is_rival).filter(|_| entry.get(name) != Some(value))
            {
                fail!(
                    Settings,
                    "{name} would not apply to an entry of data in the job file, which sets its own \
                     {own}: move {own} to the top of the file, or leave {name} out"
                );
            }
        }
    }
    Ok(())
}

/// Refuses a setting that is `given` in place of one that keeps other documents out.
fn check_replacements(file: &Settings, given: &Settings) -> Result<()> {
    for (name, new) in given.iter().filter(|(name, _)| differs(file, given, name)) {
        let divides_anew = match &**name {
            "holdout" => file.contains_key("holdout"),
            "holdout_by" => has_anywhere(file, "holdout"),
            _ => false,
        };
        if divides_anew {
            fail!(
                Settings,
                "this {name} differs from the job file's, so one loader could train on what another \
                 validates with: change {name} in the file, or leave it out"
            );
        }
        let Some(old) = file.get(name) else { continue };
        if new.is_null() && NOT_FOR_NULL.contains(&&**name) {
            fail!(
                Settings,
                "{name} is None or null, which would undo the job file's {name}: leave it out to \
                 keep that, or else remove it from the file"
            );
        }
        let new = new.as_str().map_or_else(|| new.to_string(), str::to_owned);
        let is_filter = name == "where" || (name == "keep" && new.parse() != Ok(1.0));
        let is_lost = |old: &&str| is_filter && !names_in(&new).any(|new| new == *old);
        if let Some(lost) = names_in(old.as_str().unwrap_or_default()).find(is_lost) {
            fail!(
                Settings,
                "this {name} would replace the job file's, {}, and says nothing of {lost:?}: give \
                 one that tests both, or change it in the file",
                excerpt(&old.to_string())
            );
        }
    }
    Ok(())
}

/// The names in an expression, found without a parser, which the client library lacks.
fn names_in(expression: &str) -> impl Iterator<Item = &str> {
    let code = expression.split(['"', '\'']).step_by(2);
    let words = code.flat_map(|it| it.split(|it: char| !it.is_alphanumeric() && it != '_'));
    let is_known = |word: &str| JINJA_WORDS.iter().any(|it| it.eq_ignore_ascii_case(word));
    words.filter(move |word| word.starts_with(|it: char| !it.is_numeric()) && !is_known(word))
}

/// The `data` that is given in place of the file's. An entry over the files of one of those keeps its
/// `exclude`, and must say what becomes of its other keys.
fn replace_data(file: &Settings, mut data: Value, given: &Settings, base: &Path) -> Result<Value> {
    data::anchor(&mut data, base)?;
    let entries = Vec::from_iter(file.get("data").into_iter().flat_map(one_or_many).map(keys_of));
    let replace = |entry: &Value| {
        let mut keys = keys_of(entry);
        let takes = |is_same: fn(&str, &str) -> bool| {
            let has_it =
                |old: &&Settings| paths_of(old).any(|a| paths_of(&keys).any(|b| is_same(a, b)));
            Vec::from_iter(entries.iter().filter(has_it))
        };
        let (same, overlapping) = (takes(|a, b| a == b), takes(overlap));
        let check = |old: &&Settings| check_restated(file, old, &keys, given);
        // A path may stand in several entries, and the new one then replaces any of them.
        if !same.iter().any(|old| check(old).is_ok()) {
            same.iter().chain(&overlapping).try_for_each(check)?;
        }
        let replaced = if same.is_empty() { overlapping } else { same };
        replaced.iter().rev().try_for_each(|old| join_exclude(old, &mut keys, base))?;
        Ok(if keys.contains_key("exclude") { keys.into() } else { entry.clone() })
    };
    one_or_many(&data).iter().map(replace).collect()
}

fn check_restated(file: &Settings, old: &Settings, new: &Settings, given: &Settings) -> Result<()> {
    let is_lost = |name: &&String| {
        !OF_ONE_ENTRY.contains(&name.as_str())
            && !new.contains_key(*name)
            && Values::unchecked(given).get(name).is_none()
            && differs(file, old, name)
    };
    if let Some(name) = old.keys().find(is_lost) {
        fail!(
            Settings,
            "data replaces the job file's entry for {}, and lacks its {name}: give {name} too, or \
             give the new entry a {name} of None to do without",
            url::without_secrets(paths_of(old).next().unwrap_or_default())
        );
    }
    let mut stated = given.clone();
    stated.extend(new.clone());
    stated.retain(|_, value| !value.is_null());
    let mut inherited = file.clone();
    inherited.remove("data");
    inherited.extend(old.clone());
    check_replacements(&inherited, &stated)
}

fn keys_of(entry: &Value) -> Settings {
    entry
        .as_object()
        .cloned()
        .unwrap_or_else(|| Settings::from_iter([("path".into(), entry.clone())]))
}

fn paths_of(entry: &Settings) -> impl Iterator<Item = &str> {
    entry.get("path").into_iter().flat_map(one_or_many).filter_map(Value::as_str)
}

/// Whether two paths or globs may have a file in common.
fn overlap(one: &str, other: &str) -> bool {
    let holds = |outer: &str, inner: &str| match outer.split_once(['*', '?', '[', '{']) {
        Some((start, _)) => inner.starts_with(start),
        None => Path::new(inner).starts_with(outer),
    };
    holds(one, other) || holds(other, one)
}

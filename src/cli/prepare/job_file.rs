//! The job file that reads what a job file was prepared into.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use serde_json::Value;

use super::disk;
use crate::error::{Result, error, fail};
use crate::job::{Job, Settings};

const NAME: &str = "job.toml";
const FIRST_LINE: &str = "# Written by batchring prepare. Paths start at this file's folder.\n";

/// The settings whose work is done once the records are tokens. All others carry over.
#[rustfmt::skip]
const SPENT: &[&str] = &[
    "data", "path", "format", "config", "split", "keep_duplicates", "shuffle_files",
    "text_key", "messages_key", "prompt_key", "completion_key", "where", "template", "holdout",
    "tokenizer", "bos", "eos", "split_special_tokens", "chat_template", "train_on", "on_error",
    "holdout_by", "ignore_fields", "id_key", "exclude", "cache", "cache_bytes",
];

/// `settings` are those that were given for the `job`, and `folders` has one for each source.
pub fn text(settings: &Settings, job: &Job, folders: &[String]) -> Result<String> {
    let left = |given: &Settings| {
        let kept = given.iter().filter(|(name, _)| !SPENT.contains(&name.as_str()));
        Settings::from_iter(kept.map(|(name, value)| (name.clone(), value.clone())))
    };
    let given =
        settings["data"].as_array().map_or(std::slice::from_ref(&settings["data"]), |it| it);
    let mut entries: Vec<_> =
        given.iter().map(|it| it.as_object().map(left).unwrap_or_default()).collect();
    entries.iter_mut().for_each(|entry| drop(entry.remove("name")));
    if !job.is_mixture() {
        let differs =
            |name: &&String| entries.iter().any(|it| it.get(*name) != entries[0].get(*name));
        if let Some(name) = entries.iter().flat_map(Settings::keys).find(differs) {
            fail!(
                Settings,
                "entries without weights are prepared into one folder, so they cannot differ in \
                 {name}: move it to the top of the job file, or give each entry a weight"
            );
        }
    }
    let sources = entries.into_iter().zip(job.source_names()).zip(folders);
    let data = sources.map(|((mut entry, name), folder)| {
        entry.extend([("name".into(), name.into()), ("path".into(), folder.as_str().into())]);
        Value::Object(entry)
    });
    let mut frame = settings.clone();
    frame.retain(|name, _| name == "bos" || name == "eos");
    let mut settings = left(settings);
    // A transform needs the tokenizer's own tokens.
    if job.transforming_setting().is_some() {
        settings.extend(job.tokenizer.clone().map(|name| ("tokenizer".into(), name.into())));
        settings.extend(frame);
    }
    settings.insert("data".into(), data.collect());
    let text = toml::to_string(&settings);
    Ok(FIRST_LINE.to_owned()
        + &text.map_err(|cause| error!(Settings, "cannot write {NAME}: {cause}"))?)
}

/// Whether `prepare` has written this file, under any name.
pub fn is_one(path: &Path) -> bool {
    let (mut start, expected) = (Vec::new(), FIRST_LINE.trim_end().as_bytes());
    let read =
        File::open(path).and_then(|it| it.take(expected.len() as u64).read_to_end(&mut start));
    read.is_ok() && start == expected
}

/// Returns the file's path. One that says something else is kept, as a run may depend on it.
pub fn write(out: &Path, text: &str, shard: u32) -> Result<PathBuf> {
    let (path, draft) = (out.join(NAME), out.join(format!(".{NAME}-{shard}")));
    match std::fs::read(&path) {
        Ok(present) if present == text.as_bytes() => {}
        Ok(_) => fail!(
            Settings,
            "the data is prepared, but {} has other settings than this job: remove or rename it, \
             and run the same command to have it written again",
            path.display()
        ),
        Err(_) => disk::write(&draft, text).and_then(|()| disk::put_in_place(&draft, &path))?,
    }
    Ok(path)
}

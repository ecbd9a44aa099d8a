//! What about the data would make a run worse than it need be, and the cure for each.

use indicatif::DecimalBytes;
use serde::Serialize;

use crate::job::{Job, OnError};
use crate::ledger::Counts;
use crate::source::{FileSummary, Source};
use crate::text::printable;

/// Resuming decodes up to eight runs as far as the position: at this size, many seconds.
const SLOW_RUN_BYTES: u64 = 1 << 30;

/// A run shuffles poorly if it is this much of the data and spans this many windows.
const DOMINANT_SHARE: f64 = 0.25;
const WINDOWS_SPANNED: f64 = 2.0;

const HELD_OUT_SPLITS: [&str; 5] = ["test", "validation", "valid", "val", "dev"];

#[derive(Serialize)]
pub struct Warning {
    pub kind: &'static str,
    pub message: String,
}

pub fn warnings(job: &Job, source: &Source, counts: &Counts) -> Vec<Warning> {
    let mut warnings = Vec::new();
    let mut warn =
        |kind, message: String| warnings.push(Warning { kind, message: printable(&message) });
    if counts.documents == 0 {
        warn("no-documents", "no record gives any tokens, so a job on this data fails".into());
    } else if counts.bad_records > 0 && job.on_error == OnError::Fail {
        let cure = "correct them, or set on_error=\"skip\"";
        warn("bad-records", format!("a job stops at the first bad record it meets: {cure}"));
    }

    let longest_run = |file: &FileSummary| file.runs.iter().copied().max().unwrap_or(0);
    let decoded =
        |file: FileSummary| if file.runs.is_empty() { file.bytes } else { file.runs.iter().sum() };
    if let Some(file) = source.files().max_by_key(longest_run) {
        let (path, bytes) = (file.path.display(), longest_run(&file));
        let (run, cure) = match file.format.as_str() {
            "parquet" => (format!("a row group of {path}"), "write smaller row groups"),
            _ => (path.to_string(), "split it into smaller files, or save it as plain JSON Lines"),
        };
        let cure = format!("run `batchring prepare`, or {cure}");
        let share = bytes as f64 / source.files().map(decoded).sum::<u64>().max(1) as f64;
        let windows = share * counts.tokens as f64 / job.shuffle_tokens as f64;
        if job.shuffle && share > DOMINANT_SHARE && windows > WINDOWS_SPANNED {
            warn(
                "poor-shuffle",
                format!(
                    "{run} is {:.0}% of the data and can only be read from its start, so every epoch \
                 goes through it in the same order over {windows:.0} windows: {cure}",
                    100.0 * share
                ),
            );
        }
        if bytes > SLOW_RUN_BYTES {
            warn(
                "slow-resume",
                format!(
                    "{run} can only be read from its start, so a resume may decode about {} of it: {cure}",
                    DecimalBytes(bytes)
                ),
            );
        }
    }

    let root = source.listing.common_folder();
    let named = |splits: &[&str]| {
        source.listing.files.iter().map(|file| &file.path).find(|path| {
            let relative = path.strip_prefix(root).unwrap_or(path).to_string_lossy().to_lowercase();
            relative.split(|c: char| !c.is_alphabetic()).any(|word| splits.contains(&word))
        })
    };
    if let (Some(_), Some(held_out)) = (named(&["train"]), named(&HELD_OUT_SPLITS)) {
        warn(
            "several-splits",
            format!(
                "{} would be trained on with the training split: give a glob that leaves it out",
                held_out.display()
            ),
        );
    }
    if let Some([one, other]) = source.listing.twins().map(|it| it.map(|path| path.display())) {
        let cure = "give a glob that leaves one out";
        warn(
            "same-data",
            format!("{one} and {other} look like the same data, which would come twice: {cure}"),
        );
    }
    if job.is_mixture() || job.epoch_tokens.is_some() {
        let note = "these figures are for one pass over all files, without weights or epoch_tokens";
        warn("one-pass", format!("{note}: inspect each source alone for its own"));
    }
    warnings
}

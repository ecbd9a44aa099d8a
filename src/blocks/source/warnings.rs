//! What about a source's files is slow or unusual, and the cure for each.
//!
//! None of it needs the records, so a loader can tell its trainer at once.

use indicatif::DecimalBytes;
use serde::Serialize;

use super::Source;
use super::summary::FileSummary;
use crate::job::Job;
use crate::text::printable;

/// Resuming decodes runs as far as the position: at this size, for many seconds.
const SLOW_RUN_BYTES: u64 = 1 << 30;

/// A run shuffles poorly if it is this much of the data and spans this many windows.
const DOMINANT_SHARE: f64 = 0.25;
const WINDOWS_SPANNED: f64 = 2.0;

/// Usual for text, and the guess where the tokens have not been counted.
const BYTES_A_TOKEN: u64 = 4;

#[derive(Clone, Serialize)]
pub struct Warning {
    pub kind: &'static str,
    pub message: String,
}

impl Warning {
    pub fn new(kind: &'static str, message: impl AsRef<str>) -> Self {
        Self { kind, message: printable(message.as_ref()) }
    }
}

impl Source {
    /// `tokens` are those of one pass, if they have been counted.
    pub fn warnings(&self, job: &Job, tokens: Option<u64>) -> Vec<Warning> {
        let longest_run = |file: &FileSummary| file.runs.iter().copied().max().unwrap_or(0);
        let decoded = |file: FileSummary| {
            if file.runs.is_empty() { file.bytes } else { file.runs.iter().sum() }
        };
        let Some(file) = self.files().max_by_key(longest_run) else { return Vec::new() };
        let (path, bytes) = (file.path.display(), longest_run(&file));
        let (run, cure) = match file.format.as_str() {
            "parquet" => (format!("a row group of {path}"), "write smaller row groups"),
            "arrow" => (format!("a batch of {path}"), "write smaller batches"),
            _ => (path.to_string(), "split it into smaller files, or save it as plain JSON Lines"),
        };
        let cure = format!("run `batchring prepare`, or {cure}");
        let all_bytes = self.files().map(decoded).sum::<u64>().max(1);
        let (share, tokens) =
            (bytes as f64 / all_bytes as f64, tokens.unwrap_or(all_bytes / BYTES_A_TOKEN));
        let windows = share * tokens as f64 / job.shuffle_tokens as f64;
        let (whole, pass) =
            if job.is_mixture() { ("its source", "pass") } else { ("the data", "epoch") };
        let poor_shuffle = format!(
            "{run} is {:.0}% of {whole} and can only be read from its start, so every {pass} goes \
             through it in the same order over about {windows:.0} windows: {cure}",
            100.0 * share
        );
        let slow_resume = format!(
            "{run} can only be read from its start, so a resume may decode about {} of it: {cure}",
            DecimalBytes(bytes)
        );
        let shuffles_poorly = job.shuffle && share > DOMINANT_SHARE && windows > WINDOWS_SPANNED;
        let warnings = [
            shuffles_poorly.then(|| Warning::new("poor-shuffle", poor_shuffle)),
            (bytes > SLOW_RUN_BYTES).then(|| Warning::new("slow-resume", slow_resume)),
        ];
        warnings.into_iter().flatten().collect()
    }
}

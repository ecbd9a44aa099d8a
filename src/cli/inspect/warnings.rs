//! What a loader would warn of, and what only reading all records shows.

use super::forecast::Forecast;
use crate::blocks::{Corpus, Warning};
use crate::job::{Job, OnError};
use crate::ledger::Counts;
use crate::stream::LongExamples;

/// `corpus` has all files as one source, and `mixture` has them as a loader does, if that differs.
pub fn warnings(
    job: &Job,
    corpus: &Corpus,
    mixture: Option<&Corpus>,
    counts: &Counts,
    long_examples: LongExamples,
    forecast: Option<&Forecast>,
) -> Vec<Warning> {
    let mut warnings = Vec::new();
    if counts.documents == 0 {
        let message = "no record gives any tokens, so a job on this data fails";
        warnings.push(Warning::new("no-documents", message));
    } else if counts.bad_records > 0 && job.on_error == OnError::Fail {
        let message =
            "a job stops at the first bad record it meets: correct them, or set on_error=\"skip\"";
        warnings.push(Warning::new("bad-records", message));
    }
    warnings.extend(long_examples.refusal(corpus).map(|it| Warning::new("long-examples", it)));
    warnings.extend(corpus.record_warnings.iter().cloned());
    match mixture {
        Some(it) => {
            warnings.extend(it.sources.iter().flat_map(|source| source.warnings(job, None)))
        }
        None => warnings.extend(corpus.sources[0].warnings(job, Some(counts.tokens))),
    }
    if let Some(forecast) = forecast {
        warnings.extend(forecast.warnings(job));
    } else if job.cycles_sources() || job.has_limits() {
        let message = "these figures are for one pass over all files, without weights, limits or \
                       epoch_tokens: add --tokens to see what a run takes from each source";
        warnings.push(Warning::new("one-pass", message));
    }
    warnings
}

//! What a loader would warn of, and what only reading all records shows.

use std::collections::HashSet;

use super::forecast::Forecast;
use crate::blocks::{Corpus, Warning};
use crate::job::{Job, OnError};
use crate::ledger::Counts;
use crate::record::DocumentId;
use crate::stream::LongExamples;

/// The ids of `exclude` that a reading of all the data has not `met`.
pub fn unmatched_ids(corpus: &Corpus, met: &HashSet<DocumentId>) -> Option<Warning> {
    let mut lists = Vec::from_iter(corpus.sources[0].steering.lists());
    lists.sort_by_key(|list| list.digest);
    lists.dedup_by_key(|list| list.digest);
    let mut unmatched = lists.iter().flat_map(|list| &list.ids).filter(|id| !met.contains(id));
    let (first, more) = (unmatched.next()?, unmatched.count());
    let message = format!(
        "exclude has ids of no document that this job reads: {first} and {more} more. Check that \
         they are of this data, with the same id_key and template"
    );
    Some(Warning::new("unmatched-ids", message))
}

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

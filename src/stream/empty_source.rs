//! Why a whole pass over a source has given no token.

use crate::blocks::{BadRecord, Corpus};
use crate::error::{Error, error};
use crate::job::VALIDATION_SPLIT;
use crate::ledger::Counts;

/// `passed` counts what the pass has met. `differs_from_auto` says that `overflow` has cut or dropped
/// something.
pub fn explain(
    corpus: &Corpus,
    source: usize,
    passed: Counts,
    first_bad: Option<&BadRecord>,
    differs_from_auto: bool,
) -> Error {
    let files = &corpus.sources[source];
    let entries = corpus.job.source_entries().nth(source).unwrap_or_default();
    let is_validation = entries.iter().any(|it| it.split.as_deref() == Some(VALIDATION_SPLIT));
    let cause = match first_bad.map(|bad| files.error_of(bad)) {
        Some(bad) => format!("every record is bad, empty or dropped; for instance {bad}"),
        None if passed.documents == 0 && passed.held_out_records > 0 && is_validation => {
            format!(
                "its split \"{VALIDATION_SPLIT}\" is empty, as holdout leaves {} of its records to \
                 training and none here. Raise holdout, for training too",
                passed.held_out_records
            )
        }
        None if let Some(cause) = passed.left_out_cause().filter(|_| passed.documents == 0) => {
            cause
        }
        None if files.steering.is_set() => {
            "exclude or keep leaves out every document that has any. To stop one source of a \
             mixture, give it a weight of 0"
                .to_owned()
        }
        None if corpus.has_examples => {
            "every example is dropped: none has an assistant's turn or a completion that fits \
             in seq_len"
                .to_owned()
        }
        None if differs_from_auto => {
            "every document is empty, or longer than seq_len and dropped".to_owned()
        }
        None => "it has no records, or only empty ones".to_owned(),
    };
    error!(Data, "{} gives no tokens: {cause}", files.name())
}

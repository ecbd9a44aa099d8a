//! JSON records to documents in file order, through the daemon's own reader and workers.

use std::path::Path;
use std::sync::Arc;

use serde_json::Value;

use crate::blocks::{Block, Corpus, Scan};
use crate::catalog::{Inputs, Listing};
use crate::error::Result;
use crate::job::{Job, Settings};
use crate::ledger::Ledger;
use crate::storage::Storage;
use crate::sync::Waiter;
use crate::tokenize::{Definition, confined};

/// The job that reads `settings["data"]` in order as `format`. Relative names start at `folder`.
pub fn job_in_file_order(mut settings: Settings, format: &str, folder: &Path) -> Result<Job> {
    settings.entry("seq_len").or_insert(1.into());
    settings.extend([("format".into(), format.into()), ("shuffle".into(), Value::Bool(false))]);
    // The original classes read every file that they are given.
    settings.insert("keep_duplicates".into(), Value::Bool(true));
    Ok(Job { text_only: format != "ids", opens_every_file: true, ..Job::parse(&settings, folder)? })
}

pub fn open_stream(job: Job, tokenizer: Definition) -> Result<Arc<Corpus>> {
    let inputs = Inputs {
        listings: vec![Listing::of(&job.data, &Storage::default())?.into()],
        steering: vec![Arc::default()],
        tokenizer: Some(tokenizer),
    };
    confined(|| Corpus::open(job, &inputs))
}

/// Calls `visit` with each block of documents. The ledger counts what was read and what was not.
pub fn scan(
    corpus: &Arc<Corpus>,
    waiter: &dyn Waiter,
    mut visit: impl FnMut(&Block, &mut Ledger) -> Result<()>,
) -> Result<Ledger> {
    let (mut scan, mut ledger) = (Scan::new(corpus), Ledger::default());
    while let Some(block) = scan.next(waiter)? {
        waiter.check()?;
        ledger += block.ledger;
        for index in 0..block.document_count() {
            ledger.documents += 1;
            ledger.tokens += u64::from(block.document_len(index));
        }
        visit(block, &mut ledger)?;
    }
    Ok(ledger)
}

/// The ledger's usual counts and those named in `more`, under the names that a loader gives them.
pub fn stats(ledger: &Ledger, more: &[&str]) -> Settings {
    let always = ["documents", "tokens", "empty_documents", "bad_records", "repaired_records"];
    let all = serde_json::json!(ledger);
    always.iter().chain(more).map(|&name| (name.to_owned(), all[name].clone())).collect()
}

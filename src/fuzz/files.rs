//! Bytes as the files of a source, and what each way of reading that finds.

use std::ops::ControlFlow::Continue;
use std::ops::Range;
use std::path::Path;

use serde_json::Value;

use crate::blocks::{Item, Locator, ReadBuffers, Side, Source};
use crate::error::Result;
use crate::format::Endings;
use crate::job::Job;
use crate::record::{Content, Record, RecordError};

/// Each record that is not blank, as text.
pub type Found = Vec<(Locator, String)>;

/// Writes the `files`, and opens the first as a job's data. It gives `None` if that is refused.
pub fn open(folder: &Path, files: &[(&str, &[u8])], settings: &Value) -> Option<Source> {
    files.iter().for_each(|(name, bytes)| std::fs::write(folder.join(name), bytes).unwrap());
    let mut job = serde_json::json!({"data": files[0].0, "tokenizer": "builtin", "seq_len": 1, "on_error": "skip"});
    let job = job.as_object_mut().unwrap();
    job.extend(settings.as_object().unwrap().clone());
    let source = Source::of_job(&Job::parse(job, folder).unwrap()).ok()?;
    source.learn_endings(Endings { eos: Some(0), is_named: true }, false).unwrap();
    Some(source)
}

pub fn show(record: Result<Record, RecordError>) -> Option<String> {
    match record.map(|record| record.content) {
        Ok(Content::Blank) => None,
        Ok(Content::Text(text)) => Some(format!("text {text}")),
        Ok(Content::Ids(ids)) => {
            for (ids, runs) in ids.documents() {
                check_runs(runs, ids.len());
            }
            Some(format!("{ids:?}"))
        }
        Ok(Content::Example(example)) => Some(format!("{example:?}")),
        Err(cause) => Some(format!("bad {cause}")),
    }
}

/// The runs without loss must be in order, and inside their document.
fn check_runs(runs: impl Iterator<Item = Range<u32>>, len: usize) {
    assert!(runs.flat_map(|run| [run.start, run.end]).chain([len as u32]).is_sorted());
}

pub fn in_order(source: &Source) -> Result<Found> {
    let mut found = Found::new();
    let walked = source.for_each_record(|locator, record| {
        found.extend(show(record).map(|shown| (locator, shown)));
        Continue(())
    });
    walked.map(|()| found)
}

pub fn by_blocks(source: &Source) -> Result<Found> {
    let (mut found, mut buffers) = (Found::new(), ReadBuffers::default());
    let mut _decoder = None;
    for mut visit in source.pass(None, 0).unwrap() {
        loop {
            let request = source.request(source.block_of(&visit));
            while !source.approach(&request) {}
            let read = source.read_block(&request, Side::Own, &mut buffers, |at, item| {
                found.extend(show_item(source, at, item).map(|shown| (at, shown)));
                Continue(())
            });
            _decoder = request.decoder();
            if !read?.continues {
                break;
            }
            visit.part += 1;
        }
    }
    Ok(found)
}

fn show_item(source: &Source, at: Locator, item: Result<Item, RecordError>) -> Option<String> {
    match item {
        Ok(Item::Record(record)) => show(Ok(record)),
        Ok(Item::Stored { first_token, len, untrained, .. }) => {
            let mut ids = Vec::new();
            source
                .append_stored(at.file, first_token..first_token + u64::from(len), &mut ids)
                .unwrap();
            assert_eq!(ids.len(), len as usize);
            check_runs(untrained.iter().cloned(), ids.len());
            Some(format!("{ids:?} {untrained:?}"))
        }
        Err(cause) => show(Err(cause)),
    }
}

//! The rows of Hetu's dataset: each document's ids, held end to end without padding.

use std::ops::ControlFlow;
use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde_json::json;

use super::vocabulary::HetuVocabulary;
use crate::blocks::{Block, Locator, Source};
use crate::compat::documents;
use crate::compat::reply::{CompatReply, NumpyArray};
use crate::error::{Error, Result};
use crate::job::{BUILTIN_TOKENIZER, Job, OnError, Overflow, Settings, TokenChoice};
use crate::ledger::Ledger;
use crate::pack::Segment;
use crate::record::{Content, Record};
use crate::sync::Waiter;
use crate::text::excerpt;

const CUTS: [&str; 6] = [
    "truncated_documents",
    "truncated_tokens",
    "split_documents",
    "repeated_tokens",
    "dropped_documents",
    "dropped_tokens",
];

#[derive(Deserialize)]
pub struct HetuJson {
    job: Settings,
    vocab_file: PathBuf,
    merge_file: PathBuf,
    add_eos: bool,
}

impl HetuJson {
    /// Replies with all ids end to end, each row's start among them, and each row's length.
    pub fn read(mut self, waiter: &dyn Waiter) -> Result<CompatReply> {
        // A job must name a tokenizer, but the definition below is the one that is used.
        self.job.insert("tokenizer".into(), BUILTIN_TOKENIZER.into());
        self.job.insert("split_special_tokens".into(), true.into());
        let job = documents::job_in_file_order(self.job, "json", Path::new("/"))?;
        let HetuVocabulary { definition, end_of_text, doubt, numbering } =
            HetuVocabulary::read(&self.vocab_file, &self.merge_file)?;
        let eos = if self.add_eos { TokenChoice::Id(end_of_text) } else { TokenChoice::None };
        let job = Job { eos, ..job };
        let corpus = documents::open_stream(job, definition)?;
        let (job, source) = (&corpus.job, &corpus.sources[0]);

        let (mut rows, mut ids) = (JoinedRows::new(numbering.highest_id()), Vec::new());
        let ledger = documents::scan(&corpus, waiter, |block, ledger| {
            if job.on_error == OnError::Fail {
                refuse_what_hetu_refuses(source, block)?;
            }
            for index in 0..block.document_count() {
                let kept = kept_tokens(job, block.document_len(index), ledger);
                ids.clear();
                block.append_ids(index, 0..kept, &mut ids)?;
                let unknown = |piece| unknown_piece(source, block.locator(index), piece);
                numbering.translate(&mut ids).map_err(unknown)?;
                rows.push(&ids, job, ledger);
            }
            Ok(())
        });
        // Hetu's name for `text_key` is `key`.
        let renamed =
            |it: Error| Error::new(it.kind(), it.to_string().replace("see text_key", "see key"));
        let ledger = ledger.map_err(renamed)?;
        let value = json!({
            "pad_id": numbering.pad_id(),
            "doubt": doubt,
            "stats": documents::stats(&ledger, &CUTS),
        });
        Ok(CompatReply::of(value).with(rows.ids).with(rows.starts).with(rows.lengths))
    }
}

struct JoinedRows {
    /// The ids take 16 bits each if the vocabulary allows it.
    ids: NumpyArray,
    id_count: i64,
    starts: Vec<i64>,
    lengths: Vec<i64>,
}

impl JoinedRows {
    fn new(highest_id: u32) -> Self {
        let is_narrow = u16::try_from(highest_id).is_ok();
        let ids = if is_narrow { NumpyArray::U16(Vec::new()) } else { NumpyArray::I32(Vec::new()) };
        Self { ids, id_count: 0, starts: Vec::new(), lengths: Vec::new() }
    }

    fn push(&mut self, document: &[u32], job: &Job, ledger: &mut Ledger) {
        let whole = Segment::new(0, 0, document.len() as u32);
        for row in whole.split(job.seq_len, job.overlap).filter(|row| row.len > 0) {
            self.starts.push(self.id_count + i64::from(row.start));
            self.lengths.push(row.len.into());
            ledger.repeated_tokens += u64::from(row.repeated);
        }
        ledger.split_documents += u64::from(whole.len > job.seq_len);
        self.id_count += i64::from(whole.len);
        match &mut self.ids {
            NumpyArray::U16(ids) => ids.extend(document.iter().map(|&id| id as u16)),
            NumpyArray::I32(ids) => ids.extend(document.iter().map(|&id| id as i32)),
            _ => unreachable!("ids are of the types that `new` chooses"),
        }
    }
}

/// How many of a document's tokens go into rows. The rest are entered in the ledger.
fn kept_tokens(job: &Job, len: u32, ledger: &mut Ledger) -> u32 {
    let (kept, documents, tokens) = match job.overflow {
        _ if len <= job.seq_len => return len,
        Overflow::Auto | Overflow::Split => return len,
        Overflow::Truncate => {
            (job.seq_len, &mut ledger.truncated_documents, &mut ledger.truncated_tokens)
        }
        Overflow::Drop => (0, &mut ledger.dropped_documents, &mut ledger.dropped_tokens),
    };
    *documents += 1;
    *tokens += u64::from(len - kept);
    kept
}

/// The daemon passes over blank lines and repairs lone surrogates. Hetu raises an error for both.
/// Blank lines at a file's end are let through: editors leave them, and they hide no lost record.
fn refuse_what_hetu_refuses(source: &Source, block: &Block) -> Result<()> {
    let is_blank = |record: &Record| matches!(record.content, Content::Blank);
    if let Some(blank) = block.first_blank
        && find_from(source, blank, |record| !is_blank(record))?.is_some()
    {
        let cause = "the line is blank: remove it, or pass over it with on_error=\"skip\"";
        return Err(source.error_at(blank, cause));
    }
    if block.ledger.repaired_records > 0
        && let Some(repaired) = find_from(source, block.locator(0), |record| record.repaired)?
    {
        let cause = "the text has a lone surrogate: mend it, or replace it with on_error=\"skip\"";
        return Err(source.error_at(repaired, cause));
    }
    Ok(())
}

/// The first readable record from `start` to the end of its file that is `sought`.
fn find_from(
    source: &Source,
    start: Locator,
    sought: impl Fn(&Record) -> bool,
) -> Result<Option<Locator>> {
    let mut found = None;
    source.read_from(start, |locator, record| {
        found = record.is_ok_and(|record| sought(&record)).then_some(locator);
        if found.is_some() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    })?;
    Ok(found)
}

fn unknown_piece(source: &Source, locator: Locator, piece: &str) -> Error {
    let cause = format!(
        "the text needs the piece {:?}, which vocab_file lacks: \
         use a vocabulary that has every byte and the result of every merge",
        excerpt(piece)
    );
    source.error_at(locator, &cause)
}

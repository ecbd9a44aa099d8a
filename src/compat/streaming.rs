//! The streaming dataset: JSON records, tokenized again for each chunk that is asked for.

use std::ops::Range;
use std::path::PathBuf;
use std::sync::Mutex;
use std::sync::atomic::{AtomicI64, Ordering};

use serde::Deserialize;

use super::chunks::Chunking;
use super::documents;
use super::lazy::{ItemIndex, ItemIndexBuilder, Itemize, LazyFiles, LongRecords};
use super::reply::{CompatReply, room_for};
use crate::catalog::read_tokenizer;
use crate::error::{Result, error};
use crate::job::{Job, Settings, TokenChoice};
use crate::record::Content;
use crate::record::error::RecordError;
use crate::storage::Storage;
use crate::sync::Waiter;
use crate::text::printable;
use crate::tokenize::{Definition, Tokenizer, confined};

#[derive(Deserialize)]
pub struct ChunksDescription {
    job: Settings,
    /// The folder that a tokenizer's relative path starts from.
    folder: PathBuf,
    /// The tokenizer itself. If it is given, the job's `tokenizer` is only a name for messages.
    tokenizer_json: Option<String>,
    add_special_tokens: bool,
    chunking: Chunking,
    padded: bool,
}

pub struct Chunks {
    pub job: Job,
    pub tokenizer: Tokenizer,
    definition: Definition,
    chunking: Chunking,
    padded: bool,
    long_records: Mutex<LongRecords>,
    /// The item after the one that was asked for last.
    next_item: AtomicI64,
}

impl Itemize for Chunks {
    fn read_ids(&self, content: Content, ids: &mut Vec<u32>) -> Result<(), RecordError> {
        let Content::Text(text) = content else { return Ok(()) };
        let (split_special, notes) = (self.job.split_special_tokens, &mut Default::default());
        confined(|| self.tokenizer.encode_around(text.into(), split_special, ids, notes).map(drop))
    }

    fn count(&self, len: u32) -> u64 {
        self.chunking.count(len)
    }
}

impl Chunks {
    pub fn open(path: String, description: ChunksDescription) -> Result<Self> {
        let ChunksDescription { mut job, folder, tokenizer_json, chunking, padded, .. } =
            description;
        job.insert("data".into(), path.into());
        let eos =
            if description.add_special_tokens { TokenChoice::Frame } else { TokenChoice::None };
        let job = Job { eos, ..documents::job_in_file_order(job, "json", &folder)? };
        let name = job.tokenizer.as_deref().unwrap_or_default();
        let definition = match tokenizer_json {
            Some(json) => Definition::in_memory(name, vec![json.into()]),
            None => read_tokenizer(&job, &Storage::default())?
                .ok_or_else(|| error!(Settings, "there is no tokenizer"))?,
        };
        let tokenizer = confined(|| Tokenizer::build(&definition, &job))?;
        let (long_records, next_item) = Default::default();
        Ok(Self { job, tokenizer, definition, chunking, padded, long_records, next_item })
    }

    /// Tokenizes every record once, to index the chunks and count their tokens.
    pub fn index(&self, waiter: &dyn Waiter) -> Result<(ItemIndexBuilder, Settings)> {
        let stream = documents::open_stream(self.job.clone(), self.definition.clone())?;
        let (mut index, mut padding) = (ItemIndexBuilder::default(), 0);
        let ledger = documents::scan(&stream, waiter, |block, ledger| {
            for document in 0..block.document_count() {
                let (len, mut count, mut end) = (block.document_len(document), 0, 0);
                for chunk in self.chunking.of(len) {
                    (count, end) = (count + 1, chunk.start + chunk.len);
                    ledger.repeated_tokens += u64::from(chunk.repeated);
                    padding += u64::from(self.width(chunk.len) - chunk.len);
                }
                ledger.dropped_tokens += u64::from(len - end);
                index.push(block.locator(document), count);
            }
            Ok(())
        })?;
        let mut stats = documents::stats(&ledger, &["repeated_tokens", "dropped_tokens"]);
        stats.insert("padding_tokens".into(), padding.into());
        Ok((index, stats))
    }

    /// Replies with the items' ids end to end, their masks end to end, and their sizes.
    pub fn read(&self, files: &LazyFiles, index: ItemIndex, wanted: &[i64]) -> Result<CompatReply> {
        let chunks = self.chunks(files, index, wanted)?;
        let sizes: Vec<i64> = chunks.iter().map(|it| self.width(it.len() as u32).into()).collect();
        let total = sizes.iter().sum::<i64>() as u64;
        let (mut ids, mut mask) = (room_for::<i64>(total)?, room_for::<i64>(total)?);
        for (chunk, &size) in chunks.iter().zip(&sizes) {
            let end = ids.len() + size as usize;
            ids.extend(chunk.iter().map(|&id| i64::from(id)));
            mask.resize(ids.len(), 1);
            ids.resize(end, self.tokenizer.pad_id().into());
            mask.resize(end, 0);
        }
        Ok(CompatReply::default().with(ids).with(mask).with(sizes))
    }

    /// The text of `ids`, safe to show in a terminal.
    pub fn decode(&self, ids: &[u32]) -> String {
        printable(&confined(|| self.tokenizer.decode(ids)))
    }

    fn chunks(&self, files: &LazyFiles, index: ItemIndex, wanted: &[i64]) -> Result<Vec<Vec<u32>>> {
        // The lock is only tried, as in `LazyFiles::visit`.
        let mut long = self.long_records.try_lock().ok().filter(|_| !self.is_in_order(wanted));
        let (mut chunks, mut unread) = (vec![Vec::new(); wanted.len()], Vec::new());
        for (at, &item) in wanted.iter().enumerate() {
            let ids = match long.as_ref().and_then(|long| long.find(item as u64)) {
                Some((record, nth)) => {
                    record.read(self, &files.source, self.tokens_of(record.len, nth))?
                }
                None => None,
            };
            match ids {
                Some(ids) => chunks[at] = ids,
                None => unread.push(at),
            }
        }
        let items = Vec::from_iter(unread.iter().map(|&at| wanted[at] as u64));
        let mut added = Ok(());
        files.visit(self, index, &items, |at, document, nth| {
            let Range { start, end } = self.tokens_of(document.len() as u32, nth);
            chunks[unread[at]] = document[start as usize..end as usize].to_vec();
            if let (Some(long), Ok(())) = (&mut long, &added) {
                added = long.add(self, &files.source, index, items[at] - nth, document);
            }
        })?;
        added.map(|()| chunks)
    }

    /// Whether the items follow each other, or a single one those before. A record is then
    /// tokenized only once anyway.
    fn is_in_order(&self, wanted: &[i64]) -> bool {
        let next = self.next_item.swap(wanted.last().map_or(0, |it| it + 1), Ordering::Relaxed);
        match wanted {
            [item] => *item == next,
            _ => wanted.is_sorted_by(|item, next| item + 1 == *next),
        }
    }

    fn tokens_of(&self, len: u32, nth: u64) -> Range<u32> {
        let chunk = self.chunking.nth(len, nth);
        chunk.start..chunk.start + chunk.len
    }

    fn width(&self, len: u32) -> u32 {
        if self.padded { self.chunking.size } else { len }
    }
}

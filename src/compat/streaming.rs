//! The streaming dataset: JSON records, tokenized again for each chunk that is asked for.

use std::path::PathBuf;

use serde::Deserialize;

use super::chunks::Chunking;
use super::documents;
use super::lazy::{ItemIndex, ItemIndexBuilder, Itemize, LazyFiles};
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
}

impl Itemize for Chunks {
    fn read_ids(&self, content: Content, ids: &mut Vec<u32>) -> Result<(), RecordError> {
        let Content::Text(text) = content else { return Ok(()) };
        let (split_special, notes) = (self.job.split_special_tokens, &mut Default::default());
        confined(|| self.tokenizer.encode_around(text, split_special, ids, notes).map(drop))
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
        Ok(Self { job, tokenizer, definition, chunking, padded })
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
        let wanted: Vec<_> = wanted.iter().map(|&item| item as u64).collect();
        let mut chunks = vec![Vec::new(); wanted.len()];
        files.visit(self, index, &wanted, |at, document, nth| {
            let chunk = self.chunking.nth(document.len() as u32, nth);
            chunks[at] = document[chunk.start as usize..][..chunk.len as usize].to_vec();
        })?;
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

    fn width(&self, len: u32) -> u32 {
        if self.padded { self.chunking.size } else { len }
    }
}

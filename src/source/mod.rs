//! One source's blocks in order; docs/formats.md specifies the order.
//!
//! `listing` finds the files, and `opening` has their formats told. `walk` orders the blocks, and
//! `read` reads each, through a `tape` if it belongs to a run.

mod first_examples;
#[cfg(test)]
mod fuzz;
mod listing;
mod opening;
mod read;
mod share;
mod tape;
mod walk;
mod warnings;

use std::path::Path;
use std::sync::Arc;

use crate::error::{Error, Result, error};
use crate::format::{Layout, Lookup};
use crate::frozen::{BLOCK_BYTES, DOCUMENTS_A_BLOCK, MAX_TOTAL_WIDTH, MAX_WIDTH};
use crate::job::Job;
use crate::order::{Permutation, Purpose, Rng};
use crate::text::digest;
pub use listing::Listing;
pub use read::{Item, Request, Scratch};
use tape::{Run, Tapes};
pub use walk::BlockId;
use walk::{Shape, Walk};
pub use warnings::Warning;

/// The files that are shuffled together: a whole job's, or one weighted entry's.
pub struct Source {
    pub listing: Arc<Listing>,
    layouts: Vec<Layout>,
    /// For each file, then for the end: the blocks before it that can be read alone.
    first_blocks: Vec<u64>,
    /// Likewise the documents of Megatron files.
    first_documents: Vec<u64>,
    runs: Vec<Run>,
    tapes: Tapes,
    width: usize,
    prefer_ids: bool,
    text_only: bool,
}

/// Where a record is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Locator {
    pub file: u32,
    /// From 0: its first byte in the decoded text, its Parquet row, or its Megatron document.
    pub offset: u64,
}

/// A record that cannot be used.
#[derive(Clone)]
pub struct BadRecord {
    pub locator: Locator,
    pub lookup: Lookup,
    pub cause: String,
}

/// One file as a report shows it.
pub struct FileSummary<'a> {
    pub path: &'a Path,
    pub bytes: u64,
    pub format: String,
    /// For each part that must be read from its start, about how many bytes it decodes to.
    pub runs: Vec<u64>,
}

impl Source {
    /// Finds out what each file is. The job has this many `sources`.
    pub fn open(listing: Arc<Listing>, job: &Job, sources: usize) -> Result<Self> {
        let prefer_ids = job.tokenizer.is_none();
        let layouts = opening::layouts(&listing.files, prefer_ids)?;
        let (mut first_blocks, mut first_documents, mut runs) = (vec![0], vec![0], Vec::new());
        for (at, layout) in layouts.iter().enumerate() {
            runs.extend((0..).zip(runs_of(layout)).map(|(row_group, bytes)| Run {
                file: at as u32,
                row_group,
                blocks_before: first_blocks[at],
                estimated_blocks: bytes.div_ceil(BLOCK_BYTES),
                blocks: u64::MAX.into(),
            }));
            let documents = layout.tokens().map_or(0, |tokens| tokens.documents());
            let blocks = layout
                .records()
                .map_or(documents.div_ceil(DOCUMENTS_A_BLOCK), |records| records.blocks());
            first_blocks.push(first_blocks[at] + blocks);
            first_documents.push(first_documents[at] + documents);
        }
        let width = (MAX_TOTAL_WIDTH / sources).clamp(1, MAX_WIDTH);
        let tapes = Tapes::new(width);
        Ok(Self {
            listing,
            layouts,
            first_blocks,
            first_documents,
            runs,
            tapes,
            width,
            prefer_ids,
            text_only: job.text_only,
        })
    }

    /// All of a job's files as one source.
    pub fn of_job(job: &Job) -> Result<Self> {
        Self::open(Listing::of(&job.data)?.into(), job, 1)
    }

    /// What to call it in a message.
    pub fn name(&self) -> &str {
        &self.listing.name
    }

    pub fn file_count(&self) -> usize {
        self.listing.files.len()
    }

    /// Files in the given folders whose names say that they are not data.
    pub fn passed_over(&self) -> usize {
        self.listing.passed_over.len()
    }

    pub fn files(&self) -> impl Iterator<Item = FileSummary<'_>> {
        self.listing.files.iter().zip(&self.layouts).map(|(file, layout)| FileSummary {
            path: &file.path,
            bytes: file.size(),
            format: layout.name(),
            runs: runs_of(layout),
        })
    }

    /// Whether any of its documents are Megatron's, which are read only when a row needs them.
    pub fn has_stored_documents(&self) -> bool {
        self.layouts.iter().any(|layout| layout.tokens().is_some())
    }

    /// A digest of what shapes the stream. Moving all the files together keeps it.
    pub fn digest(&self) -> String {
        self.digest_of(&Vec::from_iter(0..self.file_count()))
    }

    /// The digest that it would have with only these of its files.
    pub fn digest_of(&self, files: &[usize]) -> String {
        let path =
            |at: Option<&usize>| at.map_or(Path::new("/none"), |&at| &self.listing.files[at].path);
        let root = listing::common_folder(path(files.first()), path(files.last()));
        digest(files.iter().flat_map(|&at| {
            let (file, layout) = (&self.listing.files[at], &self.layouts[at]);
            let relative = file.path.strip_prefix(root).expect("the folder is common to all");
            let relative = relative.as_os_str().as_encoded_bytes().to_vec();
            let sizes = file.with_companions().flat_map(|part| part.size().to_le_bytes()).collect();
            let format = Some(layout.name()).filter(|name| name != "jsonl").map(String::into_bytes);
            let keys = Some(&*file.example_keys).filter(|keys| keys.is_set());
            let keys = keys.map(|keys| serde_json::json!(keys).to_string().into_bytes());
            [relative, sizes, file.text_key.as_bytes().to_vec()]
                .into_iter()
                .chain(format)
                .chain(keys)
        }))
    }

    /// One pass's blocks from `place` on, each with its place; `None` if there is no such place.
    /// `seeds` gives the generators of a shuffle.
    pub fn walk(&self, seeds: Option<&dyn Fn(Purpose) -> Rng>, place: u64) -> Option<Blocks<'_>> {
        let blocks = self.first_blocks[self.file_count()];
        let shape = Shape { blocks, runs: &self.runs, width: self.width as u64 };
        let documents = self.first_documents[self.file_count()];
        let order = seeds.map(|rng| Permutation::new(documents, rng(Purpose::StoredDocuments)));
        Some(Blocks { source: self, walk: Walk::new(shape, seeds, place)?, documents: order })
    }

    /// Where a record is, as a message says it.
    pub fn describe(&self, Locator { file, offset }: Locator, lookup: Lookup) -> String {
        let path = self.listing.files[file as usize].path.display();
        let within = match &self.layouts[file as usize] {
            Layout::Records(records) => records.describe(offset, lookup),
            Layout::Tokens(_) => Some(format!("document {}", offset + 1)),
        };
        within.map_or_else(|| path.to_string(), |within| format!("{path}, {within}"))
    }

    /// It reads a text up to the record, to name its line.
    pub fn error_at(&self, locator: Locator, cause: &str) -> Error {
        error!(Data, "{}: {cause}", self.describe(locator, Lookup::Always))
    }

    pub fn error_of(&self, bad: &BadRecord) -> Error {
        error!(Data, "{}: {}", self.describe(bad.locator, bad.lookup), bad.cause)
    }

    fn file_of(&self, block: u64) -> usize {
        self.first_blocks.partition_point(|&first| first <= block) - 1
    }
}

/// The blocks of one pass, each with its place.
pub struct Blocks<'a> {
    source: &'a Source,
    walk: Walk<'a>,
    /// The order of all Megatron documents, under a shuffle.
    documents: Option<Permutation>,
}

impl Iterator for Blocks<'_> {
    type Item = (u64, BlockId);

    fn next(&mut self) -> Option<Self::Item> {
        let (place, mut block) = self.walk.next()?;
        if let (&BlockId::Alone(number), Some(order)) = (&block, &self.documents)
            && let Layout::Tokens(_) = self.source.layouts[self.source.file_of(number)]
        {
            block = BlockId::Shuffled(number, order.clone());
        }
        Some((place, block))
    }
}

fn runs_of(layout: &Layout) -> Vec<u64> {
    layout.records().map_or_else(Vec::new, |records| records.runs())
}

//! Files to records; docs/formats.md says what is read, and in what order.
//!
//! `listing` finds the files and `sniff` tells what they are. A file divides into blocks that can
//! be read alone (`lines`, `megatron`), or into runs that must be decoded in order (`frames`,
//! `parquet`, through a `tape`). `walk` orders the blocks, and `parser` reads each record.

mod first_examples;
#[cfg(test)]
mod fuzz;
mod listing;
mod read;
mod share;
mod tape;
mod walk;

use crate::error::{Error, Result, error};
use crate::format::layout::Layout;
use crate::format::text::frames;
use crate::frozen::{BLOCK_BYTES, MAX_TOTAL_WIDTH, MAX_WIDTH};
use crate::job::Job;
use crate::order::{Permutation, Purpose, Rng};
use crate::record::parser::Syntax;
use crate::text::digest;
pub use listing::Listing;
pub use read::{Item, Request, Scratch};
use tape::{Run, Tapes};
pub use walk::BlockId;
use walk::{Shape, Walk};

/// The files that are shuffled together: a whole job's, or one weighted entry's.
pub struct Source {
    pub listing: Listing,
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

/// A record that cannot be used. Its line number is worked out only if it is reported.
#[derive(Clone)]
pub struct BadRecord {
    pub locator: Locator,
    pub cause: String,
}

/// One file as a report shows it.
pub struct FileSummary<'a> {
    pub path: &'a std::path::Path,
    pub bytes: u64,
    pub format: String,
    /// For each part that must be read from its start, about how many bytes it decodes to.
    pub runs: Vec<u64>,
}

impl Source {
    /// Finds out what each file is. The job has this many `sources`.
    pub fn open(listing: Listing, job: &Job, sources: usize) -> Result<Self> {
        let prefer_ids = job.tokenizer.is_none();
        let layouts = Layout::of_all(&listing.files, prefer_ids)?;
        let (mut first_blocks, mut first_documents, mut runs) = (vec![0], vec![0], Vec::new());
        for (at, (file, layout)) in listing.files.iter().zip(&layouts).enumerate() {
            runs.extend((0..).zip(layout.runs(file)).map(|(row_group, bytes)| Run {
                file: at as u32,
                row_group,
                blocks_before: first_blocks[at],
                estimated_blocks: bytes.div_ceil(BLOCK_BYTES),
                blocks: u64::MAX.into(),
            }));
            let documents = if let Layout::Megatron(pair) = layout { pair.documents() } else { 0 };
            first_blocks.push(first_blocks[at] + layout.blocks(file));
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
        Self::open(Listing::of(&job.data)?, job, 1)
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
            bytes: file.size,
            format: layout.name(),
            runs: layout.runs(file),
        })
    }

    /// Whether any of its documents are Megatron's, which are read only when a row needs them.
    pub fn has_stored_documents(&self) -> bool {
        self.layouts.iter().any(|layout| matches!(layout, Layout::Megatron(_)))
    }

    /// A digest of what shapes the stream. Moving all the files together keeps it.
    pub fn digest(&self) -> String {
        let root = self.listing.common_folder();
        digest(self.listing.files.iter().zip(&self.layouts).flat_map(|(file, layout)| {
            let relative = file.path.strip_prefix(root).expect("the folder is common to all");
            let relative = relative.as_os_str().as_encoded_bytes().to_vec();
            let sizes = file.with_companions().flat_map(|part| part.size.to_le_bytes()).collect();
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

    /// Where a record is, as a message says it. In text, that costs reading up to the record.
    pub fn place(&self, Locator { file, offset }: Locator) -> String {
        /// Up to here, a record is easy to find in its line.
        const INDENT: u64 = 80;
        let (layout, file) = (&self.layouts[file as usize], &self.listing.files[file as usize]);
        let within = match layout {
            Layout::Parquet(_) => format!("row {}", offset + 1),
            Layout::Megatron(_) => format!("document {}", offset + 1),
            Layout::Text(_, Syntax::Whole) => return file.path.display().to_string(),
            Layout::Text(storage, _) => match frames::line_and_column(file, *storage, offset) {
                Ok((line, ..=INDENT)) => format!("line {line}"),
                Ok((line, column)) => format!("line {line}, column {column}"),
                Err(_) => format!("byte {}", offset + 1),
            },
        };
        format!("{}, {within}", file.path.display())
    }

    pub fn error_at(&self, locator: Locator, cause: &str) -> Error {
        error!(Data, "{}: {cause}", self.place(locator))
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
            && let Layout::Megatron(_) = self.source.layouts[self.source.file_of(number)]
        {
            block = BlockId::Shuffled(number, order.clone());
        }
        Some((place, block))
    }
}

//! One opened source.
//!
//! `opening` finds out what its files are, and `division` cuts them into blocks. A `pass` gives the
//! blocks in order, and `read` reads the records of each.

mod content;
mod division;
mod first_examples;
mod for_cache;
mod in_order;
mod locator;
mod mistaken;
mod opening;
mod pass;
mod read;
mod sample;
mod share;
mod spelled;
mod stored_ids;
mod summary;
mod version_1;
mod warnings;

use std::sync::Arc;

use super::budget::Budget;
use super::decoders::{DecoderKey, Decoders};
use crate::catalog::{Listing, Steering};
use crate::error::{Error, Result, contain_panic, error};
use crate::format::{Endings, Layout, Lookup, Reading, RecordPlace};
use crate::job::{Job, OnError};
use crate::order::widths;
use crate::record::RecordError;
use crate::storage::Storage;
use division::Division;
pub use locator::Locator;
use opening::Layouts;
pub use pass::SourcePass;
pub use read::{BlockRead, BlockRequest, Item, ReadBuffers, Side};
pub use stored_ids::Origin;
use stored_ids::StoredIds;
pub use summary::{FileSummary, Naming};

pub use sample::Patience;
pub use warnings::Warning;

/// The files that are shuffled together: a whole job's, or one weighted entry's.
pub struct Source {
    pub listing: Arc<Listing>,
    pub steering: Arc<Steering>,
    layouts: Layouts,
    /// For each file, then for the end: the blocks before it that can be read alone.
    first_blocks: Vec<u64>,
    /// For each file, then for the end: the stored documents before it.
    first_documents: Vec<u64>,
    division: Division,
    decoders: Decoders<DecoderKey>,
    pub stops_at_bad_records: bool,
    names_lines: bool,
    /// Whether its blocks hold their documents' ids. Those cost time, so only some jobs have them.
    pub names_documents: bool,
    stored_ids: StoredIds,
    /// Whether `holdout` divides it otherwise than release 0.2 did under the same settings.
    pub has_new_holdout: bool,
}

/// A record that cannot be used.
#[derive(Clone)]
pub struct BadRecord {
    pub locator: Locator,
    pub lookup: Lookup,
    pub cause: RecordError,
}

impl Source {
    pub fn open(
        listing: Arc<Listing>,
        steering: Arc<Steering>,
        job: &Job,
        width: u64,
        budget: Arc<Budget>,
    ) -> Result<Self> {
        let reading = Reading {
            prefer_ids: job.tokenizer.is_none(),
            text_only: job.text_only,
            wants_pairs: job.has_pairs(),
            in_version_1: job.version().is_first(),
            endings: Arc::default(),
            keeps: steering.entries.iter().map(|it| it.keep.as_ref()?.expression.clone()).collect(),
            values: steering.value_rules(&listing),
        };
        let mut layouts = Layouts::new(listing.clone(), steering.clone(), reading);
        let (division, first_blocks) = division::divide(&listing, &mut layouts, job, width)?;
        let mut first_documents = vec![0];
        for at in 0..listing.files.len() {
            let documents = layouts.stored_tokens(at).map_or(0, |tokens| tokens.documents());
            first_documents.push(first_documents[at] + documents);
        }
        let names_documents = steering.needs_ids(job);
        let stored_ids = match names_documents && first_documents.last() > Some(&0) {
            true => StoredIds::open(&listing, &layouts, job.names_lines)?,
            false => StoredIds::default(),
        };
        let source = Self {
            listing,
            steering,
            layouts,
            first_blocks,
            first_documents,
            division,
            decoders: Decoders::new(budget),
            stops_at_bad_records: job.on_error == OnError::Fail,
            names_lines: job.names_lines,
            names_documents,
            stored_ids,
            has_new_holdout: false,
        };
        Ok(Self { has_new_holdout: contain_panic(|| source.find_new_holdout())?, ..source })
    }

    /// All of a job's files as one source.
    pub fn of_job(job: &Job) -> Result<Self> {
        Self::open(
            Listing::of(&job.data, &Storage::default())?.into(),
            Arc::default(),
            job,
            widths(job)[0],
            Budget::new(u64::MAX).into(),
        )
    }

    /// Says where flat token files are cut, before any block is read. With `allows_none`, a file
    /// that needs an `eos` and has none is cut into blocks.
    pub fn learn_endings(&self, endings: Endings, allows_none: bool) -> Result<()> {
        let is_bare = |name: &str| ["uint16", "uint32", "npy"].contains(&name);
        if endings.eos.is_none() && !allows_none && self.formats().any(|name| is_bare(&name)) {
            return Err(error!(
                Settings,
                "{} has flat token files, whose documents end at a token: give the tokenizer, or \
                 set eos to that token's id, or to \"none\" if there is none",
                self.name()
            ));
        }
        let _ = self.layouts.reading.endings.set(endings);
        Ok(())
    }

    /// Whether a bad record in this file stops the job. One in an excluded file never does.
    pub fn stops_in(&self, file: u32) -> bool {
        self.stops_at_bad_records && !self.steering.excludes_file(file)
    }

    /// The source's name in messages.
    pub fn name(&self) -> &str {
        &self.listing.name
    }

    pub fn file_count(&self) -> usize {
        self.listing.files.len()
    }

    /// Files in the given folders that are not read.
    pub fn passed_over(&self) -> usize {
        self.listing.passed_over.len()
    }

    /// Whether the source has stored documents, whose tokens are read only when a row needs them.
    pub fn has_stored_documents(&self) -> bool {
        self.first_documents[self.file_count()] > 0
    }

    pub fn is_remote(&self) -> bool {
        self.listing.is_remote
    }

    /// What a record's entry of `data`, or else the job, says of the tokens that it spells.
    pub fn split_special_tokens(&self, locator: Locator) -> Option<bool> {
        self.listing.files[locator.file as usize].split_special_tokens
    }

    /// Where a record is, as a message says it.
    pub fn describe(&self, Locator { file, offset }: Locator, lookup: Lookup) -> String {
        let path = self.listing.files[file as usize].path.display();
        let within = self.layouts.get(file as usize).ok().and_then(|layout| match &*layout {
            Layout::Records(records) => records.describe(offset, lookup),
            Layout::Tokens(_) => Some(RecordPlace::Document(offset + 1).to_string()),
        });
        within.map_or_else(|| path.to_string(), |within| format!("{path}, {within}"))
    }

    /// Where a record is in its file. To find its line may take reading the file up to it.
    pub fn place(&self, Locator { file, offset }: Locator, lookup: Lookup) -> RecordPlace {
        match self.layouts.get(file as usize).as_deref() {
            Ok(Layout::Records(records)) => records.place(offset, lookup),
            Ok(Layout::Tokens(_)) => RecordPlace::Document(offset + 1),
            Err(_) => RecordPlace::Whole,
        }
    }

    /// The places of a file's records at some rising `offsets`, however much must be read for them.
    pub fn places(&self, file: u32, offsets: &[u64]) -> Result<Vec<RecordPlace>> {
        let path = &self.listing.files[file as usize].path;
        let layout = self.layouts.get(file as usize).map_err(|it| it.at(path))?;
        layout.records().expect("stored documents have no lines").places(offsets)
    }

    /// The record that is at `place` in its file, or the raw one that it was prepared from.
    pub(super) fn origin(&self, at: Locator, place: RecordPlace) -> Result<Origin> {
        let path = &self.listing.files[at.file as usize].path;
        let raw = self.stored_ids.raw_origin(at, path)?;
        Ok(raw.unwrap_or_else(|| Origin { path: path.clone(), place }))
    }

    /// An error that names the record's line, however much of its file must be read to find that.
    pub fn error_at(&self, locator: Locator, cause: impl std::fmt::Display) -> Error {
        error!(Data, "{}: {cause}", self.describe(locator, Lookup::Always))
    }

    pub fn error_of(&self, bad: &BadRecord) -> Error {
        error!(Data, "{}: {}", self.describe(bad.locator, bad.lookup), bad.cause)
    }

    pub(super) fn file_of(&self, block: u64) -> usize {
        self.first_blocks.partition_point(|&first| first <= block) - 1
    }
}

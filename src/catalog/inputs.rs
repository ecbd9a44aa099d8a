//! A job's files and tokenizer as they are at one moment.

use std::sync::Arc;

use super::listing::Listing;
use super::steering::Steering;
use super::tokenizer::{local_templates, read_tokenizer};
use crate::error::{Result, fail};
use crate::job::Job;
use crate::storage::{Storage, Version};
use crate::text::digest;
use crate::tokenize::Definition;

pub struct Inputs {
    /// A listing for each source.
    pub listings: Vec<Arc<Listing>>,
    /// The same for its `exclude` and `keep`.
    pub steering: Vec<Arc<Steering>>,
    pub tokenizer: Option<Definition>,
}

impl Inputs {
    pub fn find(job: &Job, storage: &Storage) -> Result<Self> {
        storage.use_cache_of(job)?;
        let _start = storage.cache().map(|cache| cache.keep_start());
        let listings = Listing::of_each(&Vec::from_iter(job.source_entries()), storage)?;
        if !job.is_derived {
            listings.iter().try_for_each(|listing| refuse_named_held_out(listing, job))?;
        }
        let listings = Vec::from_iter(listings.into_iter().map(Arc::new));
        Ok(Self {
            steering: Steering::of_job(job, &listings)?,
            listings,
            tokenizer: read_tokenizer(job, storage)?,
        })
    }

    /// The same files and tokenizer under the lists of `exclude` as they are now, if those differ.
    pub fn with_edited_lists(&self, job: &Job) -> Result<Option<Arc<Self>>> {
        if job.exclude_files().is_empty() {
            return Ok(None);
        }
        let (listings, tokenizer) = (self.listings.clone(), self.tokenizer.clone());
        let now = Self { steering: Steering::of_job(job, &listings)?, listings, tokenizer };
        Ok((now.lists() != self.lists()).then(|| now.into()))
    }

    /// The storage in which the inputs were found.
    pub fn storage(&self) -> &Storage {
        &self.listings[0].storage
    }

    pub fn file_count(&self) -> usize {
        self.listings.iter().map(|listing| listing.files.len()).sum()
    }

    pub fn versions(&self) -> impl Iterator<Item = &Version> + Clone {
        self.listings.iter().flat_map(|listing| listing.versions())
    }

    /// Whether `later` has the same files, none of which has changed.
    pub fn is_unchanged_in(&self, later: &Self) -> bool {
        self.file_count() == later.file_count() && self.is_readable_in(later)
    }

    /// Whether a run on these could go on in `later`, which may have more files.
    pub fn is_readable_in(&self, later: &Self) -> bool {
        let mut sources = self.listings.iter().zip(&later.listings);
        sources.all(|(was, is)| was.is_part_of(is))
            && self.tokenizer_stamp() == later.tokenizer_stamp()
            && self.lists() == later.lists()
    }

    /// A digest that is equal in two containers only if both see the very same files and the same
    /// tokenizer.
    pub fn digest(&self, job: &Job) -> String {
        let files = self.listings.iter().flat_map(|listing| &listing.files);
        let paths = files.clone().map(|file| file.path.as_os_str().as_encoded_bytes());
        let sizes = files.map(|file| file.size().to_le_bytes());
        let stamp = Version::stamp(self.versions());
        let tokenizer = (self.tokenizer_stamp(), local_templates(job, self.storage()));
        digest([
            digest(paths),
            digest(sizes),
            format!("{stamp:?} {tokenizer:?} {:?}", self.lists()),
        ])
    }

    /// What the lists of `exclude` hold. Their files may be edited between two loaders.
    fn lists(&self) -> Vec<Option<String>> {
        self.steering.iter().map(|steering| steering.exclude_digest()).collect()
    }

    fn tokenizer_stamp(&self) -> Option<String> {
        self.tokenizer.as_ref().map(Definition::stamp)
    }
}

/// A list of files is as often what a shell has made of a glob as what somebody has chosen.
fn refuse_named_held_out(listing: &Listing, job: &Job) -> Result<()> {
    let Some(file) = &listing.named_held_out else { return Ok(()) };
    let cure = match job.data.iter().any(|entry| entry.holdout.is_some()) {
        true => "give a glob that spells its split, such as \"{train,test}.jsonl\",",
        false => "set split to \"all\"",
    };
    fail!(
        Settings,
        "data names {} beside files for training, and it is named like held-out data: leave it \
         out, or {cure} to train on it too",
        file.display()
    )
}

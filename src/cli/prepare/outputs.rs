//! The folders that a job file is prepared into: one for each source, or for each of its two splits.

use std::collections::HashSet;
use std::fs;
use std::path::{Path, PathBuf};

use super::disk::cannot_write;
use super::folder::{self, Folder};
use super::job_file;
use crate::blocks::Corpus;
use crate::catalog::{Inputs, Listing};
use crate::error::{ErrorKind, Result};
use crate::format::megatron::{Manifest, WORK_FOLDER};
use crate::job::{DataEntry, Job, TRAIN_SPLIT, VALIDATION_SPLIT};
use crate::storage::Storage;

const MAX_NAME_CHARS: usize = 100;

/// A prepared folder, and the job of one source that fills it.
pub struct OutputFolder {
    pub folder: PathBuf,
    pub job: Job,
    /// A small source may have no document that is held out, and can be trained on all the same.
    pub is_held_out: bool,
}

pub struct Outputs {
    out: PathBuf,
    pub all: Vec<OutputFolder>,
    /// Each source's folder, relative to the output. It has the names of the splits below it.
    pub source_folders: Vec<String>,
}

impl Outputs {
    pub fn of(job: &Job, out: &Path) -> Result<Self> {
        let source_folders = if job.is_mixture() { folder_names(job) } else { vec![".".into()] };
        let (mut all, storage) = (Vec::new(), Storage::default());
        for (entries, name) in job.source_entries().zip(&source_folders) {
            let folder = if job.is_mixture() { out.join(name) } else { out.to_owned() };
            let output = |folder: PathBuf, entries: &[DataEntry], is_held_out| {
                let data = entries.iter().map(|it| DataEntry { weight: None, ..it.clone() });
                let job = Job { data: data.collect(), is_derived: folder != out, ..job.clone() };
                OutputFolder { folder, job, is_held_out }
            };
            // A folder that was begun with one split keeps its shape.
            let held_out =
                if Folder::is_at(&folder) { Vec::new() } else { held_out(entries, &storage)? };
            match held_out.is_empty() {
                true => all.push(output(folder, entries, false)),
                false => all.extend([
                    output(folder.join(TRAIN_SPLIT), entries, false),
                    output(folder.join(VALIDATION_SPLIT), &held_out, true),
                ]),
            }
        }
        Ok(Self { out: out.to_owned(), all, source_folders })
    }

    /// Until [`Self::end`], a work folder keeps jobs from taking some of the folders for all.
    pub fn begin(&self, job: Job) -> Result<()> {
        let Some(work) = self.work() else { return Ok(()) };
        // A mistake in the last source should not wait for the first to be tokenized.
        let inputs = Inputs::find(&job, &Storage::default())?;
        Corpus::open(job, &inputs)?;
        // The contents are listed first, because another shard may begin or end at any time.
        let contents = folder::contents(&self.out)?;
        let is_ours = |path: &PathBuf| {
            Folder::is_at(path) || Folder::is_at(&path.join(TRAIN_SPLIT)) || job_file::is_one(path)
        };
        if Folder::is_at(&self.out) || !(work.exists() || contents.iter().all(is_ours)) {
            return Err(folder::has_other_files(&self.out));
        }
        match self.are_finished()? {
            true => Ok(()),
            false => fs::create_dir_all(&work).map_err(cannot_write(&work)),
        }
    }

    pub fn are_finished(&self) -> Result<bool> {
        let storage = Storage::default();
        let is_finished =
            |output: &OutputFolder| Ok(Manifest::read(&storage, &output.folder)?.is_some());
        self.all.iter().try_fold(true, |all, output| Ok(all && is_finished(output)?))
    }

    pub fn end(&self) {
        // Another shard may have removed it.
        let _ = self.work().map(fs::remove_dir);
    }

    /// `None` if the output is one prepared folder, which looks after itself.
    fn work(&self) -> Option<PathBuf> {
        (self.all[0].folder != self.out).then(|| self.out.join(WORK_FOLDER))
    }
}

/// What `split="validation"` reads of a source, unless the job has chosen a split.
fn held_out(entries: &[DataEntry], storage: &Storage) -> Result<Vec<DataEntry>> {
    let mut found = Vec::new();
    for entry in entries.iter().filter(|entry| entry.split.is_none()) {
        let entry = DataEntry { split: Some(VALIDATION_SPLIT.into()), ..entry.clone() };
        match Listing::of(std::slice::from_ref(&entry), storage) {
            Ok(_) => found.push(entry),
            // It has no such split. Any other mistake shows when the training split is listed.
            Err(error) if matches!(error.kind(), ErrorKind::Settings | ErrorKind::Data) => {}
            Err(error) => return Err(error),
        }
    }
    Ok(found)
}

/// The sources' names, made safe and distinct on any file system.
fn folder_names(job: &Job) -> Vec<String> {
    let mut taken = HashSet::new();
    let folder_name = |name: String| {
        let safe =
            name.chars().map(|it| if it.is_ascii_alphanumeric() || it == '_' { it } else { '-' });
        let safe = String::from_iter(safe.take(MAX_NAME_CHARS));
        let safe =
            Some(safe.trim_matches(['-', '_'])).filter(|it| !it.is_empty()).unwrap_or("source");
        let mut names =
            std::iter::once(safe.to_owned()).chain((2..).map(|it| format!("{safe}-{it}")));
        names.find(|name| taken.insert(name.to_lowercase())).expect("the numbers never end")
    };
    job.source_names().into_iter().map(folder_name).collect()
}

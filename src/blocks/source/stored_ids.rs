//! The ids of stored documents, whose content is not read, and the raw records that they were.

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::Locator;
use super::opening::Layouts;
use crate::catalog::Listing;
use crate::error::{Error, Result, error};
use crate::format::RecordPlace;
use crate::format::megatron::origins::{self, OriginEntry};
use crate::record::DocumentId;
use crate::storage::{Mapped, Object, open_each};

/// A record's file and its place there.
#[derive(Clone, Debug, PartialEq)]
pub struct Origin {
    pub path: PathBuf,
    pub place: RecordPlace,
}

/// It is empty unless the job needs ids.
#[derive(Default)]
pub struct StoredIds {
    files: Vec<Option<FileIds>>,
    /// The raw files of each prepared folder, if the job names lines.
    raw_files: BTreeMap<PathBuf, Vec<String>>,
}

enum FileIds {
    Prepared(Mapped),
    /// The documents go by their numbers, and by this id of the file.
    Numbered(DocumentId),
}

impl StoredIds {
    pub(super) fn open(listing: &Listing, layouts: &Layouts, names_lines: bool) -> Result<Self> {
        let open = |&at: &usize| {
            let documents = layouts.stored_tokens(at).map(|tokens| tokens.documents());
            documents.map(|count| FileIds::open(listing, &listing.files[at], count)).transpose()
        };
        let files = open_each(&Vec::from_iter(0..listing.files.len()), listing.is_remote, open)?;
        let list = |it: &PathBuf| Ok((it.clone(), origins::raw_files(&listing.storage, it)?));
        let folders = listing.prepared.keys().filter(|_| names_lines);
        Ok(Self { files, raw_files: folders.map(list).collect::<Result<_>>()? })
    }

    /// A document's id, and its entry if `prepare` has left one.
    pub fn get(&self, at: Locator) -> Result<(DocumentId, Option<OriginEntry>)> {
        match self.files[at.file as usize].as_ref().expect("the file has stored documents") {
            FileIds::Prepared(map) => {
                let entry = map.read(|bytes| OriginEntry::read(bytes, at.offset))?;
                entry.map(|it| (it.id, Some(it))).ok_or_else(|| damaged(&map.file))
            }
            FileIds::Numbered(file) => {
                let words = [file.value(), at.offset].map(u64::to_le_bytes);
                Ok((DocumentId::of_bytes(words.as_flattened()), None))
            }
        }
    }

    /// The raw record of a document that is stored in the file at `path`, if that is known.
    pub fn raw_origin(&self, at: Locator, path: &Path) -> Result<Option<Origin>> {
        let names = path.parent().and_then(|folder| self.raw_files.get(folder));
        let Some(names) = names.filter(|_| self.files[at.file as usize].is_some()) else {
            return Ok(None);
        };
        let origin = |OriginEntry { file, place, .. }| {
            Some(Origin { path: names.get(file as usize)?.into(), place })
        };
        Ok(self.get(at)?.1.and_then(origin))
    }

    /// Fails if ids may have been read from a changed file.
    pub fn check_reads(&self) -> Result<()> {
        self.files.iter().try_for_each(|file| match file {
            Some(FileIds::Prepared(map)) => map.check_reads(),
            _ => Ok(()),
        })
    }
}

impl FileIds {
    fn open(listing: &Listing, file: &Object, documents: u64) -> Result<Self> {
        if let Some(beside) = listing.storage.find(file.path.with_extension(origins::EXTENSION))? {
            let map = Mapped::open(&Arc::new(beside))?;
            let is_sound = map.file.size() == origins::file_bytes(documents)
                && map.read(|bytes| bytes.starts_with(origins::HEADER))?;
            return if is_sound { Ok(Self::Prepared(map)) } else { Err(damaged(&map.file)) };
        }
        let mut bytes = file.read_ends()?;
        bytes.extend(file.size().to_le_bytes());
        Ok(Self::Numbered(DocumentId::of_bytes(&bytes)))
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.place {
            RecordPlace::Whole => self.path.display().fmt(f),
            place => write!(f, "{}, {place}", self.path.display()),
        }
    }
}

fn damaged(file: &Object) -> Error {
    let path = file.path.display();
    error!(
        Data,
        "{path} does not have the ids of the documents beside it: copy or prepare it again"
    )
}

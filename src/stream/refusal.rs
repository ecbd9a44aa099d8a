//! Why a saved state does not belong to a stream, down to the file where that can be told.
//!
//! A state has only a digest of its files. So a guess at what has changed is undone, and is right
//! if that gives the state's digest.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::path::Path;

use super::{Stream, data_digest};
use crate::error::Result;
use crate::format::DataFile;
use crate::job::Fingerprint;

/// The guesses together may hash this many files' names and sizes, which takes a second or two.
const FILES_HASHED: usize = 2_000_000;
const FILES_NAMED: usize = 3;

/// A file of the job, by its source and its place there.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct FileId {
    source: usize,
    file: usize,
}

impl Stream {
    /// Fails unless a state with the fingerprint `saved` belongs to this stream.
    pub fn check_state(&self, saved: &Fingerprint) -> Result<()> {
        let is_comparable = saved.stream_version == self.fingerprint.stream_version;
        let has_other_data = is_comparable && saved.data != self.fingerprint.data;
        self.fingerprint.check_state(saved, has_other_data.then(|| self.data_change(&saved.data)))
    }

    fn data_change(&self, saved: &str) -> String {
        let of_source = |source: usize| {
            (0..self.sources[source].file_count()).map(move |file| FileId { source, file })
        };
        let mut newest: Vec<_> = (0..self.sources.len()).flat_map(of_source).collect();
        newest.sort_by_key(|&id| Reverse(self.file(id).version.arrival()));
        if let Some(added) = self.added(&newest, saved) {
            return self.say_added(&added);
        }
        format!(
            "No added file explains it, so one was removed, renamed or changed in size, or a \
             setting differs. There are {} files now, and the last to be written is {}",
            newest.len(),
            self.file(newest[0]).path.display()
        )
    }

    /// Tries the newest files together, then each file alone, then each folder.
    fn added(&self, newest: &[FileId], saved: &str) -> Option<BTreeSet<FileId>> {
        let guesses = (FILES_HASHED / 3 / newest.len()).max(1);
        let together = (1..newest.len()).map(|count| newest[..count].iter().copied().collect());
        let alone = newest[1..].iter().map(|&id| BTreeSet::from([id]));
        let mut seen = BTreeSet::new();
        let folders = newest.iter().flat_map(|&id| self.file(id).path.ancestors().skip(1));
        let inside = |folder: &Path| {
            newest.iter().copied().filter(|&id| self.file(id).path.starts_with(folder)).collect()
        };
        let folders = folders.filter(|&folder| seen.insert(folder)).map(inside);
        let mut all =
            together.take(guesses).chain(alone.take(guesses)).chain(folders.take(guesses));
        all.find(|added| self.digest_without(added) == saved)
    }

    fn digest_without(&self, left_out: &BTreeSet<FileId>) -> String {
        let digests = self.sources.iter().enumerate().map(|(source, files)| {
            let is_kept = |&file: &usize| !left_out.contains(&FileId { source, file });
            files.digest_of(&Vec::from_iter((0..files.file_count()).filter(is_kept)))
        });
        data_digest(digests, &self.weights)
    }

    fn say_added(&self, added: &BTreeSet<FileId>) -> String {
        let named = added.iter().take(FILES_NAMED).map(|&id| self.file(id).path.to_string_lossy());
        let named = named.collect::<Vec<_>>().join(", ");
        match added.len() {
            1 => format!("{named} was added"),
            ..=FILES_NAMED => format!("{named} were added"),
            count => format!("{named} and {} more were added", count - FILES_NAMED),
        }
    }

    fn file(&self, id: FileId) -> &DataFile {
        &self.sources[id.source].listing.files[id.file]
    }
}

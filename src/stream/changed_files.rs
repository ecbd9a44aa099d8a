//! Which files have changed since a state was saved, as far as that can be told.
//!
//! A state has a digest of its files. So a guess at what has changed is undone, and is right if that
//! gives the state's digest. From stream version 2 on it also has a few sums, which say what to guess.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use super::identity::{FileId, Tag, digest_with, tag, xor};
use super::windows::Stream;
use crate::format::DataFile;
use crate::state::DataPart;

/// The guesses together may hash this many files' names and sizes, which takes a second or two.
const FILES_HASHED: usize = 2_000_000;
const FILES_NAMED: usize = 3;

/// The end of the one name that two lists do not share, if there is just one.
fn odd_name(one: &DataPart, other: &DataPart) -> Option<String> {
    let names = |part: &DataPart| {
        let byte = |at: usize| {
            u8::from_str_radix(part.facts.get("names")?.get(2 * at..2 * at + 2)?, 16).ok()
        };
        Tag::try_from((0..size_of::<Tag>()).map(byte).collect::<Option<Vec<_>>>()?).ok()
    };
    let odd = xor(names(one)?, names(other)?);
    let name = odd[1..].split(|&byte| byte == 0).next()?;
    let dots = if name.len() == odd.len() - 1 { "..." } else { "" };
    (tag(Path::new(OsStr::from_bytes(name))) == odd)
        .then(|| format!("{dots}{}", String::from_utf8_lossy(name)))
}

impl Stream {
    /// A sentence on how the files differ from those that `was` describes.
    pub(super) fn change_of_files(&self, was: &DataPart) -> String {
        let is = &self.fingerprint.data;
        let of_source = |source: usize| {
            (0..self.corpus.sources[source].file_count()).map(move |file| FileId { source, file })
        };
        let mut newest: Vec<_> = (0..self.corpus.sources.len()).flat_map(of_source).collect();
        newest.sort_by_key(|&id| Reverse(self.file(id).version.arrival()));
        let gained = |name| Some(i128::from(is.number(name)?) - i128::from(was.number(name)?));
        let has_same_names = was.facts.get("names") == is.facts.get("names");
        let found = match (gained("files"), gained("bytes")) {
            (Some(0), Some(0)) if has_same_names => {
                Some("The files' names and total size are as they were".into())
            }
            (Some(0), Some(bytes)) if has_same_names => self.resized(&newest, bytes, &was.digest),
            (Some(-1), _) => {
                odd_name(was, is).map(|name| format!("A file named {name} was removed"))
            }
            (Some(..=0), _) => None,
            _ => self.added(&newest, &was.digest).map(|added| self.say_added(&added)),
        };
        found.unwrap_or_else(|| {
            format!(
                "The state cannot tell which files were removed, renamed or changed in size. Of the {} \
                 that there are now, the last to be written is {}",
                newest.len(),
                self.file(newest[0]).path.display()
            )
        })
    }

    fn resized(&self, newest: &[FileId], gained: i128, saved: &str) -> Option<String> {
        newest.iter().take((FILES_HASHED / newest.len()).max(1)).find_map(|&id| {
            let (path, now) = (self.file(id).path.display(), self.file(id).size());
            let before = u64::try_from(i128::from(now) - gained).ok()?;
            let digest = self.digest_if(|file, size| Some(if file == id { before } else { size }));
            (digest == saved).then(|| format!("{path} had {before} bytes and has {now}"))
        })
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
        all.find(|added: &BTreeSet<_>| {
            self.digest_if(|id, size| (!added.contains(&id)).then_some(size)) == saved
        })
    }

    fn digest_if(&self, size_of: impl Fn(FileId, u64) -> Option<u64>) -> String {
        digest_with(&self.corpus.job, &self.corpus.sources, &self.plan.phases, size_of)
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
        &self.corpus.sources[id.source].listing.files[id.file]
    }
}

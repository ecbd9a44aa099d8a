//! What a state says of its data, and why a state is refused, down to the file where that can be told.
//!
//! A state has a digest of its files. So a guess at what has changed is undone, and is right if that
//! gives the state's digest. From stream version 2 on it also has a few sums, which say what to guess.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;

use super::Stream;
use super::replan::roster;
use crate::blocks::{Naming, Source};
use crate::error::Result;
use crate::format::DataFile;
use crate::job::Job;
use crate::order::Phases;
use crate::state::{DataChange, DataPart, Saved};
use crate::text::digest;

/// The guesses together may hash this many files' names and sizes, which takes a second or two.
const FILES_HASHED: usize = 2_000_000;
const FILES_NAMED: usize = 3;
const CHANGES_NAMED: usize = 6;

/// The end of a file's name and a byte that checks it. The XOR of all files' tags is in the state, so
/// the tag of a single file that has gone is the difference.
type Tag = [u8; 32];

/// A file of the job, by its source and its index there.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct FileId {
    source: usize,
    file: usize,
}

/// The fingerprint's part for the data.
pub fn describe(job: &Job, sources: &[Arc<Source>], phases: &Phases) -> DataPart {
    let mut part = DataPart {
        digest: digest_with(job, sources, phases, |_, size| Some(size)),
        ..DataPart::default()
    };
    if !job.version().slices_shards() {
        return part;
    }
    let files = || sources.iter().flat_map(|source| &source.listing.files);
    let names = files().map(|file| tag(Path::new(file.key().0))).fold(Tag::default(), xor);
    let has_lanes = job.shuffle && sources.iter().any(|source| source.lanes() > 0);
    let formats: BTreeSet<_> = sources.iter().flat_map(|source| source.formats()).collect();
    let facts = [
        ("formats", Vec::from_iter(formats).join("+").replace(" ", "")),
        ("files", files().count().to_string()),
        ("bytes", files().map(|file| file.size()).sum::<u64>().to_string()),
        ("names", names.iter().map(|byte| format!("{byte:02x}")).collect()),
    ];
    let facts = facts
        .into_iter()
        .chain(has_lanes.then(|| ("shuffle_files", job.shuffle_files.to_string())));
    part.facts = facts.map(|(name, value)| (name.to_owned(), value)).collect();
    part
}

/// The digest that the data would have if each file had the size that `size_of` gives, or were not there.
fn digest_with(
    job: &Job,
    sources: &[Arc<Source>],
    phases: &Phases,
    size_of: impl Fn(FileId, u64) -> Option<u64>,
) -> String {
    digest(sources.iter().enumerate().map(|(source, files)| {
        let files = files.digest(naming(job), |file, size| size_of(FileId { source, file }, size));
        let later = phases[1..].iter().map(|it| format!(" {}:{}", it.start, it.weights[source]));
        weighted(&files, phases[0].weights[source]) + &later.collect::<String>()
    }))
}

pub fn naming(job: &Job) -> Naming {
    if job.version().slices_shards() { Naming::Given } else { Naming::Found }
}

/// What one source adds to the data's digest, from the digest of its files and its first weight.
pub fn weighted(files: &str, weight: u64) -> String {
    format!("{files} {weight}")
}

fn tag(path: &Path) -> Tag {
    let (name, mut tag) = (path.file_name().unwrap_or_default().as_encoded_bytes(), Tag::default());
    let end = &name[name.len().saturating_sub(tag.len() - 1)..];
    tag[1..=end.len()].copy_from_slice(end);
    tag[0] = end.iter().fold(1, |check: u8, &byte| check.wrapping_mul(31).wrapping_add(byte));
    tag
}

fn xor(one: Tag, other: Tag) -> Tag {
    std::array::from_fn(|at| one[at] ^ other[at])
}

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
    /// Fails unless a state belongs to this stream's job.
    pub fn check_state(&self, saved: &Saved) -> Result<()> {
        let is_comparable = saved.fingerprint.stream_version == self.fingerprint.stream_version;
        let change = if is_comparable { self.change_of_data(saved)? } else { None };
        self.fingerprint.check_state(&saved.fingerprint, change)
    }

    fn change_of_data(&self, saved: &Saved) -> Result<Option<DataChange>> {
        let [was, is] = [&saved.fingerprint, &self.fingerprint].map(|it| DataPart::parse(&it.data));
        let of_files = |is_of_plan| {
            (was.digest != is.digest)
                .then(|| DataChange { sentence: self.change_of_files(&was, &is), is_of_plan })
        };
        let Some(known) = roster::of_state(saved)? else {
            return Ok(of_files(
                self.corpus.job.is_mixture() || saved.position.window.sources.len() > 1,
            ));
        };
        let present = self.members();
        let Ok(pairs) = roster::pair(&Vec::from_iter(&known), &present) else {
            return Ok(of_files(false));
        };
        // Equal digests let data be moved and renamed, but sources with equal sizes not change places.
        let stays = |(index, pair): (usize, &Option<usize>)| pair.is_none_or(|at| at == index);
        let is_same_kind = known[0].weight.is_some() == self.corpus.job.is_mixture();
        if was.digest == is.digest && is_same_kind && pairs.iter().enumerate().all(stays) {
            return Ok(None);
        }
        let mut changes = roster::changes(&known, &present, &pairs);
        let more = changes.split_off(changes.len().min(CHANGES_NAMED)).len();
        changes.extend((more > 0).then(|| format!("and {more} more changes")));
        Ok(Some(DataChange {
            sentence: format!("Of the sources, {}", changes.join("; ")),
            is_of_plan: true,
        }))
    }

    fn change_of_files(&self, was: &DataPart, is: &DataPart) -> String {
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

//! The files of a cache, and the bound on their size.

use std::fs::{self, DirBuilder, File, OpenOptions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use nix::sys::statvfs::statvfs;
use nix::unistd::{AccessFlags, access};

use super::entry::CacheKey;
use crate::storage::path::CACHE_FOLDER;

const CLAIM: &str = "claim";
const MACHINES: &str = "machines";
/// What a daemon has not touched for this long has been left behind.
pub const ABANDONED: Duration = Duration::from_secs(600);
/// All machines together sweep this often while they write as much as the cache may hold. A sweep
/// leaves an eighth free, so it is rare for that to be used up before the next.
const SWEEPS_A_FILLING: u64 = 64;
const DISK_BLOCK_BYTES: u64 = 4096;

pub struct CacheFolder {
    root: PathBuf,
    /// `cache_bytes`, if it is set.
    limit: Option<u64>,
    /// The bytes that were last seen in it.
    held: AtomicU64,
}

/// An entry, or a claim on one.
pub struct CacheFile {
    path: PathBuf,
    pub bytes: u64,
    /// The time since it was written or used.
    pub age: Duration,
    pub is_claim: bool,
}

impl CacheFolder {
    pub fn new(given: &Path, limit: Option<u64>) -> Self {
        Self { root: given.join(CACHE_FOLDER), limit, held: 0.into() }
    }

    pub(super) fn entry(&self, CacheKey([high, low]): CacheKey) -> PathBuf {
        self.root.join(format!("{:x}/{high:016x}{low:016x}", high >> 60))
    }

    /// A claim lies beside its entry. To make it then shows an NFS client that the folder has changed.
    pub(super) fn claim(&self, key: CacheKey) -> PathBuf {
        self.entry(key).with_extension(CLAIM)
    }

    /// An NFS client believes for up to a minute that a name is missing, unless its folder is opened.
    pub(super) fn refresh(&self, key: CacheKey) {
        let _ = self.entry(key).parent().map(fs::read_dir);
    }

    pub(super) fn machines(&self) -> PathBuf {
        self.root.join(MACHINES)
    }

    /// Makes the cache's own folder for its owner alone, unless it is there, and returns its permissions.
    /// The folders above it are the user's, where others may have to look for data.
    fn make_root(&self) -> io::Result<u32> {
        let root = fs::metadata(&self.root).or_else(|_| {
            self.root.parent().map_or(Ok(()), fs::create_dir_all)?;
            make_folder(&self.root, 0o700).and_then(|()| self.root.metadata())
        });
        Ok(root?.mode() & 0o777)
    }

    /// Makes a file that is not there yet, and any folder that it lacks. Both are as private as the
    /// cache's own folder.
    pub(super) fn create(&self, path: &Path) -> io::Result<File> {
        // An obstacle there must not pass for the file itself.
        let mode = self.make_root().map_err(io::Error::other)?;
        let create =
            || OpenOptions::new().write(true).create_new(true).mode(mode & 0o666).open(path);
        match create() {
            Err(cause) if cause.kind() == ErrorKind::NotFound => {
                make_folder(path.parent().unwrap_or(path), mode).map_err(io::Error::other)?;
                create()
            }
            file => file,
        }
    }

    /// Why nothing can be read from it or written to it, if that is so.
    pub(super) fn obstacle(&self) -> Option<io::Error> {
        self.make_root().and_then(|_| fs::read_dir(&self.root)).err()
    }

    /// Its entries and claims, the oldest first.
    pub fn files(&self) -> io::Result<Vec<CacheFile>> {
        let mut files = Vec::new();
        let folders = match fs::read_dir(&self.root) {
            Err(cause) if cause.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
            folders => folders?,
        };
        for folder in folders.flatten().filter(|folder| folder.file_name().len() == 1) {
            // Other machines remove files meanwhile.
            for file in fs::read_dir(folder.path()).into_iter().flatten().flatten() {
                let (path, Ok(status)) = (file.path(), file.metadata()) else { continue };
                let is_claim = path.extension().is_some_and(|it| it == CLAIM);
                let bytes = status.len().next_multiple_of(DISK_BLOCK_BYTES);
                files.push((status.modified()?, path, bytes, is_claim));
            }
        }
        files.sort();
        self.held.store(files.iter().map(|file| file.2).sum(), Relaxed);
        let file = |(time, path, bytes, is_claim): (std::time::SystemTime, _, _, _)| CacheFile {
            age: time.elapsed().unwrap_or_default(),
            path,
            bytes,
            is_claim,
        };
        Ok(files.into_iter().map(file).collect())
    }

    /// Removes all that it holds. Jobs that are running only lose time by that.
    pub fn clear(&self) -> io::Result<()> {
        let machines = fs::read_dir(self.machines()).into_iter().flatten().flatten();
        let files = self.files()?.into_iter().map(|file| file.path);
        files.chain(machines.map(|it| it.path())).try_for_each(|path| match fs::remove_file(path) {
            Err(cause) if cause.kind() == ErrorKind::NotFound => Ok(()),
            outcome => outcome,
        })
    }

    /// The bytes that a sweep leaves.
    fn kept_bytes(&self) -> u64 {
        let free =
            || statvfs(&self.root).map_or(0, |it| it.blocks_available() * it.fragment_size());
        self.limit.unwrap_or_else(|| (free() + self.held.load(Relaxed)) / 2) / 8 * 7
    }

    /// The most that can stay in it together.
    pub(super) fn room(&self) -> u64 {
        let is_writable = access(&self.root, AccessFlags::W_OK).is_ok();
        if self.limit.is_none() || !is_writable {
            let _ = self.files();
        }
        if is_writable { self.kept_bytes() } else { self.held.load(Relaxed) }
    }

    /// Whether there is room for the claim of `key`, which has just grown to `bytes`.
    ///
    /// The key decides by lot whether to sweep, so machines need not agree on when that is due. Entries
    /// are made in the order of the stream, so the oldest are those that all machines have passed.
    pub(super) fn make_room(&self, key: CacheKey, bytes: u64) -> bool {
        let between_sweeps = (self.kept_bytes() / SWEEPS_A_FILLING).max(1);
        if key.number() % between_sweeps >= bytes.next_multiple_of(DISK_BLOCK_BYTES) {
            return true;
        }
        let files = self.files().unwrap_or_default();
        let (mut held, most) = (files.iter().map(|it| it.bytes).sum::<u64>(), self.kept_bytes());
        for file in files.iter().filter(|_| bytes <= most) {
            if if file.is_claim { file.age > ABANDONED } else { held > most } {
                let _ = fs::remove_file(&file.path);
                held -= file.bytes;
            }
        }
        held <= most
    }
}

fn make_folder(path: &Path, mode: u32) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(mode).create(path)
}

//! Bytes at a location. Nothing here knows a format.
//!
//! A store is one file that implements [`Store`], and one line in [`store_of`]. Its face is
//! synchronous: any runtime and any retries stay below it.

mod ahead;
pub mod glob;
mod local;
mod mapped;
mod object;
mod remote;
mod sequential;
mod version;

use std::ffi::OsStr;
use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

pub use ahead::{Prefetched, ReadAhead};
pub use mapped::Mapped;
pub use object::Object;
pub use remote::{commits, location_of, path_of, pin, survey};
pub use sequential::{Sequential, failure, fatal};
pub use version::{Change, Version};

use crate::error::{Error, Result, error};

pub trait Store: Sync {
    /// What is at `path`, through any links, or `None` if nothing is.
    fn look_up(&self, path: &Path) -> io::Result<Option<Kind>>;

    /// What is in `folder`. Hidden names are left out unless `with_hidden`.
    fn list(&self, folder: &Path, reach: Reach, with_hidden: bool) -> io::Result<Vec<Listed>>;

    /// `version` is the one that was listed.
    fn open(&self, path: &Path, version: &Version) -> io::Result<Arc<dyn Handle>>;

    /// The path without links and `..`.
    fn resolve(&self, path: &Path) -> io::Result<PathBuf>;
}

/// An open file.
pub trait Handle: Send + Sync {
    /// Fills all of `buffer`.
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()>;

    /// The version that the file has now.
    fn version(&self) -> io::Result<Version>;

    /// The file's bytes as memory, which another process may change.
    fn map(&self) -> io::Result<memmap2::Mmap>;

    /// Starts to fetch a range that will be read, if the file is far away.
    fn prefetch(&self, _range: Range<u64>) -> Prefetched {
        Prefetched::default()
    }

    /// Lets a file that is far away be copied to memory as ranges of it are prefetched.
    fn keep_in_memory(&self) {}
}

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    File(Version),
    Folder,
    /// A pipe or a device.
    Special,
}

/// How far a listing goes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Reach {
    /// The folder's own entries. A link among them is not followed, and is listed as a file.
    Entries,
    /// The folder itself and everything below it, through links.
    Tree,
}

pub enum Listed {
    File(PathBuf),
    Folder(PathBuf),
    /// A link to nothing, or an entry that vanished while it was listed.
    Missing(PathBuf),
}

/// The store that holds `path`.
pub fn store_of(path: &Path) -> &'static dyn Store {
    if location_of(path).is_some() { &remote::Remote } else { &local::Local }
}

/// What is at `path`, or `None` if nothing is.
pub fn look_up(path: &Path) -> Result<Option<Kind>> {
    store_of(path).look_up(path).map_err(|cause| unreadable(path, cause))
}

/// A path that cannot be reached is an error, since other machines may well find it.
pub fn exists(path: &Path) -> Result<bool> {
    Ok(look_up(path)?.is_some())
}

pub fn list(folder: &Path, reach: Reach, with_hidden: bool) -> Result<Vec<Listed>> {
    let listed = store_of(folder).list(folder, reach, with_hidden);
    listed.map_err(|cause| error!(Data, "cannot list {}: {cause}", folder.display()))
}

pub fn is_hidden(name: &OsStr) -> bool {
    name.as_encoded_bytes().starts_with(b".")
}

pub fn missing(path: &Path) -> Error {
    error!(Data, "{} does not exist: check the path", path.display())
}

pub fn unreadable(path: &Path, cause: io::Error) -> Error {
    match cause.kind() {
        io::ErrorKind::NotFound => missing(path),
        _ => error!(Data, "cannot read {}: {cause}", path.display()),
    }
}

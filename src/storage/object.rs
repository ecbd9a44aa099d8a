//! A file as it was when it was listed, and reads that notice if it no longer is.

use std::io;
use std::path::PathBuf;

use super::{Handle, Kind, Version, missing, store_of, unreadable};
use crate::error::{Error, Result, fail};

#[derive(PartialEq)]
pub struct Object {
    pub path: PathBuf,
    pub version: Version,
}

impl Object {
    /// The file at `path` as it is now, or `None` if nothing is there.
    pub fn find(path: PathBuf) -> Result<Option<Self>> {
        let Some(kind) = super::look_up(&path)? else { return Ok(None) };
        Self::of_kind(path, kind).map(Some)
    }

    /// The file that was just looked up.
    pub fn of_kind(path: PathBuf, kind: Kind) -> Result<Self> {
        let Kind::File(version) = kind else {
            fail!(Data, "{} is a pipe or a device; save its data to a file", path.display());
        };
        Ok(Self { path, version })
    }

    pub fn size(&self) -> u64 {
        self.version.size
    }

    /// What is read through the handle counts only after [`Self::check_unchanged`].
    pub fn open(&self) -> Result<Box<dyn Handle>> {
        store_of(&self.path).open(&self.path).map_err(|cause| self.read_error(cause))
    }

    /// Fills `buffer` from `offset`, and holds nothing open afterwards.
    pub fn read_at(&self, buffer: &mut [u8], offset: u64) -> Result<()> {
        let handle = self.open()?;
        let outcome = handle.read_at(buffer, offset);
        self.check_unchanged(&*handle)?;
        outcome.map_err(|cause| self.read_error(cause))
    }

    /// Call it after reading: bytes from a file that has changed would spoil the stream unseen.
    pub fn check_unchanged(&self, handle: &dyn Handle) -> Result<()> {
        self.compare(handle.version().map_err(|cause| self.read_error(cause))?)
    }

    /// The same check for a file that is not open.
    pub fn check_path_unchanged(&self) -> Result<()> {
        let now = Self::find(self.path.clone())?;
        self.compare(now.ok_or_else(|| missing(&self.path))?.version)
    }

    pub fn read_error(&self, cause: io::Error) -> Error {
        unreadable(&self.path, cause)
    }

    fn compare(&self, now: Version) -> Result<()> {
        if now != self.version {
            fail!(
                Data,
                "{} was modified after the job started (it had {} bytes and has {}): \
                 keep data unchanged while it is read, and start again",
                self.path.display(),
                self.size(),
                now.size
            );
        }
        Ok(())
    }
}

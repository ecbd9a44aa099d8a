//! A file as it was when it was listed, and reads that notice if it no longer is.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use super::failure::unreadable;
use super::handle::Handle;
use super::remote::{Prefetched, RemoteFile};
use super::version::{FileChange, Version};
use crate::error::{Error, Result, fail};
use crate::sync::Unpoisoned;

pub struct Object {
    pub path: PathBuf,
    pub version: Version,
    /// The version since the last new mode, owner or link, so that a later write is still noticed.
    latest: Mutex<Option<Box<Version>>>,
    /// A remote file's handle holds no descriptor and knows what was prefetched, so all share one.
    pub(super) remote: Option<Arc<RemoteFile>>,
}

impl Object {
    pub(super) fn new(path: PathBuf, version: Version, remote: Option<RemoteFile>) -> Self {
        Self { path, version, latest: Mutex::default(), remote: remote.map(Arc::new) }
    }

    pub fn size(&self) -> u64 {
        self.version.size
    }

    pub fn is_remote(&self) -> bool {
        self.remote.is_some()
    }

    /// What is read through the handle counts only after [`Self::check_unchanged`].
    pub fn open(&self) -> Result<Arc<dyn Handle>> {
        if let Some(remote) = &self.remote {
            return Ok(remote.clone());
        }
        Ok(Arc::new(File::open(&self.path).map_err(|cause| self.read_error(cause))?))
    }

    /// Starts to fetch a range that will be read, if the file is remote.
    pub fn prefetch(&self, range: Range<u64>) -> Prefetched {
        self.remote.as_ref().map(|remote| remote.prefetch(range)).unwrap_or_default()
    }

    /// What one [`Prefetcher`](super::Prefetcher) of this file may hold just now.
    pub fn prefetch_bytes(&self) -> u64 {
        self.remote.as_ref().map_or(u64::MAX, |remote| remote.memory.prefetcher_share())
    }

    /// Lets a remote file be copied to memory as ranges of it are prefetched.
    pub fn keep_in_memory(&self) {
        self.remote.iter().for_each(|remote| remote.keep_in_memory());
    }

    /// The same with the cache in place of memory.
    pub fn keep_in_cache(&self) {
        self.remote.iter().for_each(|remote| remote.keep_in_cache());
    }

    /// A text that stands for these very bytes in any run. `None` if its store would tell of no change.
    pub fn lasting_version(&self) -> Option<String> {
        match &self.remote {
            Some(remote) => remote.lasting_version(),
            None => Some(format!("{:?} {}", self.path, self.version.of_content())),
        }
    }

    /// Lets a remote file hold whatever is fetched of it.
    pub fn keep_fetched(&self) {
        self.remote.iter().for_each(|remote| remote.keep_fetched());
    }

    /// Fills `buffer` from `offset`, and holds nothing open afterwards.
    pub fn read_at(&self, buffer: &mut [u8], offset: u64) -> Result<()> {
        let handle = self.open()?;
        let outcome = handle.read_at(buffer, offset);
        self.check_unchanged(&*handle)?;
        outcome.map_err(|cause| self.read_error(cause))
    }

    /// Its first and then its last 4 KiB, which tell most files apart. Documents' ids depend on that
    /// size.
    pub fn read_ends(&self) -> Result<Vec<u8>> {
        let each = self.size().min(4 << 10);
        let mut bytes = vec![0; 2 * each as usize];
        let (first, last) = bytes.split_at_mut(each as usize);
        self.read_at(first, 0)?;
        self.read_at(last, self.size() - each)?;
        Ok(bytes)
    }

    /// Fails if the file has changed. Call this after reading, as bytes from a changed file would
    /// spoil the stream unseen.
    pub fn check_unchanged(&self, handle: &dyn Handle) -> Result<()> {
        let now = handle.version().map_err(|cause| self.read_error(cause))?;
        if now == self.version {
            return Ok(());
        }
        let mut latest = self.latest.lock().unpoisoned();
        match now.change_since(latest.as_deref().unwrap_or(&self.version)) {
            None => Ok(()),
            Some(FileChange::Status) => {
                *latest = Some(now.into());
                Ok(())
            }
            Some(change) => fail!(Data, "{} {change}", self.path.display()),
        }
    }

    /// The same check for a file that is not open.
    pub fn check_path_unchanged(&self) -> Result<()> {
        self.check_unchanged(&*self.open()?)
    }

    /// Any error of a reader over this file, as one that stops the job.
    pub fn read_error(&self, cause: io::Error) -> Error {
        unreadable(&self.path, cause)
    }
}

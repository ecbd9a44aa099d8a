//! A file as it was when it was listed, and reads that notice if it no longer is.

use std::fs::File;
use std::hash::{DefaultHasher, Hasher};
use std::io;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use super::failure::unreadable;
use super::handle::Handle;
use super::remote::{Prefetched, RemoteFile};
use super::version::{Change, Version};
use crate::error::{Error, Result, fail};

/// This much of a file's start tells a write that hid its time from a harmless change of status.
const SAMPLE_BYTES: usize = 4 << 10;

pub struct Object {
    pub path: PathBuf,
    pub version: Version,
    /// A hash of its start, from when it was first opened.
    sample: OnceLock<u64>,
    /// A remote file's handle holds no descriptor and knows what was prefetched, so all share one.
    pub(super) remote: Option<Arc<RemoteFile>>,
}

impl Object {
    pub(super) fn new(path: PathBuf, version: Version, remote: Option<RemoteFile>) -> Self {
        Self { path, version, sample: OnceLock::new(), remote: remote.map(Arc::new) }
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
        let handle = File::open(&self.path).map_err(|cause| self.read_error(cause))?;
        if self.sample.get().is_none() {
            // The check that follows the caller's read explains a failure better.
            let _ = self.take_sample(&handle).map(|sample| self.sample.set(sample));
        }
        Ok(Arc::new(handle))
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

    /// Fills `buffer` from `offset`, and holds nothing open afterwards.
    pub fn read_at(&self, buffer: &mut [u8], offset: u64) -> Result<()> {
        let handle = self.open()?;
        let outcome = handle.read_at(buffer, offset);
        self.check_unchanged(&*handle)?;
        outcome.map_err(|cause| self.read_error(cause))
    }

    /// Fails if the file has changed. Call this after reading, as bytes from a changed file would
    /// spoil the stream unseen.
    pub fn check_unchanged(&self, handle: &dyn Handle) -> Result<()> {
        let now = handle.version().map_err(|cause| self.read_error(cause))?;
        let what = match now.change_since(&self.version) {
            Change::None => return Ok(()),
            Change::Touched => {
                let sample = self.take_sample(handle).map_err(|cause| self.read_error(cause))?;
                if sample == *self.sample.get_or_init(|| sample) {
                    return Ok(());
                }
                "was modified after the job started (its size and time are as they were)".into()
            }
            Change::Replaced => "was replaced after the job started".into(),
            Change::Modified => format!(
                "was modified after the job started (it had {} bytes and has {})",
                self.size(),
                now.size
            ),
        };
        let path = self.path.display();
        fail!(Data, "{path} {what}: keep data unchanged while it is read, and start again")
    }

    /// The same check for a file that is not open.
    pub fn check_path_unchanged(&self) -> Result<()> {
        self.check_unchanged(&*self.open()?)
    }

    /// Any error of a reader over this file, as one that stops the job.
    pub fn read_error(&self, cause: io::Error) -> Error {
        unreadable(&self.path, cause)
    }

    fn take_sample(&self, handle: &dyn Handle) -> io::Result<u64> {
        let (mut buffer, mut hash) = ([0; SAMPLE_BYTES], DefaultHasher::new());
        let bytes = &mut buffer[..self.size().min(SAMPLE_BYTES as u64) as usize];
        handle.read_at(bytes, 0)?;
        hash.write(bytes);
        Ok(hash.finish())
    }
}

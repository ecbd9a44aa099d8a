//! A file as it was when it was listed, and reads that notice if it no longer is.

use std::hash::{DefaultHasher, Hasher};
use std::io;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use super::{Change, Handle, Kind, Prefetched, Version, location_of, store_of, unreadable};
use crate::error::{Error, Result, fail};

/// This much of a file's start tells a write that hid its time from a harmless change of status.
const SAMPLE_BYTES: usize = 4 << 10;

pub struct Object {
    pub path: PathBuf,
    pub version: Version,
    /// A hash of its start, from when it was first opened.
    sample: OnceLock<u64>,
    /// A remote file's handle holds no descriptor and knows what was prefetched, so all share one.
    shared: OnceLock<Arc<dyn Handle>>,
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
        Ok(Self { path, version, sample: OnceLock::new(), shared: OnceLock::new() })
    }

    pub fn size(&self) -> u64 {
        self.version.size
    }

    pub fn is_remote(&self) -> bool {
        location_of(&self.path).is_some()
    }

    /// What is read through the handle counts only after [`Self::check_unchanged`].
    pub fn open(&self) -> Result<Arc<dyn Handle>> {
        if let Some(shared) = self.shared.get() {
            return Ok(shared.clone());
        }
        let handle = store_of(&self.path).open(&self.path, &self.version);
        let handle = handle.map_err(|cause| self.read_error(cause))?;
        if self.is_remote() {
            return Ok(self.shared.get_or_init(|| handle).clone());
        }
        if self.sample.get().is_none() {
            // The check that follows the caller's read explains a failure better.
            let _ = self.take_sample(&*handle).map(|sample| self.sample.set(sample));
        }
        Ok(handle)
    }

    /// Starts to fetch a range that will be read. It is the read that reports a failure.
    pub fn prefetch(&self, range: Range<u64>) -> Prefetched {
        self.remote_handle().map(|handle| handle.prefetch(range)).unwrap_or_default()
    }

    /// See [`Handle::keep_in_memory`].
    pub fn keep_in_memory(&self) {
        self.remote_handle().inspect(|handle| handle.keep_in_memory());
    }

    fn remote_handle(&self) -> Option<&Arc<dyn Handle>> {
        if self.shared.get().is_none() && self.is_remote() {
            self.open().ok()?;
        }
        self.shared.get()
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

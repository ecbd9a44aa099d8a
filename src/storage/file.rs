//! A file as it was when the job started, and reads that notice if it no longer is.

use std::fs::{File, Metadata};
use std::io::{self, BufRead, Read};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::error::{Error, Result, error, fail};
use crate::job::{ExampleKeys, Format};

/// A sequential read starts small, for those who want one record, and doubles.
const FIRST_READ_BYTES: usize = 4 << 10;
const LARGEST_READ_BYTES: usize = 256 << 10;

#[derive(PartialEq)]
pub struct DataFile {
    pub path: PathBuf,
    pub size: u64,
    pub modified: (i64, i64),
    pub format: Format,
    pub text_key: Arc<str>,
    pub example_keys: Arc<ExampleKeys>,
    /// The `.idx` of a Megatron `.bin`.
    pub index: Option<Arc<DataFile>>,
    /// Its loss mask, if `prepare` wrote one.
    pub untrained: Option<Arc<DataFile>>,
}

impl DataFile {
    pub fn new(path: PathBuf, metadata: &Metadata, format: Format, text_key: Arc<str>) -> Self {
        let (size, modified) = (metadata.len(), modified(metadata));
        Self {
            path,
            size,
            modified,
            format,
            text_key,
            example_keys: Arc::default(),
            index: None,
            untrained: None,
        }
    }

    pub fn with_companions(&self) -> impl Iterator<Item = &Self> {
        [Some(self), self.index.as_deref(), self.untrained.as_deref()].into_iter().flatten()
    }

    pub fn open(&self) -> Result<File> {
        File::open(&self.path).map_err(|cause| self.read_error(cause))
    }

    /// Call it after reading: bytes from a file that has changed would spoil the stream unseen.
    pub fn check_unchanged(&self, file: &File) -> Result<()> {
        self.compare(file.metadata())
    }

    /// The same check for a file that is not open.
    pub fn check_path_unchanged(&self) -> Result<()> {
        self.compare(self.path.metadata())
    }

    /// Fills `buffer` from `offset` of this file, opened as `file`.
    pub fn read_at(&self, file: &File, buffer: &mut [u8], offset: u64) -> Result<()> {
        let outcome = file.read_exact_at(buffer, offset);
        self.check_unchanged(file)?;
        outcome.map_err(|cause| self.read_error(cause))
    }

    pub fn read_error(&self, cause: io::Error) -> Error {
        unreadable(&self.path, cause)
    }

    fn compare(&self, now: io::Result<Metadata>) -> Result<()> {
        let now = now.map_err(|cause| self.read_error(cause))?;
        if (now.len(), modified(&now)) != (self.size, self.modified) {
            fail!(
                Data,
                "{} was modified after the job started (it had {} bytes and has {}): \
                 keep data unchanged while it is read, and start again",
                self.path.display(),
                self.size,
                now.len()
            );
        }
        Ok(())
    }
}

/// A file's bytes in order. It holds no descriptor between reads, so any number may be under way.
///
/// Its errors wrap an [`Error`], which tells them from those of a decoder above it: see [`fatal`].
pub struct Stored {
    file: Arc<DataFile>,
    /// The offset of the next byte to be consumed, shared with whoever follows the progress.
    position: Arc<AtomicU64>,
    buffer: Vec<u8>,
    consumed: usize,
}

impl Stored {
    pub fn new(file: Arc<DataFile>, offset: u64) -> Self {
        Self { file, position: Arc::new(offset.into()), buffer: Vec::new(), consumed: 0 }
    }

    /// Moves the reader out from behind a reference, and leaves a new one.
    pub fn detach(&mut self) -> Self {
        std::mem::replace(self, Self::new(self.file.clone(), 0))
    }

    pub fn position(&self) -> Arc<AtomicU64> {
        self.position.clone()
    }
}

impl BufRead for Stored {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        let offset = self.position.load(Ordering::Relaxed);
        if self.consumed == self.buffer.len() && offset < self.file.size {
            let wanted = (2 * self.buffer.len()).clamp(FIRST_READ_BYTES, LARGEST_READ_BYTES);
            self.buffer.resize((wanted as u64).min(self.file.size - offset) as usize, 0);
            self.consumed = self.buffer.len();
            let read = |file| self.file.read_at(&file, &mut self.buffer, offset);
            self.file.open().and_then(read).map_err(io::Error::other)?;
            self.consumed = 0;
        }
        Ok(&self.buffer[self.consumed..])
    }

    fn consume(&mut self, count: usize) {
        self.consumed += count;
        self.position.fetch_add(count as u64, Ordering::Relaxed);
    }
}

impl Read for Stored {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let count = self.fill_buf()?.read(out)?;
        self.consume(count);
        Ok(count)
    }
}

/// The failure to read the file, if that is what `cause` is. Such a failure differs from machine to
/// machine, so it is never skipped as damaged content is.
pub fn fatal(cause: &io::Error) -> Option<Error> {
    cause.get_ref()?.downcast_ref().cloned()
}

/// Any error of a reader over `file`, as one that stops the job.
pub fn failure(file: &DataFile, cause: io::Error) -> Error {
    fatal(&cause).unwrap_or_else(|| file.read_error(cause))
}

pub fn unreadable(path: &Path, cause: io::Error) -> Error {
    let path = path.display();
    match cause.kind() {
        io::ErrorKind::NotFound => error!(Data, "{path} does not exist: check the path"),
        _ => error!(Data, "cannot read {path}: {cause}"),
    }
}

fn modified(metadata: &Metadata) -> (i64, i64) {
    (metadata.mtime(), metadata.mtime_nsec())
}

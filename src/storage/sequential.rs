//! A file's bytes in order, for decoders.

use std::io::{self, BufRead, Read};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use super::ahead::Prefetcher;
use super::object::Object;

/// A sequential read starts small, since some callers want only one record, and doubles.
const FIRST_READ_BYTES: usize = 4 << 10;
const LARGEST_READ_BYTES: usize = 256 << 10;
/// A caller that has read this much of a remote file is expected to read on.
const COMMITTED_BYTES: u64 = 128 << 10;

/// Reads a file from front to back. It holds no descriptor between reads, so any number of files
/// may be under way.
///
/// [`fatal`](super::fatal) tells its errors from those of a decoder above it.
pub struct Sequential {
    file: Arc<Object>,
    /// The offset of the next byte to be consumed, shared with whoever follows the progress.
    position: Arc<AtomicU64>,
    buffer: Vec<u8>,
    consumed: usize,
    span: Range<u64>,
    ahead: Option<Prefetcher>,
}

impl Sequential {
    pub fn new(file: Arc<Object>, offset: u64) -> Self {
        let span = offset..file.size();
        Self::within(file, span)
    }

    pub fn within(file: Arc<Object>, span: Range<u64>) -> Self {
        let position = Arc::new(span.start.into());
        Self { file, position, buffer: Vec::new(), consumed: 0, span, ahead: None }
    }

    /// Reads ahead from the start, for a caller that knows it will read on.
    pub fn reading_ahead(mut self) -> Self {
        self.start_reading_ahead();
        self
    }

    fn start_reading_ahead(&mut self) {
        self.ahead = Prefetcher::start(&self.file, self.span.clone(), 2 * COMMITTED_BYTES);
    }

    pub fn file_size(&self) -> u64 {
        self.file.size()
    }

    pub fn position(&self) -> Arc<AtomicU64> {
        self.position.clone()
    }
}

impl BufRead for Sequential {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        let offset = self.position.load(Ordering::Relaxed);
        if self.consumed == self.buffer.len() && offset < self.span.end {
            if self.ahead.is_none() && offset - self.span.start >= COMMITTED_BYTES {
                self.span.start = offset;
                self.start_reading_ahead();
            }
            if let Some(ahead) = &mut self.ahead {
                ahead.advance(offset);
            }
            let wanted = (2 * self.buffer.len()).clamp(FIRST_READ_BYTES, LARGEST_READ_BYTES);
            self.buffer.resize((wanted as u64).min(self.span.end - offset) as usize, 0);
            self.consumed = self.buffer.len();
            self.file.read_at(&mut self.buffer, offset).map_err(io::Error::other)?;
            self.consumed = 0;
        }
        Ok(&self.buffer[self.consumed..])
    }

    fn consume(&mut self, count: usize) {
        self.consumed += count;
        self.position.fetch_add(count as u64, Ordering::Relaxed);
    }
}

impl Read for Sequential {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let count = self.fill_buf()?.read(out)?;
        self.consume(count);
        Ok(count)
    }
}

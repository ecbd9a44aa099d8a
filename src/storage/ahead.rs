//! Asking for a remote file's bytes before they are read. For a local file all this does nothing.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::Object;
use super::remote::Part;

/// What all [`ReadAhead`]s of the process hold together, unless each is at its least.
static ALL_WINDOWS_BYTES: AtomicU64 = AtomicU64::new(MOST_FOR_ALL_WINDOWS);
const MOST_FOR_ALL_WINDOWS: u64 = 512 << 20;
const WINDOW_BYTES: Range<u64> = 256 << 10..64 << 20;
/// A window is fetched in this many requests, since one connection is slower than the workers.
const PARTS_A_WINDOW: u64 = 4;

static READERS: AtomicU64 = AtomicU64::new(0);

/// Bytes that are on their way. Reads find them for as long as this is held.
#[derive(Default)]
pub struct Prefetched(pub(super) Vec<Arc<Part>>);

impl Prefetched {
    /// Waits until the bytes have come. It is the read that reports a failure.
    pub fn wait(&self) {
        self.0.iter().for_each(|part| drop(part.wait()));
    }
}

impl FromIterator<Self> for Prefetched {
    fn from_iter<I: IntoIterator<Item = Self>>(all: I) -> Self {
        Self(all.into_iter().flat_map(|it| it.0).collect())
    }
}

/// Stays ahead of one who reads a range of a file from front to back.
///
/// Its window grows with what has been read, so one who stops early has wasted little.
pub struct ReadAhead {
    file: Arc<Object>,
    unasked: Range<u64>,
    /// The ranges that have been asked for, each with its end.
    asked: VecDeque<(u64, Prefetched)>,
    /// The range's start, and how much the reader was sure to read from there.
    start: u64,
    sure: u64,
}

impl ReadAhead {
    /// `None` for a local file. The reader is sure to read the first `sure` bytes of `range`.
    pub fn start(file: &Arc<Object>, range: Range<u64>, sure: u64) -> Option<Self> {
        file.is_remote().then(|| {
            READERS.fetch_add(1, Relaxed);
            let (file, start, asked) = (file.clone(), range.start, VecDeque::new());
            let mut ahead = Self { file, unasked: range, asked, start, sure };
            ahead.advance(start);
            ahead
        })
    }

    /// Lowers what all of them may hold together.
    pub fn limit_all(bytes: u64) {
        ALL_WINDOWS_BYTES.store(bytes.min(MOST_FOR_ALL_WINDOWS), Relaxed);
    }

    /// What each may hold just now.
    pub fn share() -> u64 {
        let share = ALL_WINDOWS_BYTES.load(Relaxed) / READERS.load(Relaxed).max(1);
        share.clamp(WINDOW_BYTES.start, WINDOW_BYTES.end)
    }

    /// Says that nothing before `offset` will be read any more.
    pub fn advance(&mut self, offset: u64) {
        while self.asked.pop_front_if(|(end, _)| *end <= offset).is_some() {}
        let trusted = self.sure + offset.saturating_sub(self.start);
        let window = (2 * trusted).clamp(WINDOW_BYTES.start, Self::share());
        let part = window / PARTS_A_WINDOW;
        self.unasked.start = self.unasked.start.max(offset);
        while !self.unasked.is_empty() && self.unasked.start + part <= offset + window {
            let end = self.unasked.end.min(self.unasked.start + part);
            self.asked.push_back((end, self.file.prefetch(self.unasked.start..end)));
            self.unasked.start = end;
        }
    }
}

impl Drop for ReadAhead {
    fn drop(&mut self) {
        READERS.fetch_sub(1, Relaxed);
    }
}

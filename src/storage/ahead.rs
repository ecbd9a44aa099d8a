//! Asking for a remote file's bytes before they are read.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use super::handle::Handle;
use super::object::Object;
use super::remote::{PREFETCHER_BYTES, Prefetched, RemoteFile};

/// The lead is fetched in this many requests, since one connection is slower than the workers.
const PARTS_A_LEAD: u64 = 4;

/// Stays ahead of a caller that reads a range of a file from front to back.
///
/// Its lead grows with what has been read, so a caller that stops early has wasted little.
pub struct Prefetcher {
    file: Arc<RemoteFile>,
    unasked: Range<u64>,
    /// The ranges that have been asked for, each with its end.
    asked: VecDeque<(u64, Prefetched)>,
    /// The range's start, and how much the caller was sure to read from there.
    start: u64,
    sure: u64,
}

impl Prefetcher {
    /// A local file gets `None`. The caller is sure to read the first `sure` bytes of `range`.
    pub fn start(file: &Object, range: Range<u64>, sure: u64) -> Option<Self> {
        let (file, start) = (file.remote.clone()?, range.start);
        file.memory.add_prefetcher();
        let mut ahead = Self { file, unasked: range, asked: VecDeque::new(), start, sure };
        ahead.advance(start);
        Some(ahead)
    }

    /// Says that nothing before `offset` will be read any more.
    pub fn advance(&mut self, offset: u64) {
        while self.asked.pop_front_if(|(end, _)| *end <= offset).is_some() {}
        let trusted = self.sure + offset.saturating_sub(self.start);
        let lead = (2 * trusted).clamp(PREFETCHER_BYTES.start, self.file.memory.prefetcher_share());
        let part = lead / PARTS_A_LEAD;
        self.unasked.start = self.unasked.start.max(offset);
        while !self.unasked.is_empty() && self.unasked.start + part <= offset + lead {
            let end = self.unasked.end.min(self.unasked.start + part);
            self.asked.push_back((end, self.file.prefetch(self.unasked.start..end)));
            self.unasked.start = end;
        }
    }
}

impl Drop for Prefetcher {
    fn drop(&mut self) {
        self.file.memory.remove_prefetcher();
    }
}

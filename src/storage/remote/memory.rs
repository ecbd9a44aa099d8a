//! The limits on fetched bytes that all remote files of one storage share.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use tokio::sync::Semaphore;

use super::part::FilePart;
use crate::sync::Unpoisoned;

/// The least and the most that one prefetcher may hold.
pub const PREFETCHER_BYTES: Range<u64> = 256 << 10..64 << 20;
const MOST_FOR_ALL_PREFETCHERS: u64 = 512 << 20;
/// A part that nobody announced is held until this much has come after it, since a file's first
/// bytes are read several times while it is opened.
const RECENT_BYTES: u64 = 32 << 20;
/// Copies of whole files make few requests at a time, so that a slow network is mostly left to the
/// reads that are waiting.
const COPY_REQUESTS: usize = 16;

pub struct FetchMemory {
    /// What all prefetchers hold together, unless each is at its least.
    for_prefetchers: AtomicU64,
    prefetchers: AtomicU64,
    /// The latest parts that nobody announced, and their size.
    recent: Mutex<(VecDeque<Arc<FilePart>>, u64)>,
    pub(super) copy_permits: Arc<Semaphore>,
}

impl Default for FetchMemory {
    fn default() -> Self {
        Self {
            for_prefetchers: MOST_FOR_ALL_PREFETCHERS.into(),
            prefetchers: 0.into(),
            recent: Mutex::default(),
            copy_permits: Semaphore::new(COPY_REQUESTS).into(),
        }
    }
}

impl FetchMemory {
    pub fn limit_prefetchers(&self, bytes: u64) {
        self.for_prefetchers.store(bytes.min(MOST_FOR_ALL_PREFETCHERS), Relaxed);
    }

    /// What each prefetcher may hold just now.
    pub fn prefetcher_share(&self) -> u64 {
        let share = self.for_prefetchers.load(Relaxed) / self.prefetchers.load(Relaxed).max(1);
        share.clamp(PREFETCHER_BYTES.start, PREFETCHER_BYTES.end)
    }

    pub fn add_prefetcher(&self) {
        self.prefetchers.fetch_add(1, Relaxed);
    }

    pub fn remove_prefetcher(&self) {
        self.prefetchers.fetch_sub(1, Relaxed);
    }

    pub(super) fn hold_for_a_while(&self, part: Arc<FilePart>) {
        let (recent, held) = &mut *self.recent.lock().unpoisoned();
        *held += part.len();
        recent.push_back(part);
        while *held > RECENT_BYTES
            && let Some(oldest) = recent.pop_front()
        {
            *held -= oldest.len();
        }
    }
}

//! A copy in memory of a file that is read in small pieces, all over.
//!
//! Small requests serve the reads while the copy is made, so nobody waits for it. Each read earns the
//! download of a little more, so a run that stops early has fetched little.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use tokio::sync::Semaphore;

use super::memory::FetchMemory;
use super::part::{LARGEST_PART_BYTES as PART_BYTES, RemoteKey};

const BYTES_EARNED_BY_A_READ: u64 = 256 << 10;

pub struct MemoryCopy {
    /// A part that could not be fetched stays empty. It is the small requests that report a failure.
    parts: Arc<[OnceLock<Bytes>]>,
    earned_bytes: AtomicU64,
    permits: Arc<Semaphore>,
}

impl MemoryCopy {
    pub fn new(size: u64, memory: &FetchMemory) -> Self {
        let parts = (0..size.div_ceil(PART_BYTES)).map(|_| OnceLock::new()).collect();
        Self { parts, earned_bytes: 0.into(), permits: memory.copy_permits.clone() }
    }

    /// The bytes from `offset` to the end of their part, if that has come.
    pub fn bytes_from(&self, offset: u64) -> Option<&[u8]> {
        let part = self.parts.get((offset / PART_BYTES) as usize)?.get()?;
        part.get((offset % PART_BYTES) as usize..)
    }

    pub fn has(&self, range: &Range<u64>) -> bool {
        let parts = range.start / PART_BYTES..range.end.div_ceil(PART_BYTES);
        parts.into_iter().all(|part| self.bytes_from(part * PART_BYTES).is_some())
    }

    /// Counts a read that needs a request, and starts to fetch the part that it has paid for, if any.
    pub fn note_miss(&self, key: &Arc<RemoteKey>) {
        let before = self.earned_bytes.fetch_add(BYTES_EARNED_BY_A_READ, Relaxed);
        let index = before / PART_BYTES;
        let part = index * PART_BYTES..key.version.size.min((index + 1) * PART_BYTES);
        let is_paid_for = before < part.end && part.end <= before + BYTES_EARNED_BY_A_READ;
        if !is_paid_for {
            return;
        }
        let (read, parts, permits) =
            (key.clone(), Arc::downgrade(&self.parts), self.permits.clone());
        let _ = key.network().spawn(async move {
            let _permit = permits.acquire().await;
            if let Some(parts) = parts.upgrade()
                && let Ok(bytes) = read.read(part).await
            {
                let _ = parts[index as usize].set(bytes);
            }
        });
    }
}

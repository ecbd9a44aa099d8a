//! A copy in memory of a file that is read in small pieces, all over.
//!
//! Small requests serve the reads while the copy is made, so nobody waits for it. Each read earns the
//! download of a little more, so a run that stops early has fetched little.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use tokio::sync::Semaphore;

use super::file::{LARGEST_PART_BYTES as PART_BYTES, Origin};
use crate::network::Network;

const BYTES_EARNED_BY_A_READ: u64 = 256 << 10;

/// The requests under way for all copies together. They are few, so that a slow network is mostly
/// left to the small requests.
static PARTS_UNDER_WAY: Semaphore = Semaphore::const_new(16);

pub struct Kept {
    /// A part that could not be fetched stays empty. It is the small requests that report a failure.
    parts: Arc<[OnceLock<Bytes>]>,
    earned_bytes: AtomicU64,
}

impl Kept {
    pub fn new(size: u64) -> Self {
        let parts = (0..size.div_ceil(PART_BYTES)).map(|_| OnceLock::new()).collect();
        Self { parts, earned_bytes: 0.into() }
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
    pub fn note_miss(&self, origin: &Arc<Origin>) {
        let before = self.earned_bytes.fetch_add(BYTES_EARNED_BY_A_READ, Relaxed);
        let index = before / PART_BYTES;
        let part = index * PART_BYTES..origin.size().min((index + 1) * PART_BYTES);
        let is_paid_for = before < part.end && part.end <= before + BYTES_EARNED_BY_A_READ;
        let Some(network) = Network::get().ok().filter(|_| is_paid_for) else { return };
        let (origin, parts) = (origin.clone(), Arc::downgrade(&self.parts));
        network.runtime.spawn(async move {
            let _turn = PARTS_UNDER_WAY.acquire().await;
            if let Some(parts) = parts.upgrade()
                && let Ok(bytes) = origin.read(part).await
            {
                let _ = parts[index as usize].set(bytes);
            }
        });
    }
}

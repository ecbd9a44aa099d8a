//! A copy in the cache of a file that is read in small pieces, all over.
//!
//! As with a copy in memory, small requests serve the reads meanwhile, and earn the download of the
//! large range that they lie in.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, RwLock};
use std::time::{Duration, Instant};

use futures_util::future::try_join_all;
use tokio::sync::Semaphore;
use tokio::task::spawn_blocking;

use super::part::{LARGEST_PART_BYTES, RemoteKey};
use crate::storage::cache::{Cache, CacheEntry, CacheKey, CacheWait};
use crate::sync::Unpoisoned;

const REQUESTS_A_RANGE: u32 = 4;
const RANGE_BYTES: u64 = REQUESTS_A_RANGE as u64 * LARGEST_PART_BYTES;
const BYTES_EARNED_BY_A_READ: u64 = 1 << 20;
/// A range that the cache lacks is looked for no more often, in case another machine has fetched it.
const BETWEEN_LOOKS: Duration = Duration::from_secs(1);

pub struct CachedCopy {
    ranges: Vec<Arc<CachedRange>>,
    permits: Arc<Semaphore>,
}

struct CachedRange {
    cache: Arc<Cache>,
    key: CacheKey,
    bytes: Range<u64>,
    presence: RwLock<Presence>,
    earned_bytes: AtomicU64,
    wait: Mutex<CacheWait>,
}

#[derive(Clone)]
enum Presence {
    Unknown,
    Open(Arc<CacheEntry>),
    Missed(Instant),
}

impl CachedCopy {
    /// `name` says which version of which file it is.
    pub fn new(cache: &Arc<Cache>, name: &str, size: u64, permits: Arc<Semaphore>) -> Self {
        let range = |start| {
            let bytes = start..size.min(start + RANGE_BYTES);
            Arc::new(CachedRange {
                cache: cache.clone(),
                key: cache.key(&format!("{name} {bytes:?}")),
                bytes,
                presence: Presence::Unknown.into(),
                earned_bytes: 0.into(),
                wait: CacheWait::of_needed().into(),
            })
        };
        Self { ranges: (0..size).step_by(RANGE_BYTES as usize).map(range).collect(), permits }
    }

    /// Fills `buffer` from `offset` up to the end of a range, if the cache has that. Returns the count.
    pub fn read_at(&self, buffer: &mut [u8], offset: u64) -> Option<usize> {
        let range = self.ranges.get((offset / RANGE_BYTES) as usize)?;
        let count = buffer.len().min((range.bytes.end - offset) as usize);
        if range.entry()?.read_at(&mut buffer[..count], offset - range.bytes.start).is_none() {
            *range.presence.write().unpoisoned() = Presence::Missed(Instant::now());
            range.cache.discard(range.key);
            return None;
        }
        Some(count)
    }

    /// Whether the cache has all of `bytes`. A range that it lacks comes nearer to being fetched.
    pub fn has_or_earns(&self, bytes: &Range<u64>, file: &Arc<RemoteKey>) -> bool {
        let [first, end] = [bytes.start / RANGE_BYTES, bytes.end.div_ceil(RANGE_BYTES)];
        let ranges = self.ranges.get(first as usize..end as usize).unwrap_or_default();
        let Some(range) = ranges.iter().find(|range| range.entry().is_none()) else { return true };
        let (price, before) = (
            range.bytes.end - range.bytes.start,
            range.earned_bytes.fetch_add(BYTES_EARNED_BY_A_READ, Relaxed),
        );
        if before < price && price <= before + BYTES_EARNED_BY_A_READ {
            let (range, key, permits) = (Arc::downgrade(range), file.clone(), self.permits.clone());
            let _ = file.network().spawn(async move {
                let _permit = permits.acquire_many(REQUESTS_A_RANGE).await;
                if let Some(range) = range.upgrade()
                    && range.clone().fetch(&key).await.is_some()
                {
                    range.earned_bytes.store(0, Relaxed);
                }
            });
        }
        false
    }
}

impl CachedRange {
    fn entry(&self) -> Option<Arc<CacheEntry>> {
        match &*self.presence.read().unpoisoned() {
            Presence::Open(entry) => return Some(entry.clone()),
            Presence::Missed(at) if at.elapsed() < BETWEEN_LOOKS => return None,
            _ => {}
        }
        let entry = self.cache.read(self.key, |entry| Some(Arc::new(entry)));
        *self.presence.write().unpoisoned() = match &entry {
            Some(entry) if entry.may_stay_open() => Presence::Open(entry.clone()),
            Some(_) => Presence::Unknown,
            None => Presence::Missed(Instant::now()),
        };
        entry
    }

    /// `None` if the cache cannot take it, so that it is not fetched again.
    async fn fetch(self: Arc<Self>, file: &RemoteKey) -> Option<()> {
        let range = self.clone();
        let look = move || {
            range.cache.read_or_claim(range.key, None, &mut range.wait.lock().unpoisoned(), Some)
        };
        let Some(Err(claim)) = spawn_blocking(look).await.ok()? else { return Some(()) };
        let Range { start, end } = self.bytes;
        let starts = (start..end).step_by(LARGEST_PART_BYTES as usize);
        let parts = starts.map(|start| file.fetch(start..end.min(start + LARGEST_PART_BYTES)));
        // It is the small requests that report a failure.
        let Ok(parts) = try_join_all(parts).await else { return Some(()) };
        let publish = move || claim.publish(&Vec::from_iter(parts.iter().map(|part| &part[..])));
        spawn_blocking(publish).await.ok()?.then_some(())?;
        *self.presence.write().unpoisoned() = Presence::Unknown;
        *self.wait.lock().unpoisoned() = CacheWait::of_needed();
        Some(())
    }
}

//! A remote file, read from the parts of it that somebody holds.
//!
//! There is no cache to size or to evict from. Whoever knows that a range will be read asks for it
//! and holds the [`Part`], and its memory goes with its last holder. Only a file that is [`Kept`]
//! holds bytes by itself.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::ops::Range;
use std::panic::AssertUnwindSafe;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock, Weak};

use bytes::Bytes;
use futures_util::FutureExt;
use memmap2::{Mmap, MmapMut};
use tokio::task::AbortHandle;

use super::Site;
use super::kept::Kept;
use crate::network::{Fault, Network, waiting};
use crate::storage::{Handle, Prefetched, Version};
use crate::sync::Unpoisoned;

/// Object stores advise ranges of about this size.
pub const LARGEST_PART_BYTES: u64 = 8 << 20;
/// A read that nobody announced fetches this much at least, since a round trip costs more.
const SMALLEST_PART_BYTES: u64 = 64 << 10;
/// A part that nobody announced is held until this much has come after it, since a file's first
/// bytes are read several times while it is opened.
const RECENT_BYTES: u64 = 32 << 20;
const PARTS_AT_ONCE: u64 = 8;
/// Parts overlap only after a race or a failure, so the one with a byte starts just before it.
const PARTS_SEARCHED: usize = 4;

static RECENT: Mutex<(VecDeque<Arc<Part>>, u64)> = Mutex::new((VecDeque::new(), 0));

pub struct RemoteFile {
    origin: Arc<Origin>,
    parts: Arc<Parts>,
    kept: OnceLock<Kept>,
    /// The end and the length of the last part that nobody had announced.
    last_miss: [AtomicU64; 2],
}

pub struct Origin {
    site: Arc<Site>,
    key: String,
    version: Version,
}

/// By start and end.
type Parts = Mutex<BTreeMap<(u64, u64), Weak<Part>>>;

/// A range of a file that has come or is on its way. Dropping it ends the request.
pub struct Part {
    range: Range<u64>,
    bytes: Arc<OnceLock<Result<Bytes, Fault>>>,
    request: AbortHandle,
    siblings: Weak<Parts>,
}

impl Origin {
    pub fn size(&self) -> u64 {
        self.version.size
    }

    pub async fn read(&self, range: Range<u64>) -> Result<Bytes, Fault> {
        let read = AssertUnwindSafe(self.site.read(&self.key, &self.version, range));
        let bug = |_| Err(Fault::Lasting("internal error; please report it".into()));
        read.catch_unwind().await.unwrap_or_else(bug)
    }
}

impl RemoteFile {
    pub fn open(site: Arc<Site>, key: &str, version: Version) -> Self {
        let origin = Arc::new(Origin { site, key: key.to_owned(), version });
        Self { origin, parts: Arc::default(), kept: OnceLock::new(), last_miss: Default::default() }
    }

    /// The part that has the byte at `offset`, or else where the next part starts.
    fn find(&self, offset: u64) -> Result<Arc<Part>, u64> {
        let parts = self.parts.lock().unpoisoned();
        let earlier = parts.range(..(offset + 1, 0)).rev().take(PARTS_SEARCHED);
        let covering: Vec<_> =
            earlier.filter(|((_, end), _)| *end > offset).map(|(_, part)| part.clone()).collect();
        let next = parts.range((offset + 1, 0)..).next().map(|(&(start, _), _)| start);
        // A part that is dropped takes the lock.
        drop(parts);
        // A part that failed before it was needed says nothing of the network as it is now.
        let usable = covering.iter().filter_map(Weak::upgrade).filter(|part| !part.has_failed());
        usable.max_by_key(|part| part.range.end).ok_or(next.unwrap_or(self.origin.version.size))
    }

    fn request(&self, range: Range<u64>) -> Result<Arc<Part>, Fault> {
        let bytes = Arc::new(OnceLock::new());
        let (origin, wanted, outcome) = (self.origin.clone(), range.clone(), bytes.clone());
        let task = Network::get()?.runtime.spawn(async move {
            let _ = outcome.set(origin.read(wanted).await);
        });
        let (key, siblings) = ((range.start, range.end), Arc::downgrade(&self.parts));
        let part = Arc::new(Part { range, bytes, request: task.abort_handle(), siblings });
        self.parts.lock().unpoisoned().insert(key, Arc::downgrade(&part));
        Ok(part)
    }

    /// The parts that cover `range`, of which the missing ones are requested.
    fn cover(&self, range: Range<u64>) -> Result<Vec<Arc<Part>>, Fault> {
        let (mut parts, mut offset) = (Vec::new(), range.start);
        while offset < range.end.min(self.origin.version.size) {
            let part = self.find(offset).or_else(|next| {
                self.request(offset..next.min(range.end).min(offset + LARGEST_PART_BYTES))
            })?;
            offset = part.range.end;
            parts.push(part);
        }
        Ok(parts)
    }

    /// Fetches from `offset` for a reader who is waiting. One who goes on where the last such part
    /// ended gets twice as much.
    fn fetch_now(&self, offset: u64, wanted: u64, limit: u64) -> Result<Arc<Part>, Fault> {
        let [end, len] = &self.last_miss;
        let doubled = if end.load(Relaxed) == offset { 2 * len.load(Relaxed) } else { 0 };
        let bytes = wanted.max(doubled).clamp(SMALLEST_PART_BYTES, LARGEST_PART_BYTES);
        let part = self.request(offset..limit.min(offset + bytes))?;
        end.store(part.range.end, Relaxed);
        len.store(part.len(), Relaxed);
        let (recent, held) = &mut *RECENT.lock().unpoisoned();
        recent.push_back(part.clone());
        *held += part.len();
        while *held > RECENT_BYTES
            && let Some(oldest) = recent.pop_front()
        {
            *held -= oldest.len();
        }
        Ok(part)
    }
}

impl Handle for RemoteFile {
    fn read_at(&self, mut buffer: &mut [u8], mut offset: u64) -> io::Result<()> {
        if offset.saturating_add(buffer.len() as u64) > self.origin.version.size {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        while !buffer.is_empty() {
            let part;
            let mut bytes = match self.kept.get().and_then(|kept| kept.bytes_from(offset)) {
                Some(bytes) => bytes,
                None => {
                    let fetch = |next| self.fetch_now(offset, buffer.len() as u64, next);
                    part = self.find(offset).or_else(fetch)?;
                    &part.wait()?[(offset - part.range.start) as usize..]
                }
            };
            let count = io::Read::read(&mut bytes, buffer)?;
            (buffer, offset) = (&mut buffer[count..], offset + count as u64);
        }
        Ok(())
    }

    /// Every answer is checked against it, so no read succeeds on another.
    fn version(&self) -> io::Result<Version> {
        Ok(self.origin.version)
    }

    fn map(&self) -> io::Result<Mmap> {
        let mut memory = MmapMut::map_anon(self.origin.version.size as usize)?;
        let step = PARTS_AT_ONCE * LARGEST_PART_BYTES;
        for (start, bytes) in (0..).step_by(step as usize).zip(memory.chunks_mut(step as usize)) {
            let _parts = self.cover(start..start + step)?;
            self.read_at(bytes, start)?;
        }
        memory.make_read_only()
    }

    fn prefetch(&self, range: Range<u64>) -> Prefetched {
        match self.kept.get() {
            Some(kept) if kept.has(&range) => return Prefetched::default(),
            Some(kept) => kept.note_miss(&self.origin),
            None => {}
        }
        // The read itself reports what is wrong.
        Prefetched(self.cover(range).unwrap_or_default())
    }

    fn keep_in_memory(&self) {
        self.kept.get_or_init(|| Kept::new(self.origin.size()));
    }
}

impl Part {
    pub fn wait(&self) -> Result<&Bytes, Fault> {
        let bytes = self.bytes.get().unwrap_or_else(|| waiting(|| self.bytes.wait()));
        bytes.as_ref().map_err(Clone::clone)
    }

    fn len(&self) -> u64 {
        self.range.end - self.range.start
    }

    fn has_failed(&self) -> bool {
        self.bytes.get().is_some_and(Result::is_err)
    }
}

impl Drop for Part {
    fn drop(&mut self) {
        self.request.abort();
        let Some(siblings) = self.siblings.upgrade() else { return };
        let (mut siblings, key) =
            (siblings.lock().unpoisoned(), (self.range.start, self.range.end));
        // A newer part may have taken its place.
        if siblings.get(&key).is_some_and(|part| part.strong_count() == 0) {
            siblings.remove(&key);
        }
    }
}

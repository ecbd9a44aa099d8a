//! A remote file, read from the parts of it that somebody holds.
//!
//! There is no cache to size or to evict from. Whoever knows that a range will be read asks for it
//! and holds the [`FilePart`], whose memory goes with its last holder. Only a small file, or one with a
//! [`MemoryCopy`], holds bytes by itself.

use std::io;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock, Weak};

use memmap2::{Mmap, MmapMut};

use super::cached_copy::CachedCopy;
use super::copy::MemoryCopy;
use super::memory::FetchMemory;
use super::open_store::OpenStore;
use super::part::{FilePart, FileParts, LARGEST_PART_BYTES, Prefetched, RemoteKey};
use crate::job::url::Location;
use crate::storage::handle::Handle;
use crate::storage::network::RequestFault;
use crate::storage::version::Version;
use crate::sync::Unpoisoned;

/// A read that nobody announced fetches this much at least, since a round trip costs more.
const SMALLEST_PART_BYTES: u64 = 64 << 10;
const PARTS_AT_ONCE: u64 = 8;
/// Parts overlap only after a race or a failure, so the one with a byte starts just before it.
const PARTS_SEARCHED: usize = 4;

pub struct RemoteFile {
    pub memory: Arc<FetchMemory>,
    key: Arc<RemoteKey>,
    parts: Arc<FileParts>,
    copy: OnceLock<MemoryCopy>,
    /// Every part so far, if the file keeps what is fetched.
    kept: OnceLock<Mutex<Vec<Arc<FilePart>>>>,
    cached_copy: OnceLock<CachedCopy>,
    /// The end and the length of the last part that nobody had announced.
    last_miss: [AtomicU64; 2],
}

impl RemoteFile {
    pub(super) fn open(
        store: Arc<OpenStore>,
        location: Location,
        version: Version,
        memory: Arc<FetchMemory>,
    ) -> Self {
        let (parts, copy, kept, last_miss) = Default::default();
        Self {
            memory,
            key: RemoteKey::new(store, location, version).into(),
            parts,
            copy,
            kept,
            cached_copy: OnceLock::new(),
            last_miss,
        }
    }

    /// Lets the file be copied to memory as ranges of it are prefetched, unless the cache keeps it.
    pub fn keep_in_memory(&self) {
        if self.cached_copy.get().is_none() {
            self.copy.get_or_init(|| MemoryCopy::new(self.key.version.size, &self.memory));
        }
    }

    pub fn keep_in_cache(&self) {
        let (Some(cache), Some(name)) = (self.key.network().cache.get(), self.lasting_version())
        else {
            return;
        };
        let permits = self.memory.copy_permits.clone();
        self.cached_copy
            .get_or_init(|| CachedCopy::new(cache, &name, self.key.version.size, permits));
    }

    pub fn lasting_version(&self) -> Option<String> {
        self.key.lasting_version()
    }

    /// Lets no byte be fetched twice from now on.
    pub fn keep_fetched(&self) {
        self.kept.get_or_init(Mutex::default);
    }

    /// The part that has the byte at `offset`, or else the one that `request` makes. That is told
    /// where the next part starts.
    fn find_or(
        &self,
        offset: u64,
        request: impl FnOnce(u64) -> Result<Arc<FilePart>, RequestFault>,
    ) -> Result<Arc<FilePart>, RequestFault> {
        // Many passes of a small file are read at once, and the lock lets only one of them ask.
        let mut kept = self.kept.get().map(|kept| kept.lock().unpoisoned());
        let part = self.find(offset).or_else(request)?;
        if let Some(kept) = &mut kept
            && !kept.iter().any(|other| Arc::ptr_eq(other, &part))
        {
            kept.retain(|other| !other.has_failed());
            kept.push(part.clone());
        }
        Ok(part)
    }

    /// The part that has the byte at `offset`, or else where the next part starts.
    fn find(&self, offset: u64) -> Result<Arc<FilePart>, u64> {
        let parts = self.parts.lock().unpoisoned();
        let earlier = parts.range(..(offset + 1, 0)).rev().take(PARTS_SEARCHED);
        let covering: Vec<_> =
            earlier.filter(|((_, end), _)| *end > offset).map(|(_, part)| part.clone()).collect();
        let next = parts.range((offset + 1, 0)..).next().map(|(&(start, _), _)| start);
        // A part that is dropped takes the lock.
        drop(parts);
        // A part that failed before it was needed says nothing of the network as it is now.
        let usable = covering.iter().filter_map(Weak::upgrade).filter(|part| !part.has_failed());
        usable.max_by_key(|part| part.range.end).ok_or(next.unwrap_or(self.key.version.size))
    }

    /// The parts that cover `range`, of which the missing ones are requested.
    fn cover(&self, range: Range<u64>) -> Result<Vec<Arc<FilePart>>, RequestFault> {
        let (mut parts, mut offset) = (Vec::new(), range.start);
        while offset < range.end.min(self.key.version.size) {
            let part = self.find_or(offset, |next| {
                let end = next.min(range.end).min(offset + LARGEST_PART_BYTES);
                FilePart::request(&self.key, offset..end, &self.parts)
            })?;
            offset = part.range.end;
            parts.push(part);
        }
        Ok(parts)
    }

    /// Fetches from `offset` for a caller that is waiting. A caller that goes on where the last such
    /// part ended gets twice as much.
    fn fetch_now(
        &self,
        offset: u64,
        wanted: u64,
        limit: u64,
    ) -> Result<Arc<FilePart>, RequestFault> {
        let [end, len] = &self.last_miss;
        let doubled = if end.load(Relaxed) == offset { 2 * len.load(Relaxed) } else { 0 };
        let bytes = wanted.max(doubled).clamp(SMALLEST_PART_BYTES, LARGEST_PART_BYTES);
        let part = FilePart::request(&self.key, offset..limit.min(offset + bytes), &self.parts)?;
        end.store(part.range.end, Relaxed);
        len.store(part.len(), Relaxed);
        self.memory.hold_for_a_while(part.clone());
        Ok(part)
    }
}

impl Handle for RemoteFile {
    fn read_at(&self, mut buffer: &mut [u8], mut offset: u64) -> io::Result<()> {
        if offset.saturating_add(buffer.len() as u64) > self.key.version.size {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        while !buffer.is_empty() {
            if let Some(count) = self.cached_copy.get().and_then(|it| it.read_at(buffer, offset)) {
                (buffer, offset) = (&mut buffer[count..], offset + count as u64);
                continue;
            }
            let part;
            let mut bytes = match self.copy.get().and_then(|copy| copy.bytes_from(offset)) {
                Some(bytes) => bytes,
                None => {
                    let fetch = |next| self.fetch_now(offset, buffer.len() as u64, next);
                    part = self.find_or(offset, fetch)?;
                    &part.wait(&|| true).map_err(io::Error::other)?
                        [(offset - part.range.start) as usize..]
                }
            };
            let count = io::Read::read(&mut bytes, buffer)?;
            (buffer, offset) = (&mut buffer[count..], offset + count as u64);
        }
        Ok(())
    }

    /// Every answer is checked against the listed version, so no read succeeds on another.
    fn version(&self) -> io::Result<Version> {
        Ok(self.key.version)
    }

    fn map(&self) -> io::Result<Mmap> {
        let mut memory = MmapMut::map_anon(self.key.version.size as usize)?;
        let step = PARTS_AT_ONCE * LARGEST_PART_BYTES;
        for (start, bytes) in (0..).step_by(step as usize).zip(memory.chunks_mut(step as usize)) {
            let _parts = self.cover(start..start + step)?;
            self.read_at(bytes, start)?;
        }
        memory.make_read_only()
    }

    fn prefetch(&self, range: Range<u64>) -> Prefetched {
        if self.cached_copy.get().is_some_and(|copy| copy.has_or_earns(&range, &self.key)) {
            return Prefetched::default();
        }
        match self.copy.get() {
            Some(copy) if copy.has(&range) => return Prefetched::default(),
            Some(copy) => copy.note_miss(&self.key),
            None => {}
        }
        // The read itself reports what is wrong.
        Prefetched(self.cover(range).unwrap_or_default())
    }
}

//! An entry's file, any part of which can be read and checked alone. docs/internals/cache.md
//! specifies it.

use std::cell::RefCell;
use std::fs::File;
use std::io::{self, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, LazyLock};

use bytemuck::{Pod, Zeroable};
use nix::sys::resource::{Resource, getrlimit};
use xxhash_rust::xxh3::xxh3_64;

use crate::ledger::CacheCounters;

/// The last byte is the format's version.
const MAGIC: [u8; 8] = *b"BRCACHE1";
/// About half of an ordinary document, so that little is read besides it.
const PAGE_BYTES: usize = 1024;
const CHECK_BYTES: usize = 8;
const STORED_PAGE_BYTES: usize = PAGE_BYTES + CHECK_BYTES;
const PAGES_AT_ONCE: usize = 256;
const HEADER_BYTES: u64 = size_of::<EntryHeader>() as u64;

/// The entries that are open, in all caches.
static OPEN: AtomicU64 = AtomicU64::new(0);

/// A digest of all that decides an entry's content.
#[derive(Clone, Copy, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct CacheKey(pub(super) [u64; 2]);

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct EntryHeader {
    magic: [u8; 8],
    /// The daemon that has written the entry, or is going to.
    pub maker: u64,
    key: CacheKey,
    content_bytes: u64,
}

pub struct CacheEntry {
    file: File,
    header: EntryHeader,
    counters: Arc<CacheCounters>,
}

impl CacheKey {
    /// A number that is spread evenly.
    pub fn number(self) -> u64 {
        self.0[1]
    }
}

impl EntryHeader {
    pub fn new(maker: u64, key: CacheKey, content_bytes: u64) -> Self {
        Self { magic: MAGIC, maker, key, content_bytes }
    }

    pub fn file_bytes(&self) -> u64 {
        let bytes = HEADER_BYTES + self.content_bytes;
        bytes + bytes.div_ceil(PAGE_BYTES as u64) * CHECK_BYTES as u64
    }

    /// A page fits only its own place in its own entry. Two makers may lay out one entry differently,
    /// and both write to its file if one takes over the claim just as the other opens it.
    fn check(&self, number: u64, page: &[u8]) -> [u8; CHECK_BYTES] {
        (xxh3_64(page) ^ (self.key.0[0] ^ self.maker).wrapping_add(number)).to_le_bytes()
    }

    /// A stored page's bytes, if they are those that were written.
    fn checked<'a>(&self, number: u64, stored: &'a [u8]) -> Option<&'a [u8]> {
        let (page, check) = stored.split_last_chunk()?;
        (self.check(number, page) == *check).then_some(page)
    }

    /// Writes the entry whose content is all of `parts`.
    pub fn write(&self, parts: &[&[u8]], mut file: &File) -> io::Result<()> {
        let mut pages = Vec::with_capacity(PAGES_AT_ONCE * STORED_PAGE_BYTES);
        let (mut number, mut left) = (0, HEADER_BYTES + self.content_bytes);
        for mut part in [bytemuck::bytes_of(self)].into_iter().chain(parts.iter().copied()) {
            while !part.is_empty() {
                let start = pages.len() - pages.len() % STORED_PAGE_BYTES;
                let taken;
                (taken, part) = part.split_at(part.len().min(start + PAGE_BYTES - pages.len()));
                pages.extend_from_slice(taken);
                left -= taken.len() as u64;
                if pages.len() == start + PAGE_BYTES || left == 0 {
                    pages.extend(self.check(number, &pages[start..]));
                    number += 1;
                }
                if pages.len() == PAGES_AT_ONCE * STORED_PAGE_BYTES || left == 0 {
                    file.write_all(&pages)?;
                    pages.clear();
                }
            }
        }
        Ok(())
    }
}

impl CacheEntry {
    /// `None` unless the file is the whole entry of `key`.
    pub(super) fn open(file: File, key: CacheKey, counters: Arc<CacheCounters>) -> Option<Self> {
        let mut first = [0; STORED_PAGE_BYTES];
        let size = file.metadata().ok()?.len();
        let first = &mut first[..size.min(STORED_PAGE_BYTES as u64) as usize];
        file.read_exact_at(first, 0).ok()?;
        let header: EntryHeader = bytemuck::pod_read_unaligned(first.get(..HEADER_BYTES as usize)?);
        header.checked(0, first)?;
        let is_sound = header.magic == MAGIC && header.key == key && header.file_bytes() == size;
        is_sound.then(|| {
            OPEN.fetch_add(1, Relaxed);
            Self { file, header, counters }
        })
    }

    /// Whether it may stay open. An eighth of the allowed descriptors go to entries.
    pub fn may_stay_open(&self) -> bool {
        static MOST: LazyLock<u64> =
            LazyLock::new(|| getrlimit(Resource::RLIMIT_NOFILE).map_or(0, |(soft, _)| soft / 8));
        OPEN.load(Relaxed) <= *MOST
    }

    pub fn key(&self) -> CacheKey {
        self.header.key
    }

    /// Fills `out` from `offset` of the content. `None` if that is damaged or cannot be read.
    pub fn read_at(&self, mut out: &mut [u8], offset: u64) -> Option<()> {
        thread_local!(static PAGES: RefCell<Vec<u8>> = RefCell::default());
        let end = offset.checked_add(out.len() as u64)?;
        (end <= self.header.content_bytes).then_some(())?;
        let mut number = (HEADER_BYTES + offset) / PAGE_BYTES as u64;
        let mut skipped = ((HEADER_BYTES + offset) % PAGE_BYTES as u64) as usize;
        PAGES.with_borrow_mut(|pages| {
            while !out.is_empty() {
                let count = (skipped + out.len()).div_ceil(PAGE_BYTES).min(PAGES_AT_ONCE);
                let start = number * STORED_PAGE_BYTES as u64;
                let len = (count * STORED_PAGE_BYTES).min((self.header.file_bytes() - start) as _);
                pages.resize(pages.len().max(len), 0);
                self.file.read_exact_at(&mut pages[..len], start).ok()?;
                self.counters.read_bytes.fetch_add(len as u64, Relaxed);
                for stored in pages[..len].chunks(STORED_PAGE_BYTES) {
                    let page = &self.header.checked(number, stored)?[skipped..];
                    out.write_all(&page[..page.len().min(out.len())]).ok()?;
                    (number, skipped) = (number + 1, 0);
                }
            }
            Some(())
        })
    }

    pub fn read(&self, range: Range<u64>) -> Option<Vec<u8>> {
        (range.end <= self.header.content_bytes).then_some(())?;
        let mut bytes = vec![0; range.end.checked_sub(range.start)? as usize];
        self.read_at(&mut bytes, range.start).map(|()| bytes)
    }

    pub fn read_all(&self) -> Option<Vec<u8>> {
        self.read(0..self.header.content_bytes)
    }
}

impl Drop for CacheEntry {
    fn drop(&mut self) {
        OPEN.fetch_sub(1, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn the_pages_of_two_makers_do_not_mix() {
        let key = CacheKey([1, 2]);
        let [one, other] = [7, 8].map(|maker| {
            let file = tempfile::tempfile().unwrap();
            EntryHeader::new(maker, key, 3000).write(&[&[maker as u8; 3000]], &file).unwrap();
            file
        });
        let mut page = [0; STORED_PAGE_BYTES];
        other.read_exact_at(&mut page, STORED_PAGE_BYTES as u64).unwrap();
        one.write_all_at(&page, STORED_PAGE_BYTES as u64).unwrap();
        let entry = CacheEntry::open(one, key, Arc::default()).unwrap();
        assert_eq!((entry.read(0..9), entry.read_all()), (Some(vec![7; 9]), None));
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn a_read_gives_what_was_written_or_nothing(
            parts in prop::collection::vec(prop::collection::vec(any::<u8>(), 0..1500), 0..4),
            places in any::<[prop::sample::Index; 3]>(),
        ) {
            let (content, key) = (parts.concat(), CacheKey([1, 2]));
            let header = EntryHeader::new(7, key, content.len() as u64);
            let file = tempfile::tempfile().unwrap();
            header.write(&Vec::from_iter(parts.iter().map(|part| &part[..])), &file).unwrap();
            let open = |key| CacheEntry::open(file.try_clone().unwrap(), key, Arc::default());
            prop_assert!(open(CacheKey([1, 3])).is_none());
            let entry = open(key).unwrap();
            let [a, b] = [0, 1].map(|at| places[at].index(content.len() + 1));
            let read = || entry.read(a.min(b) as u64..a.max(b) as u64);
            let expected = &content[a.min(b)..a.max(b)];
            prop_assert_eq!(&read().unwrap(), expected);

            let (at, mut byte) = (places[2].index(header.file_bytes() as usize) as u64, [0]);
            file.read_exact_at(&mut byte, at).unwrap();
            file.write_all_at(&[byte[0] ^ 1], at).unwrap();
            prop_assert!(read().is_none_or(|bytes| bytes == expected));
            prop_assert!(open(key).and_then(|entry| entry.read_all()).is_none());
        }
    }
}

//! The table of words that all threads share. It has no lock, and is never emptied.
//!
//! A word can be in one of two slots, and a new word replaces an old one there. Each slot has a
//! version, which is odd while a thread writes it. A reader that sees the version change takes the
//! word for absent, and a writer that finds the slot busy gives up, so no thread ever waits.
//!
//! The code is written over [`AtomicCell`], so that loom can run this very code on its own atomics.

#[cfg(test)]
#[path = "shared_model.rs"]
mod model;

use std::sync::atomic::Ordering::{self, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, AtomicUsize, fence};

use memmap2::{Advice, MmapMut, MmapRaw};

use crate::cpu::prefetch;
use crate::tokenize::engine::words::READABLE_BYTES;

/// A table starts with one part in this many of its memory, and grows once that part is half full.
/// A small job then touches no more.
const FIRST_SHARE: usize = 32;

/// A header has the word's length plus one in its lowest byte, and then the number of ids.
const COUNT_SHIFT: u32 = 8;
/// This bit of a header says that the word has come again since it was stored.
const WAS_FOUND: u64 = 1 << 16;
/// This bit of a header is set while a thread writes the slot. It is the lowest bit of the version,
/// which fills the rest of the header.
const IS_BUSY: u64 = 1 << 17;

/// A slot is `CELLS` cells of 64 bits: a header, the word's bytes, and its packed ids.
pub struct SharedTable<const CELLS: usize> {
    /// Threads write it through atomics, so it is never seen as a slice of bytes.
    memory: MmapRaw,
    /// The words that have been stored. They are counted only until all the memory is in use.
    stored: AtomicUsize,
}

/// The slots of a table that are in use, in pairs.
pub struct Slots<'a, const CELLS: usize, C = AtomicU64> {
    pairs: &'a [[[C; CELLS]; 2]],
    stored: Option<&'a AtomicUsize>,
}

impl<const CELLS: usize, C> Clone for Slots<'_, CELLS, C> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<const CELLS: usize, C> Copy for Slots<'_, CELLS, C> {}

/// The atomic operations that the table makes on a cell.
pub trait AtomicCell {
    fn load(&self, order: Ordering) -> u64;
    fn store(&self, value: u64, order: Ordering);
    /// Sets the cell to `new` if it holds `old`, and returns whether it did.
    fn replace(&self, old: u64, new: u64, order: Ordering) -> bool;
    fn fence(&self, order: Ordering);
}

impl AtomicCell for AtomicU64 {
    #[inline(always)]
    fn load(&self, order: Ordering) -> u64 {
        self.load(order)
    }

    #[inline(always)]
    fn store(&self, value: u64, order: Ordering) {
        self.store(value, order);
    }

    #[inline(always)]
    fn replace(&self, old: u64, new: u64, order: Ordering) -> bool {
        self.compare_exchange(old, new, order, Relaxed).is_ok()
    }

    #[inline(always)]
    fn fence(&self, order: Ordering) {
        fence(order);
    }
}

/// The bytes from a word's start on, which go past its end, and the word's length.
pub type Padded<'a> = (&'a [u8; READABLE_BYTES], usize);

impl<const CELLS: usize> SharedTable<CELLS> {
    /// `bytes` is a power of two.
    pub fn new(bytes: usize) -> std::io::Result<Self> {
        let (memory, first) = (MmapMut::map_anon(bytes)?, bytes / FIRST_SHARE);
        // With small pages nearly every look-up would also miss the processor's table of pages.
        let _ = memory.advise_range(Advice::HugePage, first, bytes - first);
        Ok(Self { memory: memory.into(), stored: AtomicUsize::new(0) })
    }

    #[inline(always)]
    pub fn slots(&self) -> Slots<'_, CELLS> {
        let all = self.memory.len() / size_of::<[[AtomicU64; CELLS]; 2]>();
        let is_young = self.stored.load(Relaxed) < all / FIRST_SHARE;
        let count = if is_young { all / FIRST_SHARE } else { all };
        // SAFETY: the mapping starts on a page and has room for them, any bytes are valid atomics,
        // and the mapping is reached only here.
        let pairs = unsafe { std::slice::from_raw_parts(self.memory.as_mut_ptr().cast(), count) };
        Slots { pairs, stored: is_young.then_some(&self.stored) }
    }
}

impl<const CELLS: usize, C: AtomicCell> Slots<'_, CELLS, C> {
    #[inline(always)]
    fn pair(&self, hash: u32) -> &[[C; CELLS]; 2] {
        &self.pairs[hash as usize & (self.pairs.len() - 1)]
    }

    #[inline(always)]
    pub fn prefetch(&self, hash: u32) {
        self.pair(hash).as_flattened().iter().step_by(8).for_each(prefetch);
    }

    /// Copies the cells that follow the word, and returns the number of ids in them.
    /// `KEY` cells must hold the word.
    #[inline(always)]
    pub fn get<const KEY: usize>(
        &self,
        hash: u32,
        (bytes, len): Padded,
        cells: &mut [u64; CELLS],
    ) -> Option<usize> {
        let (key, masks) = (cells_of::<KEY>(bytes), masks_of::<KEY>(len));
        let differences = |slot: &[C; CELLS], header: u64| {
            let cell = |at: usize| (slot[1 + at].load(Relaxed) ^ key[at]) & masks[at];
            (0..KEY).fold((header & (0xff | IS_BUSY)) ^ (len as u64 + 1), |all, at| all | cell(at))
        };
        let pair = self.pair(hash);
        let slot = &pair[usize::from(differences(&pair[0], pair[0][0].load(Relaxed)) != 0)];
        // This load pairs with the last store in `set`, so the cells are at least as new as the
        // header.
        let header = slot[0].load(Acquire);
        let differences = differences(slot, header);
        let first = 1 + len.div_ceil(8);
        for (at, cell) in cells.iter_mut().enumerate() {
            *cell = slot[(first + at) % CELLS].load(Relaxed);
        }
        // This fence pairs with the one in `set`. If a cell was a later writer's, the header is no
        // longer the same.
        slot[0].fence(Acquire);
        if differences != 0 || slot[0].load(Relaxed) != header {
            return None;
        }
        if header & WAS_FOUND == 0 {
            slot[0].replace(header, header | WAS_FOUND, Relaxed);
        }
        Some(usize::from((header >> COUNT_SHIFT) as u8))
    }

    /// Stores a word with its `count` ids, if they fit and no other thread is writing its slot.
    #[inline(always)]
    pub fn set(&self, hash: u32, (bytes, len): Padded, count: usize, packed: &[u64]) {
        let key = &bytes.as_chunks().0[..len.div_ceil(8)];
        if 1 + key.len() + packed.len() > CELLS {
            return;
        }
        // Most words never come again, so those that have are replaced last. Among equals the lower
        // version goes, which makes the slots take turns.
        let [one, other] = self.pair(hash);
        let (one, other) = ((one, one[0].load(Relaxed)), (other, other[0].load(Relaxed)));
        let worth = |header: u64| (header & WAS_FOUND, header / IS_BUSY);
        let (slot, header) = if worth(one.1) <= worth(other.1) { one } else { other };
        let busy = header | IS_BUSY;
        // This claim pairs with the last store of the writer before, so our cells come after that
        // writer's.
        if header == busy || !slot[0].replace(header, busy, Acquire) {
            return;
        }
        slot[0].fence(Release);
        let contents =
            key.iter().map(|cell| u64::from_le_bytes(*cell)).chain(packed.iter().copied());
        slot[1..].iter().zip(contents).for_each(|(cell, content)| cell.store(content, Relaxed));
        let version = (busy & !(IS_BUSY - 1)).wrapping_add(IS_BUSY);
        slot[0].store(version | (count as u64) << COUNT_SHIFT | (len as u64 + 1), Release);
        if let Some(stored) = self.stored {
            stored.fetch_add(1, Relaxed);
        }
    }
}

#[inline(always)]
pub fn cells_of<const KEY: usize>(bytes: &[u8]) -> [u64; KEY] {
    let cells = &bytes.as_chunks().0[..KEY];
    std::array::from_fn(|at| u64::from_le_bytes(cells[at]))
}

/// Cells that have ones in their first `len` bytes.
#[inline(always)]
pub fn masks_of<const KEY: usize>(len: usize) -> [u64; KEY] {
    static ONES_THEN_ZEROS: [[u8; READABLE_BYTES]; 2] =
        [[0xff; READABLE_BYTES], [0; READABLE_BYTES]];
    cells_of(&ONES_THEN_ZEROS.as_flattened()[READABLE_BYTES - len.min(8 * KEY)..])
}

/// The hash of a word that `KEY` cells hold.
#[inline(always)]
pub fn hash_of<const KEY: usize>((bytes, len): Padded) -> u32 {
    const ODD: u64 = 0x9e37_79b9_7f4a_7c15;
    let (key, masks) = (cells_of::<KEY>(bytes), masks_of::<KEY>(len));
    let mix = |hash: u64, at: usize| (hash.rotate_left(29) ^ key[at] & masks[at]).wrapping_mul(ODD);
    let hash = (0..KEY).fold((len as u64).wrapping_mul(ODD), mix);
    ((hash ^ hash >> 32).wrapping_mul(ODD) >> 32) as u32
}

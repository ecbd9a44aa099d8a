//! The ids of the words seen so far.
//!
//! Nearly every word of real text has been seen before, so this is most of what tokenizing does.
//! A batch of words goes through three levels, each in a loop of its own, so that the waits for
//! memory overlap: a small table of the thread's own, the shared tables, and then the model.

mod shared;
#[cfg(test)]
mod tests;

use std::ops::Range;

use bytemuck::{Pod, Zeroable};

use super::huge_table::HugeTable;
use super::words::{IdLists, Words};
use crate::cpu::{ones, prefetch, vectorised};
use crate::tokenize::error::{LoadError, RefusedText};
use shared::{Padded, SharedTable, Slots, cells_of, hash_of, masks_of};

pub const WORDS_A_BATCH: usize = 4096;

/// A thread's own table fits the processor's second-level cache, and takes words of up to 15 bytes.
const OWN_SLOTS: usize = 1 << 15;
const OWN_WORD_BYTES: usize = 15;

/// There is a shared table for short words and one for long words. A slot has `CELLS` cells, and a
/// word may fill `KEY` of them.
const SHORT_CELLS: usize = 8;
const SHORT_KEY: usize = 3;
const LONG_CELLS: usize = 16;
const LONG_KEY: usize = 12;
const SHORT_TABLE_BYTES: usize = 64 << 20;
const LONG_TABLE_BYTES: usize = 16 << 20;

/// The slots of this many words are being fetched while one is read.
const PREFETCHED_WORDS: usize = 12;

pub struct WordCache {
    short: SharedTable<SHORT_CELLS>,
    long: SharedTable<LONG_CELLS>,
    /// Whether every id fits 16 bits. A cell then holds four ids, and otherwise two.
    is_narrow: bool,
}

/// A word's ids, packed, with their number in the top byte. If they do not fit, the first cell says
/// where they start in `Lookups::spilled`, and the second has their number and `SPILLED` in its top
/// byte.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(16))]
struct WordIds([u64; 2]);

const SPILLED: u64 = 0xff;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(32))]
struct OwnSlot {
    /// The word, with its length plus one in the top byte.
    key: [u64; 2],
    found: WordIds,
}

/// A word that the thread's own table lacks.
#[derive(Clone, Copy)]
struct Miss {
    /// Its index in the batch.
    word: u32,
    hash: u32,
}

/// One thread's own table for one cache, and what it has found of its last batch.
pub struct Lookups {
    own: HugeTable<OwnSlot>,
    found: Box<[WordIds; WORDS_A_BATCH]>,
    /// The packed ids of the words that have too many for a `WordIds`.
    spilled: Vec<u64>,
    short_misses: Vec<Miss>,
    long_misses: Vec<Miss>,
    new: NewWords,
}

/// The words of a batch that no table has.
#[derive(Default)]
struct NewWords {
    /// The words that the model is asked for. Each is listed once.
    indices: Vec<u32>,
    hashes: Vec<u32>,
    /// A word's index in the batch, and that of the same word earlier in it.
    repeats: Vec<(u32, u32)>,
    /// For each hash, the last entry of `indices` that had it. An entry that is left from an
    /// earlier batch does no harm, because the words are compared.
    last_by_hash: Vec<u16>,
    ids: IdLists,
    /// One word's ids, as a slot holds them.
    packed: Vec<u64>,
}

/// Adds a list of ids for each of the words that have these indices.
pub trait FindIds: FnMut(&[u32], &mut IdLists) -> Result<(), RefusedText> {}
impl<T: FnMut(&[u32], &mut IdLists) -> Result<(), RefusedText>> FindIds for T {}

impl Default for Lookups {
    fn default() -> Self {
        Self {
            own: HugeTable::zeroed(OWN_SLOTS),
            found: Box::new([WordIds::zeroed(); WORDS_A_BATCH]),
            spilled: Vec::new(),
            short_misses: Vec::new(),
            long_misses: Vec::new(),
            new: NewWords { last_by_hash: vec![0; WORDS_A_BATCH], ..NewWords::default() },
        }
    }
}

impl Lookups {
    /// Gives back the room that huge words have taken.
    pub fn shrink(&mut self) {
        (self.spilled, self.new.ids, self.new.packed) = Default::default();
    }
}

impl WordCache {
    pub fn new(vocab_size: u32) -> Result<Self, LoadError> {
        Self::with_bytes(vocab_size, SHORT_TABLE_BYTES, LONG_TABLE_BYTES)
            .map_err(|cause| LoadError::new(format!("no memory for its cache: {cause}")))
    }

    fn with_bytes(vocab_size: u32, short: usize, long: usize) -> std::io::Result<Self> {
        let is_narrow = vocab_size <= 1 << 16;
        Ok(Self { short: SharedTable::new(short)?, long: SharedTable::new(long)?, is_narrow })
    }

    /// Finds the ids of a `batch` of at most `WORDS_A_BATCH` words, for [`Self::append`].
    /// `lookups` must never have been used with another cache.
    pub fn look_up(
        &self,
        words: &Words,
        batch: Range<usize>,
        lookups: &mut Lookups,
        mut model: impl FindIds,
    ) -> Result<(), RefusedText> {
        let mut search =
            BatchSearch { words, first: batch.start, is_narrow: self.is_narrow, lookups };
        let (short, long) = (self.short.slots(), self.long.slots());
        vectorised(
            #[inline(always)]
            |_| search.in_own_table(batch.len()),
        );
        let misses = std::mem::take(&mut search.lookups.short_misses);
        vectorised(
            #[inline(always)]
            |_| search.in_shared_table::<SHORT_CELLS, SHORT_KEY>(short, &misses),
        );
        search.lookups.short_misses = misses;
        let misses = std::mem::take(&mut search.lookups.long_misses);
        vectorised(
            #[inline(always)]
            |_| search.in_shared_table::<LONG_CELLS, LONG_KEY>(long, &misses),
        );
        search.lookups.long_misses = misses;
        let new = &mut search.lookups.new;
        if !new.indices.is_empty() {
            model(&new.indices, &mut new.ids)?;
            search.store_new_words(short, long);
        }
        Ok(())
    }

    /// Appends the ids of some words of the last batch, which are counted from its start.
    pub fn append(&self, lookups: &Lookups, words: Range<usize>, ids: &mut Vec<u32>) {
        let (found, spilled) = (&lookups.found[words], &lookups.spilled[..]);
        vectorised(
            #[inline(always)]
            |_| match self.is_narrow {
                true => append::<true>(found, spilled, ids),
                false => append::<false>(found, spilled, ids),
            },
        );
    }
}

/// The search for the ids of one batch.
struct BatchSearch<'a> {
    words: &'a Words,
    /// The batch's first word.
    first: usize,
    is_narrow: bool,
    lookups: &'a mut Lookups,
}

impl BatchSearch<'_> {
    #[inline(always)]
    fn in_own_table(&mut self, count: usize) {
        let Lookups { own, found, spilled, short_misses, long_misses, new } = self.lookups;
        spilled.clear();
        short_misses.clear();
        long_misses.clear();
        new.clear();
        let own = &own[..OWN_SLOTS];
        let ask_for = |word| {
            let (key, home) = own_key(word);
            prefetch(&own[home]);
            (key, home)
        };
        // Each word's slot is asked for 64 words before it is read.
        let mut later = self.words.padded(self.first..self.first + count);
        let mut keys = [([0; 2], 0); 64];
        keys.iter_mut().zip(&mut later).for_each(|(key, word)| *key = ask_for(word));
        for (group, found) in found[..count].chunks_mut(64).enumerate() {
            // The misses are gathered in a mask, so that the loop has no branch on whether a word
            // is one.
            let (start, mut missed) = (self.first + 64 * group, 0u64);
            let len = found.len();
            for (asked, found) in keys.iter_mut().zip(found) {
                let (key, slot) = (asked.0, &own[asked.1 % OWN_SLOTS]);
                *found = slot.found;
                let is_miss = (slot.key[0] ^ key[0]) | (slot.key[1] ^ key[1]) != 0;
                missed = missed << 1 | u64::from(is_miss);
                if let Some(word) = later.next() {
                    *asked = ask_for(word);
                }
            }
            for at in ones(missed).map(|from_end| start + len - 1 - from_end) {
                let (padded, word) = (self.words.padded_word(at), (at - self.first) as u32);
                if padded.1 <= 8 * SHORT_KEY {
                    short_misses.push(Miss { word, hash: hash_of::<SHORT_KEY>(padded) });
                } else if padded.1 <= 8 * LONG_KEY {
                    long_misses.push(Miss { word, hash: hash_of::<LONG_KEY>(padded) });
                } else {
                    // Words this long seldom come twice.
                    new.add(self.words, self.first, Miss { word, hash: 0 });
                }
            }
        }
    }

    #[inline(always)]
    fn in_shared_table<const CELLS: usize, const KEY: usize>(
        &mut self,
        slots: Slots<CELLS>,
        misses: &[Miss],
    ) {
        misses.iter().take(PREFETCHED_WORDS).for_each(|miss| slots.prefetch(miss.hash));
        for (at, &miss) in misses.iter().enumerate() {
            if let Some(later) = misses.get(at + PREFETCHED_WORDS) {
                slots.prefetch(later.hash);
            }
            let word = self.words.padded_word(self.first + miss.word as usize);
            let mut cells = [0; CELLS];
            match slots.get::<KEY>(miss.hash, word, &mut cells) {
                Some(count) => self.note(miss.word as usize, word, &cells, count),
                None => self.lookups.new.add(self.words, self.first, miss),
            }
        }
    }

    fn store_new_words(&mut self, short: Slots<SHORT_CELLS>, long: Slots<LONG_CELLS>) {
        let mut new = std::mem::take(&mut self.lookups.new);
        for ((&index, &hash), ids) in new.indices.iter().zip(&new.hashes).zip(new.ids.iter()) {
            let word = self.words.padded_word(index as usize);
            new.packed.clear();
            match self.is_narrow {
                true => new.packed.extend(ids.chunks(4).map(|ids| pack(ids, 16))),
                false => new.packed.extend(ids.chunks(2).map(|ids| pack(ids, 32))),
            }
            if word.1 <= 8 * SHORT_KEY {
                short.set(hash, word, ids.len(), &new.packed);
            } else if word.1 <= 8 * LONG_KEY {
                long.set(hash, word, ids.len(), &new.packed);
            }
            // Cells are read two at a time.
            new.packed.extend([0; 2]);
            self.note(index as usize - self.first, word, &new.packed, ids.len());
        }
        for &(word, earlier) in &new.repeats {
            self.lookups.found[word as usize] = self.lookups.found[earlier as usize];
        }
        self.lookups.new = new;
    }

    /// Notes that the word at `index` of the batch has the first `count` of the `packed` ids.
    #[inline(always)]
    fn note(&mut self, index: usize, word: Padded, packed: &[u64], count: usize) {
        let Lookups { own, found, spilled, .. } = self.lookups;
        if count > if self.is_narrow { 7 } else { 3 } {
            found[index] = WordIds([spilled.len() as u64, count as u64 | SPILLED << 56]);
            spilled.extend_from_slice(packed);
            return;
        }
        let whole = WordIds([packed[0], packed[1] << 8 >> 8 | (count as u64) << 56]);
        found[index] = whole;
        if word.1 <= OWN_WORD_BYTES {
            let (key, home) = own_key(word);
            own[home] = OwnSlot { key, found: whole };
        }
    }
}

impl NewWords {
    fn clear(&mut self) {
        self.indices.clear();
        self.hashes.clear();
        self.repeats.clear();
        self.ids.clear();
    }

    fn add(&mut self, words: &Words, first: usize, Miss { word, hash }: Miss) {
        let last = &mut self.last_by_hash[hash as usize % WORDS_A_BATCH];
        let (at, index) = (usize::from(*last), first + word as usize);
        if self.hashes.get(at) == Some(&hash)
            && words.word(self.indices[at] as usize) == words.word(index)
        {
            return self.repeats.push((word, self.indices[at] - first as u32));
        }
        *last = self.indices.len() as u16;
        self.indices.push(index as u32);
        self.hashes.push(hash);
    }
}

/// A word's key in a thread's own table, and its slot there. A longer word's key matches no slot's.
#[inline(always)]
fn own_key((bytes, len): Padded) -> ([u64; 2], usize) {
    let len = len.min(OWN_WORD_BYTES + 1);
    let ([low, high], masks) = (cells_of(bytes), masks_of::<2>(len));
    let key = [low & masks[0], high & masks[1] | (len as u64 + 1) << 56];
    let hash = (key[0] ^ key[1].rotate_left(29)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (key, (hash >> (64 - OWN_SLOTS.ilog2())) as usize)
}

fn pack(ids: &[u32], bits: u32) -> u64 {
    ids.iter().rev().fold(0, |cell, &id| cell << bits | u64::from(id))
}

#[inline(always)]
fn append<const IS_NARROW: bool>(found: &[WordIds], spilled: &[u64], ids: &mut Vec<u32>) {
    const { assert!(cfg!(target_endian = "little")) };
    /// Writes all the ids that two cells can hold. Keeping only some takes no branch on their number.
    ///
    /// # Safety
    /// `to` has room for 8 ids.
    #[inline(always)]
    unsafe fn write<const IS_NARROW: bool>(cells: &[u64; 2], to: *mut u32) {
        if IS_NARROW {
            let narrow: &[u16; 8] = bytemuck::cast_ref(cells);
            let wide: [u32; 8] = std::array::from_fn(|at| narrow[at].into());
            // SAFETY: the caller has made room.
            unsafe { to.cast::<[u32; 8]>().write_unaligned(wide) }
        } else {
            // SAFETY: the caller has made room.
            unsafe { to.cast::<[u64; 2]>().write_unaligned(*cells) }
        }
    }
    let ids_a_write = if IS_NARROW { 8 } else { 4 };
    ids.reserve(8 * found.len());
    let (mut start, mut len) = (ids.as_mut_ptr(), ids.len());
    for WordIds(cells) in found {
        let count = (cells[1] >> 56) as usize;
        if count < 8 {
            // SAFETY: each word has room for 8 ids, and those before it have used less.
            unsafe { write::<IS_NARROW>(cells, start.add(len)) };
            len += count;
            continue;
        }
        let count = (cells[1] << 8 >> 8) as usize;
        // SAFETY: all up to `len` were written.
        unsafe { ids.set_len(len) };
        ids.reserve(8 * found.len() + count);
        start = ids.as_mut_ptr();
        let pairs = &spilled[cells[0] as usize..].as_chunks().0[..count.div_ceil(ids_a_write)];
        for (at, cells) in pairs.iter().enumerate() {
            // SAFETY: there is room for these ids and for 8 more.
            unsafe { write::<IS_NARROW>(cells, start.add(len + at * ids_a_write)) };
        }
        len += count;
    }
    // SAFETY: all up to `len` were written.
    unsafe { ids.set_len(len) };
}

//! The ids of the words seen so far, in one table for all threads.
//!
//! Nearly every word of real text has been seen before, so this is most of what tokenizing does.
//! A slot is written once and then only read, which needs no lock. A full table is emptied, while
//! no thread is in it, so that the cache follows data whose language changes.

use std::sync::RwLock;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64, AtomicUsize};

use memmap2::{Advice, MmapMut, MmapRaw};
use tokenizers::pipeline::Span;

use crate::sync::Unpoisoned;

/// A small job needs no more than the first table, 2 MiB. The second is 48 MiB.
const FIRST_SLOTS: usize = 1 << 16;
const MOST_SLOTS: usize = 3 << 19;
/// The overflow area, in 32-bit cells for each slot. Only its used part takes memory.
const CELLS_A_SLOT: usize = 5;

/// Up to this many bytes a word is its own key. A longer one is hashed, and spelled in the overflow.
const KEY_BYTES: usize = 15;
/// Longer words seldom come twice.
const MAX_WORD_BYTES: usize = 96;
/// Bounds the cost of words that were made to collide.
const MAX_PROBES: usize = 64;

/// The words whose slots are fetched from memory together, before the first is looked at.
const WORDS_A_BATCH: usize = 128;
/// A thread leaves the table this often, so that a huge document does not hold up its renewal.
const WORDS_A_VISIT: usize = 8192;

/// Where a value has each id. Narrow ones are in the order that a shift and a mask widen.
const NARROW_PLACES: [u32; 7] = [0, 2, 1, 3, 4, 6, 5];
const WIDE_PLACES: [u32; 3] = [0, 1, 2];
/// In place of a count, in a value's top byte.
const OVERFLOWED: u64 = 0xff;
/// In `key_high`, where a key has its length and so is never as small.
const VACANT: u64 = 0;
const CLAIMED: u64 = 1;

/// For hashing.
const ODD_CONSTANTS: [u64; 2] = [0x9e37_79b9_7f4a_7c15, 0xd1b5_4a32_d192_ed03];

pub struct WordCache(RwLock<Table>);

pub struct Table {
    /// The slots, then the overflow area. Threads write it through atomics, so it is never seen as
    /// a slice of bytes.
    memory: MmapRaw,
    slot_count: usize,
    /// Whether every id fits 16 bits. A slot then holds up to 7 ids, and otherwise 3.
    is_narrow: bool,
    used: Used,
}

/// On a cache line of its own, as all threads write it.
#[derive(Default)]
#[repr(align(64))]
struct Used {
    slots: AtomicUsize,
    cells: AtomicUsize,
}

#[repr(C)]
struct Slot {
    key_low: AtomicU64,
    key_high: AtomicU64,
    /// The ids and their count; or their place in the overflow, their count, and `OVERFLOWED`.
    value: [AtomicU64; 2],
}

#[derive(Clone, Copy, Default)]
struct Key {
    low: u64,
    high: u64,
    /// The first slot to try.
    home: usize,
}

/// Appends the ids of a word that is not in the table, and says whether it is worth a slot.
pub trait Miss: FnMut(&str, &mut Vec<u32>) -> Result<bool, String> {}
impl<T: FnMut(&str, &mut Vec<u32>) -> Result<bool, String>> Miss for T {}

impl WordCache {
    pub fn new(vocab_size: u32) -> Result<Self, String> {
        let table = Table::new(FIRST_SLOTS, vocab_size <= 1 << 16);
        Ok(Self(RwLock::new(table.map_err(|cause| format!("no memory for its cache: {cause}"))?)))
    }

    /// Calls `visit` with the table and some of `words`, until it has had them all.
    pub fn visit(
        &self,
        words: &[Span],
        mut visit: impl FnMut(&Table, &[Span]) -> Result<(), String>,
    ) -> Result<(), String> {
        for words in words.chunks(WORDS_A_VISIT) {
            let table = self.0.read().unpoisoned();
            visit(&table, words)?;
            if table.is_full() {
                drop(table);
                self.0.write().unpoisoned().renew_if_full();
            }
        }
        Ok(())
    }
}

impl Table {
    fn new(slot_count: usize, is_narrow: bool) -> std::io::Result<Self> {
        let slot_bytes = slot_count * size_of::<Slot>();
        let memory = MmapMut::map_anon(slot_bytes + slot_count * CELLS_A_SLOT * size_of::<u32>())?;
        if slot_count > FIRST_SLOTS {
            // With small pages nearly every look-up would also miss the processor's table of them.
            let _ = memory.advise_range(Advice::HugePage, 0, slot_bytes);
        }
        Ok(Self { memory: memory.into(), slot_count, is_narrow, used: Used::default() })
    }

    fn is_full(&self) -> bool {
        self.used.slots.load(Relaxed) > self.slot_count / 4 * 3
            || self.used.cells.load(Relaxed) > self.overflow().len()
    }

    fn renew_if_full(&mut self) {
        if !self.is_full() {
            return;
        }
        let larger = (self.slot_count < MOST_SLOTS).then(|| Self::new(MOST_SLOTS, self.is_narrow));
        if let Some(Ok(larger)) = larger {
            *self = larger;
        } else {
            // SAFETY: the mapping starts with the slots, and `&mut self` means that nobody sees them.
            unsafe { self.memory.as_mut_ptr().cast::<Slot>().write_bytes(0, self.slot_count) };
            self.used = Used::default();
        }
    }

    fn slots(&self) -> &[Slot] {
        // SAFETY: the mapping starts on a page and has room for them, any bytes are valid atomics,
        // and while `self` is shared the mapping is reached only here and in `overflow`.
        unsafe { std::slice::from_raw_parts(self.memory.as_mut_ptr().cast(), self.slot_count) }
    }

    fn overflow(&self) -> &[AtomicU32] {
        let start = self.memory.as_mut_ptr().cast::<Slot>().wrapping_add(self.slot_count).cast();
        // SAFETY: as in `slots`; it is the rest of the mapping.
        unsafe { std::slice::from_raw_parts(start, self.slot_count * CELLS_A_SLOT) }
    }

    /// Appends the ids of `words`, which are parts of `text`.
    pub fn encode(
        &self,
        text: &str,
        words: &[Span],
        ids: &mut Vec<u32>,
        miss: &mut impl Miss,
    ) -> Result<(), String> {
        match self.is_narrow {
            true => self.encode_all::<true>(text, words, ids, miss),
            false => self.encode_all::<false>(text, words, ids, miss),
        }
    }

    #[inline(never)]
    fn encode_all<const IS_NARROW: bool>(
        &self,
        text: &str,
        words: &[Span],
        ids: &mut Vec<u32>,
        miss: &mut impl Miss,
    ) -> Result<(), String> {
        let (slots, mut keys) = (self.slots(), [Key::default(); WORDS_A_BATCH]);
        for words in words.chunks(WORDS_A_BATCH) {
            for (key, &word) in keys.iter_mut().zip(words) {
                *key = Key::of(text.as_bytes(), word, slots.len());
                prefetch(slots.as_ptr().wrapping_add(key.home));
            }
            let mut at = 0;
            while at < words.len() {
                // Frequent words came first, so they are in their home slots.
                let hit = |key: &Key| slots[key.home].get(key).filter(is_whole);
                at += append::<IS_NARROW, _>(&keys[at..words.len()], hit, ids);
                if let Some(word) = words.get(at) {
                    self.encode_one::<IS_NARROW>(keys[at], &text[word.range()], ids, miss)?;
                    at += 1;
                }
            }
        }
        Ok(())
    }

    #[inline(never)]
    fn encode_one<const IS_NARROW: bool>(
        &self,
        key: Key,
        word: &str,
        ids: &mut Vec<u32>,
        miss: &mut impl Miss,
    ) -> Result<(), String> {
        let (before, from_home) = self.slots().split_at(key.home);
        let probes = if word.len() > MAX_WORD_BYTES { 0 } else { MAX_PROBES };
        let spelling = if word.len() > KEY_BYTES { word.as_bytes() } else { &[] };
        for slot in from_home.iter().chain(before).take(probes) {
            match slot.get(&key) {
                Some(value) if is_whole(&value) => {
                    append::<IS_NARROW, _>(&[value], |&value| Some(value), ids);
                    return Ok(());
                }
                Some([place, count]) => {
                    let cells = &self.overflow()[place as usize..];
                    let (found, spelled) = cells.split_at(count as u32 as usize);
                    if cells_of(spelling).zip(spelled).all(|(it, cell)| it == cell.load(Relaxed)) {
                        ids.extend(found.iter().map(|id| id.load(Relaxed)));
                        return Ok(());
                    }
                }
                None if slot.key_high.load(Relaxed) == VACANT => {
                    let start = ids.len();
                    if miss(word, ids)?
                        && self.store(spelling, &ids[start..]).is_some_and(|it| slot.set(&key, it))
                    {
                        self.used.slots.fetch_add(1, Relaxed);
                    }
                    return Ok(());
                }
                None => {}
            }
        }
        miss(word, ids).map(drop)
    }

    /// The value that stands for `ids`, unless they need the overflow area and that is full.
    fn store(&self, spelling: &[u8], ids: &[u32]) -> Option<[u64; 2]> {
        let (bits, places) = match self.is_narrow {
            true => (16, &NARROW_PLACES[..]),
            false => (32, &WIDE_PLACES[..]),
        };
        if spelling.is_empty() && ids.len() <= places.len() {
            let placed =
                ids.iter().zip(places).map(|(&id, place)| u128::from(id) << (bits * place));
            let packed = placed.fold((ids.len() as u128) << 120, |packed, id| packed | id);
            return Some([packed as u64, (packed >> 64) as u64]);
        }
        let count = ids.len() + spelling.len().div_ceil(4);
        let place = self.used.cells.fetch_add(count, Relaxed);
        let cells = self.overflow().get(place..place + count)?;
        let contents = ids.iter().copied().chain(cells_of(spelling));
        cells.iter().zip(contents).for_each(|(cell, content)| cell.store(content, Relaxed));
        Some([place as u64, ids.len() as u64 | OVERFLOWED << 56])
    }
}

impl Key {
    #[inline(always)]
    fn of(text: &[u8], word: Span, slot_count: usize) -> Self {
        const KEPT: [u128; KEY_BYTES + 1] = {
            let (mut masks, mut len) = ([0; KEY_BYTES + 1], 0);
            while len <= KEY_BYTES {
                masks[len] = (1 << (8 * len)) - 1;
                len += 1;
            }
            masks
        };
        let (start, len) = (word.start as usize, (word.end - word.start) as usize);
        let key = match text.get(start..start + 16).and_then(<[u8]>::first_chunk) {
            Some(&bytes) if len <= KEY_BYTES => u128::from_le_bytes(bytes) & KEPT[len],
            _ => rare_key(&text[word.range()]),
        };
        // The top byte is never 0, and tells apart the lengths that are kept.
        let top = len.min(MAX_WORD_BYTES + 1) as u64 + 1;
        let (low, high) = (key as u64, (key >> 64) as u64 | top << 56);
        let hash = (low ^ high.rotate_left(29)).wrapping_mul(ODD_CONSTANTS[0]) >> 32;
        let home = (hash * slot_count as u64) >> 32;
        Self { low, high, home: home as usize }
    }
}

impl Slot {
    #[inline(always)]
    fn get(&self, key: &Key) -> Option<[u64; 2]> {
        // Acquire, with the store in `set`: the rest of the slot, and its cells in the overflow.
        let is_it =
            self.key_high.load(Acquire) == key.high && self.key_low.load(Relaxed) == key.low;
        is_it.then(|| self.value.each_ref().map(|half| half.load(Relaxed)))
    }

    /// Returns false if the slot has been taken meanwhile.
    fn set(&self, key: &Key, value: [u64; 2]) -> bool {
        let is_ours = self.key_high.compare_exchange(VACANT, CLAIMED, Relaxed, Relaxed).is_ok();
        if is_ours {
            self.key_low.store(key.low, Relaxed);
            self.value.iter().zip(value).for_each(|(half, value)| half.store(value, Relaxed));
            self.key_high.store(key.high, Release);
        }
        is_ours
    }
}

/// Of a word near the text's end, or a long one.
#[inline(never)]
fn rare_key(word: &[u8]) -> u128 {
    let mut bytes = [0; 16];
    match word.last_chunk::<16>() {
        None => bytes[..word.len()].copy_from_slice(word),
        Some(_) if word.len() > MAX_WORD_BYTES => {}
        Some(last) => {
            let parts = word.as_chunks().0.iter().chain([last]).map(|it| u128::from_le_bytes(*it));
            return parts.fold(0, |hash, it| mix(hash ^ it as u64, (it >> 64) as u64)).into();
        }
    }
    u128::from_le_bytes(bytes)
}

#[inline(always)]
fn mix(a: u64, b: u64) -> u64 {
    let product = u128::from(a ^ ODD_CONSTANTS[0]) * u128::from(b ^ ODD_CONSTANTS[1]);
    product as u64 ^ (product >> 64) as u64
}

/// Whether the ids are in the value itself.
#[inline(always)]
fn is_whole(value: &[u64; 2]) -> bool {
    value[1] >> 56 != OVERFLOWED
}

/// Appends the ids of `items` up to the first that has no value, and returns how many did.
#[inline(always)]
fn append<const IS_NARROW: bool, T>(
    items: &[T],
    value_of: impl Fn(&T) -> Option<[u64; 2]>,
    ids: &mut Vec<u32>,
) -> usize {
    const { assert!(cfg!(target_endian = "little")) };
    // Writing all that a value can hold and keeping some takes no branch on their count.
    ids.reserve(8 * items.len());
    let (start, mut len, mut taken) = (ids.as_mut_ptr(), ids.len(), 0);
    for [low, high] in items.iter().map_while(value_of) {
        let pairs = match IS_NARROW {
            true => [low, low >> 16, high, high >> 16].map(|pair| pair & 0xffff_0000_ffff),
            false => [low, high, 0, 0],
        };
        // SAFETY: each item before this one has used less than its room of 8 ids.
        unsafe { start.add(len).cast::<[u64; 4]>().write_unaligned(pairs) };
        len += (high >> 56) as usize % 8;
        taken += 1;
    }
    // SAFETY: all up to there were written.
    unsafe { ids.set_len(len) };
    taken
}

/// The last cell overlaps the one before it, so that none is partly filled.
fn cells_of(spelling: &[u8]) -> impl Iterator<Item = u32> {
    let (whole, rest) = spelling.as_chunks();
    let last = spelling.last_chunk().filter(|_| !rest.is_empty());
    whole.iter().chain(last).map(|cell| u32::from_ne_bytes(*cell))
}

#[inline(always)]
fn prefetch(_slot: *const Slot) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 processor has it, and it reads nothing.
    unsafe {
        std::arch::x86_64::_mm_prefetch(_slot.cast(), std::arch::x86_64::_MM_HINT_T0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::order::{Purpose, Rng};

    /// Any number of ids, from none, that depend on every byte.
    fn ids_of(word: &str, vocab_size: u32) -> impl Iterator<Item = u32> {
        let hash = word.bytes().fold(7u32, |hash, byte| hash.wrapping_mul(31) ^ u32::from(byte));
        (0..hash % 11).map(move |at| (hash / (at + 1)) % vocab_size)
    }

    /// Words of all lengths, with NULs, that often repeat and often differ in one byte.
    fn text(rng: &mut Rng) -> (String, Vec<Span>) {
        let (mut text, mut words) = (String::new(), Vec::new());
        for _ in 0..rng.below(400) {
            let (start, longest) = (text.len() as u32, [4, 20, 120, 600][rng.below(4) as usize]);
            let len = rng.below(longest);
            let odd = rng.below(len + 1);
            text.extend(
                (0..len).map(|at| if at == odd { rng.below(99) as u8 as char } else { '\0' }),
            );
            words.push(Span { start, end: text.len() as u32 });
        }
        (text, words)
    }

    fn check(cache: &WordCache, vocab_size: u32, seed: u64) -> usize {
        let (mut rng, mut misses) = (Rng::new(seed, Purpose::Rows, &[]), 0);
        for _ in 0..300 {
            let ((text, words), mut ids) = (text(&mut rng), Vec::new());
            let mut miss = |word: &str, ids: &mut Vec<u32>| {
                misses += usize::from(word.len() <= MAX_WORD_BYTES);
                ids.extend(ids_of(word, vocab_size));
                Ok(true)
            };
            cache
                .visit(&words, |table, words| table.encode(&text, words, &mut ids, &mut miss))
                .unwrap();
            let expected = words.iter().flat_map(|word| ids_of(&text[word.range()], vocab_size));
            assert_eq!(ids, expected.collect::<Vec<_>>());
        }
        misses
    }

    #[test]
    fn threads_get_the_right_ids_while_the_table_fills_and_is_renewed() {
        for vocab_size in [1 << 16, u32::MAX] {
            let cache = &WordCache::new(vocab_size).unwrap();
            std::thread::scope(|scope| {
                (0..4).for_each(|seed| drop(scope.spawn(move || check(cache, vocab_size, seed))));
            });
            assert_eq!(cache.0.read().unwrap().slot_count, MOST_SLOTS);

            let unseen = check(cache, vocab_size, 9);
            assert_eq!(check(cache, vocab_size, 9), 0);
            cache.0.write().unwrap().used.slots = MOST_SLOTS.into();
            assert!(check(cache, vocab_size, 9) > unseen);
        }
    }
}

//! The words of one or more texts, side by side in one buffer.

use std::ops::Range;

use tokenizers::pipeline::Span;

/// This many bytes can be read from the start of any word, whatever its length.
pub const READABLE_BYTES: usize = 128;

pub struct Words {
    /// The words, and after them at least `READABLE_BYTES` of padding.
    bytes: Vec<u8>,
    /// The first bound is zero, and each other is the end of a word.
    bounds: Vec<u32>,
}

impl Default for Words {
    fn default() -> Self {
        Self { bytes: vec![0; READABLE_BYTES], bounds: vec![0] }
    }
}

impl Words {
    pub fn clear(&mut self) {
        self.bounds.truncate(1);
    }

    pub fn count(&self) -> usize {
        self.bounds.len() - 1
    }

    pub fn byte_count(&self) -> usize {
        self.bounds[self.count()] as usize
    }

    #[inline(always)]
    pub fn word(&self, index: usize) -> &[u8] {
        &self.bytes[self.bounds[index] as usize..self.bounds[index + 1] as usize]
    }

    /// For each of some words, the bytes from its start on, and its length.
    #[inline(always)]
    pub fn padded(
        &self,
        indices: Range<usize>,
    ) -> impl Iterator<Item = (&[u8; READABLE_BYTES], usize)> {
        let bytes = self.bytes.as_ptr();
        self.bounds[indices.start..=indices.end].array_windows().map(move |&[start, end]| {
            // SAFETY: every bound was added after `append` had made room for this many bytes past it.
            (unsafe { &*bytes.add(start as usize).cast() }, (end - start) as usize)
        })
    }

    #[inline(always)]
    pub fn padded_word(&self, index: usize) -> (&[u8; READABLE_BYTES], usize) {
        self.padded(index..index + 1).next().expect("the range has one word")
    }

    /// Copies `bytes` to after the last word, and returns where they start.
    #[inline(always)]
    fn append(&mut self, bytes: &[u8]) -> u32 {
        let (start, end) = (self.byte_count(), self.byte_count() + bytes.len());
        assert!(u32::try_from(end).is_ok(), "the caller checks the size of its texts");
        if self.bytes.len() < end + READABLE_BYTES {
            self.bytes.resize(end + READABLE_BYTES, 0);
        }
        self.bytes[start..end].copy_from_slice(bytes);
        start as u32
    }

    pub fn push(&mut self, word: &[u8]) {
        let start = self.append(word);
        self.bounds.push(start + word.len() as u32);
    }

    /// Adds the words that `spans` mark in `text`.
    pub fn push_spans(&mut self, text: &str, spans: &[Span]) {
        let (Some(first), Some(last)) = (spans.first(), spans.last()) else { return };
        let touches = |[one, next]: &[Span; 2]| (one.start <= one.end) & (one.end == next.start);
        if spans.array_windows().fold(last.start <= last.end, |all, pair| all & touches(pair)) {
            let start = self.append(&text.as_bytes()[first.start as usize..last.end as usize]);
            self.bounds.extend(spans.iter().map(|span| span.end - first.start + start));
        } else {
            spans.iter().for_each(|span| self.push(&text.as_bytes()[span.range()]));
        }
    }

    /// Adds all of `text`, in which `starts` has a bit for each byte that starts a word.
    #[inline(always)]
    pub fn push_text(&mut self, text: &str, starts: &[u64]) {
        const POSITIONS_OF_ONES: [[u8; 8]; 256] = {
            let (mut table, mut byte) = ([[0; 8]; 256], 0);
            while byte < 256 {
                let (mut left, mut count) = (byte, 0);
                while left != 0 {
                    table[byte][count] = left.trailing_zeros() as u8;
                    (left, count) = (left & (left - 1), count + 1);
                }
                byte += 1;
            }
            table
        };
        let start = self.append(text.as_bytes());
        for (block, &bits) in starts[..text.len().div_ceil(64)].iter().enumerate() {
            let in_text = u64::MAX >> (64 * (block + 1)).saturating_sub(text.len());
            // The first word's start is a bound already.
            let bits = bits & in_text & !u64::from(block == 0);
            self.bounds.reserve(64);
            let (bounds, mut len) = (self.bounds.as_mut_ptr(), self.bounds.len());
            // Writing eight positions and keeping some takes no branch on their number.
            for (eighth, byte) in (0..).zip(bits.to_le_bytes()) {
                let first = start.wrapping_add(64 * block as u32 + 8 * eighth);
                let positions = &POSITIONS_OF_ONES[usize::from(byte)];
                let found = std::array::from_fn(|at| first.wrapping_add(positions[at].into()));
                // SAFETY: there was room for 64, and each earlier byte has kept at most 8.
                unsafe { bounds.add(len).cast::<[u32; 8]>().write_unaligned(found) };
                len += byte.count_ones() as usize;
            }
            // SAFETY: all up to there were written.
            unsafe { self.bounds.set_len(len) };
        }
        self.bounds.push(start + text.len() as u32);
    }
}

/// The ids of several words or texts.
#[derive(Default)]
pub struct IdLists {
    /// The ids of the ended lists, and then those of the list that is being written.
    pub ids: Vec<u32>,
    ends: Vec<usize>,
    /// The added tokens among them, each with the index of its list.
    added: Vec<(usize, u32)>,
}

impl IdLists {
    pub fn clear(&mut self) {
        self.ids.clear();
        self.ends.clear();
        self.added.clear();
    }

    pub fn push_added(&mut self, id: u32) {
        self.ids.push(id);
        self.added.push((self.ends.len(), id));
    }

    /// The ids of the added tokens in a list.
    pub fn added_in(&self, list: usize) -> impl Iterator<Item = u32> {
        let first = self.added.partition_point(|added| added.0 < list);
        self.added[first..].iter().take_while(move |added| added.0 == list).map(|added| added.1)
    }

    pub fn end_list(&mut self) {
        self.ends.push(self.ids.len());
    }

    pub fn get(&self, list: usize) -> &[u32] {
        &self.ids[list.checked_sub(1).map_or(0, |before| self.ends[before])..self.ends[list]]
    }

    pub fn iter(&self) -> impl Iterator<Item = &[u32]> {
        let mut start = 0;
        self.ends.iter().map(move |&end| &self.ids[std::mem::replace(&mut start, end)..end])
    }
}

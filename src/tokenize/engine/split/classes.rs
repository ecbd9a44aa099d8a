//! The kind of each byte of a text, as masks with one bit for each of 64 bytes.

use std::sync::OnceLock;

use bitcannon::classify::{Atom, classify, in_mask, mask};

use crate::cpu::{Avx2, ones};
use crate::tokenize::engine::unicode::{FIRST_CLASSLESS, as_of_16};

/// All the bytes of a character have its class.
#[derive(Clone, Copy, Default, Debug, PartialEq)]
pub struct Classes {
    pub letters: u64,
    pub digits: u64,
    pub whitespace: u64,
    /// U+0020 alone.
    pub spaces: u64,
    /// `\r` and `\n`.
    pub breaks: u64,
    pub apostrophes: u64,
    /// The first byte of each character of several bytes.
    pub leads: u64,
    /// The other bytes of those characters.
    pub continuations: u64,
}

const LETTER: u8 = 1;
const WHITESPACE: u8 = 2;
const DIGIT: u8 = 4;
/// A digit to the `Digits` pre-tokenizer, which knows a later Unicode than patterns do.
const STEP_DIGIT: u8 = 8;

/// Code points are classified in pages of this many, when a text first has one of them. All pages
/// together would take a third as long as loading a tokenizer does.
const PAGE_CHARS: usize = 1 << 10;
const PAGES: usize = FIRST_CLASSLESS as usize / PAGE_CHARS;

/// The classes of each code point. They come from the library, so that its splitter and ours cannot
/// differ.
pub struct CharTable([OnceLock<[u8; PAGE_CHARS]>; PAGES]);

pub static CHAR_TABLE: CharTable = CharTable([const { OnceLock::new() }; PAGES]);

#[cold]
fn classes_in(page: usize) -> [u8; PAGE_CHARS] {
    const LETTERS: u16 = 1 << Atom::Letter as u16;
    const NUMBERS: u16 = 1 << Atom::NumWord as u16 | 1 << Atom::NumOther as u16;
    let codes = (page * PAGE_CHARS..).take(PAGE_CHARS);
    let text: String = codes.map(|code| char::from_u32(code as u32).unwrap_or('\0')).collect();
    let [for_patterns, for_step] = [as_of_16(&text, false), as_of_16(&text, true)].map(|text| {
        let mut tags = vec![0; text.len()];
        classify(text.as_bytes(), &mut tags);
        tags
    });
    let mut all = [0; PAGE_CHARS];
    for (classes, (at, _)) in all.iter_mut().zip(text.char_indices()) {
        let (tag, step_tag) = (for_patterns[at], for_step[at]);
        *classes = (u8::from(in_mask(tag, LETTERS)) * LETTER)
            | (u8::from(in_mask(tag, mask::WS)) * WHITESPACE)
            | (u8::from(in_mask(tag, NUMBERS)) * DIGIT)
            | (u8::from(in_mask(step_tag, mask::NUMERIC)) * STEP_DIGIT);
    }
    all
}

impl CharTable {
    /// The classes of the character that `text` starts with.
    #[inline(always)]
    fn of_first(&self, text: &str) -> u8 {
        let code = text.chars().next().unwrap_or(char::MAX) as usize;
        let Some(page) = self.0.get(code / PAGE_CHARS) else { return 0 };
        page.get_or_init(|| classes_in(code / PAGE_CHARS))[code % PAGE_CHARS]
    }

    /// The length in bytes of the digit that `text` starts with, if it does.
    pub fn leading_digit(&self, text: &str) -> Option<usize> {
        (self.of_first(text) & DIGIT != 0).then(|| text.ceil_char_boundary(1))
    }
}

impl Classes {
    /// The classes of the 64 bytes from `start`. Bytes past the end of the text have none.
    #[inline(always)]
    pub fn at(
        text: &str,
        start: usize,
        previous: &Self,
        (table, has_digits_step): (&CharTable, bool),
        avx2: Option<Avx2>,
    ) -> Self {
        let (rest, mut padded) = (&text.as_bytes()[start..], [0; 64]);
        let bytes = rest.first_chunk().unwrap_or_else(|| {
            padded[..rest.len()].copy_from_slice(rest);
            &padded
        });
        let mut it = match avx2 {
            #[cfg(target_arch = "x86_64")]
            // SAFETY: an `Avx2` proves that the processor has it.
            Some(_) => unsafe { Self::of_ascii_with_avx2(bytes) },
            _ => Self::of_ascii(bytes),
        };
        if it.leads | it.continuations == 0 {
            return it;
        }
        let digit = if has_digits_step { STEP_DIGIT } else { DIGIT };
        for at in ones(it.leads) {
            let classes = table.of_first(&text[start + at..]);
            it.letters |= u64::from(classes & LETTER != 0) << at;
            it.digits |= u64::from(classes & digit != 0) << at;
            it.whitespace |= u64::from(classes & WHITESPACE != 0) << at;
        }
        it.letters = extended(it.letters, previous.letters, it.continuations);
        it.digits = extended(it.digits, previous.digits, it.continuations);
        it.whitespace = extended(it.whitespace, previous.whitespace, it.continuations);
        it
    }

    /// Characters of several bytes get no class here.
    #[inline(always)]
    fn of_ascii(bytes: &[u8; 64]) -> Self {
        Self {
            letters: mask(bytes, |byte| byte.is_ascii_alphabetic()),
            digits: mask(bytes, |byte| byte.is_ascii_digit()),
            whitespace: mask(bytes, |byte| (b'\t'..=b'\r').contains(&byte) | (byte == b' ')),
            spaces: mask(bytes, |byte| byte == b' '),
            breaks: mask(bytes, |byte| (byte == b'\r') | (byte == b'\n')),
            apostrophes: mask(bytes, |byte| byte == b'\''),
            leads: mask(bytes, |byte| byte >= 0xc0),
            continuations: mask(bytes, |byte| byte & 0xc0 == 0x80),
        }
    }

    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "avx2")]
    #[inline]
    fn of_ascii_with_avx2(bytes: &[u8; 64]) -> Self {
        use std::arch::x86_64::*;

        let halves: [__m256i; 2] = bytemuck::cast(*bytes);
        let all = |byte: u8| _mm256_set1_epi8(byte as i8);
        let mask = |low, high| {
            u64::from(_mm256_movemask_epi8(low) as u32)
                | u64::from(_mm256_movemask_epi8(high) as u32) << 32
        };
        let equal = |byte| {
            mask(_mm256_cmpeq_epi8(halves[0], all(byte)), _mm256_cmpeq_epi8(halves[1], all(byte)))
        };
        let within = |[low, high]: [__m256i; 2], first: u8, last: u8| {
            // The comparison is signed, so the range is moved to start at -128.
            let (shift, end) = (all(0x80u8.wrapping_sub(first)), all(0x81 + (last - first)));
            let is_within = |half| _mm256_cmpgt_epi8(end, _mm256_add_epi8(half, shift));
            mask(is_within(low), is_within(high))
        };
        let lower = [_mm256_or_si256(halves[0], all(0x20)), _mm256_or_si256(halves[1], all(0x20))];
        let (spaces, continuations) = (equal(b' '), within(halves, 0x80, 0xbf));
        Self {
            letters: within(lower, b'a', b'z'),
            digits: within(halves, b'0', b'9'),
            whitespace: within(halves, b'\t', b'\r') | spaces,
            spaces,
            breaks: equal(b'\r') | equal(b'\n'),
            apostrophes: equal(b'\''),
            leads: mask(halves[0], halves[1]) & !continuations,
            continuations,
        }
    }
}

/// The bytes that it `has`.
#[inline(always)]
pub fn mask(bytes: &[u8; 64], has: impl Fn(u8) -> bool) -> u64 {
    let flags: [u8; 64] = std::array::from_fn(|at| has(bytes[at]).into());
    // The product has the eight flags side by side in its top byte.
    let gathered = |eight| u64::from_le_bytes(eight).wrapping_mul(0x0102_0408_1020_4080);
    flags.as_chunks().0.iter().fold(0, |mask, &eight| mask >> 8 | gathered(eight) >> 56 << 56)
}

/// The bytes that follow one of `mask`, given the same mask for the `previous` 64 bytes.
#[inline(always)]
pub fn after(mask: u64, previous: u64) -> u64 {
    mask << 1 | previous >> 63
}

/// Returns `mask` together with each run of `tail` that follows it. `previous` is the result for
/// the 64 bytes before. No byte of `mask` may be in the middle of such a run.
#[inline(always)]
pub fn extended(mask: u64, previous: u64, tail: u64) -> u64 {
    // Adding a run's first bit to the run clears it.
    mask | (tail & !tail.wrapping_add(after(mask, previous) & tail))
}

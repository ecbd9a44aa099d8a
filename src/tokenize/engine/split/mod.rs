//! Cuts text into words by the patterns of GPT-2, SmolLM2, Llama 3 and Qwen, 64 bytes at a time.
//!
//! Under these patterns, whether a word starts at a byte depends on the classes of the characters
//! next to it. So each rule is a few operations on masks. The rare rules that look further are
//! applied one position at a time. The words are exactly those of the library's pre-tokenizers,
//! which take every other pattern.

mod classes;
mod raw;
#[cfg(test)]
mod tests;

use bitcannon::regexes::{CL100K, GPT2};
use tokenizers::pipeline::PreTokenizer as Step;

use super::patterns::{llama_3_with, regex_of_words};
use super::words::Words;
use crate::cpu::{Avx2, ones, vectorised};
use classes::{CHAR_TABLE, CharTable, Classes, after, extended};
pub use raw::RawCuts;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Pattern {
    /// `'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+`
    Gpt2,
    /// GPT-2's, after a step that sets each digit apart.
    SmolLm2,
    /// `(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}`
    /// `| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+`
    Llama3,
    /// Llama 3's, with one digit in a word.
    Qwen,
}

/// One bit for each byte of a text, which is set where a word starts.
#[derive(Default)]
pub struct Starts(Vec<u64>);

/// The masks of 64 bytes that the rules for the next 64 need.
#[derive(Clone, Copy, Default)]
struct Masks {
    classes: Classes,
    /// The bytes that are not letters, digits or whitespace.
    symbols: u64,
    /// The apostrophes that start a contraction.
    contractions: u64,
    /// The symbols that start a word.
    first_symbols: u64,
    /// Symbols, and the line breaks that follow them in their word.
    symbols_and_breaks: u64,
    /// The other line breaks, and the whitespace that follows them on a line.
    breaks_and_indents: u64,
}

impl Pattern {
    /// The pattern that a pre-tokenizer of these steps cuts by, if it is one of ours.
    pub fn of(steps: &[Step]) -> Option<Self> {
        let (last, before) = steps.split_last()?;
        match (before, regex_of_words(last)?) {
            ([], GPT2) => Some(Self::Gpt2),
            ([Step::Digits(step)], GPT2) if step.individual_digits => Some(Self::SmolLm2),
            ([], CL100K) => Some(Self::Llama3),
            ([], regex) if regex == llama_3_with("") => Some(Self::Qwen),
            _ => None,
        }
    }

    /// Adds the words of `text`.
    pub fn split(self, text: &str, starts: &mut Starts, words: &mut Words) {
        vectorised(
            #[inline(always)]
            |avx2| self.split_with(avx2, text, starts, words),
        );
    }

    #[inline(always)]
    fn split_with(self, avx2: Option<Avx2>, text: &str, starts: &mut Starts, words: &mut Words) {
        if text.is_empty() {
            return;
        }
        let (table, mut previous) = (&CHAR_TABLE, Masks::default());
        starts.0.clear();
        // A rule may mark the byte after the text.
        starts.0.resize(text.len() / 64 + 1, 0);
        for start in (0..text.len()).step_by(64) {
            let chars = (table, self == Self::SmolLm2);
            let classes = Classes::at(text, start, &previous.classes, chars, avx2);
            let in_text = u64::MAX >> (start + 64).saturating_sub(text.len());
            let symbols = in_text & !(classes.letters | classes.digits | classes.whitespace);
            let mut step = Marker { text, start, starts, previous: &previous, classes, symbols };
            previous = match self {
                Self::Gpt2 | Self::SmolLm2 => step.mark_as_gpt_2(self == Self::SmolLm2),
                Self::Llama3 | Self::Qwen => step.mark_as_llama_3(self == Self::Qwen, table),
            };
        }
        words.push_text(text, &starts.0);
    }
}

/// 64 bytes of a text, whose words' starts are being marked.
struct Marker<'a> {
    text: &'a str,
    start: usize,
    starts: &'a mut Starts,
    previous: &'a Masks,
    classes: Classes,
    symbols: u64,
}

impl Marker<'_> {
    #[inline(always)]
    fn mark_as_gpt_2(&mut self, has_single_digits: bool) -> Masks {
        let (it, was, symbols) = (self.classes, self.previous.classes, self.symbols);
        // A space joins whatever follows it.
        let after_space = after(it.spaces, was.spaces);
        let first_symbols = first(symbols, self.previous.symbols) & !after_space;
        let (digits, takes_whitespace) = match has_single_digits {
            true => (it.digits & !it.continuations, it.letters | symbols),
            false => {
                (first(it.digits, was.digits) & !after_space, it.letters | symbols | it.digits)
            }
        };
        let contractions = self.end_contractions(first_symbols & it.apostrophes, |byte| byte);
        let joined = after_space | after(contractions, self.previous.contractions);
        let letters = first(it.letters, was.letters) & !joined;
        self.mark(letters | digits | first_symbols | first(it.whitespace, was.whitespace));
        self.mark_char_before(takes_whitespace & after(it.whitespace, was.whitespace));
        Masks { classes: it, symbols, contractions, ..Masks::default() }
    }

    #[inline(always)]
    fn mark_as_llama_3(&mut self, has_single_digits: bool, table: &CharTable) -> Masks {
        let (it, was, symbols) = (self.classes, self.previous.classes, self.symbols);
        let previous = self.previous;
        let (blanks, were_blanks) = (it.whitespace & !it.breaks, was.whitespace & !was.breaks);
        let after_blank = after(blanks, were_blanks);

        let symbol_starts = first(symbols, previous.symbols) & !after(it.spaces, was.spaces);
        let first_symbols = extended(symbol_starts, previous.first_symbols, it.continuations);
        self.end_contractions(symbol_starts & it.apostrophes, |byte| byte.to_ascii_lowercase());
        // Letters join a blank before them, or a symbol that starts a word.
        let joined = after_blank | after(first_symbols, previous.first_symbols);
        let letters = first(it.letters, was.letters) & !joined;

        let symbols_and_breaks = extended(symbols, previous.symbols_and_breaks, it.breaks);
        let free = it.whitespace & !symbols_and_breaks;
        let whitespace = first(free, was.whitespace & !previous.symbols_and_breaks);
        let breaks_and_indents = extended(it.breaks & free, previous.breaks_and_indents, blanks);
        let (indents, were_indents) =
            (breaks_and_indents & blanks, previous.breaks_and_indents & were_blanks);

        let digits = match has_single_digits {
            true => it.digits & !it.continuations,
            false => self.group_digits(table),
        };
        self.mark(letters | digits | symbol_starts | whitespace | first(indents, were_indents));
        self.mark_char_before((it.letters | it.digits | symbols) & after_blank);
        // A line of nothing but blanks belongs to the line breaks around it.
        for at in ones(it.breaks & after(indents, were_indents)) {
            let before = &self.text.as_bytes()[..self.start + at];
            let line =
                before.iter().rposition(|byte| b"\r\n".contains(byte)).map_or(0, |at| at + 1);
            self.starts.0[line / 64] &= !(1 << (line % 64));
        }
        let contractions = 0;
        Masks {
            classes: it,
            symbols,
            contractions,
            first_symbols,
            symbols_and_breaks,
            breaks_and_indents,
        }
    }

    /// Marks every third digit of a number, and returns the numbers' first bytes.
    #[inline(always)]
    fn group_digits(&mut self, table: &CharTable) -> u64 {
        let (digits, were_digits) = (self.classes.digits, self.previous.classes.digits);
        let back = |bytes: u32| digits << bytes | were_digits >> (64 - bytes);
        for fourth_byte in ones(digits & back(1) & back(2) & back(3) & !back(4)) {
            let (mut at, mut count) = (self.start + fourth_byte - 3, 0);
            while let Some(len) = table.leading_digit(&self.text[at..]) {
                if count % 3 == 0 {
                    self.mark_at(at);
                }
                (at, count) = (at + len, count + 1);
            }
        }
        first(digits, were_digits)
    }

    /// Marks the byte after each contraction, and returns those `apostrophes` that start one.
    #[inline(always)]
    fn end_contractions(&mut self, apostrophes: u64, in_case: impl Fn(u8) -> u8) -> u64 {
        let mut contractions = 0;
        for at in ones(apostrophes) {
            let byte = |ahead| self.text.as_bytes().get(self.start + at + ahead).copied();
            let len = match (byte(1).map(&in_case), byte(2).map(&in_case)) {
                (Some(b's' | b't' | b'm' | b'd'), _) => 2,
                (Some(b'r' | b'v'), Some(b'e')) | (Some(b'l'), Some(b'l')) => 3,
                _ => continue,
            };
            self.mark_at(self.start + at + len);
            contractions |= 1 << at;
        }
        contractions
    }

    /// Marks the character before each byte of `mask`.
    #[inline(always)]
    fn mark_char_before(&mut self, mask: u64) {
        let after_long = after(self.classes.continuations, self.previous.classes.continuations);
        self.mark((mask & !after_long) >> 1);
        self.starts.0[self.start.saturating_sub(1) / 64] |= (mask & !after_long) << 63;
        for at in ones(mask & after_long) {
            self.mark_at(self.text.floor_char_boundary(self.start + at - 1));
        }
    }

    #[inline(always)]
    fn mark(&mut self, mask: u64) {
        self.starts.0[self.start / 64] |= mask;
    }

    #[inline(always)]
    fn mark_at(&mut self, position: usize) {
        self.starts.0[position / 64] |= 1 << (position % 64);
    }
}

/// The first byte of each run of `mask`, given the same mask for the `previous` 64 bytes.
#[inline(always)]
fn first(mask: u64, previous: u64) -> u64 {
    mask & !after(mask, previous)
}

//! Cuts raw text before blanks. Any such cut may be left out, and only the speed would change.

use super::classes::{after, mask};
use super::{Starts, first};
use crate::cpu::vectorised;
use crate::tokenize::engine::words::Words;

/// Where else a text may be cut. Shorter words come again more often.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct RawCuts {
    /// On both sides of ASCII punctuation.
    pub at_punctuation: bool,
    /// Before a Chinese character.
    pub at_han: bool,
}

impl RawCuts {
    /// Adds the words of `text`.
    pub fn split(self, text: &str, starts: &mut Starts, words: &mut Words) {
        if text.is_empty() {
            return;
        }
        let (blocks, rest) = text.as_bytes().as_chunks();
        let mut last = [0; 64];
        last[..rest.len()].copy_from_slice(rest);
        starts.0.clear();
        vectorised(
            #[inline(always)]
            |_| {
                let mut previous = [0; 2];
                for bytes in blocks.iter().chain([&last]) {
                    starts.0.push(self.starts_in(bytes, &mut previous));
                }
                words.push_text(text, &starts.0);
            },
        );
    }

    /// `previous` has the blanks and the punctuation of the 64 bytes before.
    #[inline(always)]
    fn starts_in(self, bytes: &[u8; 64], previous: &mut [u64; 2]) -> u64 {
        let blanks = mask(bytes, |it| (it == b' ') | (it == b'\n') | (it == b'\t') | (it == b'\r'));
        let is_punctuation = |it: u8| it.is_ascii_graphic() & !it.is_ascii_alphanumeric();
        let punctuation = if self.at_punctuation { mask(bytes, is_punctuation) } else { 0 };
        let [were_blanks, was_punctuation] = std::mem::replace(previous, [blanks, punctuation]);
        let mut others = punctuation ^ after(punctuation, was_punctuation);
        if self.at_han && !bytes.is_ascii() {
            // Of U+4000-9FFF, only the 64 characters that start with E4 B7 are not Chinese.
            let may_be_other = mask(bytes, |it| it == 0xb7) >> 1 | 1 << 63;
            others |= mask(bytes, |it| (0xe4..=0xe9).contains(&it)) & !may_be_other;
        }
        // The last blank of a run joins whatever follows it.
        first(blanks, were_blanks)
            | (blanks & !(blanks >> 1))
            | (others & !after(blanks, were_blanks))
    }
}

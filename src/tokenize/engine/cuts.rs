//! Where a word can be cut without changing its ids.
//!
//! BPE only ever joins two neighbours, by one of its merges. If no merge has a left side that ends
//! in one byte and a right side that starts with another, nothing is ever joined across that pair,
//! and each side merges as it would alone. The pieces are shorter and come again more often. For
//! Llama 2 and Mistral, whose one word is the whole document, this is all the cutting there is.

use tokenizers::models::bpe::BpeConfig;
use tokenizers::pipeline::Span;

use super::alphabet;

/// For two bytes as a little-endian number, the entry is 1 if a cut between them is safe.
pub struct Cuts(Box<[u8; 1 << 16]>);

impl Cuts {
    /// Returns `None` if a word's ids depend on more than its merges.
    pub fn of(bpe: &BpeConfig) -> Option<Self> {
        let affixes = [&bpe.continuing_subword_prefix, &bpe.end_of_word_suffix];
        // An unknown character is left out, or fused with the next, which makes new neighbours.
        let knows_all = bpe.byte_level || bpe.byte_fallback;
        if bpe.ignore_merges || !knows_all || affixes.into_iter().flatten().any(|it| !it.is_empty())
        {
            return None;
        }
        let starts_char = |pair: usize| u8::from((pair >> 8) & 0xc0 != 0x80);
        let mut cuts = Self((0..1 << 16).map(starts_char).collect::<Vec<_>>().try_into().ok()?);
        for (left, right) in &bpe.merges {
            let pair = if bpe.byte_level {
                [left.chars().next_back()?, right.chars().next()?].map(alphabet::byte_of)
            } else if [left, right].iter().any(|side| alphabet::fallback_byte(side).is_some()) {
                return None;
            } else {
                [left.bytes().next_back()?, right.bytes().next()?]
            };
            cuts.0[usize::from(u16::from_le_bytes(pair))] = 0;
        }
        Some(cuts)
    }

    /// Appends the pieces of a `word` of `text`.
    pub fn cut(&self, text: &str, word: Span, pieces: &mut Vec<Span>) {
        // Each chunk is searched without a branch on what its bytes are.
        const CHUNK: usize = 256;
        let (bytes, mut start, mut ends) =
            (&text.as_bytes()[..word.end as usize], word.start, [0; CHUNK]);
        for first in word.range().step_by(CHUNK) {
            let chunk = &bytes[first..bytes.len().min(first + CHUNK + 1)];
            let mut count = 0;
            for (end, pair) in (first as u32 + 1..).zip(chunk.array_windows()) {
                ends[count % CHUNK] = end;
                count += usize::from(self.0[usize::from(u16::from_le_bytes(*pair))]);
            }
            let piece = |&end| Span { start: std::mem::replace(&mut start, end), end };
            pieces.extend(ends[..count].iter().map(piece));
        }
        pieces.push(Span { start, end: word.end });
    }
}

//! Where a word can be cut without changing its ids.
//!
//! BPE only ever joins two neighbours, by one of its merges. If no merge has a left side that ends
//! in one byte and a right side that starts with another, nothing is ever joined across that pair,
//! and each side merges as it would alone. The pieces are shorter and come again more often. For
//! Llama 2 and Mistral, whose one word is the whole document, this is all the cutting there is.

use tokenizers::models::bpe::BpeConfig;
use tokenizers::pipeline::Span;

use super::alphabet;
use super::spaces::SPACE_MARK;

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
        let mut cuts = Self::between_characters(|_| true);
        for (left, right) in &bpe.merges {
            let pair = if bpe.byte_level {
                [left.chars().next_back()?, right.chars().next()?].map(alphabet::byte_of)
            } else if [left, right].iter().any(|side| alphabet::fallback_byte(side).is_some()) {
                return None;
            } else {
                [left.bytes().next_back()?, right.bytes().next()?]
            };
            // A text may still have a space for a mark.
            let first = if left.ends_with(SPACE_MARK) { b' ' } else { pair[0] };
            let second = if right.starts_with(SPACE_MARK) { b' ' } else { pair[1] };
            for pair in [pair, [first, pair[1]], [pair[0], second], [first, second]] {
                cuts.0[usize::from(u16::from_le_bytes(pair))] = 0;
            }
        }
        Some(cuts)
    }

    /// The cuts that are within none of a SentencePiece model's `pieces`. Unless it `knows_all`
    /// characters, unknown neighbours are one token, so a cut needs a known one on either side.
    pub fn around<'a>(pieces: impl Iterator<Item = &'a str> + Clone, knows_all: bool) -> Self {
        let mut is_known = [knows_all; 256];
        for letter in pieces.clone().filter(|piece| piece.len() == 1).flat_map(str::bytes) {
            is_known[usize::from(letter)] = true;
        }
        let mut cuts =
            Self::between_characters(|pair| pair.iter().any(|&it| is_known[usize::from(it)]));
        for &pair in pieces.flat_map(|piece| piece.as_bytes().array_windows()) {
            cuts.0[usize::from(u16::from_le_bytes(pair))] = 0;
        }
        cuts
    }

    fn between_characters(allows: impl Fn([u8; 2]) -> bool) -> Self {
        let is_safe = |pair: [u8; 2]| pair[1] & 0xc0 != 0x80 && allows(pair);
        Self(Box::new(std::array::from_fn(|pair| is_safe((pair as u16).to_le_bytes()).into())))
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

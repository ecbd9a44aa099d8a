//! Merges the bytes of many words at once.
//!
//! Each merge in a word waits for two look-ups in a table that is larger than the processor's
//! cache, and the next merge depends on them. So the words take turns: each makes one merge and asks
//! for its look-ups, which have arrived when its turn comes again.
//!
//! A word is first cut into pieces between any two bytes that no merge joins; `cuts.rs` says why
//! that changes no id.

use std::hint::select_unpredictable;

use super::long_piece::merge_alone;
use super::pairs::{NO_RANK, NO_TOKEN, TokenPair};
use super::tables::{CUT, MergeTables, POSITION_BITS};
use crate::cpu::{ones, prefetch, vectorised};

const NO_CHOICE: u32 = NO_RANK << POSITION_BITS;
/// Pieces take turns with others of about their length. Longer ones go alone.
const LONGEST: [usize; 4] = [8, 24, 64, 256];
const PIECES_A_ROUND: usize = 32;

/// The tokens of some words. `tokens`, `choices` and `steps` have an entry for each byte, and a
/// token uses that of its first byte.
#[derive(Default)]
pub struct Merger {
    /// An entry is `NO_TOKEN` where its byte has been merged into the token before it.
    tokens: Vec<u32>,
    /// The rank of the merge with the next token, shifted by `POSITION_BITS`.
    choices: Vec<u32>,
    /// The distances in bytes to the next token and to the one before. They are valid only within a
    /// piece.
    steps: Vec<[u8; 2]>,
    bytes: Vec<u8>,
    /// Each word's end.
    ends: Vec<usize>,
    /// The pieces that are still to be merged, in a list for each limit of `LONGEST` and one for
    /// the rest.
    pieces: [Vec<PieceBounds>; LONGEST.len() + 1],
}

#[derive(Clone, Copy, Default)]
struct PieceBounds {
    start: u32,
    len: u32,
}

/// A merge that has been made, and the pairs that its token forms with its neighbours.
#[derive(Clone, Copy, Default)]
struct Merged {
    piece: PieceBounds,
    positions: [u32; 2],
    pairs: [TokenPair; 2],
}

impl Merger {
    pub fn clear(&mut self) {
        self.bytes.clear();
        self.ends.clear();
    }

    pub fn push_word(&mut self, tables: &MergeTables, word: &[u8]) {
        match tables.has_all_bytes {
            true => self.bytes.extend_from_slice(word),
            // `tokenizers` leaves them out too, and merges their neighbours.
            false => self.bytes.extend(word.iter().filter(|&&it| tables.token_of(it) != NO_TOKEN)),
        }
        self.ends.push(self.bytes.len());
    }

    pub fn merge(&mut self, tables: &MergeTables) {
        vectorised(
            #[inline(always)]
            |_| {
                self.cut_into_pieces(tables);
                self.merge_in_turns::<{ LONGEST[0] }>(tables, 0);
                self.merge_in_turns::<{ LONGEST[1] }>(tables, 1);
                self.merge_in_turns::<{ LONGEST[2] }>(tables, 2);
                self.merge_in_turns::<{ LONGEST[3] }>(tables, 3);
            },
        );
        for piece in self.pieces[LONGEST.len()].drain(..) {
            merge_alone(tables, &mut self.tokens[piece.start as usize..][..piece.len as usize]);
        }
    }

    /// Appends the ids of the word that was pushed at `index`, once all are merged.
    pub fn append_ids(&self, index: usize, ids: &mut Vec<u32>) {
        let start = index.checked_sub(1).map_or(0, |before| self.ends[before]);
        let (tokens, mut len) = (&self.tokens[start..self.ends[index]], ids.len());
        ids.extend_from_slice(tokens);
        for &token in tokens {
            ids[len] = token;
            len += usize::from(token != NO_TOKEN);
        }
        ids.truncate(len);
    }

    #[inline(always)]
    fn cut_into_pieces(&mut self, tables: &MergeTables) {
        let len = self.bytes.len();
        self.tokens.clear();
        self.tokens.extend(self.bytes.iter().map(|&byte| tables.token_of(byte)));
        self.choices.clear();
        self.choices.extend(tables.first_choices(&self.bytes));
        // The search for a piece's lowest rank reads as far as the longest piece would reach.
        self.choices.resize(len + LONGEST[LONGEST.len() - 1], CUT);
        self.tokens.push(NO_TOKEN);
        self.steps.clear();
        self.steps.resize(len + 1, [1, 1]);
        for &end in self.ends.iter().filter(|&&end| end > 0) {
            self.choices[end - 1] = CUT;
        }
        let mut start = 0;
        for (first, choices) in (0..).step_by(64).zip(self.choices[..len].chunks(64)) {
            let cuts = choices.iter().rev().fold(0, |cuts, &it| cuts << 1 | u64::from(it == CUT));
            for end in ones(cuts).map(|at| first + at + 1) {
                let piece = PieceBounds { start: start as u32, len: (end - start) as u32 };
                if piece.len > 1 {
                    let class = LONGEST.iter().filter(|&&longest| end - start > longest).count();
                    self.pieces[class].push(piece);
                }
                start = end;
            }
        }
    }

    #[inline(always)]
    fn merge_in_turns<const MOST_BYTES: usize>(&mut self, tables: &MergeTables, class: usize) {
        let (tokens, choices, steps) =
            (&mut self.tokens[..], &mut self.choices[..], &mut self.steps[..]);
        let (ranks, products) = (tables.pairs.ranks(), &tables.products[..]);
        let mut waiting = &self.pieces[class][..];
        let mut active = [PieceBounds::default(); PIECES_A_ROUND];
        let mut chosen = [(PieceBounds::default(), 0); PIECES_A_ROUND];
        let mut merged = [Merged::default(); PIECES_A_ROUND];
        let mut count = 0;
        while count > 0 || !waiting.is_empty() {
            let joining;
            (joining, waiting) = waiting.split_at(waiting.len().min(PIECES_A_ROUND - count));
            active[count..count + joining.len()].copy_from_slice(joining);
            let active_count = std::mem::take(&mut count) + joining.len();

            for &piece in &active[..active_count] {
                let choice = lowest::<MOST_BYTES>(&choices[piece.start as usize..], piece.len);
                chosen[count % PIECES_A_ROUND] = (piece, choice);
                prefetch(&products[((choice >> POSITION_BITS) as usize).min(products.len() - 1)]);
                count += usize::from(choice < NO_CHOICE);
            }
            for (&(piece, choice), merged) in chosen[..count].iter().zip(&mut merged) {
                let (start, end) = (piece.start as usize, (piece.start + piece.len) as usize);
                let at = start + (choice % (1 << POSITION_BITS)) as usize;
                let (forward, back) = (usize::from(steps[at][0]), usize::from(steps[at][1]));
                let gone = at + forward;
                // A step of 256 bytes wraps to 0. It is the whole piece's, so it is never taken.
                let next = gone + usize::from(steps[gone][0]);
                let before = select_unpredictable(at > start, at.wrapping_sub(back), gone);
                let token = products[(choice >> POSITION_BITS) as usize];
                let pairs = [
                    select_unpredictable(
                        at > start,
                        TokenPair::of(tokens[before], token),
                        TokenPair::NONE,
                    ),
                    select_unpredictable(
                        next < end,
                        TokenPair::of(token, tokens[next]),
                        TokenPair::NONE,
                    ),
                ];
                ranks.prefetch(pairs[0]);
                ranks.prefetch(pairs[1]);
                (tokens[at], tokens[gone], choices[gone]) = (token, NO_TOKEN, NO_CHOICE);
                (steps[at][0], steps[next][1]) = ((next - at) as u8, (next - at) as u8);
                *merged = Merged { piece, positions: [before as u32, at as u32], pairs };
            }
            for (merged, active) in merged[..count].iter().zip(&mut active) {
                for side in 0..2 {
                    let choice = ranks.of(merged.pairs[side]) << POSITION_BITS;
                    choices[merged.positions[side] as usize] = choice;
                }
                *active = merged.piece;
            }
        }
        self.pieces[class].clear();
    }
}

/// The lowest of the first `len` choices, with its position. Of equal ranks the leftmost is lowest.
#[inline(always)]
fn lowest<const MOST: usize>(choices: &[u32], len: u32) -> u32 {
    let choices: &[u32; MOST] = choices.first_chunk().expect("the list is padded");
    let mut lowest = u32::MAX;
    for (at, &choice) in (0..MOST as u32).zip(choices) {
        let past_end = ((len as i32 - 1 - at as i32) >> 31) as u32;
        lowest = lowest.min(choice | at | past_end);
    }
    lowest
}

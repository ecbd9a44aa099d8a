//! Unigram: of all the splits of a text into pieces, the one whose scores have the highest sum.
//!
//! Splits that are equally likely, as those of `...` are, differ only in how that sum rounds. So it
//! is added up just as the library of the model's file does it.

mod listed;
mod trie;

use std::hint::select_unpredictable;
use std::ops::{Add, Range, Sub};

pub use listed::ListedUnigram;
use trie::PieceTrie;

/// An unknown character scores this much less than the rarest piece.
const UNKNOWN_PENALTY: f32 = 10.0;

/// SentencePiece adds scores in 32 bits, and `tokenizers` in 64.
pub trait Score: Copy + PartialOrd + From<f32> + Add<Output = Self> + Sub<Output = Self> {
    /// Whether the sum starts again from 0 to keep its precision.
    fn is_too_large(self) -> bool;
}

impl Score for f32 {
    fn is_too_large(self) -> bool {
        self.abs() > 100_000.0
    }
}

impl Score for f64 {
    fn is_too_large(self) -> bool {
        false
    }
}

pub struct Unigram<S> {
    trie: PieceTrie,
    /// By id. The last is for what is no piece, and loses against any other.
    scores: Vec<S>,
    unknown_score: S,
    longest_piece: usize,
}

/// The best split of a text up to some offset.
#[derive(Clone, Copy)]
pub struct BestSplit<S> {
    sum: S,
    /// The length and the id of its last part.
    last: [u32; 2],
}

impl<S: Score> Unigram<S> {
    /// `pieces` have their ids, and `scores` are by id. Returns `None` if a piece is empty or comes
    /// twice.
    pub fn new(pieces: Vec<(&[u8], u32)>, mut scores: Vec<S>, rarest: S) -> Option<Self> {
        let longest_piece = pieces.iter().map(|piece| piece.0.len()).max().unwrap_or(0);
        let trie = PieceTrie::new(pieces, scores.len() as u32)?;
        scores.push(f32::NEG_INFINITY.into());
        Some(Self { trie, scores, unknown_score: rarest - UNKNOWN_PENALTY.into(), longest_piece })
    }

    fn no_piece(&self) -> u32 {
        self.scores.len() as u32 - 1
    }

    fn id(&self, piece: &[u8]) -> Option<u32> {
        self.trie.walk(piece).nth(piece.len() - 1).filter(|&id| id != self.no_piece())
    }

    /// Calls `emit` with each part of `text`, and its id if it is a piece. `best` is a buffer.
    #[inline(always)]
    pub fn split(
        &self,
        text: &str,
        best: &mut Vec<BestSplit<S>>,
        mut emit: impl FnMut(Range<usize>, Option<u32>),
    ) {
        let (bytes, no_piece) = (text.as_bytes(), self.no_piece());
        best.clear();
        best.resize(bytes.len() + 1, BestSplit { sum: f32::NEG_INFINITY.into(), last: [0; 2] });
        best[0].sum = 0.0.into();
        for (start, first) in text.char_indices() {
            if let large = best[start].sum
                && large.is_too_large()
            {
                let reached = best[start..].iter_mut().take(self.longest_piece.max(4) + 1);
                reached.for_each(|it| it.sum = it.sum - large);
            }
            let (before, first_len, mut is_known) = (best[start].sum, first.len_utf8(), false);
            let offer = |to: &mut BestSplit<S>, score: S, last| {
                let offered = BestSplit { sum: score + before, last };
                *to = select_unpredictable(offered.sum > to.sum, offered, *to);
            };
            let ends = (1..).zip(&mut best[start + 1..]);
            for (id, (len, end)) in self.trie.walk(&bytes[start..]).zip(ends) {
                offer(end, self.scores[id as usize], [len, id]);
                is_known |= (len as usize == first_len) & (id != no_piece);
            }
            if !is_known {
                let last = [first_len as u32, no_piece];
                offer(&mut best[start + first_len], self.unknown_score, last);
            }
        }
        // Each part of the best split moves from its end to its start, to be read in order.
        let (mut at, mut part) = (bytes.len(), best[bytes.len()].last);
        while at > 0 {
            at -= part[0] as usize;
            std::mem::swap(&mut part, &mut best[at].last);
        }
        while at < bytes.len() {
            let [len, id] = best[at].last;
            emit(at..at + len as usize, (id != no_piece).then_some(id));
            at += len as usize;
        }
    }
}

//! SentencePiece's BPE. Of pieces with equal scores the leftmost is made first, which no list of
//! merges can say.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use ahash::AHashMap;

use super::file::PieceProto;

const GONE: usize = usize::MAX;

/// For each piece, its place among the distinct scores from the highest on, and its id.
pub struct ScoredMerges(AHashMap<Box<str>, (usize, u32)>);

impl ScoredMerges {
    pub fn new<'a>(pieces: impl Iterator<Item = (u32, &'a PieceProto)> + Clone) -> Self {
        let mut scores = Vec::from_iter(pieces.clone().map(|(_, piece)| piece.score));
        scores.sort_by(|one, other| other.total_cmp(one));
        let place = |score| scores.partition_point(|it| it.total_cmp(&score).is_gt());
        Self(
            pieces
                .map(|(id, piece)| (piece.text.as_str().into(), (place(piece.score), id)))
                .collect(),
        )
    }

    /// Calls `emit` with each part of `word`, and its id if it is a piece.
    pub fn split(&self, word: &str, mut emit: impl FnMut(&str, Option<u32>)) {
        // For the offset at which a part starts, these have its end and the start of the one before.
        let (mut ends, mut earlier) = (vec![GONE; word.len() + 1], vec![GONE; word.len() + 1]);
        for (start, letter) in word.char_indices() {
            ends[start] = start + letter.len_utf8();
            earlier[ends[start]] = start;
        }
        let end_of_pair = |ends: &[usize], start: usize| ends.get(*ends.get(start)?).copied();
        let candidate = |ends: &[usize], start: usize| {
            let end = end_of_pair(ends, start)?;
            Some(Reverse((self.0.get(word.get(start..end)?)?.0, start, end)))
        };
        let mut queue =
            BinaryHeap::from_iter((0..word.len()).filter_map(|it| candidate(&ends, it)));
        while let Some(Reverse((_, start, end))) = queue.pop() {
            if end_of_pair(&ends, start) == Some(end) {
                let second = std::mem::replace(&mut ends[start], end);
                (ends[second], earlier[end]) = (GONE, start);
                queue.extend(
                    [earlier[start], start].into_iter().filter_map(|it| candidate(&ends, it)),
                );
            }
        }
        let mut start = 0;
        while let Some(part) = word.get(start..ends[start]) {
            emit(part, self.0.get(part).map(|it| it.1));
            start = ends[start];
        }
    }
}

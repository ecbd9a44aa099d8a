//! SentencePiece's Unigram. Splits that are equally likely, as those of `...` are, differ only in how
//! a sum of 32 bits over the whole text rounds. So a text is not cut into words first.

use ahash::AHashMap;

use super::file::{PieceKind, PieceProto};

/// An unknown character scores this much less than the rarest piece.
const UNKNOWN_PENALTY: f32 = 10.0;
/// Past this, the sum starts again from 0 to keep its precision.
const LARGEST_SUM: f32 = 100_000.0;

pub struct Unigram {
    /// A trie of the pieces: for a node and a character, the next node. The root is 0.
    edges: AHashMap<(u32, char), u32>,
    /// For each node, the id and the score of the piece that ends there.
    pieces: Vec<Option<(u32, f32)>>,
    unknown_score: f32,
}

/// The best split of a text up to some offset.
#[derive(Clone, Copy)]
struct BestSplit {
    sum: f32,
    /// Where its last part starts, and that one's id if it is a piece.
    start: u32,
    id: Option<u32>,
}

impl Unigram {
    pub fn new<'a>(pieces: impl Iterator<Item = (u32, &'a PieceProto)>) -> Self {
        let mut model =
            Self { edges: AHashMap::new(), pieces: vec![None], unknown_score: f32::MAX };
        for (id, piece) in pieces {
            let node = piece.text.chars().fold(0, |node, letter| {
                let unused = model.edges.len() as u32 + 1;
                *model.edges.entry((node, letter)).or_insert(unused)
            });
            let score = match piece.kind() {
                PieceKind::UserDefined => (0.1 * (piece.text.len() - 1) as f64) as f32,
                _ => {
                    model.unknown_score = model.unknown_score.min(piece.score - UNKNOWN_PENALTY);
                    piece.score
                }
            };
            model.pieces.resize(model.edges.len() + 1, None);
            model.pieces[node as usize] = Some((id, score));
        }
        model
    }

    /// Calls `emit` with each part of `text`, and its id if it is a piece.
    pub fn split(&self, text: &str, mut emit: impl FnMut(&str, Option<u32>)) {
        let none_yet = BestSplit { sum: f32::NEG_INFINITY, start: 0, id: None };
        let (mut best, mut furthest) = (vec![none_yet; text.len() + 1], 0);
        best[0].sum = 0.0;
        for (start, first) in text.char_indices() {
            if let large = best[start].sum
                && large.abs() > LARGEST_SUM
            {
                best[start..=furthest].iter_mut().for_each(|it| it.sum -= large);
            }
            let mut offer = |end: usize, id, score: f32| {
                let sum = score + best[start].sum;
                if sum > best[end].sum || best[end].sum == none_yet.sum {
                    best[end] = BestSplit { sum, start: start as u32, id };
                }
                furthest = furthest.max(end);
            };
            let (mut node, mut is_known) = (0, false);
            for (at, letter) in text[start..].char_indices() {
                let Some(&next) = self.edges.get(&(node, letter)) else { break };
                node = next;
                if let Some((id, score)) = self.pieces[node as usize] {
                    offer(start + at + letter.len_utf8(), Some(id), score);
                    is_known |= at == 0;
                }
            }
            if !is_known {
                offer(start + first.len_utf8(), None, self.unknown_score);
            }
        }
        let ends = std::iter::successors(Some(text.len()), |&end| Some(best[end].start as usize));
        for end in Vec::from_iter(ends.take_while(|&end| end > 0)).into_iter().rev() {
            emit(&text[best[end].start as usize..end], best[end].id);
        }
    }
}

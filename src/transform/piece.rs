//! What goes into a transform, and what comes out.

use std::ops::Range;

use crate::order::{Purpose, Rng};
use crate::record::DocumentId;

/// One document in one pass, which all of its draws come from.
#[derive(Clone, Copy)]
pub struct Lot {
    pub seed: u64,
    /// The epoch whose order its source is in, and the pass there.
    pub epoch_and_pass: [u64; 2],
    pub id: DocumentId,
}

/// One segment of a row, which stands for some of its document's tokens.
#[derive(Clone, Default)]
pub struct Piece {
    /// The pieces of a document cover each of its kept tokens once.
    pub covers: Range<u32>,
    /// The last of those that it lacks, as its document is truncated and it had no room for them.
    pub lost: u32,
    /// The number of its ids, which is never less than that of the tokens that it stands for.
    pub len: u32,
    pub ids: Vec<u32>,
    /// The place of each target, and the id that was there. Without these it predicts its next tokens.
    pub originals: Option<Vec<(u32, u32)>>,
}

impl Lot {
    /// Whether a transform that takes documents with this `chance` takes this one.
    pub fn wins(self, chance: f64) -> bool {
        self.rng(Purpose::Transformed, 0).wins(chance)
    }

    /// The generator of the piece that starts at this token of the document.
    pub(super) fn rng(self, purpose: Purpose, start: u32) -> Rng {
        let [epoch, pass] = self.epoch_and_pass;
        Rng::new(self.seed, purpose, &[epoch, pass, self.id.value(), start.into()])
    }
}

impl Piece {
    pub(super) fn new(covers: Range<u32>, ids: Vec<u32>) -> Self {
        Self { covers, len: ids.len() as u32, ids, ..Self::default() }
    }

    /// Its tokens beyond those that it stands for.
    pub fn added(&self) -> u32 {
        self.len + self.lost - self.covers.len() as u32
    }

    pub fn count_targets(&self) -> u32 {
        self.originals.as_ref().map_or(self.len - 1, |all| all.len() as u32)
    }

    /// The runs of its tokens that are trained on.
    pub fn targets(&self) -> impl Iterator<Item = Range<u32>> {
        let chosen = self.originals.iter().flatten().map(|&(at, _)| at..at + 1);
        self.originals.is_none().then_some(1..self.len).into_iter().chain(chosen)
    }
}

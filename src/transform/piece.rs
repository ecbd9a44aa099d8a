//! What goes into a transform, and what comes out.

use std::ops::Range;

use crate::error::Result;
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
    /// Its ids, without those that are `kept`.
    ids: Vec<u32>,
    /// The runs of its document's tokens that it has unchanged, each with the number of `ids` before it.
    /// Copies of them would be most of a window's memory.
    kept: Vec<(usize, Range<u32>)>,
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

    pub(super) fn with_kept(self, kept: Vec<(usize, Range<u32>)>) -> Self {
        Self { len: kept.iter().fold(self.len, |len, it| len + it.1.len() as u32), kept, ..self }
    }

    /// Appends all its ids. `append_kept` appends some of its document's tokens.
    pub fn append_to(
        &self,
        out: &mut Vec<u32>,
        append_kept: impl Fn(Range<u32>, &mut Vec<u32>) -> Result<()>,
    ) -> Result<()> {
        let mut done = 0;
        for (before, tokens) in &self.kept {
            out.extend_from_slice(&self.ids[std::mem::replace(&mut done, *before)..*before]);
            append_kept(tokens.clone(), out)?;
        }
        out.extend_from_slice(&self.ids[done..]);
        Ok(())
    }

    /// Copies the tokens that it keeps of its document's `ids`, which start at token `first`.
    pub fn detach(&mut self, first: u32, ids: &[u32]) -> Result<()> {
        let mut all = Vec::with_capacity(self.len as usize);
        self.append_to(&mut all, |Range { start, end }, out| {
            out.extend_from_slice(&ids[(start - first) as usize..(end - first) as usize]);
            Ok(())
        })?;
        (self.ids, self.kept) = (all, Vec::new());
        Ok(())
    }

    /// What packing needs of it.
    pub fn without_ids(self) -> Self {
        Self { covers: self.covers, lost: self.lost, len: self.len, ..Self::default() }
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

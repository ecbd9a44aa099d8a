//! The names of blocks, and the seed of a pass over them.

use serde::{Deserialize, Serialize};

use super::permutation::Permutation;
use super::random::{Purpose, Rng};
use super::strands::Strand;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum BlockId {
    /// A block that can be read alone.
    Alone(u64),
    /// A block of documents that are shuffled one by one, and their order.
    Shuffled(u64, Permutation),
    /// Only version 1 has runs.
    InRun { run: u32, index: u64 },
    /// `order` seeds the order of the strand's row groups.
    Slice { strand: Strand, order: Option<u64>, slice: u64, part: u64 },
}

/// A block as a pass gives it. A block that turns out too large for memory goes on in further parts.
#[derive(Clone)]
pub struct NumberedBlock {
    /// The number from which a pass resumes at the block's first part.
    pub block_number: u64,
    /// The blocks of one lane come from one decoder after another.
    pub lane: usize,
    /// The block, or its first part if it has several.
    pub block: BlockId,
    pub part: u64,
}

/// What a pass's random choices are made from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Shuffle {
    pub seed: u64,
    pub epoch: u64,
    pub source: u64,
    pub pass: u64,
    /// Whether an epoch may end before a pass does.
    pub has_short_epochs: bool,
}

impl Shuffle {
    pub fn rng(self, purpose: Purpose) -> Rng {
        Rng::new(self.seed, purpose, &[self.epoch, self.source, self.pass])
    }

    /// The order of the blocks that can be read alone.
    pub fn of_blocks(self, count: u64) -> Permutation {
        Permutation::new(count, self.rng(Purpose::Blocks))
    }

    /// The epoch, if this is the first pass of a short one; else 0.
    pub(super) fn short_epoch(self) -> u64 {
        if self.has_short_epochs && self.pass == 0 { self.epoch } else { 0 }
    }

    /// Short epochs keep one order of the shards, and enter it at different points.
    pub(super) fn of_shards(self) -> Self {
        Self { epoch: self.epoch - self.short_epoch(), ..self }
    }
}

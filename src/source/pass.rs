//! One pass over a source: its blocks in order, in either version of the stream.

use super::strands::Strand;
use super::{Division, Source, groups, lanes};
use crate::order::{Permutation, Purpose, Rng};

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

/// A pass's turn at a block. A block that turns out too large for memory goes on in further parts.
#[derive(Clone)]
pub struct Visit {
    /// The number from which a pass resumes at the block's first part.
    pub waypoint: u64,
    /// The blocks of one lane come from one decoder after another.
    pub lane: usize,
    /// The block, or its first part if it has several.
    pub block: BlockId,
    pub part: u64,
}

/// What a pass's random choices are made from.
#[derive(Clone, Copy)]
pub struct Shuffle {
    pub seed: u64,
    pub epoch: u64,
    pub source: u64,
    pub pass: u64,
    /// Whether an epoch may end before a pass does.
    pub has_short_epochs: bool,
}

impl Shuffle {
    pub(super) fn rng(self, purpose: Purpose) -> Rng {
        Rng::new(self.seed, purpose, &[self.epoch, self.source, self.pass])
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

pub struct Pass<'a> {
    source: &'a Source,
    walk: Box<dyn Iterator<Item = Visit> + 'a>,
    /// The order of all Megatron documents, under a shuffle.
    documents: Option<Permutation>,
    /// What each further part of a block adds to its waypoint. Every pass over a source has the same.
    pub part_stride: u64,
}

impl Source {
    /// A pass from `waypoint` on; `None` if there is no such waypoint.
    pub fn pass(&self, shuffle: Option<Shuffle>, waypoint: u64) -> Option<Pass<'_>> {
        let (part_stride, walk): (_, Box<dyn Iterator<Item = Visit>>) = match &self.division {
            Division::Runs { runs, width } => {
                let shape = groups::Shape {
                    blocks: self.first_blocks[self.file_count()],
                    runs,
                    width: *width,
                };
                let seeds = shuffle.map(|shuffle| move |purpose| shuffle.rng(purpose));
                (0, Box::new(groups::Walk::new(shape, seeds.as_ref().map(|it| it as _), waypoint)?))
            }
            Division::Strands(strands) => {
                let walk = lanes::Walk::new(strands, &self.first_blocks, shuffle, waypoint)?;
                (walk.waypoints, Box::new(walk))
            }
        };
        let documents = self.first_documents[self.file_count()];
        let documents =
            shuffle.map(|it| Permutation::new(documents, it.rng(Purpose::StoredDocuments)));
        Some(Pass { source: self, walk, documents, part_stride })
    }

    /// The block that a visit reads.
    pub fn block_of(&self, visit: &Visit) -> BlockId {
        match (visit.block.clone(), visit.part) {
            (BlockId::Slice { strand, order, slice, .. }, part) => {
                BlockId::Slice { strand, order, slice, part }
            }
            // The file did not divide as its name suggested, so it is one slice behind its first block.
            (BlockId::Alone(number), part @ 1..) => {
                let file = self.file_of(number);
                let bytes = self.listing.files[file].size();
                let strand = Strand { file: file as u32, runs: None, bytes, slices: 1 };
                BlockId::Slice { strand, order: None, slice: 0, part: part - 1 }
            }
            (block, _) => block,
        }
    }
}

impl Iterator for Pass<'_> {
    type Item = Visit;

    fn next(&mut self) -> Option<Visit> {
        let mut visit = self.walk.next()?;
        if let (&BlockId::Alone(number), Some(order)) = (&visit.block, &self.documents)
            && self.source.layouts.stored_tokens(self.source.file_of(number)).is_some()
        {
            visit.block = BlockId::Shuffled(number, order.clone());
        }
        Some(visit)
    }
}

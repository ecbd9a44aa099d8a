//! One pass over a source: its blocks in order, in either version of the stream.

use super::Source;
use super::division::Division;
use crate::order::{BlockId, NumberedBlock, Permutation, Purpose, Shuffle, Strand, lanes, v1};

pub struct SourcePass<'a> {
    source: &'a Source,
    walk: Box<dyn Iterator<Item = NumberedBlock> + 'a>,
    /// The order of all Megatron documents, under a shuffle.
    documents: Option<Permutation>,
    /// What each further part of a block adds to the block's number. Every pass over a source has the same.
    pub part_stride: u64,
}

impl Source {
    /// A pass from the block with this number on, or `None` if there is no such block.
    pub fn pass(&self, shuffle: Option<Shuffle>, block_number: u64) -> Option<SourcePass<'_>> {
        let (part_stride, walk): (_, Box<dyn Iterator<Item = NumberedBlock>>) = match &self.division
        {
            Division::Runs { runs, width } => {
                let shape = v1::BlocksAndRuns {
                    blocks: self.first_blocks[self.file_count()],
                    runs,
                    width: *width,
                };
                let seeds = shuffle.map(|shuffle| move |purpose| shuffle.rng(purpose));
                (
                    0,
                    Box::new(v1::GroupWalk::new(
                        shape,
                        seeds.as_ref().map(|it| it as _),
                        block_number,
                    )?),
                )
            }
            Division::Strands(strands) => {
                let walk =
                    lanes::LaneWalk::new(strands, &self.first_blocks, shuffle, block_number)?;
                (walk.block_numbers, Box::new(walk))
            }
        };
        let documents = self.first_documents[self.file_count()];
        let documents =
            shuffle.map(|it| Permutation::new(documents, it.rng(Purpose::StoredDocuments)));
        Some(SourcePass { source: self, walk, documents, part_stride })
    }

    /// The block to read, which for a further part is not the one that the pass gave.
    pub fn block_of(&self, visit: &NumberedBlock) -> BlockId {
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

impl Iterator for SourcePass<'_> {
    type Item = NumberedBlock;

    fn next(&mut self) -> Option<NumberedBlock> {
        let mut visit = self.walk.next()?;
        if let (&BlockId::Alone(number), Some(order)) = (&visit.block, &self.documents)
            && self.source.layouts.stored_tokens(self.source.file_of(number)).is_some()
        {
            visit.block = BlockId::Shuffled(number, order.clone());
        }
        Some(visit)
    }
}

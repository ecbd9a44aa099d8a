//! The order of a pass in stream version 2; docs/internals/stream.md specifies it.
//!
//! Every lane's length is known from the listing, and all lanes start and end together. So a lane and
//! an index in it say where all the others are, and one number names a block.

use std::ops::Range;

use super::pass::{BlockId, NumberedBlock, Shuffle};
use super::strands::Strands;
use crate::frozen::{GOLDEN_GAMMA, LAG_STEPS, ROUNDING_DIVISOR, SHUFFLED_STRAND_BYTES};
use crate::order::{Permutation, Purpose, Rng};

pub struct LaneWalk<'a> {
    strands: &'a Strands,
    lanes: Vec<Lane>,
    /// The order of the blocks that can be read alone, under a shuffle.
    blocks: Option<Permutation>,
    /// Added to a strand's number, it seeds the order of the strand's row groups.
    runs_seed: Option<u64>,
    /// The part of its slice with which the walk starts.
    first_part: u64,
    /// The first parts of all blocks have numbers below this.
    pub block_numbers: u64,
}

struct Lane {
    /// The lane's items, each with the index in the lane at which it ends.
    items: Vec<(u64, LaneItem)>,
    /// The lane starts this far into its items, and comes round to those before.
    rotation: u64,
    /// How far the lane's turns are set back. `LAG_STEPS` would be a whole turn.
    lag: u64,
    next: u64,
}

enum LaneItem {
    Blocks(Range<u64>),
    Strand(usize),
}

impl<'a> LaneWalk<'a> {
    /// The walk from `block_number` on, if the pass has that. `first_blocks` has, for each file and
    /// then for the end, the number of blocks before it that can be read alone.
    pub fn new(
        strands: &'a Strands,
        first_blocks: &[u64],
        shuffle: Option<Shuffle>,
        block_number: u64,
    ) -> Option<Self> {
        let blocks = first_blocks[first_blocks.len() - 1];
        let mut lanes = match shuffle {
            Some(shuffle) => shuffled_lanes(strands, blocks, shuffle),
            None => vec![Lane::new(strands, in_file_order(strands, first_blocks))],
        };
        let count = lanes.len() as u64;
        let block_numbers = count * lanes.iter().map(Lane::len).max()?.max(1);
        let (first_part, index, number) = (
            block_number / block_numbers,
            block_number % block_numbers / count,
            (block_number % count) as usize,
        );
        if index >= lanes[number].len() && block_number > 0 {
            return None;
        }
        let (time, pace) = (lanes[number].time(index), u128::from(lanes[number].len().max(1)));
        for (at, lane) in lanes.iter_mut().enumerate() {
            // Finds each lane's first turn after `time`. The earlier lane wins a tie.
            let due = time * u128::from(lane.len()) + u128::from(at < number);
            let steps = due.div_ceil(pace).saturating_sub(lane.lag.into());
            lane.next = steps.div_ceil(LAG_STEPS.into()) as u64;
        }
        Some(Self {
            blocks: shuffle.map(|it| it.of_blocks(blocks)),
            runs_seed: shuffle.map(|it| it.of_shards().rng(Purpose::RowGroups).next()),
            strands,
            lanes,
            first_part,
            block_numbers,
        })
    }
}

/// The first lane has the blocks that can be read alone, and no lag, so that block number 0 is the start.
fn shuffled_lanes(strands: &Strands, blocks: u64, shuffle: Shuffle) -> Vec<Lane> {
    let mut rng = shuffle.of_shards().rng(Purpose::Lanes);
    let lane = |range: &Range<usize>, rng: &mut Rng| {
        let mut order = Vec::from_iter(range.clone());
        rng.shuffle(&mut order);
        let lane = Lane::new(strands, order.into_iter().map(LaneItem::Strand));
        Lane {
            lag: rng.below(LAG_STEPS),
            rotation: lane.rotation_in(shuffle.short_epoch()),
            ..lane
        }
    };
    let of_shards = strands.lanes.iter().map(|range| lane(range, &mut rng));
    std::iter::once(Lane::new(strands, [LaneItem::Blocks(0..blocks)])).chain(of_shards).collect()
}

fn in_file_order(strands: &Strands, first_blocks: &[u64]) -> Vec<LaneItem> {
    let (mut items, mut done) = (Vec::new(), 0);
    for (at, strand) in strands.all.iter().enumerate() {
        let before = first_blocks[strand.file as usize];
        items.extend([
            LaneItem::Blocks(std::mem::replace(&mut done, before)..before),
            LaneItem::Strand(at),
        ]);
    }
    items.push(LaneItem::Blocks(done..first_blocks[first_blocks.len() - 1]));
    items
}

impl Lane {
    fn new(strands: &Strands, items: impl IntoIterator<Item = LaneItem>) -> Self {
        let mut end = 0;
        let with_end = |item| {
            end += match &item {
                LaneItem::Blocks(blocks) => blocks.end - blocks.start,
                LaneItem::Strand(at) => strands.all[*at].slices,
            };
            (end, item)
        };
        Self { items: items.into_iter().map(with_end).collect(), rotation: 0, lag: 0, next: 0 }
    }

    fn len(&self) -> u64 {
        self.items.last().map_or(0, |(end, _)| *end)
    }

    /// When the turn `index` comes, times the lane's length and `LAG_STEPS`.
    fn time(&self, index: u64) -> u128 {
        u128::from(index) * u128::from(LAG_STEPS) + u128::from(self.lag)
    }

    /// The item that holds an index, and the index within that.
    fn locate(&self, index: u64) -> (&LaneItem, u64) {
        let at = self.items.partition_point(|(end, _)| *end <= index);
        let start = at.checked_sub(1).map_or(0, |before| self.items[before].0);
        (&self.items[at].1, index - start)
    }

    /// Multiples of the golden ratio spread evenly however many are taken, so short epochs of any
    /// length overlap little. The index is rounded down to a nearby strand's start, so that
    /// no skipped data is decoded.
    fn rotation_in(&self, epoch: u64) -> u64 {
        let index =
            ((u128::from(epoch.wrapping_mul(GOLDEN_GAMMA)) * u128::from(self.len())) >> 64) as u64;
        let within = self.locate(index).1;
        let is_near =
            u128::from(within) * u128::from(epoch) < (self.len() / ROUNDING_DIVISOR).into();
        if is_near { index - within } else { index }
    }
}

impl Iterator for LaneWalk<'_> {
    type Item = NumberedBlock;

    fn next(&mut self) -> Option<NumberedBlock> {
        let scaled = |a: &Lane, b: &Lane| a.time(a.next) * u128::from(b.len());
        let count = self.lanes.len() as u64;
        let going = self.lanes.iter_mut().enumerate().filter(|(_, lane)| lane.next < lane.len());
        let (number, lane) = going.min_by(|(_, a), (_, b)| scaled(a, b).cmp(&scaled(b, a)))?;
        let index = lane.next;
        lane.next += 1;
        let block = match lane.locate((index + lane.rotation) % lane.len()) {
            (LaneItem::Blocks(blocks), within) => {
                let number = blocks.start + within;
                BlockId::Alone(self.blocks.as_ref().map_or(number, |order| order.get(number)))
            }
            (&LaneItem::Strand(at), slice) => {
                let strand = self.strands.all[at].clone();
                let seed = self.runs_seed.filter(|_| strand.bytes >= SHUFFLED_STRAND_BYTES);
                let order = seed.map(|seed| seed.wrapping_add(at as u64));
                BlockId::Slice { strand, order, slice, part: 0 }
            }
        };
        let (block_number, part) =
            (index * count + number as u64, std::mem::take(&mut self.first_part));
        Some(NumberedBlock { block_number, lane: number, block, part })
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use proptest::prelude::*;

    use super::*;
    use crate::order::strands::Shard;

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn every_slice_comes_once_and_any_block_number_resumes(
            files in prop::collection::vec((0..3u64, 1..900u64, prop::collection::vec(0..9u64, 0..5)), 0..9),
            width in 1..6u64,
            shuffle in any::<Option<(u64, bool)>>(),
            epoch in 0..9u64,
        ) {
            let (mut first_blocks, mut shards) = (vec![0], Vec::new());
            for (blocks, bytes, runs) in files {
                shards.push(Shard { file: first_blocks.len() as u32, bytes, runs });
                first_blocks.extend([first_blocks[first_blocks.len() - 1] + blocks; 2]);
            }
            let strands = Strands::of(&shards, width);
            let shuffle = shuffle.map(|(seed, has_short_epochs)| Shuffle { seed, epoch, source: 0, pass: 0, has_short_epochs });
            let from = |block_number| {
                let walk = LaneWalk::new(&strands, &first_blocks, shuffle, block_number).unwrap();
                walk.map(|visit| (visit.block_number, visit.block)).collect::<Vec<_>>()
            };
            let all = from(0);
            let slices = strands.all.iter().map(|strand| strand.slices).sum::<u64>();
            let expected = (first_blocks[first_blocks.len() - 1] + slices) as usize;
            let distinct: HashSet<_> = all.iter().map(|(_, block)| block).collect();
            prop_assert_eq!((all.len(), distinct.len()), (expected, expected));
            prop_assert!(strands.lanes.len() as u64 <= width);
            for (at, (block_number, _)) in all.iter().enumerate() {
                prop_assert_eq!(&from(*block_number), &all[at..]);
            }
        }
    }
}

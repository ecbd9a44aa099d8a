//! The order of a pass in stream version 1; docs/internals/stream.md specifies it.
//!
//! A pass is a sequence of groups, and a group is some lanes that advance together: a stretch of
//! the blocks that can be read alone, and whole runs. Each lane keeps a pace in proportion to its
//! size, so a lane and an index in it say where all the others are, and one number names a block.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::order::pass::{BlockId, NumberedBlock};
use crate::order::{Permutation, Purpose, Rng, portion};

/// A file or a row group that must be read from its start.
pub struct Run {
    pub file: u32,
    pub row_group: u32,
    /// The blocks that can be read alone, in the files before it.
    pub blocks_before: u64,
    /// The run's blocks as guessed from its size. This sets its pace among other runs.
    pub estimated_blocks: u64,
    /// The run's number of blocks, or `u64::MAX` until the last has been decoded.
    pub blocks: AtomicU64,
}

impl Run {
    /// A stale value wastes work but cannot change the stream, as blocks past the end are empty.
    pub fn known_end(&self) -> u64 {
        self.blocks.load(Ordering::Relaxed)
    }
}

/// What a pass goes over.
#[derive(Clone, Copy)]
pub struct BlocksAndRuns<'a> {
    /// The number of blocks that can be read alone.
    pub blocks: u64,
    pub runs: &'a [Run],
    /// The most runs in a group.
    pub width: u64,
}

pub struct GroupWalk<'a> {
    shape: BlocksAndRuns<'a>,
    /// The orders of the blocks and of the runs. Without them, each lane is a group, in file order.
    shuffle: Option<[Permutation; 2]>,
    groups: u64,
    lanes_a_group: u64,
    group: u64,
    lanes: Vec<PacedLane>,
}

struct PacedLane {
    /// The lane's number among the lanes of all groups.
    number: u64,
    content: LaneContent,
    next: u64,
    pace: u64,
}

enum LaneContent {
    Blocks(Range<u64>),
    Run(u32),
}

impl<'a> GroupWalk<'a> {
    /// The walk from `block_number` on, if a pass can have that. `seeds` gives a shuffle's generators.
    pub fn new(
        shape: BlocksAndRuns<'a>,
        seeds: Option<&dyn Fn(Purpose) -> Rng>,
        block_number: u64,
    ) -> Option<Self> {
        let runs = shape.runs.len() as u64;
        let shuffle = seeds.map(|rng| {
            [(shape.blocks, Purpose::Blocks), (runs, Purpose::Runs)]
                .map(|(len, purpose)| Permutation::new(len, rng(purpose)))
        });
        let (groups, lanes_a_group) = match shuffle {
            Some(_) => (runs.div_ceil(shape.width).max(1), 1 + runs.min(shape.width)),
            None => (2 * runs + 1, 1),
        };
        let mut walk = Self { shape, shuffle, groups, lanes_a_group, group: 0, lanes: Vec::new() };
        let (index, number) = (block_number / walk.lane_count(), block_number % walk.lane_count());
        walk.enter(number / lanes_a_group);

        let own = walk.lanes.iter().find(|lane| lane.number == number)?;
        if matches!(own.content, LaneContent::Blocks(_)) && index > own.end(shape) {
            return None;
        }
        let own_pace = u128::from(own.pace);
        for lane in &mut walk.lanes {
            let due = u128::from(index) * u128::from(lane.pace);
            let next =
                if lane.number < number { due / own_pace + 1 } else { due.div_ceil(own_pace) };
            lane.next = u64::try_from(next)
                .ok()
                .filter(|&next| next < u64::MAX / groups / lanes_a_group / 2)?;
        }
        Some(walk)
    }

    fn lane_count(&self) -> u64 {
        self.groups * self.lanes_a_group
    }

    fn enter(&mut self, group: u64) {
        let BlocksAndRuns { blocks, runs, .. } = self.shape;
        let contents: Vec<_> = match &self.shuffle {
            Some([_, order]) => {
                let edge = |len, group| portion(len, group, self.groups);
                let share = |len| edge(len, group)..edge(len, group + 1);
                let runs =
                    share(runs.len() as u64).map(|at| LaneContent::Run(order.get(at) as u32));
                std::iter::once(LaneContent::Blocks(share(blocks))).chain(runs).collect()
            }
            None if group % 2 == 1 => vec![LaneContent::Run((group / 2) as u32)],
            None => {
                let next_run = (group / 2) as usize;
                let start = next_run.checked_sub(1).map_or(0, |run| runs[run].blocks_before);
                vec![LaneContent::Blocks(
                    start..runs.get(next_run).map_or(blocks, |run| run.blocks_before),
                )]
            }
        };
        let lane = |(number, content)| {
            let size = match &content {
                LaneContent::Blocks(blocks) => blocks.end - blocks.start,
                LaneContent::Run(run) => runs[*run as usize].estimated_blocks,
            };
            PacedLane { number, content, next: 0, pace: size.max(1) }
        };
        self.lanes = (group * self.lanes_a_group..).zip(contents).map(lane).collect();
        self.group = group;
    }
}

impl PacedLane {
    fn end(&self, shape: BlocksAndRuns) -> u64 {
        match &self.content {
            LaneContent::Blocks(blocks) => blocks.end - blocks.start,
            LaneContent::Run(run) => shape.runs[*run as usize].known_end(),
        }
    }
}

/// Until a run's end is known, blocks past it come too, and are empty.
impl Iterator for GroupWalk<'_> {
    type Item = NumberedBlock;

    fn next(&mut self) -> Option<Self::Item> {
        loop {
            let (shape, lane_count) = (self.shape, self.lane_count());
            self.lanes.retain(|lane| lane.next < lane.end(shape));
            let scaled = |a: &PacedLane, b: &PacedLane| u128::from(a.next) * u128::from(b.pace);
            if let Some(lane) = self.lanes.iter_mut().min_by(|a, b| scaled(a, b).cmp(&scaled(b, a)))
            {
                let index = lane.next;
                lane.next += 1;
                let block = match (&lane.content, &self.shuffle) {
                    (&LaneContent::Run(run), _) => BlockId::InRun { run, index },
                    (LaneContent::Blocks(blocks), None) => BlockId::Alone(blocks.start + index),
                    (LaneContent::Blocks(blocks), Some([order, _])) => {
                        BlockId::Alone(order.get(blocks.start + index))
                    }
                };
                let (block_number, lane) =
                    (index * lane_count + lane.number, lane.number % self.lanes_a_group);
                return Some(NumberedBlock { block_number, lane: lane as usize, block, part: 0 });
            }
            if self.group + 1 == self.groups {
                return None;
            }
            self.enter(self.group + 1);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use proptest::prelude::*;

    use super::*;
    use crate::order::Rng;

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn every_block_comes_once_and_any_block_number_resumes(
            sizes in prop::collection::vec((0..3u64, 1..9u64, 1..9u64), 0..12),
            last_blocks in 0..20u64,
            width in 1..5u64,
            seed: Option<u64>,
        ) {
            let mut blocks = 0;
            let run = |&(before, estimated_blocks, real): &(u64, u64, u64)| {
                blocks += before;
                Run { file: 0, row_group: 0, blocks_before: blocks, estimated_blocks, blocks: real.into() }
            };
            let runs: Vec<_> = sizes.iter().map(run).collect();
            let shape = BlocksAndRuns { blocks: blocks + last_blocks, runs: &runs, width };
            let rng = |purpose| Rng::new(seed.unwrap(), purpose, &[]);
            let from = |block_number| GroupWalk::new(shape, seed.map(|_| &rng as _), block_number).unwrap().map(|it| (it.block_number, it.block));

            let all: Vec<_> = from(0).collect();
            let distinct: HashSet<_> = all.iter().map(|(_, block)| block).collect();
            let expected = shape.blocks + sizes.iter().map(|size| size.2).sum::<u64>();
            prop_assert_eq!((all.len() as u64, distinct.len() as u64), (expected, expected));
            for (at, (block_number, _)) in all.iter().enumerate() {
                prop_assert_eq!(&from(*block_number).collect::<Vec<_>>(), &all[at..]);
                prop_assert!(!runs.is_empty() || *block_number == at as u64);
            }
        }
    }
}

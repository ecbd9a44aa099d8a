//! How stream version 2 divides a source's shards, from their sizes; docs/internals/stream.md
//! specifies it.
//!
//! A strand is a shard, or some row groups of a large one, and is decoded from front to back in
//! slices of about equally many stored bytes. A lane is a stretch of the sorted list of strands. All
//! lanes are read side by side, so each moment of a pass has some of every part of the list.

use std::ops::Range;

use crate::frozen::{LEAST_SLICE_BYTES, MOST_SLICE_BYTES, SLICES_A_LANE};
use crate::order::portion;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Strand {
    pub file: u32,
    /// `None` is all of the file's runs.
    pub runs: Option<Range<u32>>,
    pub bytes: u64,
    pub slices: u64,
}

impl Strand {
    /// The stored bytes that a part of a slice stands for. The first has them all.
    pub fn bytes_of(&self, slice: u64, part: u64) -> u64 {
        let before = |slice| portion(self.bytes, slice, self.slices);
        if part == 0 { before(slice + 1) - before(slice) } else { 0 }
    }
}

/// A file that is not read in blocks.
pub struct Shard {
    pub file: u32,
    pub bytes: u64,
    /// The sizes of its runs, if it is to be divided among lanes.
    pub runs: Vec<u64>,
}

pub struct Strands {
    /// The strands, in file order.
    pub all: Vec<Strand>,
    /// Each lane's range of `all`.
    pub lanes: Vec<Range<usize>>,
}

/// The number of lanes that a file of `bytes` would fill, to the nearest.
pub fn lanes_filled(bytes: u64, all_bytes: u64, width: u64) -> u64 {
    portion(bytes, 2 * width, all_bytes.max(1)).div_ceil(2)
}

impl Strands {
    /// Cuts the shards into strands, for at most `width` lanes.
    pub fn of(shards: &[Shard], width: u64) -> Self {
        let all_bytes: u64 = shards.iter().map(|shard| shard.bytes).sum();
        let slice_bytes =
            (all_bytes / width / SLICES_A_LANE).clamp(LEAST_SLICE_BYTES, MOST_SLICE_BYTES);
        let mut all = Vec::with_capacity(shards.len());
        for shard @ &Shard { file, .. } in shards {
            let mut add = |runs, bytes: u64| {
                all.push(Strand { file, runs, bytes, slices: bytes.div_ceil(slice_bytes).max(1) });
            };
            let pieces = stretches(&shard.runs, lanes_filled(shard.bytes, all_bytes, width));
            if pieces.len() < 2 {
                add(None, shard.bytes);
                continue;
            }
            let size =
                |runs: &[u64]| runs.iter().map(|&bytes| u128::from(bytes.max(1))).sum::<u128>();
            let whole = size(&shard.runs);
            for runs in pieces {
                let bytes = u128::from(shard.bytes) * size(&shard.runs[runs.clone()]) / whole;
                add(Some(runs.start as u32..runs.end as u32), bytes as u64);
            }
        }
        let lanes = stretches(&Vec::from_iter(all.iter().map(|strand| strand.slices)), width);
        Self { all, lanes }
    }
}

/// Cuts a list into at most `count` stretches of about equal size. An item goes to the one that
/// holds its middle.
fn stretches(sizes: &[u64], count: u64) -> Vec<Range<usize>> {
    let sizes = || sizes.iter().map(|&size| u128::from(size.max(1)));
    let (whole, mut before) = (sizes().sum::<u128>(), 0);
    let (mut stretches, mut last) = (Vec::<Range<usize>>::new(), None);
    for (at, size) in sizes().enumerate() {
        let number = Some((2 * before + size) * u128::from(count) / (2 * whole));
        match stretches.last_mut().filter(|_| number == last) {
            Some(stretch) => stretch.end += 1,
            None => stretches.push(at..at + 1),
        }
        (before, last) = (before + size, number);
    }
    stretches
}

//! How a source's files divide into blocks that can be read alone, and into runs or strands.

use super::opening::Layouts;
use crate::catalog::Listing;
use crate::error::Result;
use crate::format::{self, Guess, Layout};
use crate::frozen::{BLOCK_BYTES, DOCUMENTS_A_BLOCK};
use crate::job::Job;
use crate::order::v1::Run;
use crate::order::{Shard, Strands, lanes_filled};

/// What is not read in blocks that stand alone.
pub enum Division {
    /// In stream version 1, with the most that are read at a time.
    Runs {
        runs: Vec<Run>,
        width: u64,
    },
    Strands(Strands),
}

/// Opens the files that the job's version needs at its start. Also returns, for each file and then
/// for the end, the number of blocks before it that can be read alone.
pub fn divide(
    listing: &Listing,
    layouts: &mut Layouts,
    job: &Job,
    width: u64,
) -> Result<(Division, Vec<u64>)> {
    if !job.version().slices_shards() || job.opens_every_file {
        layouts.open(0..listing.files.len())?;
    }
    match job.version().slices_shards() {
        true => into_strands(listing, layouts, width),
        false => Ok(into_runs(layouts, width)),
    }
}

fn into_runs(layouts: &Layouts, width: u64) -> (Division, Vec<u64>) {
    let (mut first_blocks, mut runs) = (vec![0], Vec::new());
    for (at, layout) in layouts.opened.iter().filter_map(|&at| layouts.known(at)).enumerate() {
        runs.extend((0..).zip(layout.runs()).map(|(row_group, bytes)| Run {
            file: at as u32,
            row_group,
            blocks_before: first_blocks[at],
            estimated_blocks: bytes.div_ceil(BLOCK_BYTES),
            blocks: u64::MAX.into(),
        }));
        first_blocks.push(first_blocks[at] + blocks_of(layout));
    }
    (Division::Runs { runs, width }, first_blocks)
}

fn into_strands(
    listing: &Listing,
    layouts: &mut Layouts,
    width: u64,
) -> Result<(Division, Vec<u64>)> {
    let guesses: Vec<_> = listing.files.iter().map(|file| format::guess(file)).collect();
    layouts.open_sample(&guesses)?;
    let (mut first_blocks, mut shards) = (vec![0], Vec::new());
    for (at, (file, &guess)) in listing.files.iter().zip(&guesses).enumerate() {
        let blocks = match (guess, layouts.known(at)) {
            (Guess::Archive | Guess::Table, _) => None,
            (_, Some(layout)) => layout.runs().is_empty().then(|| blocks_of(layout)),
            (Guess::Blocks(blocks), None) => Some(blocks),
            (Guess::Unknown, None) => unreachable!("it was opened with the sample"),
        };
        shards.extend(blocks.is_none().then(|| Shard {
            file: at as u32,
            bytes: file.size(),
            runs: Vec::new(),
        }));
        first_blocks.push(first_blocks[at] + blocks.unwrap_or(0));
    }
    // A table that would fill several lanes is divided among them. Fewer than `width` are so large.
    let all_bytes = shards.iter().map(|shard| shard.bytes).sum();
    let is_divided = |shard: &Shard| {
        guesses[shard.file as usize] != Guess::Archive
            && lanes_filled(shard.bytes, all_bytes, width) > 1
    };
    layouts.open(shards.iter().filter(|it| is_divided(it)).map(|shard| shard.file as usize))?;
    for shard in shards.iter_mut().filter(|it| is_divided(it)) {
        shard.runs = layouts.known(shard.file as usize).map(Layout::runs).unwrap_or_default();
    }
    Ok((Division::Strands(Strands::of(&shards, width)), first_blocks))
}

fn blocks_of(layout: &Layout) -> u64 {
    match layout {
        Layout::Records(records) => records.blocks(),
        Layout::Tokens(tokens) => tokens.documents().div_ceil(DOCUMENTS_A_BLOCK),
    }
}

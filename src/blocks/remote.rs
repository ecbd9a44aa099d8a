//! How far ahead a stream reads remote data, and what it keeps of it. None of this changes a row.

use std::sync::Arc;

use super::budget::Budget;
use super::source::Source;
use crate::frozen::BLOCK_BYTES;

/// Blocks in flight for each worker at the start. More would make the first batch share the network
/// with blocks that are far off.
const FIRST_BLOCKS_PER_WORKER: u64 = 64;
/// Later, enough to keep a worker busy for the half second that the slowest block takes: a few
/// round trips open its file, and a few more find the end of a long line.
const BLOCKS_PER_WORKER: u64 = 384;
/// Twice the requests that may be under way, so more blocks would only queue.
const ENOUGH_BLOCKS: u64 = 1024;
/// The read-ahead grows to this many times what was fetched, so a short run wastes little.
const GROWTH: u64 = 4;
const MOST_FETCHERS: u64 = 512;

/// The blocks that a remote source has in flight if it is the job's only one.
pub fn blocks_ahead(source: &Source, workers: usize) -> u64 {
    let most = (BLOCKS_PER_WORKER * workers as u64).min(ENOUGH_BLOCKS);
    (GROWTH * source.listing.storage.traffic().bytes / BLOCK_BYTES)
        .min(most)
        .max(FIRST_BLOCKS_PER_WORKER * workers as u64)
}

/// The number of threads that wait for blocks.
pub fn fetchers(workers: usize) -> usize {
    (BLOCKS_PER_WORKER * workers as u64).min(MOST_FETCHERS) as usize
}

/// Sets what remote files may hold. Stored tokens cost a request for each segment, so sources of
/// them are kept in memory, the smallest first, while they fit. Keeping a part of a large source
/// would save few requests.
pub fn share_out_memory(sources: &[Arc<Source>], budget: &Budget) {
    let mut room = budget.read_ahead() * BLOCK_BYTES;
    sources[0].listing.storage.limit_prefetching(room);
    let bytes_of = |source: &Source| source.stored_remotely().map(|file| file.size()).sum::<u64>();
    let mut by_size: Vec<_> = sources.iter().map(|source| (bytes_of(source), source)).collect();
    by_size.sort_by_key(|(bytes, _)| *bytes);
    for (bytes, source) in by_size {
        let Some(left) = room.checked_sub(bytes) else { break };
        source.stored_remotely().for_each(|file| file.keep_in_memory());
        room = left;
    }
}

//! How far ahead a stream reads remote data, and what it keeps of it. None of this changes a row.

use std::sync::Arc;

use super::budget::Budget;
use super::source::Source;
use crate::frozen::BLOCK_BYTES;
use crate::job::Job;
use crate::storage::Object;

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
const SMALL_SOURCE_BYTES: u64 = 64 << 20;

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

/// Has the cache keep sources of stored tokens, the smallest first, while they fit. They are read all
/// over, so of a source that does not fit, each range would go before it had paid for itself.
fn share_out_cache(sources: &[Arc<Source>]) {
    let sizes =
        sources.iter().map(|source| (source.stored_remotely().map(Object::size).sum(), source));
    let mut by_size: Vec<(u64, _)> = sizes.filter(|(bytes, _)| *bytes > 0).collect();
    let Some(cache) = by_size.first().and_then(|it| it.1.listing.storage.cache()) else { return };
    let mut room = cache.room();
    by_size.sort_by_key(|(bytes, _)| *bytes);
    for (bytes, source) in by_size {
        let Some(left) = room.checked_sub(bytes) else { break };
        source.stored_remotely().for_each(Object::keep_in_cache);
        room = left;
    }
}

/// Sets what remote files may hold. Two kinds of sources are kept in memory, the smallest first, while
/// they fit: those of stored tokens, which cost a request for each segment, and small ones, which may
/// be passed many times in one window. Keeping a part of a large source would save few requests.
pub fn share_out_memory(job: &Job, sources: &[Arc<Source>], budget: &Budget) {
    share_out_cache(sources);
    let mut room = budget.read_ahead() * BLOCK_BYTES;
    sources[0].listing.storage.limit_prefetching(room);
    // An only source that fills a window is passed no faster than a large one is read.
    let small_bytes = match sources.len() {
        1 => SMALL_SOURCE_BYTES.min(job.shuffle_tokens),
        _ => SMALL_SOURCE_BYTES,
    };
    let is_small =
        |source: &Source| source.is_remote() && source.bytes_to_tokenize() <= small_bytes;
    let bytes_of = |source: &Source| {
        let stored: u64 = source.stored_remotely().map(|file| file.size()).sum();
        stored + if is_small(source) { source.bytes_to_tokenize() } else { 0 }
    };
    let mut by_size: Vec<_> = sources.iter().map(|source| (bytes_of(source), source)).collect();
    by_size.sort_by_key(|(bytes, _)| *bytes);
    for (bytes, source) in by_size {
        let Some(left) = room.checked_sub(bytes) else { break };
        source.stored_remotely().for_each(|file| file.keep_in_memory());
        if is_small(source) {
            let raw = source.listing.files.iter().filter(|file| file.index.is_none());
            raw.for_each(|file| file.keep_fetched());
        }
        room = left;
    }
}

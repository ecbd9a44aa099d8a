//! The two attention masks, on the CPU. A query sees keys of its own segment within the sliding
//! window: up to itself, or in a masked batch to both sides.

use std::ops::Range;

use bytemuck::Pod;

use super::CompactBatch;
use super::layout::BLOCK_TOKENS;

const BLOCK: usize = BLOCK_TOKENS as usize;

/// Writes `seen` where a query attends to a key, and `hidden` elsewhere.
#[inline(always)]
pub fn dense<T: Pod>(batch: &CompactBatch, window: usize, [seen, hidden]: [T; 2], out: &mut [T]) {
    let queries = batch.segments.iter().flat_map(|it| it.tokens.clone().map(|at| (&it.tokens, at)));
    for ((segment, query), line) in queries.zip(out.chunks_exact_mut(batch.width)) {
        let column = query % batch.width;
        let start = column + 1 - window.min(query - segment.start + 1);
        let end = column + if batch.is_masked { window.min(segment.end - query) } else { 1 };
        line[..start].fill(hidden);
        line[start..end].fill(seen);
        line[end..].fill(hidden);
    }
}

/// Writes one of FlexAttention's tables, by its number in `BLOCK_TABLES`.
///
/// A line of indices lists the blocks of its kind, then the others, both ascending, as torch does.
pub fn block_table(batch: &CompactBatch, window: usize, table: usize, out: &mut [i32]) {
    let [is_indices, is_full, is_backward] = [1, 2, 4].map(|bit| table & bit != 0);
    let blocks = batch.width.div_ceil(BLOCK);
    for (line, out) in out.chunks_exact_mut(if is_indices { blocks } else { 1 }).enumerate() {
        let row = line / blocks * batch.width;
        let (met, full) = reach(batch, window, row, line % blocks, is_backward);
        let (before, after) = (met.start..full.start, full.end..met.end);
        let runs = match is_full {
            true => [full.clone(), 0..0, 0..full.start, full.end..blocks, 0..0],
            false => [before, after, 0..met.start, full, met.end..blocks],
        };
        if is_indices {
            out.iter_mut().zip(runs.into_iter().flatten()).for_each(|(out, at)| *out = at as i32);
        } else {
            out[0] = (runs[0].len() + runs[1].len()) as i32;
        }
    }
}

/// Returns the blocks of keys that a block of queries attends to, and among them those that it
/// attends to in full. If `is_backward`, keys and queries change roles. Both results are ranges,
/// because a later token never reaches further back than an earlier one.
fn reach(
    batch: &CompactBatch,
    window: usize,
    row: usize,
    block: usize,
    is_backward: bool,
) -> (Range<usize>, Range<usize>) {
    let segment_of = |column: usize| {
        let index = batch.segments.partition_point(|segment| segment.tokens.end <= row + column);
        let tokens = &batch.segments[index].tokens;
        tokens.start - row..tokens.end - row
    };
    let (first, last) = (block * BLOCK, ((block + 1) * BLOCK).min(batch.width) - 1);
    // The tokens that one token meets, as a query or as a key.
    let (looks_back, looks_ahead) =
        (batch.is_masked || !is_backward, batch.is_masked || is_backward);
    let begin = |at: usize| match looks_back {
        true => segment_of(at).start.max((at + 1).saturating_sub(window)),
        false => at,
    };
    let end = |at: usize| if looks_ahead { segment_of(at).end.min(at + window) } else { at + 1 };
    // A block that the row's end cuts short is never full.
    let full = begin(last).div_ceil(BLOCK)..end(first) / BLOCK;
    let has_full = last + 1 - first == BLOCK && !full.is_empty();
    (begin(first) / BLOCK..end(last).div_ceil(BLOCK), if has_full { full } else { block..block })
}

//! A preference pair is one document to packing, and two segments to a reader.

use super::weights::trained_runs;
use crate::blocks::Block;
use crate::pack::Segment;

/// The segments that a reader gets of one that was packed, which may be of a block's `pair`.
pub fn delivered(
    pair: Option<(&Block, usize)>,
    packed: Segment,
) -> impl Iterator<Item = Segment> + use<> {
    let sides = pair.map(|(block, index)| sides(block, index, packed));
    std::iter::once(sides.map_or(packed, |it| it[0])).chain(sides.map(|it| it[1]))
}

/// The targets among the tokens that are `kept` of a pair.
pub fn count_pair_targets(block: &Block, index: usize, kept: u32) -> u64 {
    let sides = sides(block, index, Segment::new(0, 0, kept));
    let runs = sides.iter().flat_map(|side| trained_runs(block, index, side, None));
    runs.map(|run| run.len() as u64).sum()
}

/// If the pair is truncated, its longer side loses its end first.
fn sides(block: &Block, index: usize, packed: Segment) -> [Segment; 2] {
    let cut = block.untrained(index, 0).last().expect("each side has a prompt").start;
    let rejected = block.document_len(index) - cut;
    let chosen = cut.min((packed.len / 2).max(packed.len.saturating_sub(rejected)));
    [(0, chosen), (cut, packed.len - chosen)].map(|(start, len)| Segment { start, len, ..packed })
}

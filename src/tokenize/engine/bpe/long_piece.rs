//! Merges one piece of any length, in time that grows little faster than the length.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap, VecDeque};

use super::pairs::{NO_RANK, NO_TOKEN, TokenPair};
use super::tables::MergeTables;

/// A merge's rank, and the position of its left token.
type Merge = (u32, u32);

/// Gives the lowest merge first.
///
/// The merges of one rank are mostly found from left to right, above all in a long run of one
/// character. Those need no sorting, which in one large heap would take most of the time.
#[derive(Default)]
struct MergeQueue {
    /// For each rank, the positions that came in ascending order. No list is empty.
    in_order: BTreeMap<u32, VecDeque<u32>>,
    others: BinaryHeap<Reverse<Merge>>,
}

/// `tokens` starts with a token for each byte. One that is merged into the token before it becomes
/// `NO_TOKEN`.
pub fn merge_alone(tables: &MergeTables, tokens: &mut [u32]) {
    let (ranks, len) = (tables.pairs.ranks(), tokens.len() as u32);
    let mut nexts: Vec<u32> = (1..=len).collect();
    let mut befores: Vec<u32> = (0..=len).map(|at| at.wrapping_sub(1)).collect();
    let merge_at = |tokens: &[u32], nexts: &[u32], at: u32| {
        let left = *tokens.get(at as usize).filter(|&&left| left != NO_TOKEN)?;
        let rank = ranks.of(TokenPair::of(left, *tokens.get(nexts[at as usize] as usize)?));
        (rank != NO_RANK).then_some((rank, at))
    };
    let mut queue = MergeQueue::default();
    (0..len).filter_map(|at| merge_at(tokens, &nexts, at)).for_each(|merge| queue.push(merge));
    while let Some((rank, at)) = queue.pop() {
        // An earlier merge may have taken one of the pair.
        if merge_at(tokens, &nexts, at) != Some((rank, at)) {
            continue;
        }
        let gone = nexts[at as usize] as usize;
        (tokens[at as usize], tokens[gone]) = (tables.products[rank as usize], NO_TOKEN);
        (nexts[at as usize], befores[nexts[gone] as usize]) = (nexts[gone], at);
        for at in [befores[at as usize], at] {
            if let Some(merge) = merge_at(tokens, &nexts, at) {
                queue.push(merge);
            }
        }
    }
}

impl MergeQueue {
    fn push(&mut self, (rank, at): Merge) {
        let positions = self.in_order.entry(rank).or_default();
        match positions.back() {
            Some(&last) if last > at => self.others.push(Reverse((rank, at))),
            _ => positions.push_back(at),
        }
    }

    fn pop(&mut self) -> Option<Merge> {
        let other = self.others.peek().map(|&Reverse(merge)| merge);
        if let Some(mut lowest) = self.in_order.first_entry()
            && let merge = (*lowest.key(), lowest.get()[0])
            && other.is_none_or(|other| merge < other)
        {
            lowest.get_mut().pop_front();
            if lowest.get().is_empty() {
                lowest.remove();
            }
            return Some(merge);
        }
        self.others.pop().and(other)
    }
}

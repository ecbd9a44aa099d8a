//! A step's rows to ranks and micro-batches.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::ops::Range;

use super::Segment;

/// The work of attention on a row, up to a constant: each segment attends only to itself.
pub fn attention_cost(row: &[Segment]) -> u64 {
    row.iter().map(|segment| u64::from(segment.len).pow(2)).sum()
}

/// The shape of a step: `world_size * micro_steps * micro_batch_size` rows.
#[derive(Clone, Copy, Debug)]
pub struct Deal {
    pub world_size: usize,
    pub micro_steps: usize,
    pub micro_batch_size: usize,
}

impl Deal {
    /// One rank's rows, batch after batch: batches go round the ranks in stream order.
    pub fn in_order(&self, rank: usize) -> Vec<usize> {
        let batch = |micro_step| {
            let first = (micro_step * self.world_size + rank) * self.micro_batch_size;
            first..first + self.micro_batch_size
        };
        (0..self.micro_steps).flat_map(batch).collect()
    }

    /// One rank's rows, batch after batch, with cost evened over ranks and then over its batches.
    /// Rows past the end of `costs` are filler, which costs nothing and comes last in its batch.
    pub fn balanced(&self, rank: usize, costs: &[u64]) -> Vec<usize> {
        self.balanced_for(rank..rank + 1, costs).swap_remove(0)
    }

    /// What [`Self::balanced`] gives each of some ranks.
    pub fn balanced_for(&self, ranks: Range<usize>, costs: &[u64]) -> Vec<Vec<usize>> {
        let cost = |row: usize| costs.get(row).copied().unwrap_or(0);
        let rank_rows = self.micro_steps * self.micro_batch_size;
        let mut costliest_first: Vec<usize> = (0..self.world_size * rank_rows).collect();
        costliest_first.sort_by_key(|&row| Reverse(cost(row)));

        let in_batches = |rows: &Vec<usize>| {
            let mut batches = share_out(rows, self.micro_steps, cost);
            batches.iter_mut().for_each(|batch| batch.sort_unstable());
            batches.concat()
        };
        share_out(&costliest_first, self.world_size, cost)[ranks].iter().map(in_batches).collect()
    }
}

/// Shares rows out among ranks or batches. Each row in turn goes to the cheapest group that is not
/// yet full, so all get equally many.
fn share_out(rows: &[usize], groups: usize, cost: impl Fn(usize) -> u64) -> Vec<Vec<usize>> {
    let capacity = rows.len() / groups;
    let mut dealt: Vec<_> = (0..groups).map(|_| Vec::with_capacity(capacity)).collect();
    let mut cheapest: BinaryHeap<_> = (0..groups).map(|group| Reverse((0u128, group))).collect();
    for &row in rows {
        let Reverse((load, group)) = cheapest.pop().expect("the groups hold exactly the rows");
        dealt[group].push(row);
        if dealt[group].len() < capacity {
            cheapest.push(Reverse((load + u128::from(cost(row)), group)));
        }
    }
    dealt
}

//! Which items of an id file come when: pure functions of a seed, so that ranks and workers agree.

use std::collections::BinaryHeap;

use serde::Deserialize;

use crate::order::{Permutation, Purpose, Rng};

/// One pass over `count` items.
#[derive(Deserialize)]
pub struct Pass {
    seed: u64,
    epoch: u64,
    shuffle: bool,
    count: u64,
}

impl Pass {
    /// The item at each position. Positions past the end start again, to even out the ranks.
    pub fn items(&self, positions: &[i64]) -> impl Iterator<Item = u64> {
        let rng = Rng::new(self.seed, Purpose::Documents, &[self.epoch]);
        let order = self.shuffle.then(|| Permutation::new(self.count, rng));
        let wrapped = positions.iter().map(|&position| position as u64 % self.count);
        wrapped.map(move |at| order.as_ref().map_or(at, |order| order.get(at)))
    }

    /// The generator that chooses where in its line an item's window starts.
    pub fn window_rng(&self, item: u64) -> Rng {
        Rng::new(self.seed, Purpose::Crops, &[self.epoch, item])
    }
}

/// One of a series of subsets of `size` out of `count` items.
#[derive(Deserialize)]
pub struct Subset {
    seed: u64,
    number: u64,
    size: u64,
    pub count: u64,
    pub by_length: bool,
}

impl Subset {
    /// The seed of the subset's own passes.
    pub fn next_seed(&self) -> u64 {
        Rng::new(self.seed, Purpose::Rows, &[self.number, self.size]).next()
    }

    /// The subset's items. A series of subsets walks through cycle after cycle, each of which has
    /// every item once.
    ///
    /// A subset that spans two cycles must have no item twice. So the ends of a cycle that such
    /// subsets take stay as they are in one fixed order, where they cannot meet, and only the rest
    /// is shuffled anew.
    pub fn in_turn(&self) -> impl Iterator<Item = u64> {
        let (size, count) = (u128::from(self.size), u128::from(self.count));
        let fixed = Permutation::new(self.count, Rng::new(self.seed, Purpose::Blocks, &[]));
        let item_at = move |position: u128| {
            let (cycle, offset) = (position / count, (position % count) as u64);
            let head = ((cycle * count).next_multiple_of(size) - cycle * count) as u64;
            let middle = (self.count - head) / self.size * self.size;
            if !(head..head + middle).contains(&offset) {
                return fixed.get(offset);
            }
            let rng = Rng::new(self.seed, Purpose::Blocks, &[cycle as u64]);
            fixed.get(head + Permutation::new(middle, rng).get(offset - head))
        };
        let first = u128::from(self.number) * size;
        (first..first + size).map(item_at)
    }

    /// Begins to draw the subset by weight. Every item must then be offered to the race.
    pub fn race(&self) -> Race {
        let rng = Rng::new(self.seed, Purpose::Documents, &[self.number, self.size]);
        Race { rng, size: self.size as usize, leaders: BinaryHeap::new() }
    }
}

/// Weighted sampling without replacement, after Efraimidis and Spirakis: each item arrives after an
/// exponential time whose rate is its weight, and the first to arrive are taken.
pub struct Race {
    rng: Rng,
    size: usize,
    /// Each leader's arrival time and item. The time is a positive float's bits, which sort as it
    /// does.
    leaders: BinaryHeap<(u64, u64)>,
}

impl Race {
    pub fn offer(&mut self, item: u64, weight: usize) {
        const STEPS: u64 = 1 << 53;
        let uniform = (1 + self.rng.below(STEPS)) as f64 / STEPS as f64;
        self.leaders.push(((uniform.ln().abs() / weight as f64).to_bits(), item));
        if self.leaders.len() > self.size {
            self.leaders.pop();
        }
    }

    /// The winners, shuffled, because the heavy ones tend to arrive first.
    pub fn finish(mut self) -> Vec<u64> {
        let mut items: Vec<_> = self.leaders.into_sorted_vec().iter().map(|it| it.1).collect();
        self.rng.shuffle(&mut items);
        items
    }
}

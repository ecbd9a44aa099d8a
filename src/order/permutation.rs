//! A seeded permutation that is computed, not stored, so a petabyte of blocks needs no index.

use super::random::{Rng, scramble};
use crate::frozen::{MIN_HALF_BITS, ROUNDS};

/// A Feistel network over the next even power of two, walked until it lands below `len`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Permutation {
    len: u64,
    half_bits: u32,
    keys: [u64; ROUNDS],
}

impl Permutation {
    pub fn new(len: u64, mut rng: Rng) -> Self {
        let bits = u64::BITS - len.saturating_sub(1).leading_zeros();
        let half_bits = bits.div_ceil(2).max(MIN_HALF_BITS);
        Self { len, half_bits, keys: std::array::from_fn(|_| rng.next()) }
    }

    /// The element at `index`, which must be below the length.
    pub fn get(&self, index: u64) -> u64 {
        self.walk(index, |halves, mask| {
            let round = |(left, right), key| (right, left ^ (scramble(right ^ key) & mask));
            self.keys.iter().fold(halves, round)
        })
    }

    /// The index at which `element` is.
    pub fn index_of(&self, element: u64) -> u64 {
        self.walk(element, |halves, mask| {
            let round = |(left, right), key| (right ^ (scramble(left ^ key) & mask), left);
            self.keys.iter().rfold(halves, round)
        })
    }

    fn walk(&self, mut value: u64, network: impl Fn((u64, u64), u64) -> (u64, u64)) -> u64 {
        assert!(value < self.len);
        let mask = (1 << self.half_bits) - 1;
        loop {
            let (left, right) = network((value >> self.half_bits, value & mask), mask);
            value = (left << self.half_bits) | right;
            if value < self.len {
                return value;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::random::Purpose;
    use super::*;

    fn order(len: u64, seed: u64) -> Vec<u64> {
        let permutation = Permutation::new(len, Rng::new(seed, Purpose::Blocks, &[]));
        assert!((0..len).all(|index| permutation.index_of(permutation.get(index)) == index));
        (0..len).map(|index| permutation.get(index)).collect()
    }

    #[test]
    fn every_element_comes_once() {
        for len in (1..70).chain([255, 256, 257, 1023, 1025, 5000]) {
            let mut elements = order(len, len);
            elements.sort();
            assert!(elements.into_iter().eq(0..len), "length {len}");
        }
    }

    #[test]
    fn each_element_comes_first_about_equally_often() {
        let mut counts = [0; 5];
        for seed in 0..2000 {
            counts[order(5, seed)[0] as usize] += 1;
        }
        assert!(counts.iter().all(|count| (340..460).contains(count)), "{counts:?}");
    }
}

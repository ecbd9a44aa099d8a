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
        assert!(index < self.len);
        let mask = (1 << self.half_bits) - 1;
        let mut value = index;
        loop {
            let (mut left, mut right) = (value >> self.half_bits, value & mask);
            for key in self.keys {
                (left, right) = (right, left ^ (scramble(right ^ key) & mask));
            }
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

//! SplitMix64, seeded apart for each use.

pub use crate::frozen::Purpose;
use crate::frozen::{GOLDEN_GAMMA, SCRAMBLE_FACTORS, SCRAMBLE_SHIFTS};

pub struct Rng(u64);

/// The output function of SplitMix64: a bijection that spreads every bit over all the others.
pub fn scramble(mut x: u64) -> u64 {
    x = (x ^ (x >> SCRAMBLE_SHIFTS[0])).wrapping_mul(SCRAMBLE_FACTORS[0]);
    x = (x ^ (x >> SCRAMBLE_SHIFTS[1])).wrapping_mul(SCRAMBLE_FACTORS[1]);
    x ^ (x >> SCRAMBLE_SHIFTS[2])
}

impl Rng {
    /// The generator for one purpose at some coordinates, such as an epoch and a window.
    pub fn new(seed: u64, purpose: Purpose, coordinates: &[u64]) -> Self {
        let mut rng = Self(seed);
        for &part in [purpose as u64].iter().chain(coordinates) {
            rng = Self(rng.next() ^ part);
        }
        rng
    }

    pub fn next(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(GOLDEN_GAMMA);
        scramble(self.0)
    }

    /// A number below `bound`. The bias, `bound` / 2^64, is too small to be worth a retry loop.
    pub fn below(&mut self, bound: u64) -> u64 {
        ((u128::from(self.next()) * u128::from(bound)) >> 64) as u64
    }

    /// Whether something of this `chance`, from 0 to 1, happens.
    pub fn wins(&mut self, chance: f64) -> bool {
        ((self.next() >> 11) as f64) < chance * (1u64 << 53) as f64
    }

    /// Fisher-Yates, from the back.
    pub fn shuffle<T>(&mut self, items: &mut [T]) {
        for last in (1..items.len()).rev() {
            items.swap(last, self.below(last as u64 + 1) as usize);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_gives_the_published_splitmix64_sequence() {
        let mut rng = Rng(1234567);
        let first = [rng.next(), rng.next(), rng.next()];
        assert_eq!(first, [6457827717110365317, 3203168211198807973, 9817491932198370423]);
    }

    #[test]
    fn every_order_of_three_is_about_equally_likely() {
        let mut counts = std::collections::HashMap::new();
        for window in 0..6000 {
            let mut items = [0, 1, 2];
            Rng::new(0, Purpose::Documents, &[0, window]).shuffle(&mut items);
            *counts.entry(items).or_insert(0) += 1;
        }
        assert_eq!(counts.len(), 6);
        assert!(counts.values().all(|count| (880..1120).contains(count)), "{counts:?}");
    }
}

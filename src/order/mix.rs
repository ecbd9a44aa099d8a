//! The mixing schedule: the next document comes from the source furthest behind its share.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use crate::frozen::WEIGHT_SCALE;

/// Weights as parts of about 2^32, so that everything after this is exact integer arithmetic.
pub fn integer_weights(weights: &[f64]) -> Vec<u64> {
    // Dividing by the largest first keeps the sum finite.
    let largest = weights.iter().copied().fold(0.0, f64::max);
    let total: f64 = weights.iter().map(|weight| weight / largest).sum();
    let part = |weight: &f64| (weight / largest / total * WEIGHT_SCALE).round().max(1.0) as u64;
    weights.iter().map(part).collect()
}

/// Sources by tokens given over weight, lowest first, ties to the earlier source.
///
/// It is rebuilt from the token counts alone, so a position needs to hold nothing else.
pub struct Schedule {
    weights: Vec<u64>,
    queue: BinaryHeap<Reverse<(u128, usize)>>,
}

impl Schedule {
    pub fn new(weights: Vec<u64>, tokens: impl IntoIterator<Item = u64>) -> Self {
        let entry = |(source, tokens)| Reverse((progress(tokens, weights[source]), source));
        let queue = tokens.into_iter().enumerate().map(entry).collect();
        Self { weights, queue }
    }

    /// The source whose turn it is.
    pub fn due(&self) -> usize {
        self.queue.peek().expect("a job has a source").0.1
    }

    /// Records that the due source has now given `tokens` in all.
    pub fn advance(&mut self, tokens: u64) {
        let mut due = self.queue.peek_mut().expect("a job has a source");
        due.0.0 = progress(tokens, self.weights[due.0.1]);
    }
}

fn progress(tokens: u64, weight: u64) -> u128 {
    (u128::from(tokens) << 64) / u128::from(weight)
}

#[cfg(test)]
mod tests {
    use super::super::random::{Purpose, Rng};
    use super::*;

    #[test]
    fn no_source_leads_its_share_by_more_than_one_document() {
        const LONGEST: u64 = 300;
        let shares = [0.001, 0.2, 0.3, 0.499];
        let mut tokens = [0; 4];
        let mut schedule = Schedule::new(integer_weights(&shares), tokens);
        let mut rng = Rng::new(0, Purpose::Documents, &[]);
        for _ in 0..20_000 {
            let source = schedule.due();
            assert_eq!(Schedule::new(integer_weights(&shares), tokens).due(), source);
            tokens[source] += 1 + rng.below(LONGEST);
            schedule.advance(tokens[source]);
            let total = tokens.iter().sum::<u64>() as f64;
            assert!(tokens[source] as f64 <= shares[source] * total + LONGEST as f64 + 1.0);
        }
    }

    #[test]
    fn only_the_ratio_of_weights_matters() {
        assert_eq!(integer_weights(&[1.0, 3.0]), [1 << 30, 3 << 30]);
        assert_eq!(integer_weights(&[f64::MAX, f64::MAX, 1.0]), [1 << 31, 1 << 31, 1]);
    }
}

//! A mixture's weights over the stream, as whole numbers, so that all arithmetic on them is exact.

use std::ops::{Deref, Range};

use super::portion;
use crate::frozen::{SETTLING_TOKENS, WEIGHT_SCALE};

/// A part of the stream in which no weight changes.
pub struct Phase {
    /// In tokens of the stream.
    pub start: u64,
    pub weights: Vec<u64>,
    pub all_weights: u64,
}

/// In order. The first starts at 0, and each has other weights than the one before.
pub struct Phases(Vec<Phase>);

/// A part of the stream in which the same sources give the same shares.
pub struct Stretch {
    pub phase: usize,
    pub clock: Range<u64>,
    /// Those of the phase, with 0 for sources that have stopped.
    pub weights: Vec<u64>,
    /// Each source's exact share of it, rounded down.
    pub tokens: Vec<u64>,
}

/// Weights as parts of about 2^32. Only a weight of 0 gives 0.
pub fn integer_weights(weights: &[f64]) -> Vec<u64> {
    // Dividing by the largest first keeps the sum finite.
    let largest = weights.iter().copied().fold(0.0, f64::max);
    let total: f64 = weights.iter().map(|weight| weight / largest).sum();
    let part = |&weight: &f64| {
        ((weight / largest / total * WEIGHT_SCALE).round() as u64).max((weight > 0.0).into())
    };
    weights.iter().map(part).collect()
}

impl Phases {
    pub fn new(phases: impl IntoIterator<Item = (u64, Vec<f64>)>) -> Self {
        let phase = |(start, weights): (u64, Vec<f64>)| {
            let weights = integer_weights(&weights);
            Phase { start, all_weights: weights.iter().sum(), weights }
        };
        let mut phases: Vec<_> = phases.into_iter().map(phase).collect();
        phases.dedup_by(|later, earlier| later.weights == earlier.weights);
        Self(phases)
    }

    /// The phase that holds once the stream has given `clock` tokens.
    pub fn index_at(&self, clock: u64) -> usize {
        self.partition_point(|phase| phase.start <= clock) - 1
    }

    pub fn end_of(&self, phase: usize) -> u64 {
        self.get(phase + 1).map_or(u64::MAX, |next| next.start)
    }

    /// The stream from `clock` to its end, if each source stops after the tokens that it has `left`.
    /// The others then share its part, and a phase that has no source left gives way to the next.
    pub fn stretches(
        &self,
        mut clock: u64,
        mut left: Vec<Option<u64>>,
    ) -> impl Iterator<Item = Stretch> {
        let mut phase = self.index_at(clock);
        std::iter::from_fn(move || {
            let weights = loop {
                let weights = self.get(phase)?.weights.iter().zip(&left);
                let weights =
                    weights.map(|(&weight, &left)| if left == Some(0) { 0 } else { weight });
                if clock < self.end_of(phase) && weights.clone().any(|weight| weight > 0) {
                    break Vec::from_iter(weights);
                }
                phase += 1;
            };
            let all: u64 = weights.iter().sum();
            let lasts = weights.iter().zip(&left).filter(|(weight, _)| **weight > 0).filter_map(
                |(&weight, &left)| {
                    Some((u128::from(left?) * u128::from(all)).div_ceil(weight.into()))
                },
            );
            let len = lasts.fold((self.end_of(phase) - clock).into(), u128::min) as u64;
            let give = |(&weight, left): (&u64, &mut Option<u64>)| {
                let tokens = portion(len, weight, all).min(left.unwrap_or(u64::MAX));
                *left = left.map(|left| left - tokens);
                tokens
            };
            let tokens = weights.iter().zip(&mut left).map(give).collect();
            clock += len;
            Some(Stretch { phase, clock: clock - len..clock, weights, tokens })
        })
    }

    /// Where a window that starts at `clock` must end. A shuffle would blur a change of weights, so
    /// windows end at each change, and again soon after it. `replanned` is where a replan made one.
    pub fn window_end(&self, clock: u64, replanned: Option<u64>) -> u64 {
        let phase = self.index_at(clock);
        let change = (phase > 0).then_some(self[phase].start).max(replanned);
        let settled = change.map(|change| change + SETTLING_TOKENS).filter(|&end| end > clock);
        settled.unwrap_or(u64::MAX).min(self.end_of(phase))
    }
}

impl Deref for Phases {
    type Target = [Phase];

    fn deref(&self) -> &[Phase] {
        &self.0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_ratio_of_weights_matters() {
        assert_eq!(integer_weights(&[1.0, 3.0, 0.0]), [1 << 30, 3 << 30, 0]);
        assert_eq!(integer_weights(&[f64::MAX, f64::MAX, 1.0]), [1 << 31, 1 << 31, 1]);
    }
}

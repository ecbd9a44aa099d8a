//! An entry's `weight`: a number, or a schedule over the stream's tokens.

use std::fmt;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::values::{whole_number, wrong_value};
use crate::error::{Result, fail};

/// Every source has a weight in every phase, so their number is bounded.
const MAX_PHASES: usize = 1024;
const MAX_TOKENS: u64 = 1 << 60;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Weight {
    Constant(f64),
    /// Each weight holds from that many tokens on. The first is from 0, and the counts rise.
    Schedule(Vec<(u64, f64)>),
}

/// The weights of all sources, from `start` tokens of the stream on.
pub struct PhaseWeights {
    pub start: u64,
    pub weights: Vec<f64>,
}

impl Weight {
    pub fn parse(given: &Value) -> Result<Self> {
        let weight = |value: &Value| value.as_f64().filter(|&weight| weight >= 0.0);
        let pair = |value: &Value| match value.as_array()?.as_slice() {
            [tokens, then] => {
                Some((whole_number(tokens).filter(|&it| it <= MAX_TOKENS)?, weight(then)?))
            }
            _ => None,
        };
        let Some(pairs) = given.as_array().filter(|pairs| !pairs.is_empty()) else {
            let wanted = "a number from 0, or a schedule such as [[0, 0.9], [1e9, 0.2]]";
            return weight(given)
                .map(Self::Constant)
                .ok_or_else(|| wrong_value("weight", wanted, given));
        };
        let wanted = "[tokens, weight], with a whole number of tokens and neither below 0";
        let checked = |value| {
            pair(value)
                .ok_or_else(|| wrong_value("each step of a weight's schedule", wanted, value))
        };
        let pairs: Vec<_> = pairs.iter().map(checked).collect::<Result<_>>()?;
        if let Some([(earlier, _), (later, _)]) = pairs.array_windows().find(|[a, b]| a.0 >= b.0) {
            fail!(
                Settings,
                "a weight's schedule has {later} tokens after {earlier}: sort its steps by their \
                 tokens, and give each count once"
            );
        }
        if let (first @ 1.., _) = pairs[0] {
            fail!(
                Settings,
                "a weight's schedule starts at {first} tokens and not at 0: put [0, 0] before that \
                 if the source is to wait until then"
            );
        }
        Ok(Self::Schedule(pairs))
    }

    /// The weight once the stream has given `tokens`.
    pub fn at(&self, tokens: u64) -> f64 {
        match self {
            Self::Constant(weight) => *weight,
            Self::Schedule(pairs) => {
                pairs[pairs.partition_point(|&(start, _)| start <= tokens) - 1].1
            }
        }
    }

    fn starts(&self) -> impl Iterator<Item = u64> {
        let pairs = if let Self::Schedule(pairs) = self { &pairs[..] } else { &[(0, 0.0)] };
        pairs.iter().map(|&(start, _)| start)
    }

    /// Whether the source never gives a document.
    pub fn is_zero(&self) -> bool {
        self.starts().all(|start| self.at(start) == 0.0)
    }
}

impl fmt::Display for Weight {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&crate::text::excerpt(&serde_json::json!(self).to_string()))
    }
}

/// A phase for each count of tokens that any schedule names.
pub fn phases(weights: &[&Weight]) -> Result<Vec<PhaseWeights>> {
    let mut starts: Vec<_> = weights.iter().flat_map(|weight| weight.starts()).collect();
    starts.sort_unstable();
    starts.dedup();
    if starts.len() > MAX_PHASES {
        fail!(
            Settings,
            "the weights' schedules have {} phases; the limit is {MAX_PHASES}",
            starts.len()
        );
    }
    let phase = |start| {
        let weights: Vec<_> = weights.iter().map(|weight| weight.at(start)).collect();
        if weights.iter().all(|&weight| weight == 0.0) {
            fail!(
                Settings,
                "every weight is 0 from {start} tokens on: give some source a weight above 0"
            );
        }
        Ok(PhaseWeights { start, weights })
    };
    starts.into_iter().map(phase).collect()
}

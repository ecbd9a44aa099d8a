//! `max_passes` and `max_tokens`: where a source stops.

use serde::{Deserialize, Serialize};

use super::values::{Settings, Values, whole_number};
use crate::error::Result;

const MAX_LIMIT: u64 = 1 << 60;

/// A source that reaches either gives no more.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Limits {
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub max_passes: Option<u64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub max_tokens: Option<u64>,
}

impl Limits {
    pub const NAMES: [&str; 2] = ["max_passes", "max_tokens"];

    /// Sets what `values` say, and keeps the rest.
    pub fn with(self, values: &Values) -> Result<Self> {
        Ok(Self {
            max_passes: values.integer("max_passes", 1..=MAX_LIMIT)?.or(self.max_passes),
            max_tokens: values.integer("max_tokens", 1..=MAX_LIMIT)?.or(self.max_tokens),
        })
    }

    pub fn is_set(&self) -> bool {
        *self != Self::default()
    }

    /// Whether a source stops that has finished this many passes, and has given this many tokens.
    pub fn are_reached(&self, passes: u64, tokens: u64) -> bool {
        self.max_passes.is_some_and(|most| passes >= most)
            || self.max_tokens.is_some_and(|most| tokens >= most)
    }
}

/// Takes from a job file's entry each limit that is above one `given` over the file. Both then hold,
/// so a job that allows a source two passes can be validated with one.
pub fn lower(entry: &mut Settings, given: &Settings) {
    for name in Limits::NAMES {
        let of = |settings: &Settings| settings.get(name).and_then(whole_number);
        if of(entry).zip(of(given)).is_some_and(|(own, given)| given < own) {
            entry.remove(name);
        }
    }
}

//! `global_batch_size`: a number of rows, or a schedule of them by step.

use std::fmt;
use std::ops::Range;

use serde::{Serialize, Serializer};
use serde_json::Value;

use super::values::{whole_number, wrong_value};
use crate::error::{Result, fail};

pub(super) const MAX_STEP_ROWS: u64 = 1 << 24;
const MAX_SIZES: usize = 4096;

/// Each size holds from that step on. The first is from 0, the steps rise, and neighbours differ in
/// size, so that equal ramps are written alike.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Ramp(Vec<(u64, u32)>);

impl Ramp {
    /// No size starts later.
    pub const MAX_STEP: u64 = 1 << 53;

    pub fn constant(rows: u32) -> Self {
        Self(vec![(0, rows)])
    }

    pub fn parse(given: &Value) -> Result<Self> {
        let size = |value| {
            whole_number(value)
                .filter(|rows| (1..=MAX_STEP_ROWS).contains(rows))
                .map(|it| it as u32)
        };
        let rows = format!("a whole number from 1 to {MAX_STEP_ROWS}");
        let Some(pairs) = given.as_array().filter(|pairs| !pairs.is_empty()) else {
            let wanted = format!("{rows}, or a schedule such as [[0, 256], [1000, 512]]");
            let wrong = || wrong_value("global_batch_size", wanted, given);
            return size(given).map(Self::constant).ok_or_else(wrong);
        };
        if pairs.len() > MAX_SIZES {
            fail!(
                Settings,
                "global_batch_size has {} sizes; the limit is {MAX_SIZES}",
                pairs.len()
            );
        }
        let wanted = format!("[step, rows], where rows is {rows}");
        let mut sizes = Vec::new();
        for pair in pairs {
            let read = match pair.as_array().map(Vec::as_slice) {
                Some([step, rows]) => {
                    whole_number(step).filter(|&it| it <= Self::MAX_STEP).zip(size(rows))
                }
                _ => None,
            };
            sizes.push(
                read.ok_or_else(|| wrong_value("each item of global_batch_size", &wanted, pair))?,
            );
        }
        if let Some([(earlier, _), (later, _)]) = sizes.array_windows().find(|[a, b]| a.0 >= b.0) {
            fail!(
                Settings,
                "global_batch_size has step {later} after step {earlier}: sort its items by their \
                 steps, and give each step once"
            );
        }
        if let (first @ 1.., _) = sizes[0] {
            fail!(Settings, "global_batch_size starts at step {first}: give a size for step 0 too");
        }
        sizes.dedup_by_key(|&mut (_, rows)| rows);
        Ok(Self(sizes))
    }

    pub fn at(&self, step: u64) -> u32 {
        self.0[self.0.partition_point(|&(start, _)| start <= step) - 1].1
    }

    pub fn sizes(&self) -> impl Iterator<Item = u32> {
        self.0.iter().map(|&(_, rows)| rows)
    }

    /// The step from which the last size holds.
    pub fn last_start(&self) -> u64 {
        self.0[self.0.len() - 1].0
    }

    /// The rows in these steps, or `u64::MAX` if they are more.
    pub fn rows_in(&self, steps: Range<u64>) -> u64 {
        let rows_of = |(held, rows): (Range<u64>, u64)| {
            held.end.min(steps.end).saturating_sub(held.start.max(steps.start)).saturating_mul(rows)
        };
        self.stretches().map(rows_of).fold(0, u64::saturating_add)
    }

    /// The steps from 0 that take this many rows.
    pub fn steps_for(&self, rows: u64) -> u64 {
        let steps_in = |(held, size): (Range<u64>, u64)| {
            let left = rows.saturating_sub(self.rows_in(0..held.start));
            left.div_ceil(size).min(held.end - held.start)
        };
        self.stretches().map(steps_in).sum()
    }

    /// Each size, with the steps that have it.
    fn stretches(&self) -> impl Iterator<Item = (Range<u64>, u64)> {
        let ends = self.0[1..].iter().map(|&(start, _)| start).chain([u64::MAX]);
        self.0.iter().zip(ends).map(|(&(start, rows), end)| (start..end, rows.into()))
    }
}

impl fmt::Display for Ramp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        serde_json::json!(self).fmt(f)
    }
}

impl Serialize for Ramp {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match &self.0[..] {
            [(_, rows)] => rows.serialize(serializer),
            pairs => pairs.serialize(serializer),
        }
    }
}

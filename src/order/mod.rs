//! Order as a pure function of the seed: permutations, the mixing schedule and positions.
//!
//! Nothing here comes from a library, because no dependency update may move a stream.
//! docs/stream.md specifies the algorithms.

mod mix;
mod permutation;
mod phases;
mod position;
mod random;

#[cfg(feature = "daemon")]
pub use {
    mix::{Outset, Schedule},
    permutation::Permutation,
    phases::{Phases, integer_weights},
    random::{Purpose, Rng},
};

pub use position::{EpochLength, Position, SourceCursor, WindowStart};

/// `part` of `parts` equal shares of `whole`, rounded down.
pub fn portion(whole: u64, part: u64, parts: u64) -> u64 {
    (u128::from(whole) * u128::from(part) / u128::from(parts)) as u64
}

/// Which of `parts` equal shares of `whole` holds `offset`. Past the end, it is the last.
pub fn portion_of(offset: u64, whole: u64, parts: u64) -> u64 {
    let part = ((u128::from(offset) + 1) * u128::from(parts) - 1) / u128::from(whole.max(1));
    part.min((parts - 1).into()) as u64
}

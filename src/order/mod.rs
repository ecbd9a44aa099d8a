//! Order as a pure function of the seed: permutations, a pass's blocks and the mixing schedule.
//!
//! Nothing here comes from a library, because no dependency update may move a stream.
//! docs/internals/stream.md specifies the algorithms.

pub mod lanes;
mod mix;
mod pass;
mod permutation;
mod phases;
mod portion;
mod random;
mod strands;
pub mod v1;
mod width;

pub use mix::{Baseline, Schedule};
pub use pass::{BlockId, NumberedBlock, Shuffle};
pub use permutation::Permutation;
pub use phases::{Phases, Stretch, integer_weights};
pub use portion::{portion, portion_of};
pub use random::{Purpose, Rng, scramble};
pub use strands::{Shard, Strand, Strands, lanes_filled};
pub use width::widths;

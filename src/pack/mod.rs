//! Lengths to rows, and rows to ranks: pure functions that know nothing of files or threads.

mod best_fit;
mod concat;
mod deal;
mod rows;
#[cfg(test)]
mod tests;

pub use best_fit::best_fit;
pub use concat::Concat;
pub use deal::{Deal, attention_cost};
pub use rows::{Rows, Segment};

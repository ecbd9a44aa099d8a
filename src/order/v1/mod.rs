//! The order of stream version 1, which only a resumed run still follows.

mod walk;

pub use walk::{BlocksAndRuns, GroupWalk, Run};

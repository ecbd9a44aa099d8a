//! The order of stream version 1, which only a resumed run still follows.

mod walk;

pub use walk::{Run, Shape, Walk, waypoint_in_file_order};

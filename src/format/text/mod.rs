//! Text files, plain or compressed.

pub mod decode;
pub mod frames;
mod json_values;
pub mod lines;

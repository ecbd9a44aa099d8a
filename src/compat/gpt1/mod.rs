//! GPT-1's datasets: windows from lines of token ids, and the order in which they come.

pub mod sampling;
pub mod windows;

//! Hetu's data utilities: its dataset, its batches by tokens, its buckets and their planning.

pub mod batches;
pub mod bucket;
pub mod dataset;
mod greedy;
pub mod planner;
mod vocabulary;

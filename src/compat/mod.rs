//! What the classes of `batchring.compat` need, run in the trainer's own process.
//!
//! Python checks its arguments' types and keeps the tables; everything that is decided about
//! tokens is decided here. docs/compat.md describes the interfaces.

mod batches;
mod bucket;
mod call;
mod chunks;
mod dataset;
mod documents;
mod greedy;
mod index;
mod lazy;
mod planner;
mod rows;
mod sampling;
mod streaming;
mod vocabulary;
mod windows;

pub use call::{Array, Call, Reply, answer};

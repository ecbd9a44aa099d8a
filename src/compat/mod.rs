//! What the classes of `batchring.compat` need, run in the trainer's own process.
//!
//! Python checks its arguments' types and keeps the tables; everything that is decided about
//! tokens is decided here. docs/compat.md describes the interfaces.

mod call;
mod chunks;
mod dataset;
mod documents;
mod gpt1;
mod hetu;
mod lazy;
mod streaming;

pub use call::{Array, Call, Reply, answer};

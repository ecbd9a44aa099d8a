//! What the classes of `batchring.compat` need, run in the trainer's own process.
//!
//! Python checks its arguments' types and keeps the tables; everything that is decided about tokens
//! is decided here. `call` is the way in, and `hetu`, `gpt1` and `streaming` are the interfaces,
//! which docs/compat.md describes. The other modules are shared among them.

mod call;
mod chunks;
mod dataset;
mod documents;
mod gpt1;
mod hetu;
mod lazy;
mod reply;
mod streaming;

pub use call::{Call, Outcome, answer};
pub use reply::{CompatReply, NumpyArray};

//! From documents to batches: they are drawn from the sources, packed into windows, and dealt to ranks.
//!
//! A window is a pure function of its position in the stream. Whoever needs one asks for it by that
//! position, and shares it with everyone else who holds it.

mod arrangement;
mod backlog;
mod batches;
mod chances;
mod changed_files;
mod cursor;
mod dealer;
mod document;
mod draw;
mod empty_source;
mod identity;
mod long_examples;
mod misread;
mod packed;
mod pieces;
mod plan;
mod replan;
mod resume;
mod same_job;
mod same_tokenizer;
mod saved_steering;
mod sections;
mod sides;
mod steps;
mod trace;
mod weights;
mod window;
mod windows;

pub use arrangement::Arrangement;
pub use batches::{Batches, Delivery};
pub use chances::omitted;
pub use document::{Document, Documents, Omitted, WindowPieces};
pub use long_examples::LongExamples;
#[cfg(any(test, fuzzing))]
pub use packed::pack;
pub use resume::Continuation;
pub use sides::count_pair_targets;
pub use steps::{count_steps, skip_steps};
pub use trace::{Appearance, PlacedSegment, trace_steps};
pub use windows::{PromisedWindow, Stream};

//! From documents to batches: they are drawn from the sources, packed into windows, and dealt to ranks.
//!
//! A window is a pure function of its position in the stream. Whoever needs one asks for it by that
//! position, and shares it with everyone else who holds it.

mod arrangement;
mod batches;
mod cursor;
mod dealer;
mod document;
mod draw;
mod plan;
mod replan;
mod saved_data;
mod sections;
mod window;
mod windows;

pub use arrangement::Arrangement;
pub use batches::{Batches, Delivery};
pub use dealer::count_steps;
pub use document::{Document, Documents};
pub use replan::{Continuation, Replan};
pub use window::Window;
pub use windows::Stream;

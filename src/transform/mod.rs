//! What a pass makes of a document before it is packed. docs/internals/stream.md specifies each
//! draw.
//!
//! A transform turns a document's tokens into pieces that each fit a row. It is a pure function of
//! those tokens, the seed, the pass and the document's id. Blocks, the cache, cursors and backlogs
//! know only the tokens as they were read, so none of them depends on it.

mod fim;
mod masking;
mod piece;

pub use fim::Fim;
pub use masking::Masking;
pub use piece::{Lot, Piece};

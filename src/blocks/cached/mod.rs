//! Blocks from the cache, which keeps what each record has given. docs/internals/cache.md has the
//! design.
//!
//! A *stretch* is the part of a source that one entry holds, chunk by chunk. No seed moves a record
//! from one chunk to another, so every run can make its blocks of them.

mod kept;
mod keys;
mod maker;
mod replay;
mod schedule;
mod stretch;
mod table;

pub use maker::Maker;
pub use schedule::{AskedBlock, CachedBlocks};

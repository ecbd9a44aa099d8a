//! A file to raw records; docs/formats.md says what is read.
//!
//! A family of formats is one folder, and one entry in `recognise::FAMILIES`.

mod arrow;
mod chunk;
mod columns;
mod family;
mod file;
pub mod flat;
mod groups;
mod guard;
mod layout;
pub mod megatron;
pub mod names;
mod parquet;
mod place;
mod recognise;
mod refusal;
pub mod roles;
mod signatures;
mod text;
mod version_1;

pub use arrow::{is_beside_saved, is_cache_name};
pub use chunk::{Chunk, Decoder, Entry, LineAndColumn, Lookup};
pub use family::{Family, Guess, Probe};
pub use file::{DataFile, Endings, Reading};
pub use groups::ordered_groups;
pub use layout::{Extent, Layout, Records, Slicing, StoredTokens};
pub use place::{ChunkPlaces, RecordPlace};
pub use recognise::{guess, open};
pub use refusal::OpenError;

//! A folder of entries that runs and machines share. Nothing here knows what an entry holds.
//!
//! An entry is found by a digest of all that decides it, is written once, and is checked whenever it
//! is read. So whatever happens to the folder costs only time. docs/internals/cache.md has the
//! rules.

mod entry;
mod folder;
mod peers;
mod shared;

pub use entry::{CacheEntry, CacheKey};
pub use folder::CacheFolder;
pub use peers::CacheWait;
pub use shared::{Cache, Claim};

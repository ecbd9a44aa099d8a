//! The folders that `save_to_disk` writes.

use std::path::Path;

use crate::error::Result;
use crate::format::names::has_extension;
use crate::storage::exists;

/// Whether `path` is a cache that `datasets` has left in such a folder: the result of a `map`, or
/// the row numbers of a `shuffle`. The saved rows are in `data-*.arrow` alone.
pub fn is_beside_saved(path: &Path) -> Result<bool> {
    let name = path.file_name().unwrap_or_default().as_encoded_bytes();
    let is_cache = has_extension(path, &["arrow"]) && name.starts_with(b"cache-");
    Ok(is_cache && exists(&path.with_file_name("state.json"))?)
}

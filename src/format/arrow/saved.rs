//! The folders that `save_to_disk` writes.

use std::path::Path;

use crate::error::Result;
use crate::format::names::has_extension;
use crate::storage::Storage;

/// Whether `path` is a cache that `datasets` has left in such a folder: the result of a `map`, or
/// the row numbers of a `shuffle`. The saved rows are in `data-*.arrow` alone.
pub fn is_beside_saved(storage: &Storage, path: &Path) -> Result<bool> {
    let is_cache = has_extension(path, &["arrow"]) && is_cache_name(path);
    Ok(is_cache && storage.exists(&path.with_file_name("state.json"))?)
}

/// Whether the last part of a path or a glob starts as the name of such a cache does.
pub fn is_cache_name(path: &Path) -> bool {
    path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"cache-"))
}

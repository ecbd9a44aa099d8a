//! The settings of the cache.

use std::path::Path;

use super::paths;
use super::values::Values;
use crate::error::{Result, fail};

pub fn parse_folder(values: &Values, base: &Path) -> Result<Option<String>> {
    let Some(folder) = values.text("cache")? else { return Ok(None) };
    if folder.contains("://") {
        fail!(Settings, "cache cannot be a URL: give a folder on a local or a shared disk");
    }
    paths::absolute(folder, base).map(Some)
}

pub fn parse_bytes(values: &Values) -> Result<Option<u64>> {
    let bytes = values.integer("cache_bytes", 1..=1 << 60)?;
    if bytes.is_some() && values.get("cache").is_none() {
        fail!(Settings, "cache_bytes bounds a cache: give its folder as cache, or leave it out");
    }
    Ok(bytes)
}

//! Settings that are local paths.

use std::path::{Path, PathBuf};

use crate::error::{Result, error, fail};

/// Refuses a URL where only a local path will do, before it is mistaken for one.
pub fn refuse_url(setting: &str, path: &str) -> Result<()> {
    if path.contains("://") {
        fail!(Settings, "{setting} cannot be a URL, as {path} is: download it, and give its path");
    }
    Ok(())
}

/// The daemon has its own working folder, so paths are made absolute before they reach it.
pub fn absolute(path: &str, base: &Path) -> Result<String> {
    let joined = match (Path::new(path).strip_prefix("~"), std::env::home_dir()) {
        (Ok(rest), Some(home)) => home.join(rest),
        _ => base.join(path),
    };
    let tidy: PathBuf = joined.components().collect();
    tidy.into_os_string().into_string().map_err(|path| {
        error!(Settings, "the path {} is not UTF-8: rename it or link to it", path.display())
    })
}

/// The folder that a caller's relative paths start at.
pub fn working_folder() -> PathBuf {
    std::env::current_dir().unwrap_or_else(|_| "/".into())
}

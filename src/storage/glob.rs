//! Patterns to the paths that they match.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use globset::GlobBuilder;

use super::{Kind, Listed, Reach, exists, is_hidden, list, look_up};
use crate::error::{Result, error};

pub fn is_glob(pattern: &OsStr) -> bool {
    pattern.as_encoded_bytes().iter().any(|byte| b"*?[{".contains(byte))
}

/// Matches one level at a time, so that only folders which can hold a match are opened.
/// `on_missing` judges each link to nothing that is met on the way.
pub fn matches(pattern: &Path, on_missing: impl Fn(&Path) -> Result<()>) -> Result<Vec<PathBuf>> {
    let is_folder = |path: &Path| look_up(path) == Ok(Some(Kind::Folder));
    let root = pattern.ancestors().find(|folder| is_folder(folder)).expect("/ is a folder");
    let mut matches = vec![root.to_owned()];
    for part in pattern.strip_prefix(root).expect("the root is an ancestor") {
        for folder in std::mem::take(&mut matches).into_iter().filter(|path| is_folder(path)) {
            matches.extend(match_level(&folder, part, &on_missing)?);
        }
    }
    Ok(matches)
}

/// Whether `pattern` would match `file`, or a folder above it, if that were there.
pub fn would_match(pattern: &Path, file: &Path) -> bool {
    let glob = GlobBuilder::new(&pattern.to_string_lossy()).literal_separator(true).build();
    let Ok(glob) = glob.map(|glob| glob.compile_matcher()) else { return false };
    file.ancestors().any(|path| glob.is_match(path) && !path.file_name().is_some_and(is_hidden))
}

fn match_level(
    folder: &Path,
    part: &OsStr,
    on_missing: impl Fn(&Path) -> Result<()>,
) -> Result<Vec<PathBuf>> {
    let literal = folder.join(part);
    if exists(&literal) {
        return Ok(vec![literal]);
    }
    if !is_glob(part) {
        return Ok(Vec::new());
    }
    let glob = GlobBuilder::new(&part.to_string_lossy()).build();
    let glob = glob.map_err(|cause| error!(Settings, "data: {cause}"))?.compile_matcher();
    let reach = if part == "**" { Reach::Tree } else { Reach::Entries };
    let mut matches = Vec::new();
    // As in a shell, only a pattern that starts with a dot matches hidden names.
    for entry in list(folder, reach, is_hidden(part))? {
        match (entry, reach) {
            (Listed::Missing(path), _) => on_missing(&path)?,
            (Listed::Folder(path), Reach::Tree) => matches.push(path),
            (Listed::File(_), Reach::Tree) => {}
            (Listed::File(path) | Listed::Folder(path), Reach::Entries) => {
                if path.file_name().is_some_and(|name| glob.is_match(name)) {
                    matches.push(path);
                }
            }
        }
    }
    Ok(matches)
}

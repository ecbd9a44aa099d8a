//! Patterns to the paths that they match.

use std::ffi::OsStr;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use globset::{GlobBuilder, GlobSet};

use super::failure::unreadable;
use super::path::{FolderEntry, PathKind, Reach, is_glob, is_hidden, location_of};
use super::stores::Storage;
use crate::error::{Result, error};

/// What a pattern leads to.
#[derive(Default)]
pub struct Matches {
    pub paths: Vec<PathBuf>,
    /// Links to nothing that were met on the way.
    pub missing: Vec<PathBuf>,
    /// Paths that might match, in folders that this user may not enter.
    pub forbidden: Vec<PathBuf>,
}

/// Matches one level at a time, so that only folders which can hold a match are opened.
pub fn matches(storage: &Storage, pattern: &Path) -> Result<Matches> {
    // A user may have no right to list the top of a bucket, so a URL starts below it.
    let is_plain = |folder: &&Path| !is_glob(folder.as_os_str());
    let start = location_of(pattern).and_then(|_| pattern.ancestors().find(is_plain));
    // One listing of all below it takes fewer round trips than one for each folder.
    if let Some(start) =
        start.filter(|&start| pattern.ancestors().nth(2).is_some_and(|it| it.starts_with(start)))
    {
        storage.list(start, Reach::Tree, false)?;
    }
    let start = start.unwrap_or(Path::new(""));
    let mut found = Matches { paths: vec![start.to_owned()], ..Matches::default() };
    for part in pattern.iter().skip(start.iter().count()) {
        for folder in std::mem::take(&mut found.paths) {
            found.match_level(storage, &folder, part)?;
        }
    }
    Ok(found)
}

/// Whether `pattern` would match `file`, or a folder above it, if that were there.
pub fn would_match(pattern: &Path, file: &Path) -> bool {
    let Ok(glob) = matcher(&pattern.to_string_lossy()) else { return false };
    file.ancestors().any(|path| glob.is_match(path) && !path.file_name().is_some_and(is_hidden))
}

/// It is a set of one, because the library panics on a single pattern that is too large to compile.
pub fn matcher(pattern: &str) -> Result<GlobSet, globset::Error> {
    GlobSet::new([GlobBuilder::new(pattern).literal_separator(true).build()?])
}

impl Matches {
    fn match_level(&mut self, storage: &Storage, folder: &Path, part: &OsStr) -> Result<()> {
        let literal = folder.join(part);
        match storage.try_look_up(&literal) {
            Ok(Some(_)) => self.paths.push(literal),
            Ok(None) if is_glob(part) && storage.look_up(folder)? == Some(PathKind::Folder) => {
                self.match_entries(storage, folder, part)?;
            }
            Ok(None) if literal.is_symlink() => self.missing.push(literal),
            Ok(None) => {}
            Err(cause) if cause.kind() == ErrorKind::PermissionDenied && !is_glob(part) => {
                self.forbidden.push(literal);
            }
            Err(cause) => return Err(unreadable(&literal, cause)),
        }
        Ok(())
    }

    fn match_entries(&mut self, storage: &Storage, folder: &Path, part: &OsStr) -> Result<()> {
        let glob =
            matcher(&part.to_string_lossy()).map_err(|cause| error!(Settings, "data: {cause}"))?;
        let reach = if part == "**" { Reach::Tree } else { Reach::Entries };
        // As in a shell, only a pattern that starts with a dot matches hidden names.
        for entry in storage.list(folder, reach, is_hidden(part))? {
            match (entry, reach) {
                (FolderEntry::Missing(path), _) => self.missing.push(path),
                (FolderEntry::Folder(path), Reach::Tree) => self.paths.push(path),
                (FolderEntry::File(_), Reach::Tree) => {}
                (FolderEntry::File(path) | FolderEntry::Folder(path), Reach::Entries) => {
                    if path.file_name().is_some_and(|name| glob.is_match(name)) {
                        self.paths.push(path);
                    }
                }
            }
        }
        Ok(())
    }
}

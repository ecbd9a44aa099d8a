//! Paths and URLs, and what can be found at one.

use std::ffi::OsStr;
use std::io;
use std::path::{Path, PathBuf};

use percent_encoding::percent_decode_str;

use super::version::Version;
use crate::job::url::{Location, Scheme, without_secrets};

/// After a web URL, this keeps the escapes in its file's name, as the states of release 0.2 have them.
pub const KEEP_ESCAPES: &str = "#escaped";
/// A cache touches nothing outside its subfolder of this name, whatever the user keeps beside it.
pub const CACHE_FOLDER: &str = "batchring-cache";

#[derive(Clone, Copy, PartialEq)]
pub enum PathKind {
    File(Version),
    Folder,
    /// A pipe or a device.
    Special,
}

/// How far a listing goes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Reach {
    /// The folder's own entries. A link among them is not followed, and is listed as a file.
    Entries,
    /// The folder itself and everything below it, through links.
    Tree,
}

pub enum FolderEntry {
    File(PathBuf),
    Folder(PathBuf),
    /// A link to nothing, or an entry that vanished while it was listed.
    Missing(PathBuf),
}

/// The parts of a URL, or `None` for a local path.
pub fn location_of(path: &Path) -> Option<Location<'_>> {
    Location::of(path.to_str()?)
}

/// The path by which the rest of the program knows a pattern of `data`. A web URL loses its escapes,
/// so that its file has the name of a downloaded copy.
pub fn path_of(pattern: &str) -> PathBuf {
    let shown = without_secrets(pattern);
    let Some(Location { scheme: Scheme::Web, root, .. }) = Location::of(&shown) else {
        return PathBuf::from(&*shown);
    };
    if pattern.ends_with(KEEP_ESCAPES) {
        return PathBuf::from(&*shown);
    }
    // An escaped slash is part of a name.
    let rest = shown[root.len()..].replace("%2f", "%2F").replace("%2F", "%252F");
    match percent_decode_str(&rest).decode_utf8() {
        Ok(rest) => format!("{root}{rest}").into(),
        Err(_) => PathBuf::from(&*shown),
    }
}

/// The path without links and `..`. A URL has neither.
pub fn resolve(path: &Path) -> io::Result<PathBuf> {
    if location_of(path).is_some() { Ok(path.to_owned()) } else { path.canonicalize() }
}

/// A cache may lie among the data, and must never be taken for a part of it.
pub fn is_hidden(name: &OsStr) -> bool {
    name.as_encoded_bytes().starts_with(b".") || name == CACHE_FOLDER
}

pub fn is_glob(pattern: &OsStr) -> bool {
    pattern.as_encoded_bytes().iter().any(|byte| b"*?[{".contains(byte))
}

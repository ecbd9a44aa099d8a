//! Keys with nothing, `.` or `..` between two slashes. Stores allow them, and `object_store` refuses
//! a whole listing that has one.
//!
//! So each such level gets a mark before the library sees it. The key is then listed like any other,
//! and stops only a job that would read it.

use bytes::Bytes;

use crate::storage::network::RequestFault;

/// Unicode sets this aside for a program's own use, so no key has it.
const MARK: char = '\u{fdd0}';
/// The elements in which S3, Google and Azure name objects and folders.
const ELEMENTS: [&str; 3] = ["Key>", "Prefix>", "Name>"];

pub fn marked(listing: Bytes) -> Bytes {
    let Ok(text) = str::from_utf8(&listing) else { return listing };
    let mut out = String::with_capacity(text.len());
    for piece in text.split_inclusive('<') {
        let Some(name) = ELEMENTS.iter().find(|name| piece.starts_with(**name)) else {
            out += piece;
            continue;
        };
        out += name;
        // The last level ends in the `<` of the next tag, and a folder's is empty.
        for level in piece[name.len()..].split_inclusive('/') {
            out.extend(["/", "./", "../", ".<", "..<"].contains(&level).then_some(MARK));
            out += level;
        }
    }
    out.into()
}

/// The key as the store has it.
pub fn unmarked(key: &str) -> String {
    key.replace(MARK, "")
}

pub fn is_marked(key: &str) -> bool {
    key.contains(MARK)
}

pub fn refusal(key: &str) -> RequestFault {
    RequestFault::Lasting(format!(
        "the key {:?} has `.`, `..` or nothing between two slashes, and cannot be read: rename it, \
         or give a glob that does not match it",
        unmarked(key)
    ))
}

//! Whether two processes mean the same files by the same paths.
//!
//! Containers on one host network share abstract sockets, and may mount anything anywhere.

use std::hash::{BuildHasher, RandomState};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::sync::OnceLock;

/// A text that is equal for processes with the same mounts and the same root. Without `/proc` that
/// cannot be known, and each process has a view of its own.
pub fn own_view() -> String {
    static UNKNOWN: OnceLock<u64> = OnceLock::new();
    let known = || {
        let (mounts, root) =
            (std::fs::metadata("/proc/thread-self/ns/mnt")?, std::fs::metadata("/")?);
        io::Result::Ok(format!("{} {} {}", mounts.ino(), root.dev(), root.ino()))
    };
    known().unwrap_or_else(|_| UNKNOWN.get_or_init(|| RandomState::new().hash_one(())).to_string())
}

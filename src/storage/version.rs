//! Whether a file is still the one that was listed. Every such question is answered here.
//!
//! Size and time miss a replacement whose times were normalised or copied. The inode alone is no
//! better, as some file systems number a file anew; nor is the time of its last change of status,
//! which `chmod` and a new link move too. A replacement moves both.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::path::Path;
use std::time::SystemTime;

use crate::state::Stamp;
use crate::text::digest;

/// What a store says of a file without reading it. Times are seconds and nanoseconds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Version {
    pub size: u64,
    pub modified: (i64, i64),
    pub(super) inode: Inode,
    pub(super) status_changed: (i64, i64),
}

/// A local file's identity. The device number is left out, because each container that mounts a
/// file may give it another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Inode {
    pub(super) number: u64,
    /// A deleted file's number is soon given to another.
    pub(super) created: Option<SystemTime>,
}

#[derive(PartialEq, Eq)]
pub enum Change {
    None,
    /// Only its status has changed. That is a new owner or mode, or a write that hid its time.
    Touched,
    Replaced,
    Modified,
}

impl Version {
    /// A remote file's tag stands in for the time of its last write, and its URL for its inode.
    pub(super) fn of_remote(url: &Path, size: u64, tag: i64, written: i64) -> Self {
        let number = BuildHasherDefault::<DefaultHasher>::new().hash_one(url);
        let inode = Inode { number, created: None };
        Self { size, modified: (0, tag), inode, status_changed: (written, 0) }
    }

    pub(super) fn tag(&self) -> i64 {
        self.modified.1
    }

    /// The time of the last write, which is the same on every machine that sees the file. Prepared
    /// folders hold a digest of these texts, so their form never changes.
    pub fn time(&self) -> String {
        format!("{}.{:09}", self.modified.0, self.modified.1)
    }

    pub fn change_since(&self, before: &Self) -> Change {
        if (self.size, self.modified) != (before.size, before.modified) {
            Change::Modified
        } else if self.status_changed == before.status_changed {
            Change::None
        } else if self.inode == before.inode {
            Change::Touched
        } else {
            Change::Replaced
        }
    }

    /// Equal for two paths that lead to one file.
    pub fn identity(&self) -> impl Ord + use<> {
        (self.inode, self.size, self.status_changed)
    }

    /// When the file came to be as it is, whatever time a copy has given it.
    pub fn arrival(&self) -> impl Ord + use<> {
        self.status_changed
    }

    /// Many files' versions in a few bytes.
    pub fn stamp<'a>(versions: impl Iterator<Item = &'a Self> + Clone) -> Stamp {
        let of = |part: fn(&Self) -> [i64; 2]| {
            digest(versions.clone().map(|it| bytemuck::cast::<_, [u8; 16]>(part(it))))
        };
        Stamp {
            modified: of(|it| it.modified.into()),
            inodes: of(|it| {
                let age =
                    it.inode.created.and_then(|at| at.duration_since(SystemTime::UNIX_EPOCH).ok());
                [it.inode.number as i64, age.unwrap_or_default().as_nanos() as i64]
            }),
            status_changed: of(|it| it.status_changed.into()),
        }
    }
}

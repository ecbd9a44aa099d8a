//! Whether a file is still the one that was listed. Every such question is answered here.
//!
//! Size and time miss a file whose times were normalised or restored. The time of the last change of
//! status (ctime) cannot be set, so it tells of every write. A new mode, owner or link moves it too,
//! so a new ctime counts as a write only if none of those explains it.

use std::fmt;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};
use std::path::Path;
use std::time::SystemTime;

use crate::state::Stamp;
use crate::text::digest;

/// This variable makes only size and modification time count, for file systems on which something
/// else keeps changing the files' status.
pub const TRUST_VARIABLE: &str = "BATCHRING_TRUST_MTIME";

/// What a store says of a file without reading it. Times are seconds and nanoseconds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Version {
    pub size: u64,
    pub modified: (i64, i64),
    pub(super) inode: Inode,
    pub(super) status_changed: (i64, i64),
    /// Its mode, owner, group and number of links.
    pub(super) status: [u32; 4],
}

/// A local file's identity. The device number is left out, because each container that mounts a
/// file may give it another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Inode {
    pub(super) number: u64,
    /// A deleted file's number is soon given to another.
    pub(super) created: Option<SystemTime>,
}

/// What has happened to a file. Its text follows the file's path in a message.
pub enum FileChange {
    /// It has a new mode, owner or link, which does a run no harm.
    Status,
    /// Only its ctime has changed, as when a write has hidden its time.
    HiddenWrite,
    Replaced,
    Modified {
        had_bytes: u64,
        has_bytes: u64,
    },
}

impl fmt::Display for FileChange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let cure = "keep data unchanged while it is read, and start again";
        match self {
            Self::Status => f.write_str("has a new mode, owner or link"),
            Self::HiddenWrite => write!(
                f,
                "was modified after the job started (only its ctime has changed). If its content is \
                 as it was, resume from a saved state; {TRUST_VARIABLE}=1 lets such changes pass"
            ),
            Self::Replaced => write!(f, "was replaced after the job started: {cure}"),
            Self::Modified { had_bytes, has_bytes } => write!(
                f,
                "was modified after the job started (it had {had_bytes} bytes and has {has_bytes}): \
                 {cure}"
            ),
        }
    }
}

impl Version {
    /// A remote file's tag stands in for the time of its last write, and its URL for its inode.
    pub(super) fn of_remote(url: &Path, size: u64, tag: i64, written: i64) -> Self {
        let number = BuildHasherDefault::<DefaultHasher>::new().hash_one(url);
        let inode = Inode { number, created: None };
        Self { size, modified: (0, tag), inode, status_changed: (written, 0), status: [0; 4] }
    }

    pub(super) fn tag(&self) -> i64 {
        self.modified.1
    }

    /// The time of the last write, which is the same on every machine that sees the file. Prepared
    /// folders hold a digest of these texts, so their form never changes.
    pub fn time(&self) -> String {
        format!("{}.{:09}", self.modified.0, self.modified.1)
    }

    pub fn change_since(&self, before: &Self) -> Option<FileChange> {
        if (self.size, self.modified) != (before.size, before.modified) {
            Some(FileChange::Modified { had_bytes: before.size, has_bytes: self.size })
        } else if self.status_changed == before.status_changed {
            // Some file systems number a file anew, so another inode alone is no change.
            None
        } else if self.inode != before.inode {
            Some(FileChange::Replaced)
        } else if self.status == before.status {
            Some(FileChange::HiddenWrite)
        } else {
            Some(FileChange::Status)
        }
    }

    /// What every write changes, as every machine sees it.
    pub(super) fn of_content(&self) -> String {
        format!("{:?}", (self.size, self.modified, self.status_changed))
    }

    /// A value that is equal for two paths that lead to one file.
    pub fn identity(&self) -> impl Eq + Hash + use<> {
        (self.inode, self.size, self.status_changed)
    }

    /// When the file came to be as it is, whatever time a copy has given it.
    pub fn arrival(&self) -> impl Ord + use<> {
        self.status_changed
    }

    /// Digests many files' versions into a few bytes.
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
            statuses: of(|it| bytemuck::cast(it.status)),
        }
    }
}

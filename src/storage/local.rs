//! The machine's own file systems.

use std::fs::{self, File, Metadata};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;
use std::sync::LazyLock;

use memmap2::Mmap;
use nix::libc;
use walkdir::WalkDir;

use super::environment::is_on;
use super::handle::Handle;
use super::path::{FolderEntry, PathKind, Reach, is_hidden};
use super::version::{Inode, TRUST_VARIABLE, Version};
use crate::error::{Result, error, fail};

/// No tokenizer is near this size, so a path to model weights or data is refused unread.
const MAX_SMALL_BYTES: u64 = 256 << 20;

pub fn look_up(path: &Path) -> io::Result<Option<PathKind>> {
    match fs::metadata(path) {
        Ok(found) if found.is_dir() => Ok(Some(PathKind::Folder)),
        Ok(found) if found.is_file() => Ok(Some(PathKind::File(version_of(&found)))),
        Ok(_) => Ok(Some(PathKind::Special)),
        // A pattern may be too long for a name, and a link may lead to itself.
        Err(cause) => match cause.raw_os_error() {
            Some(libc::ENOENT | libc::ENOTDIR | libc::ENAMETOOLONG | libc::ELOOP) => Ok(None),
            _ => Err(cause),
        },
    }
}

pub fn list(folder: &Path, reach: Reach, with_hidden: bool) -> io::Result<Vec<FolderEntry>> {
    let walk = match reach {
        Reach::Entries => WalkDir::new(folder).min_depth(1).max_depth(1),
        Reach::Tree => WalkDir::new(folder).follow_links(true),
    };
    let mut listed = Vec::new();
    let visible =
        |at: &walkdir::DirEntry| at.depth() == 0 || with_hidden || !is_hidden(at.file_name());
    for entry in walk.into_iter().filter_entry(visible) {
        match entry {
            Ok(entry) if entry.file_type().is_dir() => {
                listed.push(FolderEntry::Folder(entry.into_path()));
            }
            Ok(entry) => listed.push(FolderEntry::File(entry.into_path())),
            // A link back to a folder that is being listed has nothing new behind it.
            Err(cause) if cause.loop_ancestor().is_some() => {}
            Err(cause) => match (cause.io_error().map(io::Error::kind), cause.path()) {
                (Some(ErrorKind::NotFound), Some(path)) => {
                    listed.push(FolderEntry::Missing(path.to_owned()));
                }
                _ => return Err(io::Error::other(cause)),
            },
        }
    }
    Ok(listed)
}

/// All of a file that a setting leads to, such as a tokenizer's, or `None` if there is no such file.
pub fn read_small(path: &Path) -> Result<Option<Vec<u8>>> {
    let unreadable = |cause| error!(Settings, "cannot read {}: {cause}", path.display());
    match path.metadata() {
        Err(cause) if cause.kind() == ErrorKind::NotFound => Ok(None),
        Err(cause) => Err(unreadable(cause)),
        Ok(found) if !found.is_file() || found.len() > MAX_SMALL_BYTES => {
            let most = MAX_SMALL_BYTES >> 20;
            fail!(Settings, "{} is not a file of at most {most} MiB", path.display())
        }
        Ok(_) => fs::read(path).map(Some).map_err(unreadable),
    }
}

impl Handle for File {
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        self.read_exact_at(buffer, offset)
    }

    fn version(&self) -> io::Result<Version> {
        Ok(version_of(&self.metadata()?))
    }

    fn map(&self) -> io::Result<Mmap> {
        // SAFETY: another process may change the bytes. `Mapped`, the one user, reads them only as
        // numbers that are checked before use, and handles pages that vanish.
        unsafe { Mmap::map(self) }
    }
}

fn version_of(file: &Metadata) -> Version {
    static TRUSTS_MTIME: LazyLock<bool> = LazyLock::new(|| is_on(TRUST_VARIABLE));
    Version {
        size: file.len(),
        modified: (file.mtime(), file.mtime_nsec()),
        inode: Inode { number: file.ino(), created: file.created().ok() },
        status_changed: if *TRUSTS_MTIME { (0, 0) } else { (file.ctime(), file.ctime_nsec()) },
        status: [file.mode(), file.uid(), file.gid(), file.nlink() as u32],
    }
}

//! The machine's own file systems.

use std::fs::{self, File, Metadata};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use memmap2::Mmap;
use nix::libc;
use walkdir::WalkDir;

use super::version::Inode;
use super::{Handle, Kind, Listed, Reach, Store, Version, is_hidden};

pub struct Local;

impl Store for Local {
    fn look_up(&self, path: &Path) -> io::Result<Option<Kind>> {
        match fs::metadata(path) {
            Ok(found) if found.is_dir() => Ok(Some(Kind::Folder)),
            Ok(found) if found.is_file() => Ok(Some(Kind::File(version_of(&found)))),
            Ok(_) => Ok(Some(Kind::Special)),
            // A pattern may be too long for a name, and a link may lead to itself.
            Err(cause) => match cause.raw_os_error() {
                Some(libc::ENOENT | libc::ENOTDIR | libc::ENAMETOOLONG | libc::ELOOP) => Ok(None),
                _ => Err(cause),
            },
        }
    }

    fn list(&self, folder: &Path, reach: Reach, with_hidden: bool) -> io::Result<Vec<Listed>> {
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
                    listed.push(Listed::Folder(entry.into_path()));
                }
                Ok(entry) => listed.push(Listed::File(entry.into_path())),
                // A link back to a folder that is being listed has nothing new behind it.
                Err(cause) if cause.loop_ancestor().is_some() => {}
                Err(cause) => match (cause.io_error().map(io::Error::kind), cause.path()) {
                    (Some(ErrorKind::NotFound), Some(path)) => {
                        listed.push(Listed::Missing(path.to_owned()));
                    }
                    _ => return Err(io::Error::other(cause)),
                },
            }
        }
        Ok(listed)
    }

    fn open(&self, path: &Path, _: &Version) -> io::Result<Arc<dyn Handle>> {
        Ok(Arc::new(File::open(path)?))
    }

    fn resolve(&self, path: &Path) -> io::Result<PathBuf> {
        fs::canonicalize(path)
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
    Version {
        size: file.len(),
        modified: (file.mtime(), file.mtime_nsec()),
        inode: Inode { number: file.ino(), created: file.created().ok() },
        status_changed: (file.ctime(), file.ctime_nsec()),
    }
}

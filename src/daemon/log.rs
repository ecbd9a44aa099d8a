//! The daemon's log: a bounded file without a name, so that nothing is left behind. Every reader
//! holds it too, and so can tell why the daemon died.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::sync::{Mutex, OnceLock};

use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::sys::memfd::{MFdFlags, memfd_create};
use tracing::Level;

/// When the log grows past this size, its older half is dropped.
const MAX_BYTES: u64 = 256 << 10;

static FILE: OnceLock<File> = OnceLock::new();

/// Whether anybody reads the daemon's standard error.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stderr {
    /// Standard error gets a copy of each line.
    Watched,
    /// Standard error is redirected to the log, which so also catches panics and aborts.
    Unwatched,
}

/// Starts the log. A daemon that cannot have one still serves.
pub fn start(stderr: Stderr) {
    let file = memfd_create(c"batchring-log", MFdFlags::MFD_CLOEXEC).map(File::from);
    if let Ok(file) = file.or_else(|_| tempfile::tempfile()) {
        let _ = fcntl(&file, FcntlArg::F_SETFL(OFlag::O_APPEND));
        if stderr == Stderr::Unwatched {
            let _ = nix::unistd::dup2_stderr(&file);
        }
        let _ = FILE.set(file);
    }
    let level = std::env::var("BATCHRING_LOG").ok().and_then(|level| level.parse().ok());
    let lines = tracing_subscriber::fmt().with_max_level(level.unwrap_or(Level::INFO));
    let _ = lines.with_target(false).with_writer(Mutex::new(Lines(stderr))).try_init();
}

pub fn file() -> Option<&'static File> {
    FILE.get()
}

/// Where the log can be read while the daemon runs.
pub fn path() -> Option<String> {
    file().map(|file| format!("/proc/{}/fd/{}", std::process::id(), file.as_raw_fd()))
}

struct Lines(Stderr);

impl Write for Lines {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        if self.0 == Stderr::Watched {
            let _ = io::stderr().write_all(line);
        }
        let _ = file().map(|file| append(file, line));
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn append(mut file: &File, line: &[u8]) -> io::Result<()> {
    file.write_all(line)?;
    let size = file.metadata()?.len();
    if size <= MAX_BYTES {
        return Ok(());
    }
    let mut newer = vec![0; MAX_BYTES as usize / 2];
    file.read_exact_at(&mut newer, size - MAX_BYTES / 2)?;
    file.set_len(0)?;
    file.write_all(&newer[memchr::memchr(b'\n', &newer).map_or(0, |end| end + 1)..])
}

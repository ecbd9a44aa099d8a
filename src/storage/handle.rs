//! What local and remote files have in common once they are open.

use std::io;
use std::ops::Range;

use super::remote::Prefetched;
use super::version::Version;

/// An open file.
pub trait Handle: Send + Sync {
    /// Fills all of `buffer`.
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()>;

    /// The version that the file has now.
    fn version(&self) -> io::Result<Version>;

    /// The file's bytes as memory, which another process may change.
    fn map(&self) -> io::Result<memmap2::Mmap>;

    /// Starts to fetch a range that will be read, if the file is remote.
    fn prefetch(&self, _range: Range<u64>) -> Prefetched {
        Prefetched::default()
    }
}

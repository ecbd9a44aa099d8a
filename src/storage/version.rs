//! Whether a file is still the one that was listed. Every such question is answered here.

/// What a store says of a file without reading it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Version {
    pub size: u64,
    /// Seconds and nanoseconds.
    pub modified: (i64, i64),
}

impl Version {
    /// The time of the last write, which is the same on every machine that sees the file. Prepared
    /// folders hold a digest of these texts, so their form never changes.
    pub fn time(&self) -> String {
        format!("{}.{:09}", self.modified.0, self.modified.1)
    }
}

//! A record's address among a source's files.

/// Where a record is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Locator {
    pub file: u32,
    /// The record's first byte in the decoded text, its row in a table, or its number in an index.
    /// All count from 0.
    pub offset: u64,
}

impl Locator {
    pub fn start_of(file: usize) -> Self {
        Self { file: file as u32, offset: 0 }
    }
}

//! A digest of samples of a source's bytes, which tells a rewritten file from a copied one.

use std::collections::BTreeSet;

use super::Source;
use super::opening::evenly_spaced;
use crate::error::Result;
use crate::frozen::{CONTENT_FILES, CONTENT_SAMPLE_BYTES, CONTENT_SAMPLES};
use crate::order::portion;
use crate::storage::{Object, open_each};
use crate::text::digest;

impl Source {
    /// A remote source has none, as each sample would cost a request. Nor has one with a file that
    /// cannot be read, which is reported when the stream reaches it.
    pub fn content_digest(&self) -> Option<String> {
        if self.is_remote() {
            return None;
        }
        // A pass is partly through every file of several blocks, so to rewrite one of those would
        // lose documents even if the window holds none of it.
        let has_blocks = |&at: &usize| self.first_blocks[at + 1] - self.first_blocks[at] > 1;
        let large = Vec::from_iter((0..self.file_count()).filter(has_blocks));
        let large = evenly_spaced(large.len(), CONTENT_FILES.min(large.len())).map(|at| large[at]);
        let files = Vec::from_iter(BTreeSet::from_iter(large.chain(self.layouts.sample())));
        let each = (CONTENT_SAMPLES / files.len() as u64).max(2);
        open_each(&files, false, |&at| samples(&self.listing.files[at], each)).ok().map(digest)
    }

    /// The same for one file, of its first and last bytes.
    pub fn digest_of_ends(&self, file: u32) -> Option<String> {
        let file = Some(&self.listing.files[file as usize]).filter(|it| !it.is_remote())?;
        samples(file, 2).ok().map(|bytes| digest([bytes]))
    }
}

/// A file's size, and `count` samples from its first bytes to its last.
fn samples(file: &Object, count: u64) -> Result<Vec<u8>> {
    let mut bytes = vec![0; file.size().min(count * CONTENT_SAMPLE_BYTES) as usize];
    if bytes.len() as u64 == file.size() {
        file.read_at(&mut bytes, 0)?;
    } else {
        for (at, sample) in (0..).zip(bytes.chunks_mut(CONTENT_SAMPLE_BYTES as usize)) {
            file.read_at(sample, portion(file.size() - CONTENT_SAMPLE_BYTES, at, count - 1))?;
        }
    }
    bytes.extend(file.size().to_le_bytes());
    Ok(bytes)
}

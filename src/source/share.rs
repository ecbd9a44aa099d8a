//! Divides a source, in file order, into stretches of about equal size.

use super::Source;
use super::walk::place_in_file_order;
use crate::order::portion;

/// A stretch of an unshuffled pass.
pub struct Share {
    /// The place of its first block, or `None` if it is empty.
    pub start: Option<u64>,
    /// The place of the first block after it, if there is one.
    pub end: Option<u64>,
    pub bytes: u64,
}

impl Source {
    /// The size of the files that hold its records.
    pub fn bytes(&self) -> u64 {
        self.listing.files.iter().map(|file| file.size()).sum()
    }

    /// Share `index` of `count`. Runs are not divided, so shares may be uneven, or empty.
    pub fn share(&self, index: u32, count: u32) -> Share {
        let cut = |index: u32| match index == count {
            true => None,
            false => self.first_from(portion(self.bytes(), index.into(), count.into())),
        };
        let (start, end) = (cut(index), cut(index + 1));
        let [from, to] = [start, end].map(|cut| cut.map_or(self.bytes(), |(_, offset)| offset));
        let [start, end] = [start, end].map(|cut| cut.map(|(place, _)| place));
        Share { start: start.filter(|_| start != end), end, bytes: to - from }
    }

    /// The first block or run that starts `offset` or more into the files: its place and its offset.
    fn first_from(&self, offset: u64) -> Option<(u64, u64)> {
        let mut before = 0;
        for (at, file) in self.listing.files.iter().enumerate() {
            if before + file.size() >= offset {
                let [first_run, end_run] = [at, at + 1]
                    .map(|at| self.runs.partition_point(|run| (run.file as usize) < at));
                let blocks = self.first_blocks[at + 1] - self.first_blocks[at];
                // A file has blocks or runs, and they count as equally large.
                let parts = blocks + (end_run - first_run) as u64;
                let wanted = u128::from(offset.saturating_sub(before)) * u128::from(parts);
                let part = wanted.div_ceil(file.size().max(1).into()) as u64;
                if part < parts {
                    let place = match blocks {
                        0 => place_in_file_order(&self.runs, first_run + part as usize, None),
                        _ => place_in_file_order(
                            &self.runs,
                            first_run,
                            Some(self.first_blocks[at] + part),
                        ),
                    };
                    return Some((place, before + portion(file.size(), part, parts)));
                }
            }
            before += file.size();
        }
        None
    }
}

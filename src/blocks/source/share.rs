//! Divides a source, in file order, into stretches of about equal size.

use super::Source;
use super::division::Division;
use crate::order::portion;

/// A stretch of an unshuffled pass.
pub struct Share {
    /// The number of the share's first block, or `None` if the share is empty.
    pub start: Option<u64>,
    /// The number of the first block after the share, if there is one.
    pub end: Option<u64>,
    pub bytes: u64,
}

impl Source {
    /// Share `index` of `count`. Archives are not divided, so shares may be uneven, or empty.
    pub fn share(&self, index: u32, count: u32) -> Share {
        let cut = |index: u32| match index == count {
            true => None,
            false => self.first_from(portion(self.bytes(), index.into(), count.into())),
        };
        let (start, end) = (cut(index), cut(index + 1));
        let [from, to] = [start, end].map(|cut| cut.map_or(self.bytes(), |(_, offset)| offset));
        let [start, end] = [start, end].map(|cut| cut.map(|(block_number, _)| block_number));
        Share { start: start.filter(|_| start != end), end, bytes: to - from }
    }

    /// The first block number, `offset` or more into the files, at which a share may start; and its
    /// offset.
    fn first_from(&self, offset: u64) -> Option<(u64, u64)> {
        let (mut before, mut block_numbers_before) = (0, 0);
        for (at, file) in self.listing.files.iter().enumerate() {
            let (parts, block_numbers) = self.cuts_in(at);
            if before + file.size() >= offset {
                // A file's parts count as equally large.
                let wanted = u128::from(offset.saturating_sub(before)) * u128::from(parts);
                let part = wanted.div_ceil(file.size().max(1).into()) as u64;
                if part < parts {
                    let block_number = block_numbers_before + part;
                    return Some((block_number, before + portion(file.size(), part, parts)));
                }
            }
            (before, block_numbers_before) =
                (before + file.size(), block_numbers_before + block_numbers);
        }
        None
    }

    /// The number of a file's parts that can be entered without decoding all before them, and of
    /// its blocks or slices.
    fn cuts_in(&self, file: usize) -> (u64, u64) {
        let blocks = self.first_blocks[file + 1] - self.first_blocks[file];
        let runs = || self.layouts.known(file).map_or(0, |layout| layout.runs().len() as u64);
        let Division::Strands(strands) = &self.division else {
            unreachable!("no folder is prepared in stream version 1")
        };
        match strands.all.binary_search_by_key(&file, |strand| strand.file as usize) {
            Ok(at) => (if runs() > 1 { strands.all[at].slices } else { 1 }, strands.all[at].slices),
            Err(_) => (blocks, blocks),
        }
    }
}

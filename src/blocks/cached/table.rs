//! A table's stretches, and the rows of its slices.
//!
//! Each seed orders the row groups anew, and so cuts other slices. Stretches follow the groups.

use std::ops::Range;

use super::stretch::{StretchName, slices_of};
use crate::format::ordered_groups;
use crate::order::{Strand, portion};

/// Small groups are joined until they decode to this much. More than `MOST_GROUPS` would make a
/// shuffled pass tokenize too much at its start.
const LEAST_BYTES: u64 = 1 << 20;
const MOST_GROUPS: usize = 16;
/// A large group is divided into stretches of this size or more, and each into chunks.
const STRETCH_BYTES: u64 = 8 << 20;
const CHUNK_BYTES: u64 = 128 << 10;

/// A row group's rows, and about how many bytes it decodes to.
pub type GroupSize = (Range<u64>, u64);

pub struct TablePlan {
    /// Every stretch of the file in order, with the row at which it ends.
    stretches: Vec<(u64, StretchName)>,
    /// The rows of the strand's groups in its order, each with the number of rows up to its end.
    groups: Vec<(u64, Range<u64>)>,
    slices: u64,
}

impl TablePlan {
    pub fn new(sizes: &[GroupSize], strand: &Strand, order: Option<u64>) -> Self {
        let (mut stretches, mut first, mut bytes) = (Vec::new(), 0, 0);
        for (end, (rows, more)) in (1..).zip(sizes) {
            bytes += more;
            if bytes < LEAST_BYTES && end - first < MOST_GROUPS && end < sizes.len() {
                continue;
            }
            let (start, all) = (sizes[first].0.start, rows.end - sizes[first].0.start);
            // A footer may claim any size.
            let slices = bytes.div_ceil(CHUNK_BYTES).clamp(1, all.min(1 << 20));
            let count = (bytes / STRETCH_BYTES).clamp(1, slices);
            let runs = Some(first as u32..end as u32);
            let strand = Strand { file: strand.file, runs, bytes: 0, slices };
            stretches.extend((0..count).map(|index| {
                let end = start + portion(all, slices_of(&strand, index, count).end, slices);
                (end, StretchName::Slices { strand: strand.clone(), index, count, is_table: true })
            }));
            (first, bytes) = (end, 0);
        }
        let (groups, mut end) = (ordered_groups(strand.runs.clone(), sizes.len(), order), 0);
        let with_end = |group: usize| {
            let rows = sizes[group].0.clone();
            end += rows.end - rows.start;
            (end, rows)
        };
        Self {
            stretches,
            groups: groups.into_iter().map(with_end).collect(),
            slices: strand.slices,
        }
    }

    /// A slice's rows in its order, in runs that each lie in one stretch.
    pub fn rows_of(&self, slice: u64) -> Vec<(Range<u64>, &StretchName)> {
        let all = self.groups.last().map_or(0, |(end, _)| *end);
        let [mut done, end] = [slice, slice + 1].map(|it| portion(all, it, self.slices));
        let mut runs = Vec::new();
        while done < end {
            let (group_end, rows) = &self.groups[self.groups.partition_point(|it| it.0 <= done)];
            let row = rows.end - (group_end - done);
            let (stretch_end, name) =
                &self.stretches[self.stretches.partition_point(|it| it.0 <= row)];
            let count = (end.min(*group_end) - done).min(stretch_end - row);
            runs.push((row..row + count, name));
            done += count;
        }
        runs
    }
}

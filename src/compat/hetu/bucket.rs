//! Hetu's buckets: sequences to padded rows or packs, with their boundaries.

use std::cmp::Reverse;

use serde::Deserialize;

use super::greedy::sweep;
use crate::compat::reply::CompatReply;
use crate::error::{Result, fail};

#[derive(Deserialize)]
pub struct BucketPacking {
    max_seqlen: u32,
    /// A pack is padded to a multiple of this. A static shape is an alignment of `max_seqlen`.
    alignment: u32,
    grouping: Grouping,
    fullest_first: bool,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Grouping {
    OneEach,
    Greedy,
    Matrix { columns: usize },
}

impl BucketPacking {
    /// Packs sequences of these `lengths`. The other two arrays are the matrix's nonzero cells, in
    /// row order.
    ///
    /// Replies with four arrays: the pieces of all packs, each a sequence's index or minus a number
    /// of pads; how many pieces each pack has; the packs' `cu_seqlens` end to end; and each pack's
    /// real tokens. The tokens stay in the caller's arrays, so that they are copied only once.
    pub fn pack(
        &self,
        lengths: &[u32],
        marked_rows: &[i64],
        marked_columns: &[i64],
    ) -> Result<CompatReply> {
        let groups = match self.grouping {
            Grouping::OneEach => {
                self.check_lengths(lengths, 0)?;
                (0..lengths.len()).map(|index| vec![index]).collect()
            }
            Grouping::Greedy => self.greedy(lengths)?,
            Grouping::Matrix { columns } => {
                self.by_columns(lengths, columns, marked_rows, marked_columns)?
            }
        };
        let mut packs: Vec<_> = groups.iter().map(|group| (total(group, lengths), group)).collect();
        if self.fullest_first {
            packs.sort_by_key(|&(real, _)| Reverse(real));
        }
        Ok(self.lay_out(&packs, lengths))
    }

    fn greedy(&self, lengths: &[u32]) -> Result<Vec<Vec<usize>>> {
        self.check_lengths(lengths, 1)?;
        let groups = sweep(lengths, self.max_seqlen);
        if groups.iter().all(|group| self.fits(total(group, lengths))) {
            return Ok(groups);
        }
        // Aligning would carry a pack past `max_seqlen`, which is then no multiple of `alignment`.
        if let Some(index) = lengths.iter().position(|&len| !self.fits(len.into())) {
            fail!(Settings, "sequence {index} {}", self.too_wide(lengths[index].into()));
        }
        Ok(sweep(lengths, self.max_seqlen / self.alignment * self.alignment))
    }

    fn by_columns(
        &self,
        lengths: &[u32],
        columns: usize,
        marked_rows: &[i64],
        marked_columns: &[i64],
    ) -> Result<Vec<Vec<usize>>> {
        const MATRIX: &str = "batching_option_matrix";
        self.check_lengths(lengths, 1)?;
        let (mut groups, mut marks) = (vec![Vec::new(); columns], vec![0; lengths.len()]);
        for (&row, &column) in marked_rows.iter().zip(marked_columns) {
            groups[column as usize].push(row as usize);
            marks[row as usize] += 1;
        }
        if let Some(row) = marks.iter().position(|&count| count != 1) {
            let count = marks[row];
            fail!(Settings, "{MATRIX} puts sequence {row} into {count} packs: mark exactly one");
        }
        for (column, group) in groups.iter().enumerate() {
            match total(group, lengths) {
                0 => fail!(Settings, "column {column} of {MATRIX} has no sequence: remove it"),
                real if self.fits(real) => {}
                real => fail!(Settings, "column {column} of {MATRIX} {}", self.too_wide(real)),
            }
        }
        Ok(groups)
    }

    fn check_lengths(&self, lengths: &[u32], least: u32) -> Result<()> {
        for (index, &len) in lengths.iter().enumerate() {
            if len > self.max_seqlen {
                fail!(Settings, "sequence {index} {}", self.too_wide(len.into()));
            }
            if len < least {
                fail!(Settings, "sequence {index} is empty and cannot be packed: leave it out");
            }
        }
        Ok(())
    }

    fn too_wide(&self, real: u64) -> String {
        let Self { max_seqlen, alignment, .. } = *self;
        if real > max_seqlen.into() {
            return format!(
                "has {real} tokens, more than max_seqlen {max_seqlen}: \
                 raise max_seqlen, or give it fewer tokens"
            );
        }
        format!(
            "has {real} tokens, which alignment {alignment} pads to {}, past max_seqlen \
             {max_seqlen}: make max_seqlen a multiple of alignment",
            self.width(real)
        )
    }

    fn width(&self, real: u64) -> u64 {
        real.max(1).next_multiple_of(self.alignment.into())
    }

    fn fits(&self, real: u64) -> bool {
        self.width(real) <= self.max_seqlen.into()
    }

    fn lay_out(&self, packs: &[(u64, &Vec<usize>)], lengths: &[u32]) -> CompatReply {
        let mut boundaries: Vec<i32> = Vec::new();
        let [mut pieces, mut piece_counts, mut reals] = [const { Vec::new() }; 3];
        for &(real, group) in packs {
            let (first_piece, width, mut end) = (pieces.len(), self.width(real), 0);
            boundaries.push(0);
            for &index in group.iter().filter(|&&index| lengths[index] > 0) {
                pieces.push(index as i64);
                end += lengths[index] as i32;
                boundaries.push(end);
            }
            if width > real {
                pieces.push(-((width - real) as i64));
                boundaries.push(width as i32);
            }
            piece_counts.push((pieces.len() - first_piece) as i64);
            reals.push(real as i64);
        }
        CompatReply::default().with(pieces).with(piece_counts).with(boundaries).with(reals)
    }
}

fn total(group: &[usize], lengths: &[u32]) -> u64 {
    group.iter().map(|&index| u64::from(lengths[index])).sum()
}

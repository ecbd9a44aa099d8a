//! Which part of a source an entry holds.

use std::ops::Range;

use crate::order::{Permutation, Shuffle, Strand, portion};

/// The blocks in a stretch of those that can be read alone.
const BLOCKS: u64 = 32;
/// A stretch of an archive has at least this many stored bytes, and less than twice as many.
const ARCHIVE_BYTES: u64 = 2 << 20;

/// `None` is the order of the files.
pub type PassOrder = Option<Shuffle>;

#[derive(Clone, PartialEq, Eq, Hash)]
pub enum StretchName {
    /// Blocks that can be read alone, and that follow each other in some pass. Those that follow each
    /// other in a file are needed at quite different times.
    Blocks { order: PassOrder, index: u64 },
    /// One such block, if a stretch of another pass has it.
    Earlier(u64),
    /// Share `index` of a strand's slices, which are in file order.
    Slices { strand: Strand, index: u64, count: u64, is_table: bool },
    /// The row groups of a table, as one strand of it goes through them.
    Groups { strand: Strand, order: Option<u64> },
}

impl StretchName {
    pub fn of_archive(strand: &Strand, slice: u64) -> Self {
        let count = (strand.bytes / ARCHIVE_BYTES).max(1);
        let index = crate::order::portion_of(slice, strand.slices, count);
        Self::Slices { strand: strand.clone(), index, count, is_table: false }
    }

    /// The stretch whose decoder goes on with this one.
    pub fn previous(&self) -> Option<Self> {
        let mut previous = self.clone();
        let Self::Slices { index, .. } = &mut previous else { return None };
        *index = index.checked_sub(1)?;
        Some(previous)
    }

    pub fn file(&self) -> Option<u32> {
        match self {
            Self::Slices { strand, .. } | Self::Groups { strand, .. } => Some(strand.file),
            Self::Blocks { .. } | Self::Earlier(_) => None,
        }
    }
}

pub fn slices_of(strand: &Strand, index: u64, count: u64) -> Range<u64> {
    portion(strand.slices, index, count)..portion(strand.slices, index + 1, count)
}

/// The index of the stretch that has a block, which is one of `all`.
pub fn index_of_block(number: u64, all: u64, order: PassOrder) -> u64 {
    permutation(all, order).map_or(number, |order| order.index_of(number)) / BLOCKS
}

pub fn blocks_of(index: u64, all: u64, order: PassOrder) -> impl Iterator<Item = u64> {
    let (turns, order) = (index * BLOCKS..all.min((index + 1) * BLOCKS), permutation(all, order));
    turns.map(move |turn| order.as_ref().map_or(turn, |order| order.get(turn)))
}

fn permutation(all: u64, order: PassOrder) -> Option<Permutation> {
    order.map(|shuffle| shuffle.of_blocks(all))
}

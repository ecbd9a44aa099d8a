//! Row groups end to end, cut into slices of equally many rows.

use std::collections::VecDeque;
use std::sync::Arc;

use super::rows::Rows;
use super::table::Table;
use crate::error::Result;
use crate::format::{Chunk, Decoder, Slicing};
use crate::frozen::PART_BYTES;
use crate::order::{Purpose, Rng, portion, portion_of};
use crate::storage::ReadAhead;

/// Of a remote file, up to this many row groups are fetched before they are reached, and this much
/// of each column in them.
const MOST_GROUPS_AHEAD: usize = 16;
const FIRST_FETCH_BYTES: u64 = 2 << 20;

pub struct Slices {
    table: Arc<Table>,
    /// The row groups that have not been begun, the next at the back.
    waiting: Vec<usize>,
    /// Those that come before them, and are being fetched.
    upcoming: VecDeque<Rows>,
    current: Option<Rows>,
    /// Of all the row groups, and of those rows that lie behind.
    rows: u64,
    rows_done: u64,
    slices: u64,
    /// The one that the next chunk belongs to.
    pub slice: u64,
    repeats_damage: bool,
}

impl Slices {
    /// It starts with the row group in which the first wanted slice does.
    pub fn new(table: Arc<Table>, slicing: &Slicing) -> Self {
        let runs = slicing.runs.clone().unwrap_or(0..table.row_groups.len() as u32);
        let mut waiting: Vec<_> = runs.map(|run| run as usize).collect();
        if let Some(seed) = slicing.order {
            Rng::new(seed, Purpose::RowGroups, &[]).shuffle(&mut waiting);
        }
        waiting.reverse();
        let rows_of = |group: usize| table.row_groups[group].rows;
        let rows = waiting.iter().map(|&group| rows_of(group)).sum();
        let (first_row, mut rows_done) = (portion(rows, slicing.first, slicing.slices), 0);
        while let Some(group) = waiting.pop_if(|group| rows_done + rows_of(*group) <= first_row) {
            rows_done += rows_of(group);
        }
        let slice = portion_of(rows_done, rows, slicing.slices).min(slicing.first);
        let &Slicing { slices, repeats_damage, .. } = slicing;
        let (upcoming, current) = (VecDeque::new(), None);
        Self { table, waiting, upcoming, current, rows, rows_done, slices, slice, repeats_damage }
    }

    /// Each call may get one row group further ahead, so one who stops early has wasted little.
    fn next_group(&mut self) -> Rows {
        let most = if self.table.file.is_remote() { MOST_GROUPS_AHEAD } else { 0 };
        let wanted = 1 + most.min(self.upcoming.len() + 1);
        let later =
            |upcoming: &VecDeque<Rows>| upcoming.iter().skip(1).map(Rows::stored_bytes).sum();
        while self.upcoming.len() < wanted
            && ReadAhead::share() > later(&self.upcoming)
            && let Some(group) = self.waiting.pop()
        {
            let rows = Rows::new(self.table.clone(), group);
            rows.fetch(FIRST_FETCH_BYTES);
            self.upcoming.push_back(rows);
        }
        self.upcoming.pop_front().expect("rows are left")
    }
}

impl Decoder for Slices {
    fn next_chunk(&mut self) -> Result<Chunk> {
        let end = portion(self.rows, self.slice + 1, self.slices);
        let (mut chunk, mut room) = (Chunk::default(), PART_BYTES as i64);
        while self.rows_done < end && room > 0 {
            let rows = self.current.take().unwrap_or_else(|| self.next_group());
            let rows = self.current.insert(rows);
            chunk.entries.extend(rows.damage().filter(|_| self.repeats_damage));
            let left = rows.left();
            rows.take(left.min(end - self.rows_done), &mut room, &mut chunk)?;
            self.rows_done += left - rows.left();
            self.current.take_if(|rows| rows.left() == 0);
        }
        chunk.continues = self.rows_done < end;
        self.slice += u64::from(!chunk.continues);
        chunk.is_last = self.rows_done == self.rows;
        Ok(chunk)
    }

    fn memory_bytes(&self) -> u64 {
        self.current.as_ref().map_or(0, Rows::memory_bytes)
    }
}

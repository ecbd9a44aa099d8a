//! Reading a table whose rows come in groups that are decoded alone: Parquet's and Arrow's.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use super::guard::Fault;
use super::{Chunk, Decoder, Entry, Records, Slicing};
use crate::error::Result;
use crate::frozen::{BLOCK_BYTES, PART_BYTES, ROW_BYTES};
use crate::order::{Purpose, Rng, portion, portion_of};
use crate::record::rules::Syntax;
use crate::storage::Object;

/// In a remote file, up to this many groups are fetched before they are reached, starting with this
/// many bytes of each column.
const MOST_GROUPS_AHEAD: usize = 16;
const FIRST_FETCH_BYTES: u64 = 2 << 20;

/// A table, which is read as [`Records`] whose runs are its groups.
pub trait Groups: Send + Sync + 'static {
    type Reader: ReadRows;

    /// As [`Records::name`].
    const NAME: &str;

    /// As [`Records::may_hold_examples`].
    fn may_hold_examples(&self) -> bool;

    fn file(&self) -> &Object;

    fn count(&self) -> usize;

    /// The numbers of a group's rows in the file. No group is empty.
    fn rows(&self, group: usize) -> Range<u64>;

    /// About how many bytes a group decodes to.
    fn decoded_bytes(&self, group: usize) -> u64;

    fn read(self: Arc<Self>, group: usize) -> Self::Reader;
}

/// One group's rows, which are asked for in order.
pub trait ReadRows: Send {
    /// Appends the row's bytes to `out`. `None` is a row that is no part of the data.
    fn read_row(&mut self, row: u64, out: &mut Vec<u8>) -> Result<Option<Entry>, Fault>;

    /// Appends the JSON of that row's fields for `id_key` and `keep`, if either is set.
    fn read_labels(&mut self, row: u64, out: &mut Vec<u8>) -> Result<Option<Range<usize>>, Fault>;

    /// In stream version 1, what the row that was read last adds to its block's size.
    fn bytes_in_version_1(&self) -> Option<usize>;

    /// How many of the last row's bytes are of columns that count towards no block's size.
    fn unmeasured_bytes(&self) -> usize;

    /// Starts to fetch the group, if the file is remote. The first `sure` bytes of each column will
    /// be read.
    fn fetch(&self, _sure: u64) {}

    /// The stored size of the group's columns that are read.
    fn stored_bytes(&self) -> u64;

    /// As [`Decoder::memory_bytes`].
    fn memory_bytes(&self) -> u64;
}

impl<T: Groups> Records for Arc<T> {
    fn name(&self) -> String {
        T::NAME.into()
    }

    fn syntax(&self) -> Syntax {
        Syntax::Value
    }

    fn may_hold_examples(&self) -> bool {
        T::may_hold_examples(self)
    }

    fn runs(&self) -> Vec<u64> {
        (0..self.count()).map(|group| self.decoded_bytes(group)).collect()
    }

    fn groups(&self) -> Option<Vec<Range<u64>>> {
        Some((0..self.count()).map(|group| self.rows(group)).collect())
    }

    fn open_run(&self, group: usize) -> Result<Box<dyn Decoder>> {
        Ok(Box::new(BlockDecoder { table: self.clone(), groups: group..group + 1, rows: None }))
    }

    fn open_slices(&self, slicing: &Slicing) -> Result<(u64, Box<dyn Decoder>)> {
        Ok(open_slices(self, slicing))
    }

    /// Starts with the group that has `row`.
    fn open_at(&self, row: u64) -> Result<Box<dyn Decoder>> {
        let first = (0..self.count()).take_while(|&group| self.rows(group).end <= row).count();
        Ok(Box::new(BlockDecoder { table: self.clone(), groups: first..self.count(), rows: None }))
    }
}

/// The groups of a [`Slicing`] with these `runs` and this `order`, in a table that has `count`.
pub fn ordered_groups(runs: Option<Range<u32>>, count: usize, order: Option<u64>) -> Vec<usize> {
    let mut groups = Vec::from_iter(runs.unwrap_or(0..count as u32).map(|run| run as usize));
    if let Some(seed) = order {
        Rng::new(seed, Purpose::RowGroups, &[]).shuffle(&mut groups);
    }
    groups
}

/// Lays the groups end to end, and cuts them into slices of equally many rows. The decoder starts
/// with the group in which the first wanted slice starts.
fn open_slices<T: Groups>(table: &Arc<T>, slicing: &Slicing) -> (u64, Box<dyn Decoder>) {
    let mut waiting = ordered_groups(slicing.runs.clone(), table.count(), slicing.order);
    waiting.reverse();
    let rows_of = |group: usize| table.rows(group).end - table.rows(group).start;
    let rows = waiting.iter().map(|&group| rows_of(group)).sum();
    let (first_row, mut rows_done) = (portion(rows, slicing.first, slicing.slices), 0);
    while let Some(group) = waiting.pop_if(|group| rows_done + rows_of(*group) <= first_row) {
        rows_done += rows_of(group);
    }
    let slice = portion_of(rows_done, rows, slicing.slices).min(slicing.first);
    let (table, &Slicing { slices, repeats_damage, .. }) = (table.clone(), slicing);
    let slices = SliceDecoder {
        table,
        waiting,
        upcoming: VecDeque::new(),
        current: None,
        rows,
        rows_done,
        slices,
        slice,
        repeats_damage,
    };
    (slice, Box::new(slices))
}

/// A group that is being read, and the rows that it has left.
struct OpenGroup<R> {
    reader: R,
    left: Range<u64>,
    /// The first row that cannot be read, and why.
    damage: Option<(u64, String)>,
}

impl<R: ReadRows> OpenGroup<R> {
    fn new<T: Groups<Reader = R>>(table: &Arc<T>, group: usize) -> Self {
        Self { reader: table.clone().read(group), left: table.rows(group), damage: None }
    }

    /// The bad record that stands for the rest of the group, once damage has been met.
    fn damage(&self) -> Option<(u64, Entry)> {
        self.damage.clone().map(|(row, cause)| (row, Entry::Bad(cause.into())))
    }

    /// Reads the next row, and takes its size from `room`. Its labels do not count.
    fn read(
        &mut self,
        row: u64,
        room: &mut i64,
        out: &mut Vec<u8>,
    ) -> Result<Option<Entry>, Fault> {
        let bytes_before = out.len();
        let Some(entry) = self.reader.read_row(row, out)? else { return Ok(None) };
        let bytes = out.len() - bytes_before + entry.bytes_of_ids();
        let bytes = bytes.saturating_sub(self.reader.unmeasured_bytes());
        *room -= (ROW_BYTES + self.reader.bytes_in_version_1().unwrap_or(bytes)) as i64;
        Ok(Some(entry.with_labels(self.reader.read_labels(row, out)?)))
    }

    /// Moves up to `rows` rows into `chunk`, stops after the one that uses up `room`, and returns
    /// how many it has moved.
    fn take(&mut self, rows: u64, room: &mut i64, chunk: &mut Chunk) -> Result<u64> {
        let (start, end) =
            (self.left.start, self.left.end.min(self.left.start.saturating_add(rows)));
        while self.damage.is_none() && *room > 0 && self.left.start < end {
            let (row, room_before) = (self.left.start, *room);
            match self.read(row, room, &mut chunk.bytes) {
                Ok(None) => {}
                Ok(Some(entry)) => {
                    chunk.entries.push((row, entry));
                    chunk
                        .row_bytes
                        .push((row, (room_before - *room).try_into().unwrap_or(u32::MAX)));
                }
                Err(Fault::Machine(error)) => return Err(error),
                Err(Fault::Damage(cause)) => {
                    let (first, last) = (row + 1, self.left.end);
                    self.damage =
                        Some((row, format!("rows {first} to {last} cannot be read: {cause}")));
                    chunk.entries.extend(self.damage());
                }
            }
            self.left.start += 1;
        }
        if self.damage.is_some() {
            self.left.start = end;
        }
        Ok(self.left.start - start)
    }
}

/// Gives groups in file order, in chunks of a block's size.
struct BlockDecoder<T: Groups> {
    table: Arc<T>,
    /// The groups that have not been begun.
    groups: Range<usize>,
    rows: Option<OpenGroup<T::Reader>>,
}

impl<T: Groups> Decoder for BlockDecoder<T> {
    fn next_chunk(&mut self) -> Result<Chunk> {
        let mut chunk = Chunk::default();
        let next = || self.groups.next().map(|group| OpenGroup::new(&self.table, group));
        if let Some(mut rows) = self.rows.take().or_else(next) {
            let (start, all) = (rows.left.start, self.table.rows(self.table.count() - 1).end);
            rows.take(u64::MAX, &mut (BLOCK_BYTES as i64), &mut chunk)?;
            let bytes_before = |row| portion(self.table.file().size(), row, all);
            chunk.stored_bytes = bytes_before(rows.left.start) - bytes_before(start);
            self.rows = Some(rows).filter(|rows| !rows.left.is_empty());
        }
        chunk.is_last = self.rows.is_none() && self.groups.is_empty();
        Ok(chunk)
    }

    fn memory_bytes(&self) -> u64 {
        self.rows.as_ref().map_or(0, |rows| rows.reader.memory_bytes())
    }
}

/// Gives groups in a slicing's order, in a chunk for each slice or part of one.
struct SliceDecoder<T: Groups> {
    table: Arc<T>,
    /// The groups that have not been begun, the next at the back.
    waiting: Vec<usize>,
    /// The groups that come before `waiting`, and are being fetched.
    upcoming: VecDeque<OpenGroup<T::Reader>>,
    current: Option<OpenGroup<T::Reader>>,
    /// The rows of all the groups, and how many of them have been read or passed over.
    rows: u64,
    rows_done: u64,
    slices: u64,
    /// The slice that the next chunk belongs to.
    slice: u64,
    repeats_damage: bool,
}

impl<T: Groups> SliceDecoder<T> {
    /// Each call may fetch one group further ahead, so a reader that stops early has wasted little.
    fn next_group(&mut self) -> OpenGroup<T::Reader> {
        let most = if self.table.file().is_remote() { MOST_GROUPS_AHEAD } else { 0 };
        let wanted = 1 + most.min(self.upcoming.len() + 1);
        let later = |upcoming: &VecDeque<OpenGroup<T::Reader>>| {
            upcoming.iter().skip(1).map(|rows| rows.reader.stored_bytes()).sum()
        };
        while self.upcoming.len() < wanted
            && self.table.file().prefetch_bytes() > later(&self.upcoming)
            && let Some(group) = self.waiting.pop()
        {
            let rows = OpenGroup::new(&self.table, group);
            rows.reader.fetch(FIRST_FETCH_BYTES);
            self.upcoming.push_back(rows);
        }
        self.upcoming.pop_front().expect("rows are left")
    }
}

impl<T: Groups> Decoder for SliceDecoder<T> {
    fn next_chunk(&mut self) -> Result<Chunk> {
        let end = portion(self.rows, self.slice + 1, self.slices);
        let (mut chunk, mut room) = (Chunk::default(), PART_BYTES as i64);
        while self.rows_done < end && room > 0 {
            let rows = self.current.take().unwrap_or_else(|| self.next_group());
            let rows = self.current.insert(rows);
            chunk.entries.extend(rows.damage().filter(|_| self.repeats_damage));
            self.rows_done += rows.take(end - self.rows_done, &mut room, &mut chunk)?;
            self.current.take_if(|rows| rows.left.is_empty());
        }
        chunk.continues = self.rows_done < end;
        self.slice += u64::from(!chunk.continues);
        chunk.is_last = self.rows_done == self.rows;
        Ok(chunk)
    }

    fn memory_bytes(&self) -> u64 {
        self.current.as_ref().map_or(0, |rows| rows.reader.memory_bytes())
    }
}

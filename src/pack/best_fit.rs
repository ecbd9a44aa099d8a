//! Best-fit decreasing, in O(n log n).

use std::collections::BinaryHeap;

use super::{Rows, Segment};

/// Puts each segment, longest first, into the fullest row that still has room for it.
///
/// Ties go to the earlier segment and the earlier row. The result keeps the given order as far as
/// it can: within a row, and among the rows' first segments.
pub fn best_fit(segments: &[Segment], seq_len: u32) -> Rows {
    let indices = 0..u32::try_from(segments.len()).expect("a window has fewer than 2^32 segments");
    let by_length = indices.zip(segments).map(|(index, segment)| pair(!segment.len, index));
    let mut longest_first: Vec<u64> = by_length.collect();
    longest_first.sort_unstable();

    let mut row_of = vec![0; segments.len()];
    let mut row_sizes: Vec<usize> = Vec::new();
    let mut open = OpenRows::default();
    for (len, index) in longest_first.into_iter().map(unpair).map(|(len, index)| (!len, index)) {
        let (room, row) = open.take_fullest_for(len).unwrap_or_else(|| {
            row_sizes.push(0);
            (seq_len, row_sizes.len() as u32 - 1)
        });
        row_of[index as usize] = row as usize;
        row_sizes[row as usize] += 1;
        open.put_back(room - len, row, len);
    }

    // A row is given its index when its first segment comes.
    let mut packed = Rows { segments: segments.to_vec(), rows: Vec::new() };
    let mut next_in_row = vec![None; row_sizes.len()];
    for (&segment, row) in segments.iter().zip(row_of) {
        let next = next_in_row[row].get_or_insert_with(|| {
            let start = packed.rows.last().map_or(0, |row| row.end);
            packed.rows.push(start..start + row_sizes[row]);
            start
        });
        packed.segments[*next] = segment;
        *next += 1;
    }
    packed
}

/// The rows that have room left, each as the `pair` of its room and its number.
///
/// Segments come longest first. So a row that starts to fit is fuller than all that fitted before,
/// and so is the row that has just been added to: the rows that fit form a stack.
#[derive(Default)]
struct OpenRows {
    /// The fullest is last.
    fitting: Vec<u64>,
    too_full: BinaryHeap<u64>,
}

impl OpenRows {
    /// The row's room and number. `len` never grows from one call to the next.
    fn take_fullest_for(&mut self, len: u32) -> Option<(u32, u32)> {
        while self.too_full.peek().is_some_and(|&emptiest| emptiest >= pair(len, 0)) {
            self.fitting.extend(self.too_full.pop());
        }
        self.fitting.pop().map(unpair)
    }

    /// Returns the row that was taken for a segment of `len`, with the `room` that it has left.
    fn put_back(&mut self, room: u32, row: u32, len: u32) {
        if room >= len {
            self.fitting.push(pair(room, row));
        } else if room > 0 {
            self.too_full.push(pair(room, row));
        }
    }
}

/// Orders as the tuple does, in one comparison. Every machine packs all ranks' rows, so on prepared
/// data this file is much of a daemon's work.
fn pair(first: u32, second: u32) -> u64 {
    u64::from(first) << 32 | u64::from(second)
}

fn unpair(pair: u64) -> (u32, u32) {
    ((pair >> 32) as u32, pair as u32)
}

//! Best-fit decreasing, in O(n log n).

use std::collections::BinaryHeap;

use super::{Rows, Segment};

/// Puts each segment, longest first, into the fullest row that still has room for it.
///
/// Ties go to the earlier segment and the earlier row. The result keeps the given order as far as
/// it can: within a row, and among the rows' first segments.
pub fn best_fit(segments: &[Segment], seq_len: u32) -> Rows {
    let mut row_of = vec![0; segments.len()];
    let mut row_sizes: Vec<usize> = Vec::new();
    let mut open = OpenRows::default();
    for (len, index) in longest_first(segments).into_iter().map(unpair) {
        let (room, row) = open.take_fullest_for(len).unwrap_or_else(|| {
            row_sizes.push(0);
            (seq_len, row_sizes.len() as u32 - 1)
        });
        row_of[index as usize] = row;
        row_sizes[row as usize] += 1;
        open.put_back(room - len, row, len);
    }

    // A row is given its index when its first segment comes.
    let mut packed = Rows { segments: segments.to_vec(), rows: Vec::new() };
    let mut next_in_row = vec![None; row_sizes.len()];
    for (&segment, row) in segments.iter().zip(row_of) {
        let next = next_in_row[row as usize].get_or_insert_with(|| {
            let start = packed.rows.last().map_or(0, |row| row.end);
            packed.rows.push(start..start + row_sizes[row as usize]);
            start
        });
        packed.segments[*next] = segment;
        *next += 1;
    }
    packed
}

/// Returns the `pair` of each segment's length and index, longest first. It is a radix sort, in
/// which the usual lengths have one digit.
fn longest_first(segments: &[Segment]) -> Vec<u64> {
    const DIGIT_BITS: u32 = 14;
    let indices = 0..u32::try_from(segments.len()).expect("a window has fewer than 2^32 segments");
    let mut sorted: Vec<_> = indices.zip(segments).map(|(index, it)| pair(it.len, index)).collect();
    let longest = segments.iter().map(|segment| segment.len).max().unwrap_or(0);
    for shift in (0..u32::BITS - longest.leading_zeros()).step_by(DIGIT_BITS as usize) {
        let digit = |pair: u64| (unpair(pair).0 >> shift) as usize % (1 << DIGIT_BITS);
        let mut places = vec![0; (1 << DIGIT_BITS).min((longest >> shift) as usize + 1)];
        sorted.iter().for_each(|&pair| places[digit(pair)] += 1);
        places.iter_mut().rfold(0, |before, place| before + std::mem::replace(place, before));
        for pair in std::mem::replace(&mut sorted, vec![0; segments.len()]) {
            sorted[places[digit(pair)]] = pair;
            places[digit(pair)] += 1;
        }
    }
    sorted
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
    /// Returns the row's room and number. `len` must never grow from one call to the next.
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

/// Joins two numbers into one that orders as their tuple would, in one comparison. Speed matters
/// here because every machine packs the rows of all ranks, which on prepared data is much of a
/// daemon's work.
fn pair(first: u32, second: u32) -> u64 {
    u64::from(first) << 32 | u64::from(second)
}

fn unpair(pair: u64) -> (u32, u32) {
    ((pair >> 32) as u32, pair as u32)
}

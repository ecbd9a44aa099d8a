//! Best-fit decreasing, in O(n log n).

use std::collections::BTreeSet;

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
    let mut open_by_room = BTreeSet::new();
    for (len, index) in longest_first.into_iter().map(unpair).map(|(len, index)| (!len, index)) {
        let fullest = open_by_room.extract_if(pair(len, 0).., |_| true).next();
        let (room, row) = fullest.map(unpair).unwrap_or_else(|| {
            row_sizes.push(0);
            (seq_len, row_sizes.len() as u32 - 1)
        });
        row_of[index as usize] = row as usize;
        row_sizes[row as usize] += 1;
        if room > len {
            open_by_room.insert(pair(room - len, row));
        }
    }

    // A row is given its place when its first segment comes.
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

/// Orders as the tuple does, in one comparison. Every machine packs all ranks' rows, so on prepared
/// data this file is much of a daemon's work.
fn pair(first: u32, second: u32) -> u64 {
    u64::from(first) << 32 | u64::from(second)
}

fn unpair(pair: u64) -> (u32, u32) {
    ((pair >> 32) as u32, pair as u32)
}

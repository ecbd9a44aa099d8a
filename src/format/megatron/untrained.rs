//! The file of ours beside a `.bin` that holds the runs of tokens without loss.
//!
//! After the header, each run is its first token and its end, counted through the whole `.bin`.

use std::ops::Range;

use crate::format::Extent;

pub const EXTENSION: &str = "untrained";

/// The file's header is as long as one run, and its last byte is a version.
pub const HEADER: &[u8; RUN_BYTES] = b"batchring-mask\0\x01";
const RUN_BYTES: usize = 16;

/// The size of a file of `runs`. A file of none has no header either.
pub fn file_bytes(runs: u64) -> u64 {
    if runs > 0 { (runs + 1) * RUN_BYTES as u64 } else { 0 }
}

/// A run of the document that starts at `first_token`, as it is stored.
pub fn encode(first_token: u64, run: Range<u32>) -> [u8; RUN_BYTES] {
    bytemuck::cast([run.start, run.end].map(|at| (first_token + u64::from(at)).to_le_bytes()))
}

pub fn is_sound(bytes: &[u8]) -> bool {
    bytes.starts_with(HEADER) && bytes.len().is_multiple_of(RUN_BYTES)
}

/// Appends a document's runs, counted from its start.
pub fn append_runs(bytes: &[u8], extent: Extent, out: &mut Vec<Range<u32>>) {
    let (first, end) = (extent.first_token, extent.first_token + u64::from(extent.len));
    let runs = bytes[HEADER.len()..].as_chunks::<8>().0.as_chunks::<2>().0;
    let from = runs.partition_point(|run| u64::from_le_bytes(run[0]) < first);
    let runs = runs[from..].iter().map(|run| run.map(u64::from_le_bytes));
    let mut done = first;
    for [start, stop] in runs.take_while(|run| run[0] < end) {
        let start = start.max(done);
        done = stop.clamp(start, end);
        out.push((start - first) as u32..(done - first) as u32);
    }
}

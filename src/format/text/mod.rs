//! Text files, plain or compressed: JSON, CSV, lines of ids, and prose.

mod csv;
mod cutter;
mod decode;
mod family;
mod file;
mod json_values;
mod line_count;
mod lines;
mod records;
mod scanned;
mod scanner;
mod sliced;
mod sniff;
mod zstd_frames;

pub(super) use family::FAMILY;
pub(super) use sniff::Head;

//! Parquet files. Each row group is a run.

mod library;
mod nested;
mod rows;
mod table;

use std::sync::Arc;

use super::names::has_extension;
use super::refusal::{ANY_FORMAT, FETCH_AGAIN};
use super::{DataFile, Family, Guess, Layout, OpenError, Probe};
use crate::error::Result;
use crate::job::Format;
use table::ParquetTable;

const SIGNATURE: &[u8] = b"PAR1";
/// This much of a remote file's end is fetched along with its start. It holds most footers.
const TAIL_BYTES: u64 = 64 << 10;

pub(super) const FAMILY: Family = Family {
    extensions: &["parquet", "parq", "pq"],
    guess: |file| is_named(file).then_some(Guess::Table),
    open,
};

fn is_named(file: &DataFile) -> bool {
    file.format == Format::Parquet || has_extension(&file.path, FAMILY.extensions)
}

fn open(probe: &mut Probe) -> Result<Option<Layout>, OpenError> {
    let (file, rules, size) = (probe.file, probe.rules(), probe.file.size());
    let _tail = is_named(file).then(|| file.prefetch(size.saturating_sub(TAIL_BYTES)..size));
    let head = probe.head()?;
    // Prose may start with the signature too, as PAR1 is a gene.
    let is_parquet = head.bytes.starts_with(SIGNATURE) && (is_named(file) || !head.is_printable());
    let verdict = match (is_parquet, file.format) {
        (true, _) if head.is_compressed() => {
            ("a Parquet file, compressed as a whole", "decompress it first")
        }
        (true, Format::Auto | Format::Parquet) => {
            let table =
                Arc::new(ParquetTable::open(&file.object, rules, probe.reading.in_version_1)?);
            return Ok(Some(Layout::Records(Box::new(table))));
        }
        (true, _) => ("a Parquet file", ANY_FORMAT),
        (_, Format::Parquet) => ("not a Parquet file", "leave format out"),
        _ if head.bytes.is_empty() && has_extension(&file.path, &["parquet"]) => {
            ("empty, so it is not a valid Parquet file", FETCH_AGAIN)
        }
        _ => return Ok(None),
    };
    Err(verdict.into())
}

//! Recognising a text file.

use super::csv::CsvTable;
use super::file::Text;
use super::sniff;
use crate::format::names::{self, has_extension};
use crate::format::{DataFile, Family, Guess, Layout, OpenError, Probe};
use crate::frozen::BLOCK_BYTES;
use crate::job::Format;
use crate::record::rules::Syntax;

#[rustfmt::skip]
pub const FAMILY: Family = Family {
    extensions: &[
        "jsonl", "ndjson", "jsonlines", "ldjson", "jl", "json", "ids", "csv", "tsv",
        "gz", "gzip", "zst", "zstd", "bz2", "xz", "lz4", "br",
    ],
    guess: |file| Some(guess(file)),
    open,
};

fn guess(file: &DataFile) -> Guess {
    let inner = names::uncompressed(&file.path);
    let (is_whole, is_lines) = match file.format {
        format if format.is_delimited() => return Guess::Archive,
        Format::Auto if has_extension(inner, names::TABLES) => return Guess::Archive,
        Format::Text => (true, false),
        Format::Lines | Format::Ids => (false, true),
        Format::Auto => (
            has_extension(inner, names::PROSE),
            has_extension(inner, names::JSON_LINES) || has_extension(inner, &["ids"]),
        ),
        Format::Json | Format::Jsonl => (false, has_extension(inner, names::JSON_LINES)),
        _ => (false, false),
    };
    match inner != file.path {
        true if is_whole => Guess::Blocks(1),
        true => Guess::Archive,
        false if is_lines || file.size() <= BLOCK_BYTES => {
            Guess::Blocks(file.size().div_ceil(BLOCK_BYTES))
        }
        false => Guess::Unknown,
    }
}

fn open(probe: &mut Probe) -> Result<Option<Layout>, OpenError> {
    let head = std::mem::take(probe.head()?);
    let window_bytes = head.window_bytes;
    let (coding, syntax, is_bare_lists) = sniff::sniff(probe.file, head, probe.rules())?;
    let counts_as_array = is_bare_lists && probe.reading.in_version_1;
    let text =
        Text { file: probe.file.object.clone(), coding, syntax, window_bytes, counts_as_array };
    if syntax != Syntax::Cells {
        return Ok(Some(Layout::Records(Box::new(text))));
    }
    let (format, name) = (probe.file.format, names::uncompressed(&probe.file.path));
    let is_named_tsv = format == Format::Auto && has_extension(name, &["tsv"]);
    let format = if is_named_tsv { Format::Tsv } else { format };
    Ok(Some(Layout::Records(Box::new(CsvTable::open(text, format, probe.rules())?))))
}

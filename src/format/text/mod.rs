//! Text files, plain or compressed: JSON, CSV, lines of ids, and prose.

mod csv;
mod cutter;
mod decode;
mod json_values;
mod line_count;
mod lines;
mod scanner;
mod sliced;
mod sniff;
mod zstd_frames;

use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use super::names::{self, has_extension};
use super::{
    Chunk, DataFile, Decoder, Family, Guess, Layout, LineAndColumn, Lookup, OpenError, Probe,
    Records, Slicing,
};
use crate::error::Result;
use crate::frozen::{BLOCK_BYTES, USUAL_COMPRESSION};
use crate::job::Format;
use crate::record::rules::Syntax;
use crate::storage::Object;
use cutter::Cutter;
use decode::{Compression, Decoded, Encoding, Storage};
pub(super) use sniff::Head;

/// Up to this column, a record is easy to find in its line, so messages leave the column out.
const INDENT: u64 = 80;

/// Lines are counted this far into a file in well under a second, even from a slow disk.
const NEAR_BYTES: u64 = 64 << 20;

/// The memory of a decoder's buffers and tables, beside any zstd window.
const DECODER_BUFFER_BYTES: u64 = 768 << 10;

/// `open_at` decodes this much at first, for those who want one record, and then doubles it.
const FIRST_SPAN_BYTES: u64 = 1 << 10;

#[rustfmt::skip]
pub(super) const FAMILY: Family = Family {
    extensions: &[
        "jsonl", "ndjson", "jsonlines", "ldjson", "jl", "json", "ids", "csv", "tsv",
        "gz", "gzip", "zst", "zstd", "bz2", "xz", "lz4", "br",
    ],
    guess: |file| Some(guess(file)),
    open,
};

#[derive(Clone)]
struct Text {
    file: Arc<Object>,
    storage: Storage,
    syntax: Syntax,
    /// The size of the zstd window: how much of the text behind it a decoder keeps.
    window_bytes: u64,
    /// Whether the file is named and divided as a JSON array, as stream version 1 does with lines
    /// that are lists of messages.
    counts_as_array: bool,
}

fn guess(file: &DataFile) -> Guess {
    let inner = names::uncompressed(&file.path);
    let (is_whole, is_lines) = match file.format {
        Format::Csv | Format::Tsv => return Guess::Archive,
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
    let (storage, syntax, is_bare_lists) = sniff::sniff(probe.file, head, probe.rules())?;
    let counts_as_array = is_bare_lists && probe.reading.in_version_1;
    let text =
        Text { file: probe.file.object.clone(), storage, syntax, window_bytes, counts_as_array };
    if syntax != Syntax::Cells {
        return Ok(Some(Layout::Records(Box::new(text))));
    }
    let (format, name) = (probe.file.format, names::uncompressed(&probe.file.path));
    let is_tsv = format == Format::Tsv || (format == Format::Auto && has_extension(name, &["tsv"]));
    Ok(Some(Layout::Records(Box::new(csv::Table::open(text, is_tsv, probe.rules())?))))
}

impl Text {
    /// Whether the records are lines that can be found from any offset of the file.
    fn is_plain_lines(&self) -> bool {
        matches!(self.syntax, Syntax::JsonLines | Syntax::IdLines | Syntax::Lines)
            && self.storage.is_plain()
            && !self.counts_as_array
    }

    fn is_utf16(&self) -> bool {
        self.storage.encoding != Encoding::Utf8
    }

    /// The text from the stored byte `start` on, and a cell that holds the slice of its latest
    /// piece.
    fn open_sliced(&self, slices: u64, start: u64) -> Result<(Decoded, Arc<AtomicU64>)> {
        let opened = sliced::Sliced::open(&self.file, self.storage.compression, slices, start);
        let (text, slice) = opened.map_err(|cause| self.file.read_error(cause))?;
        Ok((self.storage.recode(Box::new(text)), slice))
    }

    fn is_compressed(&self) -> bool {
        self.storage.compression != Compression::None
    }

    /// The memory that a decoder holds once it has given this much text. A zstd window is touched
    /// only as it fills.
    fn memory_after(&self, text_bytes: u64) -> u64 {
        self.window_bytes.min(text_bytes) + DECODER_BUFFER_BYTES
    }

    /// The size of the text, which for a compressed file is a guess.
    fn decoded_bytes(&self) -> u64 {
        self.file.size() * if self.is_compressed() { USUAL_COMPRESSION } else { 1 }
    }
}

impl Records for Text {
    fn name(&self) -> String {
        let syntax = match self.syntax {
            Syntax::JsonLines if !self.counts_as_array => "jsonl",
            Syntax::JsonLines | Syntax::JsonArray | Syntax::JsonValues => "json",
            Syntax::Cells => "csv",
            Syntax::IdLines | Syntax::Flat => "ids",
            Syntax::Lines => "lines",
            Syntax::Paragraphs => "paragraphs",
            Syntax::Whole | Syntax::Value => "text",
        };
        let compression = match self.storage.compression {
            Compression::None => "",
            Compression::Gzip => ", gzip",
            Compression::Zstd => ", zstd",
        };
        let encoding = if self.storage.encoding == Encoding::Utf8 { "" } else { ", utf-16" };
        [syntax, compression, encoding].concat()
    }

    fn syntax(&self) -> Syntax {
        self.syntax
    }

    fn may_hold_examples(&self) -> bool {
        matches!(self.syntax, Syntax::JsonLines | Syntax::JsonArray | Syntax::JsonValues)
    }

    fn blocks(&self) -> u64 {
        match self.syntax {
            _ if self.is_plain_lines() => self.file.size().div_ceil(BLOCK_BYTES),
            Syntax::Whole => 1,
            _ => (!self.is_compressed() && self.file.size() <= BLOCK_BYTES).into(),
        }
    }

    fn block_bytes(&self) -> u64 {
        if self.syntax == Syntax::Whole { self.decoded_bytes() } else { BLOCK_BYTES }
    }

    fn read_block(&self, index: u64, chunk: &mut Chunk) -> Result<()> {
        if self.is_plain_lines() {
            (chunk.syntax, chunk.was_utf16) = (self.syntax, false);
            return lines::read(&self.file, index * BLOCK_BYTES..(index + 1) * BLOCK_BYTES, chunk);
        }
        // The file is small, or is one record. UTF-16 may grow by half as UTF-8.
        *chunk = Cutter::open(self, 0, 2 * BLOCK_BYTES)?.next_chunk()?;
        Ok(())
    }

    fn runs(&self) -> Vec<u64> {
        let is_run = !self.is_plain_lines() && self.blocks() == 0;
        is_run.then(|| self.decoded_bytes()).into_iter().collect()
    }

    fn open_run(&self, _: usize) -> Result<Box<dyn Decoder>> {
        Ok(Box::new(Cutter::open(self, 0, BLOCK_BYTES)?))
    }

    fn open_slices(&self, slicing: &Slicing) -> Result<(u64, Box<dyn Decoder>)> {
        let cutter = Cutter::in_slices(self, slicing)?;
        Ok((cutter.slice(), Box::new(cutter)))
    }

    fn decoder_bytes(&self) -> u64 {
        self.memory_after(self.decoded_bytes())
    }

    fn open_at(&self, offset: u64) -> Result<Box<dyn Decoder>> {
        Ok(Box::new(Cutter::open(self, offset, FIRST_SPAN_BYTES)?))
    }

    fn can_seek(&self) -> bool {
        self.storage.is_plain()
    }

    fn describe(&self, offset: u64, lookup: Lookup) -> Option<String> {
        let found = match lookup {
            _ if self.syntax == Syntax::Whole => return None,
            Lookup::Known(found) => Some(found),
            Lookup::InFrame(frame) => {
                return Some(format!(
                    "byte {} of the text from the frame at byte {}",
                    offset + 1,
                    frame + 1
                ));
            }
            Lookup::IfNear if offset > NEAR_BYTES => None,
            _ => line_count::up_to(&self.file, self.storage, offset).ok(),
        };
        Some(match found {
            Some(LineAndColumn { line, column: ..=INDENT }) => format!("line {line}"),
            Some(LineAndColumn { line, column }) => format!("line {line}, column {column}"),
            None if self.storage.is_plain() => {
                format!("byte {0} (`tail -c +{0} FILE | head -n 1` shows it)", offset + 1)
            }
            None => format!("byte {} of its text", offset + 1),
        })
    }
}

//! Where a record is in its file, in the unit by which people find it there.

use std::fmt;

use super::{Chunk, LineAndColumn};
use crate::record::rules::Syntax;

/// Up to this column, a record is easy to find in its line, so the column is left out.
const INDENT: u64 = 80;

/// All numbers count from 1.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RecordPlace {
    /// The file is one record.
    Whole,
    Line(u64),
    /// A record that starts far into its line.
    Column(LineAndColumn),
    /// The record's first byte in the decoded text, if lines have not been counted.
    Byte(u64),
    Row(u64),
    Token(u64),
    Document(u64),
}

/// The places of a chunk's records.
#[derive(Default)]
pub struct ChunkPlaces {
    syntax: Syntax,
    offsets: Vec<u64>,
    lines: Vec<LineAndColumn>,
}

impl RecordPlace {
    /// The place of the record at `offset`, without counting lines.
    pub fn at(syntax: Syntax, offset: u64) -> Self {
        match syntax {
            Syntax::Whole => Self::Whole,
            // The offset of a CSV row is its line.
            Syntax::Cells => Self::Line(offset),
            Syntax::Value => Self::Row(offset + 1),
            Syntax::Flat => Self::Token(offset + 1),
            _ => Self::Byte(offset + 1),
        }
    }
}

impl From<LineAndColumn> for RecordPlace {
    fn from(found: LineAndColumn) -> Self {
        if found.column <= INDENT { Self::Line(found.line) } else { Self::Column(found) }
    }
}

impl fmt::Display for RecordPlace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Whole => Ok(()),
            Self::Line(line) => write!(f, "line {line}"),
            Self::Column(LineAndColumn { line, column }) => {
                write!(f, "line {line}, column {column}")
            }
            Self::Byte(byte) => write!(f, "byte {byte}"),
            Self::Row(row) => write!(f, "row {row}"),
            Self::Token(token) => write!(f, "token {token}"),
            Self::Document(document) => write!(f, "document {document}"),
        }
    }
}

impl ChunkPlaces {
    pub fn of(chunk: &Chunk) -> Self {
        let offsets = chunk.entries.iter().map(|entry| entry.0).collect();
        Self { syntax: chunk.syntax, offsets, lines: chunk.lines.clone() }
    }

    pub fn place(&self, offset: u64) -> RecordPlace {
        match RecordPlace::at(self.syntax, offset) {
            byte @ RecordPlace::Byte(_) => {
                self.lines.get(self.records_before(offset)).map_or(byte, |&found| found.into())
            }
            place => place,
        }
    }

    /// The number of its records that start before `offset` in a text. In a block of plain lines,
    /// each line is a record, even a blank one.
    pub fn records_before(&self, offset: u64) -> usize {
        self.offsets.partition_point(|&start| start < offset)
    }
}

//! Raw records that have been cut out of a file, and can be parsed by any worker.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::error::Result;
use crate::frozen::ID_BYTES;
use crate::record::ids::Columns;
use crate::record::parser::{self, Parser};
use crate::record::recipe::{Fields, FieldsSeen, Labelling, Steps};
use crate::record::rules::{Rules, Syntax};
use crate::record::{Record, RecordError, Revisions, too_long};
use crate::text::without_bom;

#[derive(Default)]
pub struct Chunk {
    pub bytes: Vec<u8>,
    /// Each record with its offset: its first byte in the decoded text, or its row.
    pub entries: Vec<(u64, Entry)>,
    /// Where each entry starts. It is empty unless the decoder has counted lines from the file's
    /// start.
    pub lines: Vec<LineAndColumn>,
    /// In a table, each row that was read, with what it has added to the chunk's size.
    pub row_bytes: Vec<(u64, u32)>,
    pub syntax: Syntax,
    pub was_utf16: bool,
    /// About how many of the file's stored bytes this chunk was decoded from.
    pub stored_bytes: u64,
    /// The stored offset of the zstd frame that the entries' offsets count from, if that is not the
    /// file's start.
    pub frame: Option<u64>,
    /// Whether the next chunk is a further part of the same slice.
    pub continues: bool,
    /// Whether this is the decoder's last chunk.
    pub is_last: bool,
}

/// A position in a text. Both numbers count from 1.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct LineAndColumn {
    pub line: u64,
    pub column: u64,
}

/// How a record's line is found.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Lookup {
    Known(LineAndColumn),
    /// The line is unknown, as the record's offset counts from the zstd frame at this stored
    /// offset.
    InFrame(u64),
    /// By reading up to the record, but only if that is quick, since trainers are waiting for the
    /// error.
    IfNear,
    /// By reading up to the record, however far that is.
    Always,
}

pub enum Entry {
    /// A range of the chunk's bytes.
    Bytes(Range<usize>),
    /// A range of the chunk's bytes that holds a table's row, written as JSON.
    Json(Range<usize>),
    Ids(Columns),
    /// A record over the size limit.
    TooLong,
    Bad(RecordError),
    /// A table's row that an older release decoded otherwise.
    Revised(Box<Entry>, Revisions),
    /// A table's row, with the JSON of the fields that the recipe's expressions read.
    WithFields(Box<Entry>, Range<usize>),
    /// The same for `id_key`, `keep`, `carry` and `loss_weight`. No other entry holds this one.
    WithLabels(Box<Entry>, Range<usize>),
}

impl Entry {
    pub fn with_fields(self, fields: Option<Range<usize>>) -> Self {
        match fields {
            Some(fields) => Self::WithFields(self.into(), fields),
            None => self,
        }
    }

    pub fn with_labels(self, fields: Option<Range<usize>>) -> Self {
        match (fields, &self) {
            (None, _) | (_, Self::TooLong) => self,
            (Some(fields), _) => Self::WithLabels(self.into(), fields),
        }
    }

    /// The size of the entry's ids. They count towards a block's size, and are not in the chunk's
    /// bytes.
    pub fn bytes_of_ids(&self) -> usize {
        match self {
            Self::Ids(columns) => columns.ids.len() * ID_BYTES,
            Self::WithFields(entry, _) | Self::WithLabels(entry, _) | Self::Revised(entry, _) => {
                entry.bytes_of_ids()
            }
            _ => 0,
        }
    }
}

/// Gives chunks in order. It is not called again after the last, or after an error.
pub trait Decoder: Send {
    fn next_chunk(&mut self) -> Result<Chunk>;

    /// About how much memory the decoder holds between chunks.
    fn memory_bytes(&self) -> u64 {
        0
    }
}

impl Chunk {
    /// How to find the line of the chunk's record at `offset`.
    pub fn lookup(&self, offset: u64) -> Lookup {
        let line = self.lines.get(self.entries.partition_point(|entry| entry.0 < offset));
        line.copied()
            .map(Lookup::Known)
            .or(self.frame.map(Lookup::InFrame))
            .unwrap_or(Lookup::IfNear)
    }

    /// Shows the fields of one of the chunk's entries to `seen`, for each step that reads them.
    pub fn show_fields(&self, entry: &Entry, steps: Steps, seen: &mut FieldsSeen) {
        // A record that lacks its `id_key` is bad, so that field needs no looking after.
        let steps = Steps { labelling: Labelling { id_key: None, ..steps.labelling }, ..steps };
        let mut show = |json: &Range<usize>, steps: &mut dyn Iterator<Item = &Fields>| {
            let json = str::from_utf8(&self.bytes[json.clone()]).map(without_bom).unwrap_or("");
            steps.filter(|_| json.trim_start().starts_with('{')).for_each(|it| seen.add(it, json));
        };
        match entry {
            Entry::Bytes(json) if self.syntax.is_json() => show(json, &mut steps.fields()),
            Entry::Json(json) => show(json, &mut steps.fields()),
            Entry::Bytes(_) if self.syntax != Syntax::IdLines => {
                steps.fields().for_each(|it| seen.add(it, r#"{"text": ""}"#));
            }
            Entry::Bytes(_) | Entry::Ids(_) => {
                steps.fields().for_each(|it| seen.add(it, r#"{"input_ids": []}"#));
            }
            Entry::Revised(entry, _) => self.show_fields(entry, steps, seen),
            Entry::WithFields(entry, json) => {
                show(json, &mut steps.expressions().map(|it| &it.fields));
                self.show_fields(entry, steps.of_content(), seen);
            }
            Entry::WithLabels(entry, json) => {
                show(json, &mut steps.labelling.fields());
                self.show_fields(entry, steps.without_labelling(), seen);
            }
            _ => {}
        }
    }

    /// Parses one of the chunk's entries by its file's `rules`, or says why the record is bad.
    pub fn parse<'a>(
        &'a self,
        entry: &Entry,
        parser: &'a mut Parser,
        rules: Rules,
    ) -> Result<Record<'a>, RecordError> {
        let as_syntax = |syntax| Rules { syntax, was_utf16: self.was_utf16, ..rules };
        match entry {
            Entry::Bytes(range) => parser.parse(&self.bytes[range.clone()], as_syntax(self.syntax)),
            Entry::Json(range) => {
                parser.parse(&self.bytes[range.clone()], as_syntax(Syntax::JsonLines))
            }
            Entry::Ids(columns) => parser.accept_ids(columns, rules),
            Entry::TooLong => Err(too_long(self.syntax).into()),
            Entry::Bad(cause) => Err(cause.clone()),
            Entry::Revised(entry, revisions) => {
                let mut record =
                    self.parse(entry, parser, rules).map_err(|it| it.by(*revisions))?;
                record.revisions |= *revisions;
                Ok(record)
            }
            Entry::WithLabels(entry, fields) => {
                let steps = rules.steps.without_labelling();
                let record = self.parse(entry, parser, Rules { steps, ..rules })?;
                let fields = parser::utf8(&self.bytes[fields.clone()])?;
                parser::labelled(record, &parser::fields_of(fields, as_syntax(self.syntax)), rules)
            }
            Entry::WithFields(entry, fields) => {
                let fields = parser::fields_of(parser::utf8(&self.bytes[fields.clone()])?, rules);
                parser::with_fields(&fields, rules, || {
                    self.parse(entry, parser, Rules { steps: rules.steps.of_content(), ..rules })
                })
            }
        }
    }
}

//! One record's bytes to its text or its ids.

use std::ops::Range;

use super::example::Example;
use super::ids::{Columns, IDS_KEY};
use super::json::{self, Parsed};
use super::{Content, Record};
use crate::job::{ExampleKeys, TEXT_KEY};

pub const BYTE_ORDER_MARK: &str = "\u{feff}";

/// Stands for a lone surrogate of UTF-16 until the record is parsed. No UTF-8 has these bytes.
pub const LONE_SURROGATE: [u8; 3] = [0xff; 3];

/// How text is cut into records, and what a record is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Syntax {
    JsonLines,
    JsonArray,
    /// Objects one after another, each over any number of lines.
    JsonValues,
    IdLines,
    Lines,
    Paragraphs,
    /// The file is one document.
    Whole,
    /// A value of a table, which is taken exactly as it is.
    #[default]
    Value,
}

/// What is the same for all records of a file.
#[derive(Clone, Copy)]
pub struct Rules<'a> {
    pub syntax: Syntax,
    pub text_key: &'a str,
    pub example_keys: &'a ExampleKeys,
    /// The job has no tokenizer, so a record with both text and ids gives its ids.
    pub prefer_ids: bool,
    /// No record gives ids.
    pub text_only: bool,
    pub was_utf16: bool,
}

impl<'a> Rules<'a> {
    /// The keys to look under, best first. A `text_key` that the user set is the only one.
    pub fn keys(self) -> impl Iterator<Item = &'a str> {
        let keys = if self.prefer_ids { [IDS_KEY, TEXT_KEY] } else { [TEXT_KEY, IDS_KEY] };
        let is_default = self.text_key == TEXT_KEY && !self.text_only;
        (!is_default)
            .then_some(self.text_key)
            .into_iter()
            .chain(keys.into_iter().filter(move |_| is_default))
            .filter(move |_| !self.example_keys.is_set())
    }

    /// Whether a record with none of those keys may be a conversation or a completion.
    pub fn may_hold_examples(self) -> bool {
        self.text_key == TEXT_KEY && !self.text_only
    }

    /// Whether a list under `key` is token ids, and not text of the wrong type.
    pub fn may_hold_ids(self, key: &str) -> bool {
        !self.text_only && (key == IDS_KEY || (self.prefer_ids && key != TEXT_KEY))
    }
}

/// The buffers that records are parsed into.
#[derive(Default)]
pub struct Parser {
    text: String,
    columns: Columns,
    untrained: Vec<Range<u32>>,
    mended: Vec<u8>,
    example: Option<Example>,
}

impl Parser {
    /// A record that a table gave as lists of numbers.
    pub fn accept_ids(&mut self, columns: &Columns) -> Result<Record<'_>, String> {
        self.columns.clone_from(columns);
        Ok(Record { content: self.columns.content(&mut self.untrained)?, repaired: false })
    }

    /// An error is the cause, in words.
    pub fn parse<'a>(
        &'a mut self,
        mut bytes: &'a [u8],
        rules: Rules,
    ) -> Result<Record<'a>, String> {
        let Self { text, columns, untrained, mended, example } = self;
        if rules.syntax == Syntax::Value {
            return Ok(Record { content: Content::Text(utf8(bytes)?), repaired: false });
        }
        // Marks also stand mid-file, where files were joined with cat.
        while let Some(rest) = bytes.strip_prefix(BYTE_ORDER_MARK.as_bytes()) {
            bytes = rest;
        }
        if rules.syntax != Syntax::Whole && bytes.trim_ascii_start().is_empty() {
            return Ok(Record { content: Content::Blank, repaired: false });
        }
        let mut repaired = rules.was_utf16 && bytes.contains(&LONE_SURROGATE[0]);
        if repaired {
            bytes = replace_lone_surrogates(bytes, mended);
        }
        let content = match rules.syntax {
            Syntax::IdLines => {
                columns.read_line(bytes)?;
                columns.content(untrained)?
            }
            Syntax::JsonLines | Syntax::JsonArray | Syntax::JsonValues => {
                match json::parse(utf8(bytes)?, rules, text, columns)? {
                    Parsed::Ids => columns.content(untrained)?,
                    Parsed::Example(found, had_surrogates) => {
                        repaired |= had_surrogates;
                        Content::Example(example.insert(found))
                    }
                    Parsed::Text { had_surrogates } => {
                        repaired = (repaired || had_surrogates)
                            && text.contains(char::REPLACEMENT_CHARACTER);
                        Content::Text(text)
                    }
                }
            }
            Syntax::Lines => Content::Text(utf8(bytes)?.trim_end_matches('\r')),
            Syntax::Paragraphs => Content::Text(without_last_break(tidy(utf8(bytes)?, text))),
            Syntax::Whole | Syntax::Value => Content::Text(tidy(utf8(bytes)?, text)),
        };
        Ok(Record { content, repaired })
    }
}

fn utf8(bytes: &[u8]) -> Result<&str, String> {
    simdutf8::compat::from_utf8(bytes).map_err(|cause| {
        let valid = &bytes[..cause.valid_up_to()];
        match memchr::memchr_iter(b'\n', valid).count() {
            0 => format!("invalid UTF-8 at byte {}", valid.len() + 1),
            before => format!("invalid UTF-8 in line {} of this document", before + 1),
        }
    })
}

fn replace_lone_surrogates<'a>(bytes: &[u8], mended: &'a mut Vec<u8>) -> &'a [u8] {
    bytes.clone_into(mended);
    for at in memchr::memmem::find_iter(bytes, &LONE_SURROGATE) {
        char::REPLACEMENT_CHARACTER.encode_utf8(&mut mended[at..]);
    }
    mended
}

/// Lines that end with a line feed alone, and start with no byte-order mark.
fn tidy<'a>(lines: &'a str, buffer: &'a mut String) -> &'a str {
    if !lines.contains('\r') && !lines.contains(BYTE_ORDER_MARK) {
        return lines;
    }
    buffer.clear();
    for line in lines.split_inclusive('\n') {
        let line = line.trim_start_matches(BYTE_ORDER_MARK);
        match line.strip_suffix("\r\n") {
            Some(line) => buffer.extend([line, "\n"]),
            None => buffer.push_str(line),
        }
    }
    buffer
}

/// A paragraph up to the end of its last line that is not blank.
fn without_last_break(paragraph: &str) -> &str {
    let end = paragraph.trim_ascii_end().len();
    paragraph[end..].find('\n').map_or(paragraph, |at| &paragraph[..end + at])
}

//! Finds where the records of a text start and end, a piece of it at a time.

use memchr::memchr;

use super::json_values::JsonValues;
use super::scanned::Scanned;
use crate::record::rules::Syntax;
use crate::text::BYTE_ORDER_MARK;

pub enum Scanner {
    Lines,
    /// `blank_so_far` is `None` once the line has content. Until then it counts the bytes of an
    /// unfinished byte-order mark.
    Paragraphs {
        blank_so_far: Option<usize>,
    },
    Whole,
    JsonValues(JsonValues),
}

impl Scanner {
    /// `is_inside` says that the text starts at a record in the middle of its file.
    pub fn new(syntax: Syntax, is_inside: bool) -> Self {
        match syntax {
            Syntax::JsonLines | Syntax::IdLines | Syntax::Lines => Self::Lines,
            Syntax::Paragraphs => Self::Paragraphs { blank_so_far: Some(0) },
            Syntax::Whole | Syntax::Value | Syntax::Cells | Syntax::Flat => Self::Whole,
            Syntax::JsonArray => Self::JsonValues(JsonValues::new(is_inside)),
            Syntax::JsonValues => Self::JsonValues(JsonValues::new(false)),
        }
    }

    pub fn step(&mut self, text: &[u8]) -> Scanned {
        match self {
            Self::Lines => {
                memchr(b'\n', text).map_or(Scanned::Take(text.len()), |end| Scanned::End(end + 1))
            }
            Self::Paragraphs { blank_so_far } => {
                let end = memchr(b'\n', text);
                let mut line = text[..end.unwrap_or(text.len())].iter();
                *blank_so_far = blank_so_far.and_then(|marks| line.try_fold(marks, stays_blank));
                match end {
                    None => Scanned::Take(text.len()),
                    Some(end) if blank_so_far.replace(0) == Some(0) => Scanned::End(end + 1),
                    Some(end) => Scanned::Take(end + 1),
                }
            }
            Self::Whole => Scanned::Take(text.len()),
            Self::JsonValues(values) => values.step(text),
        }
    }
}

fn stays_blank(mark_bytes: usize, byte: &u8) -> Option<usize> {
    let mark = BYTE_ORDER_MARK.as_bytes();
    match *byte == mark[mark_bytes] {
        true => Some((mark_bytes + 1) % mark.len()),
        false => (mark_bytes == 0 && byte.is_ascii_whitespace()).then_some(0),
    }
}

//! A raw record to its text, its ids or a conversation, in the same way for every format.

pub mod example;
pub mod ids;
pub mod json;
pub mod parser;
pub mod python;
mod repair;

use std::ops::Range;

use crate::frozen::MAX_RECORD_BYTES;
use example::Example;
use parser::Syntax;
pub use repair::to_strict_json;

pub struct Record<'a> {
    pub content: Content<'a>,
    /// Whether lone surrogates were replaced.
    pub repaired: bool,
}

pub enum Content<'a> {
    Text(&'a str),
    /// Not yet checked against a vocabulary, with the runs of them that get no loss, in order.
    Ids {
        ids: &'a [i64],
        untrained: &'a [Range<u32>],
    },
    Example(&'a Example),
    /// A blank line, which is no document and is not counted.
    Blank,
}

pub fn too_long(syntax: Syntax) -> String {
    let (what, cure) = match syntax {
        Syntax::Whole => ("file", "; to divide it, set format to \"lines\" or \"paragraphs\""),
        Syntax::JsonLines | Syntax::IdLines | Syntax::Lines => ("line", ""),
        _ => ("record", ""),
    };
    format!("the {what} is longer than the limit of {} MiB{cure}", MAX_RECORD_BYTES >> 20)
}

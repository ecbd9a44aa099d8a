//! A raw record to its text, its ids or a conversation, in the same way for every format.

pub mod error;
pub mod example;
pub mod ids;
pub mod json;
mod json_text;
pub mod normal;
pub mod parser;
pub mod python;
pub mod recipe;
mod repair;
mod revision;

use crate::frozen::MAX_RECORD_BYTES;
use crate::ledger::{Ledger, Respellings};
pub use error::RecordError;
use example::Example;
use ids::Ids;
use parser::Syntax;
pub use repair::to_strict_json;
pub use revision::{Release, Revision, Revisions};

pub struct Record<'a> {
    pub content: Content<'a>,
    /// Whether lone surrogates were replaced.
    pub repaired: bool,
    pub respellings: Respellings,
    pub revisions: Revisions,
    /// Why the record gives no document, whatever its content.
    pub left_out: Option<LeftOut>,
}

/// Why a sound record is not trained on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LeftOut {
    /// The record fails `where`, and its content is not read.
    Filtered,
    /// `holdout` puts the record in the other split.
    HeldOut,
    /// The record's own label calls its answer a bad one.
    Rejected,
}

pub enum Content<'a> {
    Text(&'a str),
    Ids(Ids<'a>),
    Example(&'a Example),
    /// A blank line, which is no document and is not counted.
    Blank,
}

impl<'a> From<Content<'a>> for Record<'a> {
    fn from(content: Content<'a>) -> Self {
        let (respellings, revisions) = Default::default();
        Self { content, repaired: false, respellings, revisions, left_out: None }
    }
}

impl Record<'_> {
    pub fn filtered() -> Self {
        Self { left_out: Some(LeftOut::Filtered), ..Content::Blank.into() }
    }
}

impl LeftOut {
    pub fn count_in(self, ledger: &mut Ledger) {
        match self {
            Self::Filtered => ledger.filtered_records += 1,
            Self::HeldOut => ledger.held_out_records += 1,
            Self::Rejected => ledger.rejected_records += 1,
        }
    }
}

pub fn too_long(syntax: Syntax) -> String {
    let (what, cure) = match syntax {
        Syntax::Whole => ("file", "; to divide it, set format to \"lines\" or \"paragraphs\""),
        Syntax::JsonLines | Syntax::IdLines | Syntax::Lines => ("line", ""),
        _ => ("record", ""),
    };
    format!("the {what} is longer than the limit of {} MiB{cure}", MAX_RECORD_BYTES >> 20)
}

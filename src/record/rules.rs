//! How the records of one file are parsed.

use super::error::RecordError;
use super::forms::{ExampleColumns, ValueShape, rivals};
use super::ids::IDS_KEY;
use super::recipe::Steps;
use crate::frozen::MAX_RECORD_BYTES;
use crate::job::{ExampleKeys, IgnoredFields, TEXT_KEY};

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
    /// A JSON object made of a CSV row. Its values are strings, whatever they stand for.
    Cells,
    /// Ids that were cut out of a flat token file.
    Flat,
    /// A value of a table, which is taken exactly as it is.
    #[default]
    Value,
}

impl Syntax {
    pub fn is_json(self) -> bool {
        matches!(self, Self::JsonLines | Self::JsonArray | Self::JsonValues | Self::Cells)
    }
}

/// The settings by which all records of a file are parsed.
#[derive(Clone, Copy)]
pub struct Rules<'a> {
    pub syntax: Syntax,
    pub text_key: &'a str,
    pub example_keys: &'a ExampleKeys,
    pub ignored: &'a IgnoredFields,
    /// The job has no tokenizer, so a record with both text and ids gives its ids.
    pub prefer_ids: bool,
    /// Whether every record must give text, even if it has ids.
    pub text_only: bool,
    /// Whether every record must be a preference pair.
    pub wants_pairs: bool,
    pub was_utf16: bool,
    pub steps: Steps<'a>,
}

impl<'a> Rules<'a> {
    /// The keys that may hold text or ids, best first. If the user set `text_key`, no other is tried.
    pub fn keys(self) -> impl Iterator<Item = &'a str> {
        let keys = if self.prefer_ids { [IDS_KEY, TEXT_KEY] } else { [TEXT_KEY, IDS_KEY] };
        let is_default = self.text_key == TEXT_KEY && !self.text_only;
        (!is_default)
            .then_some(self.text_key)
            .into_iter()
            .chain(
                keys.into_iter().filter(move |&key| {
                    is_default && !(self.steps.ignores_text && key == TEXT_KEY)
                }),
            )
            .filter(move |_| !self.example_keys.is_set() && !self.wants_pairs)
    }

    /// Whether a record with none of those keys may be a conversation or a completion.
    pub fn may_hold_examples(self) -> bool {
        self.text_key == TEXT_KEY && !self.text_only
    }

    /// Whether a record that has `key` may be meant to be read from other fields.
    pub fn may_have_rivals(self, key: &str) -> bool {
        let has_choice = key == TEXT_KEY || !self.prefer_ids;
        self.may_hold_examples() && !self.ignored.beside_text && has_choice
    }

    /// The columns that examples are read from in a table, unless it holds none. A table that can be
    /// read in two ways is refused.
    pub fn example_columns(
        self,
        names: &[&str],
        shape: &dyn Fn(&str) -> Option<ValueShape>,
    ) -> Result<Option<ExampleColumns<'a>>, RecordError> {
        match self.keys().find(|key| names.contains(key)) {
            Some(key) if self.may_have_rivals(key) => {
                rivals::check_table(shape, key, self.ignored).map(|()| None)
            }
            None if self.wants_pairs => {
                Ok(ExampleColumns::of_pairs(names, self.example_keys, shape))
            }
            None if self.may_hold_examples() => {
                Ok(ExampleColumns::among(names, self.example_keys, shape))
            }
            _ => Ok(None),
        }
    }

    /// Whether a list under `key` is token ids, and not text of the wrong type.
    pub fn may_hold_ids(self, key: &str) -> bool {
        !self.text_only && (key == IDS_KEY || (self.prefer_ids && key != TEXT_KEY))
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

//! `ignore_fields`: what an example may lose.
//!
//! The setting only lets records pass that would be refused, so like `on_error` it is no part of a
//! fingerprint, and a run that a record has stopped can resume with it.

use std::sync::Arc;

use super::values::{Values, one_or_many, wrong_value};
use crate::error::Result;

/// Names that mean the same.
const SYNONYMS: [&[&str]; 4] = [
    &["reasoning", "reasoning_content", "thinking", "redacted_thinking"],
    &["system", "developer", "system_prompt", "system_message", "system_instruction"],
    &["tool_calls", "function_call", "function_calls"],
    &["tools", "functions"],
];

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct IgnoredFields {
    pub names: Arc<[String]>,
    /// Whether a record's text is read whatever stands beside it, because `text_key` names it.
    pub beside_text: bool,
    /// No setting gives this. It serves to find out whether a file has examples at all.
    pub everything: bool,
    /// The record's own fields that `carry` and `loss_weight` read, and that are therefore not lost.
    pub used: Arc<[String]>,
}

/// A flag gives the names with commas between them.
pub fn parse_names(values: &Values) -> Result<Option<Vec<String>>> {
    let Some(given) = values.get("ignore_fields") else { return Ok(None) };
    let texts = one_or_many(given).iter().map(|it| it.as_str().filter(|it| !it.starts_with('[')));
    let texts: Option<Vec<_>> = texts.collect();
    let wanted = "a list of names, or names with commas between them";
    let texts = texts.ok_or_else(|| wrong_value("ignore_fields", wanted, given))?;
    let names = texts.iter().flat_map(|text| text.split(',')).map(str::trim);
    Ok(Some(names.filter(|name| !name.is_empty()).map(str::to_owned).collect()))
}

impl IgnoredFields {
    pub fn everything(&self) -> Self {
        Self { everything: true, ..self.clone() }
    }

    pub fn uses(&self, name: &str) -> bool {
        self.used.iter().any(|used| used == name)
    }

    pub fn has(&self, name: &str) -> bool {
        let group = |name: &str| {
            let is_it = |it: &&str| crate::text::is_spelling_of(name, it);
            SYNONYMS.iter().position(|names| names.iter().any(is_it))
        };
        let is_same = |given: &String| {
            crate::text::is_spelling_of(given, name)
                || group(given).is_some_and(|it| Some(it) == group(name))
        };
        self.everything || self.names.iter().any(is_same)
    }
}

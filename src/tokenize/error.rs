//! The two things that can go wrong in tokenizing.

use std::fmt::{self, Display};

use crate::record::RecordError;

/// Why some files give no tokenizer.
#[derive(Debug)]
pub struct LoadError(String);

/// Why a tokenizer gives no ids for a text. Every machine finds the same, so the record is bad.
#[derive(Debug)]
pub struct RefusedText(String);

impl LoadError {
    pub fn new(cause: impl Display) -> Self {
        Self(cause.to_string())
    }
}

impl RefusedText {
    pub fn new(cause: impl Display) -> Self {
        Self(cause.to_string())
    }
}

impl Display for LoadError {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl From<RefusedText> for RecordError {
    fn from(RefusedText(cause): RefusedText) -> Self {
        format!("the tokenizer refuses this text: {cause}").into()
    }
}

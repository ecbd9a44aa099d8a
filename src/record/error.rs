//! Why a record is bad.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::revision::{Revision, Revisions};
use crate::job::IgnoredFields;

/// Why a record gives no document. Every machine finds the same, so the record may be skipped.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RecordError {
    cause: String,
    /// The added rules that led to the error. With none, every release found the record bad.
    pub revisions: Revisions,
    /// Whether the record is sound, and only waits for a setting. Such a one is never skipped.
    pub stops_job: bool,
    /// Whether a template ran to one of its limits, which takes a good part of a second.
    pub is_costly: bool,
}

/// Makes a [`RecordError`] as `format!` makes a string.
macro_rules! bad {
    ($($cause:tt)+) => { $crate::record::error::RecordError::from(format!($($cause)+)) };
}
pub(crate) use bad;

impl RecordError {
    pub fn by(mut self, rules: impl Into<Revisions>) -> Self {
        self.revisions |= rules.into();
        self
    }

    pub fn never_skipped(self) -> Self {
        Self { stops_job: true, ..self }
    }

    pub fn costly(self) -> Self {
        Self { is_costly: true, ..self }
    }

    /// The error as the end of a sentence that starts with `subject`.
    pub fn about(self, subject: fmt::Arguments) -> Self {
        self.reworded(|cause| format!("{subject} {cause}"))
    }

    pub fn reworded(self, reword: impl FnOnce(String) -> String) -> Self {
        Self { cause: reword(self.cause), ..self }
    }
}

impl From<String> for RecordError {
    fn from(cause: String) -> Self {
        Self { cause, revisions: Revisions::default(), stops_job: false, is_costly: false }
    }
}

impl From<&str> for RecordError {
    fn from(cause: &str) -> Self {
        cause.to_owned().into()
    }
}

impl fmt::Display for RecordError {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.cause)
    }
}

/// Refuses a record that would lose something, unless the job allows that by this `name`. The
/// `cause` ends in another cure.
pub fn allow_loss(
    ignored: &IgnoredFields,
    name: &str,
    cause: fmt::Arguments,
) -> Result<(), RecordError> {
    match ignored.has(name) {
        true => Ok(()),
        false => Err(bad!("{cause}, or add {name:?} to ignore_fields").by(Revision::Account)),
    }
}

pub fn syntax_error(cause: &serde_json::Error) -> RecordError {
    let message = cause.to_string();
    let reason = message.rsplit_once(" at line ").map_or(&*message, |parts| parts.0);
    match (cause.line(), cause.column()) {
        (1, column) => format!("invalid JSON at column {column}: {reason}").into(),
        (line, _) => format!("invalid JSON in line {line} of this record: {reason}").into(),
    }
}

/// `place` says where the first wrong byte is, as in "at byte 7".
pub fn not_utf8(place: &str) -> RecordError {
    bad!(
        "invalid UTF-8 {place}: if the file has another encoding, such as Windows-1252, save it as \
         UTF-8 (in Excel, as \"CSV UTF-8\") or convert it with iconv"
    )
}

//! Files that are not read, and what to do about each.
//!
//! They are refused as a whole, or `on_error="skip"` would pass over them line by line.

use std::path::Path;

use super::guard::Fault;
use crate::record::RecordError;

use crate::error::{Error, error};

/// The two parts of the message "FILE is WHAT: CURE".
pub type Verdict = (&'static str, &'static str);

/// Why a file cannot be opened.
pub enum OpenError {
    /// The file is of a kind that is not read. Every machine finds the same.
    Is { what: String, cure: &'static str },
    /// The file's content is at fault in another way. Every machine finds the same.
    Faulty(String),
    /// This machine could not read the file.
    Failed(Error),
}

impl From<Error> for OpenError {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

impl From<Verdict> for OpenError {
    fn from((what, cure): Verdict) -> Self {
        Self::Is { what: what.into(), cure }
    }
}

impl OpenError {
    /// The error for a `fault` in a table's footer or headers. `kind` is such as "a Parquet file".
    pub(super) fn of_table(kind: &str, fault: Fault) -> Self {
        match fault {
            Fault::Machine(error) => Self::Failed(error),
            Fault::Damage(cause) => Self::Is {
                what: format!("{kind} that is cut off or damaged ({cause})"),
                cure: FETCH_AGAIN,
            },
        }
    }

    /// Why the file is a bad record, if it is found out only when the stream reaches it.
    pub fn into_cause(self) -> Result<RecordError, Error> {
        match self {
            Self::Is { what, cure } => Ok(format!("it is {what}: {cure}").into()),
            Self::Faulty(cause) => Ok(cause.into()),
            Self::Failed(error) => Err(error),
        }
    }

    /// The error that stops a job on the file at `path`.
    pub fn at(self, path: &Path) -> Error {
        match self {
            Self::Is { what, cure } => error!(Data, "{} is {what}: {cure}", path.display()),
            Self::Faulty(cause) => error!(Data, "{}: {cause}", path.display()),
            Self::Failed(error) => error,
        }
    }
}

pub const CONVERT: &str = "convert it to JSON Lines or Parquet";
pub const FETCH_AGAIN: &str = "download or write it again";
pub const RECODE: &str = "save it as UTF-8";
/// The classes of `batchring.compat` get this message too, and have no `format` setting.
pub const ANY_FORMAT: &str = "read it with a Loader or a command, and leave format out";

pub const LONE_BIN: Verdict = (
    "not one of a Megatron .bin and .idx pair",
    "keep both files together, under one name; or, for a flat token file, set format to \
     \"uint16\" or \"uint32\"",
);

//! The one error type. It crosses the socket as it is, so a client reports what the daemon found.

use std::fmt::{self, Display};
use std::panic::{AssertUnwindSafe, catch_unwind};

use serde::{Deserialize, Serialize};

use crate::text::{printable, redacted};

/// The result of anything that can fail for a reason the user should hear.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Whose fault an error is. Each kind is a status in C and an exception class in Python.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ErrorKind {
    /// A setting is unknown or impossible, or the tokenizer will not load.
    Settings,
    /// A data file is missing, unreadable, changed, or holds a bad record.
    Data,
    /// A server or the network stayed out of service for too long. Nothing is wrong with the job.
    Network,
    /// A saved state is damaged or belongs to another stream.
    State,
    /// The daemon cannot be started or reached, or has gone.
    DaemonLost,
    /// A GPU was asked for and cannot be used.
    Gpu,
    /// `timeout_s` passed.
    Timeout,
    /// The system refused a resource, or batchring has a bug.
    #[serde(other)]
    System,
}

/// A kind and one line for the user: the thing, the cause and the next step.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Error {
    kind: ErrorKind,
    message: String,
}

impl Error {
    /// Messages quote paths, keys and records, so control characters are escaped here, once, and
    /// URLs lose their secrets.
    pub fn new(kind: ErrorKind, message: impl Display) -> Self {
        Self { kind, message: printable(&redacted(&message.to_string())) }
    }

    /// Whose fault it is.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// The same error, after words that say what was being done.
    pub fn within(self, what: impl Display) -> Self {
        Self::new(self.kind, format_args!("{what}: {self}"))
    }
}

impl Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

/// Builds an [`Error`]: `error!(Data, "cannot read {path}")`.
macro_rules! error {
    ($kind:ident, $($message:tt)+) => {
        $crate::error::Error::new($crate::error::ErrorKind::$kind, format_args!($($message)+))
    };
}

/// Returns an [`Error`] from the enclosing function.
macro_rules! fail {
    ($($error:tt)+) => {
        return Err($crate::error::error!($($error)+))
    };
}

pub(crate) use {error, fail};

/// The error for a saved state that cannot be understood.
pub fn damaged_state(cause: &dyn Display) -> Error {
    error!(State, "this is not a state that batchring saved, or it is damaged: {cause}")
}

/// Turns a panic into an error, so that whoever waits for `work` hears of it instead of hanging.
pub fn contain_panic<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|panic| {
        let cause = (panic.downcast_ref::<String>().map(String::as_str))
            .or(panic.downcast_ref::<&str>().copied())
            .unwrap_or("no message");
        Err(error!(System, "internal error: {cause}. This is a bug in batchring; please report it"))
    })
}

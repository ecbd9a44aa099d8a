//! Failures of storage, as the errors that a user is told.

use std::io;
use std::path::Path;

use super::network::RequestFault;
use crate::error::{Error, ErrorKind, error};

pub fn missing(path: &Path) -> Error {
    error!(Data, "{} does not exist: check the path", path.display())
}

pub fn unreadable(path: &Path, cause: io::Error) -> Error {
    fatal(&cause).unwrap_or_else(|| match cause.kind() {
        io::ErrorKind::NotFound => missing(path),
        _ => Error::new(kind_of(&cause), format_args!("cannot read {}: {cause}", path.display())),
    })
}

pub fn unlistable(folder: &Path, cause: io::Error) -> Error {
    Error::new(kind_of(&cause), format_args!("cannot list {}: {cause}", folder.display()))
}

/// The failure to read a file, if a decoder has passed one on as `cause`. Such a failure differs
/// from machine to machine, so it is never skipped as damaged content is.
pub fn fatal(cause: &io::Error) -> Option<Error> {
    cause.get_ref()?.downcast_ref().cloned()
}

fn kind_of(cause: &io::Error) -> ErrorKind {
    match cause.get_ref().and_then(|inner| inner.downcast_ref()) {
        Some(RequestFault::Outage { .. }) => ErrorKind::Network,
        _ if cause.kind() == io::ErrorKind::OutOfMemory => ErrorKind::System,
        _ => ErrorKind::Data,
    }
}

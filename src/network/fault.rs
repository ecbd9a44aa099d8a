//! Why a request failed. No fault holds a URL, as its query may be a secret.

use std::fmt::{self, Display};
use std::io::{self, ErrorKind};
use std::sync::Arc;

use super::Response;

#[derive(Clone)]
pub enum Fault {
    /// The server answered, with a status that is no success.
    Status(Arc<Response>),
    /// No connection was made, or no answer came.
    Unreached(String),
    /// The connection ended or stalled before the whole answer had come.
    Broken(String),
    /// Another try would end the same way. It says what to do.
    Lasting(String),
}

impl Fault {
    pub fn status(&self) -> Option<u16> {
        if let Self::Status(response) = self { Some(response.status().as_u16()) } else { None }
    }

    pub fn is_denial(&self) -> bool {
        matches!(self.status(), Some(401 | 403))
    }

    /// Whether another try may succeed.
    pub fn may_pass(&self) -> bool {
        match self {
            Self::Status(_) => matches!(self.status(), Some(408 | 429 | 500 | 502..=599)),
            Self::Unreached(_) | Self::Broken(_) => true,
            Self::Lasting(_) => false,
        }
    }
}

impl From<Response> for Fault {
    fn from(response: Response) -> Self {
        Self::Status(response.into())
    }
}

impl From<Fault> for io::Error {
    fn from(fault: Fault) -> Self {
        let kind = if fault.status() == Some(404) { ErrorKind::NotFound } else { ErrorKind::Other };
        Self::new(kind, fault)
    }
}

impl Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Status(response) => {
                write!(f, "the server answers {}", response.status().as_u16())?;
                error_code(response).map_or(Ok(()), |code| write!(f, " ({code})"))
            }
            Self::Unreached(cause) | Self::Broken(cause) | Self::Lasting(cause) => cause.fmt(f),
        }
    }
}

impl fmt::Debug for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Display::fmt(self, f)
    }
}

impl std::error::Error for Fault {}

/// An object store's word for an error. The rest of its body may repeat keys and signatures.
fn error_code(response: &Response) -> Option<&str> {
    let (_, rest) = str::from_utf8(response.body()).ok()?.split_once("<Code>")?;
    Some(rest.split_once("</Code>")?.0).filter(|code| code.chars().all(char::is_alphanumeric))
}

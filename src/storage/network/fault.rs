//! Why a request failed. No fault holds a URL, as its query may be a secret.

use std::fmt::{self, Display};
use std::io::{self, ErrorKind};
use std::sync::Arc;

use bytes::Bytes;

pub type Response = http::Response<Bytes>;

/// What a store means by a status. It may put this among a response's extensions.
#[derive(Clone)]
pub struct Remark(pub &'static str);

#[derive(Clone)]
pub enum RequestFault {
    /// The server answered, with a status that is no success.
    Status(Arc<Response>),
    /// No connection was made, or no answer came.
    Unreached(String),
    /// The connection ended or stalled before the whole answer had come.
    Broken(String),
    /// The server's certificate is not trusted, so no request was sent.
    Untrusted(String),
    /// The request could not be signed. Its user may renew the credentials before the next try.
    Unsigned(String),
    /// Another try would end the same way. The text says what to do.
    Lasting(String),
    /// The tries are used up, and the same request may well succeed later. `end` says why there is no
    /// further try, unless that is because the server has never answered.
    Outage { last: Box<Self>, end: Option<String> },
}

impl RequestFault {
    pub fn response(&self) -> Option<&Response> {
        if let Self::Status(response) = self { Some(response) } else { None }
    }

    pub fn status(&self) -> Option<u16> {
        Some(self.response()?.status().as_u16())
    }

    pub fn is_denial(&self) -> bool {
        matches!(self.status(), Some(401 | 403))
    }

    /// The store's [`Remark`] as a further sentence, or nothing.
    pub fn remark(&self) -> String {
        let remark = self.response().and_then(|response| response.extensions().get());
        remark.map_or(String::new(), |Remark(text)| format!(". {text}"))
    }

    /// Whether another try may succeed.
    pub fn may_pass(&self) -> bool {
        match self {
            Self::Status(_) => matches!(self.status(), Some(408 | 429 | 500 | 502..=599)),
            Self::Unreached(_) | Self::Broken(_) | Self::Unsigned(_) => true,
            Self::Untrusted(_) | Self::Lasting(_) | Self::Outage { .. } => false,
        }
    }

    /// What becomes of a fault that might have passed, once there is no further try.
    pub(super) fn given_up(self, end: Option<String>) -> Self {
        match self {
            Self::Unsigned(cause) => Self::Lasting(format!("{cause}: renew them, and start again")),
            last => Self::Outage { last: last.into(), end },
        }
    }
}

pub fn header<'a>(response: &'a Response, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

impl From<Response> for RequestFault {
    fn from(response: Response) -> Self {
        Self::Status(response.into())
    }
}

impl From<RequestFault> for io::Error {
    fn from(fault: RequestFault) -> Self {
        let kind = if fault.status() == Some(404) { ErrorKind::NotFound } else { ErrorKind::Other };
        Self::new(kind, fault)
    }
}

impl Display for RequestFault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Status(response) => {
                write!(f, "the server answers {}", response.status().as_u16())?;
                error_code(response).map_or(Ok(()), |code| write!(f, " ({code})"))
            }
            Self::Unreached(cause)
            | Self::Broken(cause)
            | Self::Untrusted(cause)
            | Self::Unsigned(cause)
            | Self::Lasting(cause) => cause.fmt(f),
            Self::Outage { last, end: None } => {
                write!(f, "{last}. Check the address and the network")
            }
            Self::Outage { last, end: Some(end) } => write!(
                f,
                "{last} {end}{}. Start again, from a saved state if there is one, when the server \
                 and the network are well",
                last.remark()
            ),
        }
    }
}

impl fmt::Debug for RequestFault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Display::fmt(self, f)
    }
}

impl std::error::Error for RequestFault {}

/// An object store's word for an error. The rest of its body may repeat keys and signatures.
fn error_code(response: &Response) -> Option<&str> {
    let (_, rest) = str::from_utf8(response.body()).ok()?.split_once("<Code>")?;
    Some(rest.split_once("</Code>")?.0).filter(|code| code.chars().all(char::is_alphanumeric))
}

//! Why a search for a cloud's credentials found none.

use std::fmt;

use crate::storage::environment::is_on;
use crate::storage::network::RequestFault;

#[derive(Clone, Debug)]
pub enum Lack {
    /// This variable asks for unsigned requests.
    Skipped(&'static str),
    /// No source has any, or the user's source refuses them.
    Absent(String),
    /// The machine's own service is there, but has failed. Outside a cloud a proxy may fail in its
    /// place for ever, so a public bucket must not wait for it.
    Busy(RequestFault),
}

impl Lack {
    pub fn if_skipped(variable: &'static str) -> Option<Self> {
        is_on(variable).then_some(Self::Skipped(variable))
    }

    /// What a fault of the machine's own service means. Outside a cloud it never answers.
    pub fn of_machine(fault: &RequestFault) -> Self {
        match fault.may_pass() && !matches!(fault, RequestFault::Unreached(_)) {
            true => Self::Busy(passing(fault)),
            false => Self::Absent(fault.to_string()),
        }
    }
}

/// A passing fault of a service that gives credentials, told apart from one of the store.
pub fn passing(fault: &RequestFault) -> RequestFault {
    let cause = format!("the service that gives credentials fails, as {fault}");
    match fault {
        RequestFault::Unreached(_) => RequestFault::Unreached(cause),
        _ => RequestFault::Broken(cause),
    }
}

impl fmt::Display for Lack {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Skipped(variable) => write!(f, "{variable} is set"),
            Self::Absent(cause) => cause.fmt(f),
            Self::Busy(fault) => fault.fmt(f),
        }
    }
}

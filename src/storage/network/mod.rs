//! The one HTTP stack, for remote data and for the hub's tokenizers. It knows no store.

mod client;
mod fault;
mod retry;
mod runtime;
mod traffic;

pub use client::Client;
pub use fault::{Remark, RequestFault, Response, header};
pub use retry::Tries;
pub use runtime::Network;

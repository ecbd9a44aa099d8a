//! The one HTTP stack, for remote data and for the hub's tokenizers. It knows no store.

mod client;
mod fault;
pub mod hub;
mod retry;
mod runtime;

pub use client::{Client, MAX_REDIRECTS, Response, WHOLE_ANSWER_BYTES, header, redirect};
pub use fault::Fault;
pub use retry::{Retries, patiently};
pub use runtime::{Network, traffic, waiting};

/// An environment variable, unless it is empty.
pub fn env(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

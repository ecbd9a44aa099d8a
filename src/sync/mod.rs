//! What threads share: locks, promised results, and waits that can be given up.

mod locks;
#[cfg(feature = "daemon")]
mod promise;
#[cfg(feature = "daemon")]
mod threads;
#[cfg(feature = "daemon")]
mod waiter;

pub use locks::Unpoisoned;
#[cfg(feature = "daemon")]
pub use {
    promise::{Promise, Registry, WeakMap},
    threads::spawn,
    waiter::Waiter,
};

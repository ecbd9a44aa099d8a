//! What threads share: locks, promised results, and waits that can be given up.

mod locks;
mod promise;
mod threads;
mod waiter;

pub use locks::Unpoisoned;
pub use promise::{Promise, Registry, WeakMap};
pub use threads::spawn;
pub use waiter::Waiter;

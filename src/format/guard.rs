//! Calls into the libraries of binary formats, which may panic on a damaged file.

use std::cell::Cell;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Once;

use crate::error::Error;
use crate::text::printable;

/// Why something could not be decoded.
pub enum Fault {
    /// The file's content is at fault, so every machine finds the same.
    Damage(String),
    Machine(Error),
}

/// Returns `None` if `work` panics. `work` must be a library's call and no code of ours, or our own
/// bug would pass for damage.
pub fn without_panic<T>(work: impl FnOnce() -> T) -> Option<T> {
    // Such a panic is reported as damage, so its message and backtrace would only mislead.
    thread_local!(static IS_INSIDE: Cell<bool> = const { Cell::new(false) });
    static QUIETEN: Once = Once::new();
    QUIETEN.call_once(|| {
        let report = panic::take_hook();
        panic::set_hook(Box::new(move |info| match IS_INSIDE.get() {
            true => tracing::warn!("a format's library gave up: {}", printable(&info.to_string())),
            false => report(info),
        }));
    });
    IS_INSIDE.set(true);
    let outcome = panic::catch_unwind(AssertUnwindSafe(work));
    IS_INSIDE.set(false);
    outcome.ok()
}

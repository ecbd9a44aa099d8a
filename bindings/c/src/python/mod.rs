//! Entry points for the Python package alone. They are in no header and change with it.
//!
//! Python must get control back to run its signal handlers, so every wait here is a slice that a
//! signal ends, and gives [`AGAIN`] when nothing has come.

mod batches;
mod position;
mod reports;
mod tasks;

use std::cell::RefCell;
use std::ffi::{CString, c_char};
use std::time::Duration;

use client_core::client::{Result, Wait};
use serde_json::Value;

use crate::reader::put;
use crate::status::batchring_status::{self, BATCHRING_SLOTS_HELD};

/// `BATCHRING_TIMEOUT` stands for `timeout_s` here. Python copies batches out rather than hold
/// every slot, which leaves this status free.
const AGAIN: batchring_status = BATCHRING_SLOTS_HELD;

/// Bounds the delay for a signal that came just before the wait, or on another thread.
const SLICE: Duration = Duration::from_millis(250);

fn slice() -> Wait {
    Wait::at_most(SLICE).or_until_signal()
}

/// Hands out JSON that is valid until this thread's next call of this function.
///
/// # Safety
/// As for [`put`].
unsafe fn put_for_thread(out: *mut *const c_char, value: Value) -> Result<batchring_status> {
    thread_local!(static TEXT: RefCell<CString> = RefCell::default());
    TEXT.set(CString::new(value.to_string()).expect("JSON escapes NUL"));
    // SAFETY: passed on from the caller.
    unsafe { put(out, "json", TEXT.with_borrow(|text| text.as_ptr())) }
}

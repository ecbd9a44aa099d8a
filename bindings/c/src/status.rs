//! Statuses, the last error, and the wall that no panic crosses.

use std::cell::RefCell;
use std::ffi::{CStr, CString, c_char};

use client_core::client::{Error, ErrorKind, Result, contain_panic};

/// The outcome of a call. Positive statuses are part of normal reading; negative ones are errors.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum batchring_status {
    BATCHRING_OK = 0,
    /// The epoch is over. The next call begins the next one.
    BATCHRING_END_OF_EPOCH = 1,
    /// The call's time-out or `timeout_s` passed. Nothing is lost; call again.
    BATCHRING_TIMEOUT = 2,
    /// The caller holds every slot of the ring. Release a batch, and call again.
    BATCHRING_SLOTS_HELD = 3,
    /// The system refused a resource, the API was misused, or batchring has a bug.
    BATCHRING_ERROR = -1,
    /// A setting is unknown or impossible, or the tokenizer will not load.
    BATCHRING_SETTINGS_ERROR = -2,
    /// A data file is missing, unreadable or changed, or holds a bad record.
    BATCHRING_DATA_ERROR = -3,
    /// A saved state is damaged or belongs to another stream.
    BATCHRING_STATE_ERROR = -4,
    /// The daemon cannot be started or reached, or has gone.
    BATCHRING_DAEMON_LOST = -5,
    /// A GPU was asked for and cannot be used.
    BATCHRING_GPU_ERROR = -6,
    /// A server or the network stayed out of service. Resume from the state when it is back.
    BATCHRING_NETWORK_ERROR = -7,
}

use batchring_status::*;

/// Python takes the statuses' numbers from this list. A test holds it to the header.
pub(crate) const STATUSES: &[batchring_status] = &[
    BATCHRING_OK,
    BATCHRING_END_OF_EPOCH,
    BATCHRING_TIMEOUT,
    BATCHRING_SLOTS_HELD,
    BATCHRING_ERROR,
    BATCHRING_SETTINGS_ERROR,
    BATCHRING_DATA_ERROR,
    BATCHRING_STATE_ERROR,
    BATCHRING_DAEMON_LOST,
    BATCHRING_GPU_ERROR,
    BATCHRING_NETWORK_ERROR,
];

thread_local! {
    static LAST_ERROR: RefCell<CString> = RefCell::default();
}

/// One line on this thread's last status other than BATCHRING_OK, in UTF-8. Never NULL.
/// It is valid until the thread's next call into the library.
#[unsafe(no_mangle)]
pub extern "C" fn batchring_last_error() -> *const c_char {
    LAST_ERROR.try_with(|message| message.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}

/// Records `message` as the last error.
pub fn explained(status: batchring_status, message: &str) -> batchring_status {
    let _ = LAST_ERROR.try_with(|last| last.replace(CString::new(message).unwrap_or_default()));
    status
}

/// Runs the body of an exported function.
pub fn guard(body: impl FnOnce() -> Result<batchring_status>) -> batchring_status {
    contain_panic(body).unwrap_or_else(|error| {
        let status = match error.kind() {
            ErrorKind::Settings => BATCHRING_SETTINGS_ERROR,
            ErrorKind::Data => BATCHRING_DATA_ERROR,
            ErrorKind::Network => BATCHRING_NETWORK_ERROR,
            ErrorKind::State => BATCHRING_STATE_ERROR,
            ErrorKind::DaemonLost => BATCHRING_DAEMON_LOST,
            ErrorKind::Gpu => BATCHRING_GPU_ERROR,
            ErrorKind::Timeout => BATCHRING_TIMEOUT,
            ErrorKind::System => BATCHRING_ERROR,
        };
        explained(status, &error.to_string())
    })
}

/// An argument that must not be NULL.
pub fn required<T>(pointer: Option<T>, name: &str) -> Result<T> {
    pointer.ok_or_else(|| Error::new(ErrorKind::System, format_args!("{name} is NULL")))
}

/// A string argument.
///
/// # Safety
/// `text` must be NULL or a C string that outlives `'a`.
pub unsafe fn string<'a>(text: *const c_char, name: &str) -> Result<&'a str> {
    // SAFETY: it is not NULL, so the caller promises a C string.
    let text = required((!text.is_null()).then(|| unsafe { CStr::from_ptr(text) }), name)?;
    text.to_str().map_err(|_| Error::new(ErrorKind::Settings, format_args!("{name} is not UTF-8")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_becomes_a_status() {
        assert_eq!(guard(|| panic!("planted")), BATCHRING_ERROR);
        // SAFETY: the last error is a C string until the next call.
        assert!(unsafe { string(batchring_last_error(), "") }.unwrap().contains("planted"));
    }
}

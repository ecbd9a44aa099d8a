//! What the package asks for as JSON.

use std::ffi::{CStr, CString, OsStr, c_char, c_int};
use std::mem::offset_of;
use std::os::unix::ffi::OsStrExt;
use std::sync::LazyLock;

use client_core::client::{BLOCK_TOKENS, read_job_file};
use serde_json::json;

use super::batches::View;
use super::{AGAIN, put_for_thread};
use crate::batch::batchring_batch;
use crate::reader::{batchring_reader, put_json};
use crate::status::{STATUSES, batchring_status, guard};

/// The numbers that the package needs and must not repeat, as JSON that is valid for ever.
#[unsafe(no_mangle)]
pub extern "C" fn batchring_py_constants() -> *const c_char {
    static TEXT: LazyLock<CString> = LazyLock::new(|| {
        let statuses = STATUSES.iter().map(|&it| (format!("{it:?}"), json!(it as c_int)));
        let constants = json!({
            "statuses": statuses.collect::<serde_json::Map<_, _>>(),
            "version": env!("CARGO_PKG_VERSION"),
            "again": AGAIN as c_int,
            "view_offsets": [
                offset_of!(View, handle),
                offset_of!(View, memory),
                offset_of!(View, bookmark),
                offset_of!(View, arrays),
            ],
            "step_weight_offset": offset_of!(batchring_batch, step_weight),
            "view_bytes": size_of::<View>(),
            "block_tokens": BLOCK_TOKENS,
        });
        CString::new(constants.to_string()).expect("JSON escapes NUL")
    });
    TEXT.as_ptr()
}

/// A job file's settings, as [`put_for_thread`] gives them.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn batchring_py_job_file(
    path: *const c_char,
    json: *mut *const c_char,
) -> batchring_status {
    // SAFETY: the package passes a C string and a writable pointer.
    guard(|| unsafe {
        let settings = read_job_file(OsStr::from_bytes(CStr::from_ptr(path).to_bytes()).as_ref())?;
        put_for_thread(json, settings.into())
    })
}

/// The form of the reader's batches, as JSON.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn batchring_py_describe(
    reader: *mut batchring_reader,
    json: *mut *const c_char,
) -> batchring_status {
    // SAFETY: the package passes an open reader and a writable pointer.
    unsafe { put_json(reader, json, |reader| reader.describe()) }
}

/// A warning for the user, or null, as JSON.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn batchring_py_warning(
    reader: *mut batchring_reader,
    json: *mut *const c_char,
) -> batchring_status {
    // SAFETY: the package passes an open reader and a writable pointer.
    unsafe { put_json(reader, json, |reader| reader.take_warning().into()) }
}

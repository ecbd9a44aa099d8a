//! Saving and moving a reader's position.

use std::ffi::{CString, c_char};

use client_core::client::state_after;

use super::{AGAIN, put_for_thread, slice};
use crate::reader::{Inner, batchring_reader, put, put_json, with_reader};
use crate::status::batchring_status::{self, *};
use crate::status::{guard, string};

/// Loads a state, waiting for at most one slice. After [`AGAIN`] it is to be called again.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn batchring_py_state_load(
    reader: *mut batchring_reader,
    json: *const c_char,
    may_replan: bool,
) -> batchring_status {
    // SAFETY: the package passes an open reader and a C string.
    unsafe {
        with_reader(reader, |inner| {
            let loaded = inner.reader.load_state(string(json, "json")?, may_replan, slice())?;
            Ok(loaded.map_or(AGAIN, |()| BATCHRING_OK))
        })
    }
}

/// Says whether an epoch's end comes next. After [`AGAIN`] it is to be called again.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn batchring_py_is_at_end(
    reader: *mut batchring_reader,
    answer: *mut bool,
) -> batchring_status {
    // SAFETY: the package passes an open reader and a writable pointer.
    unsafe {
        with_reader(reader, |inner| {
            inner.reader.is_at_end(slice())?.map_or(Ok(AGAIN), |it| put(answer, "answer", it))
        })
    }
}

/// As `batchring_state_save`, for the start of an epoch.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn batchring_py_state_at(
    epoch: u64,
    reader: *mut batchring_reader,
    json: *mut *const c_char,
) -> batchring_status {
    // SAFETY: the package passes an open reader and a writable pointer.
    unsafe { put_json(reader, json, |reader| reader.save_state_at(epoch)) }
}

/// As `batchring_skip_steps`, but it gives `AGAIN` after a slice of time.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn batchring_py_skip_steps(
    reader: *mut batchring_reader,
    steps: u64,
) -> batchring_status {
    // SAFETY: the package passes an open reader.
    unsafe {
        with_reader(reader, |inner| {
            Ok(inner.reader.skip_steps(steps, slice())?.map_or(AGAIN, |()| BATCHRING_OK))
        })
    }
}

/// Goes to the start of epoch 0, as a new reader has it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn batchring_py_reset(reader: *mut batchring_reader) -> batchring_status {
    // SAFETY: the package passes an open reader.
    unsafe { with_reader(reader, |inner| inner.reader.start_afresh(0).map(|()| BATCHRING_OK)) }
}

/// The last batch's bookmark. The text is valid until the next call on this reader.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn batchring_py_bookmark(
    reader: *mut batchring_reader,
    text: *mut *const c_char,
) -> batchring_status {
    let body = |inner: &mut Inner| {
        inner.json = CString::new(inner.reader.bookmark()).expect("JSON escapes NUL");
        // SAFETY: the package passes a writable pointer.
        unsafe { put(text, "text", inner.json.as_ptr()) }
    };
    // SAFETY: the package passes an open reader.
    unsafe { with_reader(reader, body) }
}

/// The state after a batch, as [`put_for_thread`] gives it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn batchring_py_state_after(
    next: &[u64; 3],
    bookmark: *const c_char,
    json: *mut *const c_char,
) -> batchring_status {
    // SAFETY: the package passes a C string and a writable pointer.
    guard(|| unsafe { put_for_thread(json, state_after(string(bookmark, "bookmark")?, *next)?) })
}

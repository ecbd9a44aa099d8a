//! The library behind `batchring.compat`. It is in no header and changes with that package.
//!
//! There is one call, so that there is one place where pointers cross: a request in JSON and some
//! arrays go in, and a reply comes out that owns all its memory.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::sync::atomic::AtomicBool;

use batchring::client::{ErrorKind, contain_panic};
use batchring::compat::{self, Array, Call};

/// An array of `i64` that Python lends for one call.
#[repr(C)]
pub struct Input {
    data: *const i64,
    len: usize,
}

/// An array that lives as long as its reply.
#[repr(C)]
pub struct Output {
    data: *const c_void,
    len: usize,
    /// As NumPy spells it.
    dtype: *const c_char,
}

/// The outcome of a call. Python reads the first four fields.
#[repr(C)]
pub struct Reply {
    /// 0, or the error status that the C client has for the same kind of error.
    status: c_int,
    /// JSON, or the error's message.
    text: *const c_char,
    outputs: *const Output,
    output_count: usize,
    owned: Box<(CString, Vec<Output>, compat::Reply)>,
}

/// Answers a request. `subject` is an earlier reply whose open dataset the request is about.
///
/// # Safety
/// `request` is a C string, and `inputs` points at `input_count` aligned arrays. `subject` and
/// `cancelled` may be NULL. All of them stay valid until the call returns.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn batchring_compat_call(
    request: *const c_char,
    inputs: *const Input,
    input_count: usize,
    subject: Option<&Reply>,
    cancelled: Option<&AtomicBool>,
) -> Box<Reply> {
    let outcome = contain_panic(|| {
        // SAFETY: these are the caller's promises.
        let (request, inputs): (_, Vec<_>) = unsafe {
            let inputs = slice(inputs, input_count).iter();
            (CStr::from_ptr(request), inputs.map(|input| slice(input.data, input.len)).collect())
        };
        compat::answer(Call {
            request: request.to_bytes(),
            inputs: &inputs,
            subject: subject.map(|reply| &reply.owned.2),
            cancelled: cancelled.unwrap_or(&AtomicBool::new(false)),
        })
    });
    let (status, text, reply) = match outcome {
        Ok(reply) => (0, reply.json(), reply),
        Err(error) => (status(error.kind()), error.to_string(), compat::Reply::default()),
    };
    let outputs = reply.arrays().iter().map(output).collect();
    // Neither JSON nor an error's message holds a NUL: both escape it.
    let owned = Box::new((CString::new(text).unwrap_or_default(), outputs, reply));
    let (text, outputs, _): &(CString, Vec<Output>, _) = &owned;
    let (text, output_count, outputs) = (text.as_ptr(), outputs.len(), outputs.as_ptr());
    Box::new(Reply { status, text, outputs, output_count, owned })
}

/// Frees a reply with its arrays and its dataset.
#[unsafe(no_mangle)]
pub extern "C" fn batchring_compat_free(reply: Option<Box<Reply>>) {
    let _ = contain_panic(|| {
        drop(reply);
        Ok(())
    });
}

/// # Safety
/// Unless `len` is 0, `data` points at that many values that outlive `'a`.
unsafe fn slice<'a, T>(data: *const T, len: usize) -> &'a [T] {
    // SAFETY: the caller's promise; the address of an empty array is not looked at.
    if len == 0 { &[] } else { unsafe { std::slice::from_raw_parts(data, len) } }
}

fn status(kind: ErrorKind) -> c_int {
    match kind {
        ErrorKind::Settings => -2,
        ErrorKind::Data => -3,
        _ => -1,
    }
}

fn output(array: &Array) -> Output {
    fn of<T>(values: &[T], dtype: &'static CStr) -> Output {
        Output { data: values.as_ptr().cast(), len: values.len(), dtype: dtype.as_ptr() }
    }
    match array {
        Array::U16(values) => of(values, c"=u2"),
        Array::F32(values) => of(values, c"=f4"),
        Array::I32(values) => of(values, c"=i4"),
        Array::I64(values) => of(values, c"=i8"),
    }
}

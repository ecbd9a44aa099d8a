//! The library behind `batchring.compat`. It is in no header and changes with that package.
//!
//! There is one call, so that there is one place where pointers cross: an operation in JSON and
//! some arrays go in, and a reply comes out that owns all its memory.

use std::ffi::{CStr, CString, c_char, c_void};
use std::sync::atomic::AtomicBool;

use batchring::client::contain_panic;
use batchring::compat::{self, Call, NumpyArray, Outcome};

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
    /// The element type, as NumPy spells it.
    dtype: *const c_char,
}

/// What a call gives. Python reads the first four fields.
#[repr(C)]
pub struct CompatReply {
    has_failed: bool,
    /// JSON: the reply's values, or the error's kind and message.
    text: *const c_char,
    outputs: *const Output,
    output_count: usize,
    owned: Box<Owned>,
}

/// The memory that a reply's pointers lead to.
struct Owned {
    text: CString,
    outputs: Vec<Output>,
    outcome: Outcome,
}

/// Runs an operation. `subject` is an earlier reply whose open dataset the operation reads.
///
/// # Safety
/// `operation` is a C string, and `inputs` points at `input_count` aligned arrays. `subject` and
/// `cancelled` may be NULL. All of them stay valid until the call returns.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn batchring_compat_call(
    operation: *const c_char,
    inputs: *const Input,
    input_count: usize,
    subject: Option<&CompatReply>,
    cancelled: Option<&AtomicBool>,
) -> Box<CompatReply> {
    let result = contain_panic(|| {
        // SAFETY: these are the caller's promises.
        let (operation, inputs): (_, Vec<_>) = unsafe {
            let inputs = slice(inputs, input_count).iter();
            (CStr::from_ptr(operation), inputs.map(|input| slice(input.data, input.len)).collect())
        };
        compat::answer(Call {
            operation: operation.to_bytes(),
            inputs: &inputs,
            subject: subject.map(|reply| &reply.owned.outcome),
            cancelled: cancelled.unwrap_or(&AtomicBool::new(false)),
        })
    });
    let has_failed = result.is_err();
    let outcome = result.unwrap_or_else(|error| compat::CompatReply::of_error(&error).into());
    // JSON escapes every NUL.
    let text = CString::new(outcome.reply.json()).unwrap_or_default();
    let outputs = outcome.reply.arrays().iter().map(output).collect();
    let owned = Box::new(Owned { text, outputs, outcome });
    let (text, outputs) = (owned.text.as_ptr(), owned.outputs.as_ptr());
    Box::new(CompatReply { has_failed, text, outputs, output_count: owned.outputs.len(), owned })
}

/// Frees a reply with its arrays and its dataset.
#[unsafe(no_mangle)]
pub extern "C" fn batchring_compat_free(reply: Option<Box<CompatReply>>) {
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

fn output(array: &NumpyArray) -> Output {
    fn of<T>(values: &[T], dtype: &'static CStr) -> Output {
        Output { data: values.as_ptr().cast(), len: values.len(), dtype: dtype.as_ptr() }
    }
    match array {
        NumpyArray::U16(values) => of(values, c"=u2"),
        NumpyArray::F32(values) => of(values, c"=f4"),
        NumpyArray::I32(values) => of(values, c"=i4"),
        NumpyArray::I64(values) => of(values, c"=i8"),
    }
}

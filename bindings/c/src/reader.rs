//! Readers: opening, reading, moving and closing.

use std::ffi::{CString, c_char, c_void};
use std::io::Write;
use std::sync::{Mutex, TryLockError};
use std::time::Duration;

use client_core::client::{
    Error, ErrorKind, Host, Next, Opening, Reader, Result, Settings, StreamId, Terms, Wait,
};
use serde_json::Value;

use crate::batch::{batchring_batch, hand_over};
use crate::dlpack::Tensor;
use crate::status::batchring_status::{self, *};
use crate::status::{explained, guard, required, string};

/// One attached client. Close it with batchring_close().
pub struct batchring_reader(Mutex<Inner>);

pub struct Inner {
    pub reader: Reader,
    /// Names Python's last call for a batch.
    pub ticket: u64,
    /// The tensors of that call's device batch that Python has yet to take.
    pub tensors: std::vec::IntoIter<Tensor>,
    /// The last JSON handed out.
    pub json: CString,
}

impl batchring_reader {
    pub fn boxed(reader: Reader) -> *mut Self {
        Box::into_raw(Box::new(Self(Mutex::new(Inner {
            reader,
            ticket: 0,
            tensors: Default::default(),
            json: CString::default(),
        }))))
    }
}

/// Runs `body` on a reader. A second thread gets an error, where a lock could hang it.
///
/// # Safety
/// `reader` must be NULL or open.
pub unsafe fn with_reader(
    reader: *mut batchring_reader,
    body: impl FnOnce(&mut Inner) -> Result<batchring_status>,
) -> batchring_status {
    guard(|| {
        // SAFETY: passed on from the caller.
        let message = match required(unsafe { reader.as_ref() }, "reader")?.0.try_lock() {
            Ok(mut inner) => return body(&mut inner),
            Err(TryLockError::WouldBlock) => "another thread is using this reader",
            Err(TryLockError::Poisoned(_)) => "this reader had an internal error: close it",
        };
        Err(Error::new(ErrorKind::System, message))
    })
}

/// Stores `value` where an output argument points.
///
/// # Safety
/// `out` must be NULL or writable.
pub unsafe fn put<T>(out: *mut T, name: &str, value: T) -> Result<batchring_status> {
    // SAFETY: it is not NULL, so the caller promises that it is writable.
    required((!out.is_null()).then(|| unsafe { out.write(value) }), name).map(|()| BATCHRING_OK)
}

/// Hands out JSON that the reader keeps.
///
/// # Safety
/// As for `with_reader` and `put`.
pub unsafe fn put_json(
    reader: *mut batchring_reader,
    out: *mut *const c_char,
    make: impl FnOnce(&mut Reader) -> Value,
) -> batchring_status {
    let body = |inner: &mut Inner| {
        inner.json = CString::new(make(&mut inner.reader).to_string()).expect("JSON escapes NUL");
        // SAFETY: passed on from the caller.
        unsafe { put(out, "json", inner.json.as_ptr()) }
    };
    // SAFETY: passed on from the caller.
    unsafe { with_reader(reader, body) }
}

/// Begins to open the job in `settings`, or to attach if there is a `socket`.
pub fn begin(socket: Option<&str>, settings: &str, host: Host) -> Result<Opening> {
    let settings: Settings = serde_json::from_str(settings).map_err(|cause| {
        Error::new(ErrorKind::Settings, format_args!("the settings are not a JSON object: {cause}"))
    })?;
    match socket {
        Some(socket) => Opening::at_socket(socket, settings, host),
        None => Opening::of_job(settings, host),
    }
}

/// Starts the job's daemon or joins the one that runs, and waits until its tokenizer is loaded.
/// `settings` is a JSON object of job and reader settings, in which "job_file" may name a TOML file
/// of more. On failure `*reader` is NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn batchring_open(
    settings: *const c_char,
    reader: *mut *mut batchring_reader,
) -> batchring_status {
    // SAFETY: the caller passes a C string and a writable pointer.
    guard(|| unsafe {
        put(reader, "reader", std::ptr::null_mut())?;
        let opening = begin(None, string(settings, "settings")?, Host::default())?;
        put(reader, "reader", finish(opening)?)
    })
}

/// Joins a daemon started with `batchring serve`. `socket` is its path or "@name", and `settings`
/// a JSON object of reader settings. On failure `*reader` is NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn batchring_attach(
    socket: *const c_char,
    settings: *const c_char,
    reader: *mut *mut batchring_reader,
) -> batchring_status {
    // SAFETY: the caller passes C strings and a writable pointer.
    guard(|| unsafe {
        put(reader, "reader", std::ptr::null_mut())?;
        let (socket, settings) = (string(socket, "socket")?, string(settings, "settings")?);
        let opening = begin(Some(socket), settings, Host::default())?;
        put(reader, "reader", finish(opening)?)
    })
}

/// Takes the next batch, sleeping for at most `timeout_ms`, or without limit if that is negative.
/// Signals do not end the wait. `*batch` is NULL unless the status is BATCHRING_OK.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn batchring_next(
    reader: *mut batchring_reader,
    timeout_ms: i64,
    batch: *mut *const batchring_batch,
) -> batchring_status {
    // SAFETY: the caller passes a writable pointer.
    let set_batch = |to| unsafe { put(batch, "batch", to) };
    let _ = set_batch(std::ptr::null());
    let body = |inner: &mut Inner| {
        required((!batch.is_null()).then_some(()), "batch")?;
        let timeout = u64::try_from(timeout_ms).map(Duration::from_millis);
        inner.reader.refuse_capture()?;
        let next = inner.reader.next(timeout.map_or(Wait::FOREVER, Wait::at_most));
        print_warnings(&mut inner.reader);
        match next? {
            Next::Unmade | Next::Made => unreachable!("a C reader has device slots"),
            Next::Batch(next) => set_batch(hand_over(next)),
            Next::EndOfEpoch => Ok(explained(BATCHRING_END_OF_EPOCH, "the epoch is over")),
            Next::Pending => Ok(explained(BATCHRING_TIMEOUT, "no batch came within timeout_ms")),
            Next::SlotsHeld => Ok(explained(
                BATCHRING_SLOTS_HELD,
                "every slot of the ring is held: release a batch, or raise slots",
            )),
        }
    };
    // SAFETY: the caller passes an open reader.
    unsafe { with_reader(reader, body) }
}

/// Names the CUDA stream that the next batches will be used on; NULL is the default stream. They are
/// then ready in that stream's order, and batchring_next() waits for the GPU only after a seek or
/// a restart. Without this call a batch is ready for any stream. Keep the stream until the batches
/// are released.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn batchring_set_stream(
    reader: *mut batchring_reader,
    stream: *mut c_void,
) -> batchring_status {
    let stream = StreamId(stream.expose_provenance());
    // SAFETY: the caller passes an open reader.
    unsafe {
        with_reader(reader, |it| {
            it.reader.set_stream(stream);
            Ok(BATCHRING_OK)
        })
    }
}

/// The state after the last batch returned, as JSON. It works even if the daemon has died.
/// The text is valid until the next call on this reader.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn batchring_state_save(
    reader: *mut batchring_reader,
    json: *mut *const c_char,
) -> batchring_status {
    // SAFETY: the caller passes an open reader and a writable pointer.
    unsafe { put_json(reader, json, |reader| reader.save_state()) }
}

/// Goes on from a state saved here or in Python. A state that is refused changes nothing.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn batchring_state_load(
    reader: *mut batchring_reader,
    json: *const c_char,
) -> batchring_status {
    // SAFETY: the caller passes an open reader and a C string.
    unsafe { with_reader(reader, |it| load(&mut it.reader, string(json, "json")?, false)) }
}

/// As batchring_state_load(), but the state may be of a job with other weights, sources or seq_len.
/// Each source goes on where it was, and no token is lost or repeated.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn batchring_state_replan(
    reader: *mut batchring_reader,
    json: *const c_char,
) -> batchring_status {
    // SAFETY: the caller passes an open reader and a C string.
    unsafe { with_reader(reader, |it| load(&mut it.reader, string(json, "json")?, true)) }
}

/// Goes to the start of `epoch`, unless the reader is inside it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn batchring_set_epoch(
    reader: *mut batchring_reader,
    epoch: u64,
) -> batchring_status {
    // SAFETY: the caller passes an open reader.
    unsafe { with_reader(reader, |it| it.reader.set_epoch(epoch).map(ok)) }
}

/// Goes to the start of this epoch.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn batchring_rewind(reader: *mut batchring_reader) -> batchring_status {
    // SAFETY: the caller passes an open reader.
    unsafe { with_reader(reader, |it| it.reader.rewind().map(ok)) }
}

/// Passes over `steps` optimizer steps, counting one that is begun. It stops at an epoch's end.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn batchring_skip_steps(
    reader: *mut batchring_reader,
    steps: u64,
) -> batchring_status {
    // SAFETY: the caller passes an open reader.
    unsafe {
        with_reader(reader, |it| {
            while it.reader.skip_steps(steps, Wait::FOREVER)?.is_none() {}
            Ok(BATCHRING_OK)
        })
    }
}

/// The reader's counters, `vocab_size`, `pad_id` and the job's `warnings`, as JSON.
/// The text is valid until the next call on this reader.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn batchring_stats(
    reader: *mut batchring_reader,
    json: *mut *const c_char,
) -> batchring_status {
    // SAFETY: the caller passes an open reader and a writable pointer.
    unsafe { put_json(reader, json, |reader| reader.stats()) }
}

/// The reader's terms, as JSON: the data, tokenizer, settings and position that all ranks must share.
/// Send them to the other ranks, for batchring_terms_compare().
/// The text is valid until the next call on this reader.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn batchring_terms(
    reader: *mut batchring_reader,
    json: *mut *const c_char,
) -> batchring_status {
    // SAFETY: the caller passes an open reader and a writable pointer.
    unsafe { put_json(reader, json, |reader| Terms::of(reader).to_json()) }
}

/// Compares another rank's terms with this reader's. If they differ, the status is
/// BATCHRING_SETTINGS_ERROR, and batchring_last_error() says in what. It needs no daemon.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn batchring_terms_compare(
    reader: *mut batchring_reader,
    json: *const c_char,
) -> batchring_status {
    // SAFETY: the caller passes an open reader and a C string.
    unsafe {
        with_reader(reader, |it| Terms::of(&it.reader).compare(string(json, "json")?).map(ok))
    }
}

/// Leaves the daemon and frees the reader. Batches that are held stay valid. NULL is ignored.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn batchring_close(reader: *mut batchring_reader) {
    guard(|| {
        // SAFETY: the caller passes an open reader, once.
        drop((!reader.is_null()).then(|| unsafe { Box::from_raw(reader) }));
        Ok(BATCHRING_OK)
    });
}

fn finish(opening: Opening) -> Result<*mut batchring_reader> {
    let mut reader = opening.finish()?;
    print_warnings(&mut reader);
    Ok(batchring_reader::boxed(reader))
}

fn load(reader: &mut Reader, saved: &str, may_replan: bool) -> Result<batchring_status> {
    while reader.load_state(saved, may_replan, Wait::FOREVER)?.is_none() {}
    Ok(BATCHRING_OK)
}

fn print_warnings(reader: &mut Reader) {
    while let Some(warning) = reader.take_warning() {
        let _ = writeln!(std::io::stderr(), "batchring: warning: {warning}");
    }
}

fn ok((): ()) -> batchring_status {
    BATCHRING_OK
}

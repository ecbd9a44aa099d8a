//! Entry points for the Python package alone. They are in no header and change with it.
//!
//! Python must get control back to run its signal handlers, so every wait here is a slice that a
//! signal ends, and gives [`AGAIN`] when nothing has come.

use std::cell::RefCell;
use std::ffi::{CStr, CString, OsStr, c_char, c_int};
use std::iter::once;
use std::mem::offset_of;
use std::os::unix::ffi::OsStrExt;
use std::sync::LazyLock;
use std::time::Duration;

use client_core::client::{
    Array, BLOCK_TOKENS, BatchLocation, Counting, Header, Host, Next, Opening, Place, Result,
    StreamId, ToMake, Wait, WhenFull, read_job_file, repeat_kernels, state_after,
};
use serde_json::{Value, json};

use crate::batch::{batchring_batch, borrow, hand_over, take_back};
use crate::dlpack;
use crate::reader::{Inner, batchring_reader, begin, put, put_json, with_reader};
use crate::status::batchring_status::{self, *};
use crate::status::{STATUSES, guard, required, string};

/// `BATCHRING_TIMEOUT` stands for `timeout_s` here. Python copies batches out rather than hold
/// every slot, which leaves this status free.
const AGAIN: batchring_status = BATCHRING_SLOTS_HELD;

/// Bounds the delay for a signal that came just before the wait, or on another thread.
const SLICE: Duration = Duration::from_millis(250);

fn slice() -> Wait {
    Wait::at_most(SLICE).or_until_signal()
}

/// A request that the daemon has yet to answer.
pub enum Task {
    Open(Box<Opening>),
    Count(Box<Counting>),
}

/// A whole batch in one call, as 64-bit words in the order that `_arrays.py` unpacks them.
#[repr(C)]
pub struct View {
    counts: batchring_batch,
    has_margin: u64,
    /// For `batchring_py_state_after`.
    next: [u64; 3],
    /// A host batch, for `batchring_py_release`; for a GPU batch, how many are made before it.
    handle: u64,
    /// A host batch's address; for one that needs memory, the bytes of its scratch.
    memory: u64,
    /// The number of the batch's bookmark. A take sets it even for a GPU reader.
    bookmark: u64,
    /// For each array in turn, its place and then the sizes of its dimensions. The place is an offset
    /// in a host batch, a device address, or 0 for a batch that needs memory.
    arrays: [u64; Array::MAX_COUNT * 5],
}

impl View {
    fn new(header: &Header, memory: u64, arrays: impl Iterator<Item = (usize, Array)>) -> Self {
        let next = [header.next_row, header.next_step, header.next_micro_step.into()];
        let (counts, has_margin) = (header.into(), header.has_margin);
        let mut view =
            Self { counts, has_margin, next, handle: 0, memory, bookmark: 0, arrays: [0; _] };
        let mut words = view.arrays.iter_mut();
        for (place, Array { dims, ndim, .. }) in arrays {
            let sizes = dims[..ndim].iter().map(|&size| u64::from(size));
            once(place as u64).chain(sizes).zip(&mut words).for_each(|(it, word)| *word = it);
        }
        view
    }
}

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

/// Begins to open a job, or to attach if `socket` is not NULL. A `world_size` of 0 means unknown.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn batchring_py_open(
    socket: *const c_char,
    settings: *const c_char,
    rank: u64,
    world_size: u64,
    task: *mut *mut Task,
) -> batchring_status {
    let place = (world_size > 0).then_some(Place { rank, world_size });
    let host = Host { executable: None, place, when_full: WhenFull::Copy };
    // SAFETY: the package passes C strings and a writable pointer.
    guard(|| unsafe {
        let socket = (!socket.is_null()).then(|| string(socket, "socket")).transpose()?;
        let opening = begin(socket, string(settings, "settings")?, host)?;
        put(task, "task", Box::into_raw(Box::new(Task::Open(Box::new(opening)))))
    })
}

/// Begins to count the epoch's steps.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn batchring_py_count(
    reader: *mut batchring_reader,
    task: *mut *mut Task,
) -> batchring_status {
    // SAFETY: the package passes an open reader and a writable pointer.
    unsafe {
        with_reader(reader, |inner| {
            let counting = Task::Count(Box::new(inner.reader.count_steps()?));
            put(task, "task", Box::into_raw(Box::new(counting)))
        })
    }
}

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

/// Waits one slice for a task's result: a reader's address, or the steps and the batches.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn batchring_py_poll(
    task: *mut Task,
    result: *mut [u64; 2],
) -> batchring_status {
    guard(|| {
        // SAFETY: the package passes a task that only this thread has.
        let value = match required(unsafe { task.as_mut() }, "task")? {
            Task::Open(opening) => {
                opening.poll(slice())?.map(|it| [batchring_reader::boxed(it) as u64, 0])
            }
            Task::Count(counting) => counting.poll(slice())?.map(Into::into),
        };
        // SAFETY: the package passes a writable pointer.
        value.map_or(Ok(AGAIN), |value| unsafe { put(result, "result", value) })
    })
}

/// Frees a task, and cancels it if it is unanswered.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn batchring_py_end(task: *mut Task) {
    guard(|| {
        // SAFETY: the package passes NULL or a task, once.
        drop((!task.is_null()).then(|| unsafe { Box::from_raw(task) }));
        Ok(BATCHRING_OK)
    });
}

/// The next batch. Unless `may_wait`, it looks only at the ring, so the caller can keep the GIL.
/// A warning comes first, as [`AGAIN`], so that one raised as an exception loses no batch.
///
/// A GPU reader's view gets only the bookmark's number. Its batch is the oldest from [`batchring_py_make_ahead`], which it
/// calls after [`AGAIN`].
#[unsafe(no_mangle)]
pub unsafe extern "C" fn batchring_py_next(
    reader: *mut batchring_reader,
    may_wait: c_int,
    stream: usize,
    ticket: u64,
    view: *mut View,
) -> batchring_status {
    let body = |Inner { reader, ticket: last_ticket, .. }: &mut Inner| {
        reader.set_stream(StreamId(stream));
        // This comes before the ticket, so that a refusal leaves nothing to take back.
        reader.refuse_capture()?;
        *last_ticket = ticket;
        reader.keep();
        if reader.has_warning() {
            return Ok(AGAIN);
        }
        let batch = match if may_wait == 0 { reader.next_ready()? } else { reader.next(slice())? } {
            Next::Batch(batch) => batch,
            // SAFETY: the package passes room for a view.
            Next::Made => unsafe {
                return put(&raw mut (*view).bookmark, "view", reader.bookmark_number());
            },
            Next::EndOfEpoch => return Ok(BATCHRING_END_OF_EPOCH),
            Next::Unmade | Next::Pending | Next::SlotsHeld => return Ok(AGAIN),
        };
        let BatchLocation::Host(bytes) = batch.location() else {
            unreachable!("a GPU reader's batches are made ahead")
        };
        let offsets = batch.arrays().map(|array| (array.span.start, array));
        let filled = View::new(batch.header(), bytes.as_ptr().expose_provenance() as u64, offsets);
        let (handle, bookmark) = (hand_over(batch) as u64, reader.bookmark_number());
        // SAFETY: the package passes room for a view.
        unsafe { put(view, "view", View { handle, bookmark, ..filled }) }
    };
    // SAFETY: the package passes an open reader.
    unsafe { with_reader(reader, body) }
}

/// A GPU batch to make tensors of, or [`AGAIN`] if none is due. It waits for nothing.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn batchring_py_make_ahead(
    reader: *mut batchring_reader,
    view: *mut View,
) -> batchring_status {
    let body = |Inner { reader, tensors, .. }: &mut Inner| {
        let Some((batch, before)) = reader.make_ahead()? else { return Ok(AGAIN) };
        let filled = match batch {
            ToMake::View(batch) => {
                let addresses = batch.arrays().map(|array| (batch.address_of(&array), array));
                let filled = View::new(batch.header(), 0, addresses);
                *tensors = dlpack::tensors(batch).into_iter();
                filled
            }
            ToMake::Memory { header, scratch_bytes } => {
                View::new(&header, scratch_bytes, reader.arrays_of(&header).map(|array| (0, array)))
            }
        };
        // SAFETY: the package passes room for a view.
        unsafe { put(view, "view", View { handle: before as u64, ..filled }) }
    };
    // SAFETY: the package passes an open reader.
    unsafe { with_reader(reader, body) }
}

/// The next tensor of the last device batch, in a DLPack capsule. NULL if there is none.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn batchring_py_capsule(
    reader: *mut batchring_reader,
    capsules: &dlpack::Capsules,
) -> dlpack::Object {
    let mut tensor = None;
    let take = |inner: &mut Inner| {
        tensor = inner.tensors.next();
        Ok(BATCHRING_OK)
    };
    // SAFETY: the package keeps the GIL, and passes an open reader and CPython's functions.
    unsafe {
        with_reader(reader, take);
        tensor.map_or(std::ptr::null_mut(), |tensor| dlpack::into_capsule(tensor, *capsules))
    }
}

/// Makes what the call with this ticket took come again, if it took anything and was the last.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn batchring_py_take_back(
    reader: *mut batchring_reader,
    ticket: u64,
) -> batchring_status {
    let body = |inner: &mut Inner| {
        if inner.ticket == ticket {
            inner.tensors = Default::default();
            inner.reader.take_back()?;
        }
        Ok(BATCHRING_OK)
    };
    // SAFETY: the package passes an open reader.
    unsafe { with_reader(reader, body) }
}

/// Sends the batch that needs memory to `count` device addresses, one for each array.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn batchring_py_transfer(
    reader: *mut batchring_reader,
    addresses: *const u64,
    count: usize,
    scratch: u64,
) -> batchring_status {
    // SAFETY: the package passes an open reader, and the addresses of tensors that it has allocated
    // for the view's shape on the stream that it named.
    unsafe {
        let addresses = std::slice::from_raw_parts(addresses, count);
        with_reader(reader, |inner| {
            inner.reader.transfer(addresses, scratch).map(|()| BATCHRING_OK)
        })
    }
}

/// Drops a host batch. Unlike `batchring_release` it marks no stream, so a finalizer may call it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn batchring_py_release(batch: *const batchring_batch) {
    guard(|| {
        // SAFETY: the package passes a view's handle, once.
        drop(unsafe { take_back(batch) });
        Ok(BATCHRING_OK)
    });
}

/// Keeps a pinned host batch's slot until `stream` too has passed its release.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn batchring_py_note_use(batch: *const batchring_batch, stream: usize) {
    guard(|| {
        // SAFETY: the package passes a view's handle that it has not released.
        unsafe { borrow(batch) }.note_use(StreamId(stream));
        Ok(BATCHRING_OK)
    });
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

/// For the check of a GPU: this thread launches each batch's kernels `count` times from now on.
#[unsafe(no_mangle)]
pub extern "C" fn batchring_py_repeat_kernels(count: u32) {
    repeat_kernels(count);
}

//! Taking batches, and giving them back.

use std::ffi::c_int;
use std::iter::once;

use client_core::client::{Array, BatchLocation, Header, Next, StreamId, ToMake, repeat_kernels};

use super::{AGAIN, slice};
use crate::batch::{batchring_batch, borrow, hand_over, take_back};
use crate::dlpack;
use crate::reader::{Inner, batchring_reader, put, with_reader};
use crate::status::batchring_status::{self, *};
use crate::status::guard;

/// A whole batch in one call, as 64-bit words in the order that `_arrays.py` unpacks them.
#[repr(C)]
pub struct View {
    counts: batchring_batch,
    has_margin: u64,
    /// For `batchring_py_state_after`.
    next: [u64; 3],
    /// A host batch, for `batchring_py_release`; for a GPU batch, how many are made before it.
    pub(super) handle: u64,
    /// A host batch's address; for one that needs memory, the bytes of its scratch.
    pub(super) memory: u64,
    /// The number of the batch's bookmark. A take sets it even for a GPU reader.
    pub(super) bookmark: u64,
    /// For each array in turn, its place and then the sizes of its dimensions. The place is an offset
    /// in a host batch, a device address, or 0 for a batch that needs memory.
    pub(super) arrays: [u64; Array::MAX_COUNT * 5],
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

/// The next batch. Unless `may_wait`, it looks only at the ring, so the caller can keep the GIL.
/// A warning comes first, as [`AGAIN`], so that one raised as an exception loses no batch.
///
/// A GPU reader's view gets only the bookmark's number. Its batch is the oldest from
/// [`batchring_py_make_ahead`], which it calls after [`AGAIN`].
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

/// For the check of a GPU: this thread launches each batch's kernels `count` times from now on.
#[unsafe(no_mangle)]
pub extern "C" fn batchring_py_repeat_kernels(count: u32) {
    repeat_kernels(count);
}

//! Batches and their fields.

use std::ffi::{c_char, c_void};
use std::mem::MaybeUninit;

use client_core::client::{Batch, BatchLocation, Dtype, Error, ErrorKind, Header, StreamId};

use crate::status::batchring_status::{self, BATCHRING_OK};
use crate::status::{guard, required, string};

/// A batch's position and counts. The library allocates it; pass the same pointer to
/// batchring_field() and batchring_release().
#[repr(C)]
pub struct batchring_batch {
    pub epoch: i64,
    /// The optimizer step, from 0 in each epoch; under `repeat` it keeps counting.
    pub step: i64,
    /// This batch's number in its step.
    pub micro_step: i64,
    /// 1 for a step's last batch, else 0.
    pub ends_step: i64,
    /// The longest segment, padding included.
    pub max_seqlen: i64,
    /// Rows that are not filler. They come first.
    pub num_rows: i64,
    /// Tokens that are not padding.
    pub num_tokens: i64,
    /// Tokens to predict in this batch.
    pub num_targets: i64,
    /// Tokens to predict in the whole step, over all ranks.
    pub step_targets: i64,
    /// The sum of `loss_mask` in the whole step, over all ranks.
    pub step_weight: f64,
    /// 1 if the step's `loss_mask` may hold other values than 0 and 1, else 0.
    pub is_weighted: i64,
    /// Preference pairs in the whole step, over all ranks.
    pub step_pairs: i64,
}

/// The type of a field's elements.
#[repr(C)]
pub enum batchring_dtype {
    BATCHRING_INT32 = 0,
    BATCHRING_INT64 = 1,
    BATCHRING_FLOAT32 = 2,
    /// One byte, 0 or 1.
    BATCHRING_BOOL = 3,
    BATCHRING_FLOAT16 = 4,
    BATCHRING_BFLOAT16 = 5,
    BATCHRING_FLOAT64 = 6,
}

/// One field of a batch: a dense array in row-major order.
#[repr(C)]
pub struct batchring_array {
    /// The caller may read and write it until it releases the batch.
    pub data: *mut c_void,
    /// The sizes of the first `ndim` dimensions; the others are 1.
    pub shape: [i64; 4],
    pub ndim: i32,
    pub dtype: batchring_dtype,
    /// The CUDA device that `data` is on, or -1 for host memory.
    pub device: i32,
}

/// What a `batchring_batch` pointer really points at.
#[repr(C)]
struct Owned {
    public: batchring_batch,
    batch: Batch,
}

impl From<&Header> for batchring_batch {
    fn from(header: &Header) -> Self {
        Self {
            epoch: header.epoch as i64,
            step: header.step as i64,
            micro_step: header.micro_step.into(),
            ends_step: header.ends_step.into(),
            max_seqlen: header.max_seqlen.into(),
            num_rows: header.num_rows.into(),
            num_tokens: header.num_tokens.into(),
            num_targets: header.num_targets.into(),
            step_targets: header.step_targets as i64,
            step_weight: header.step_weight,
            is_weighted: header.is_weighted.into(),
            step_pairs: header.step_pairs as i64,
        }
    }
}

/// Takes back a batch that `hand_over` gave.
///
/// # Safety
/// It must be taken back only once.
pub unsafe fn take_back(batch: *const batchring_batch) -> Batch {
    // SAFETY: `hand_over` made it from a box.
    unsafe { Box::from_raw(batch.cast::<Owned>().cast_mut()) }.batch
}

/// A batch that `hand_over` gave.
///
/// # Safety
/// It must not be taken back meanwhile.
pub unsafe fn borrow<'a>(batch: *const batchring_batch) -> &'a Batch {
    // SAFETY: `hand_over` made it from a box.
    unsafe { &(*batch.cast::<Owned>()).batch }
}

/// Gives a batch to the caller, until `batchring_release`.
pub fn hand_over(batch: Batch) -> *const batchring_batch {
    Box::into_raw(Box::new(Owned { public: batch.header().into(), batch })).cast()
}

/// Finds the field `name`, such as "input_ids", which must be among the reader's `fields`
/// or in the job's `carry`.
/// The block mask has eight arrays, with names such as "block_mask.kv_indices".
#[unsafe(no_mangle)]
pub unsafe extern "C" fn batchring_field(
    batch: *const batchring_batch,
    name: *const c_char,
    array: *mut batchring_array,
) -> batchring_status {
    guard(|| {
        // SAFETY: the caller passes a batch from `hand_over`, a C string and room for an array.
        let (owned, name, out) = unsafe {
            let out = array.cast::<MaybeUninit<batchring_array>>().as_mut();
            (batch.cast::<Owned>().as_ref(), string(name, "name")?, out)
        };
        let (batch, out) = (&required(owned, "batch")?.batch, required(out, "array")?);
        let Some(array) = batch.arrays().find(|array| batch.name_of(array) == name) else {
            let present: Vec<_> = batch.arrays().map(|array| batch.name_of(&array)).collect();
            let message = format!("the batch has no field {name:?}; its fields are {present:?}");
            return Err(Error::new(ErrorKind::Settings, message));
        };
        out.write(batchring_array {
            data: std::ptr::with_exposed_provenance_mut(batch.address_of(&array)),
            shape: array.dims.map(i64::from),
            ndim: array.ndim as i32,
            dtype: match array.dtype {
                Dtype::Bool => batchring_dtype::BATCHRING_BOOL,
                Dtype::Float16 => batchring_dtype::BATCHRING_FLOAT16,
                Dtype::Bfloat16 => batchring_dtype::BATCHRING_BFLOAT16,
                Dtype::Int32 => batchring_dtype::BATCHRING_INT32,
                Dtype::Int64 => batchring_dtype::BATCHRING_INT64,
                Dtype::Float32 => batchring_dtype::BATCHRING_FLOAT32,
                Dtype::Float64 => batchring_dtype::BATCHRING_FLOAT64,
            },
            device: match batch.location() {
                BatchLocation::Host(_) => -1,
                BatchLocation::Device(_, number) => number,
            },
        });
        Ok(BATCHRING_OK)
    })
}

/// Frees a batch and its slot. Release each batch once, in any order, before or after
/// batchring_close(); until then it stays unchanged, even if the daemon dies. NULL is ignored.
///
/// `stream` is the CUDA stream that last used the batch, or NULL for the default stream. The call
/// does not wait: a pinned or device slot is reused once that stream has passed this point. Only
/// the last batch that outlives a seek, a restart or batchring_close() waits for its streams.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn batchring_release(
    batch: *const batchring_batch,
    stream: *mut c_void,
) -> batchring_status {
    guard(|| {
        if !batch.is_null() {
            // SAFETY: the caller passes a batch from `hand_over`, once.
            unsafe { take_back(batch) }.release_after(StreamId(stream.expose_provenance()))?;
        }
        Ok(BATCHRING_OK)
    })
}

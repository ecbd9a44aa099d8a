//! Device batches as DLPack tensors, which torch takes without a copy.
//!
//! The deleter is native because it runs on any thread, and also while Python unwinds.

use std::ffi::c_void;
use std::sync::Arc;

use client_core::client::{Array, Batch, Dtype, Location, contain_panic};

const CUDA: i32 = 2;

/// `DLManagedTensor`, and then what it points to and keeps alive.
#[repr(C)]
pub struct Tensor {
    data: usize,
    device: [i32; 2],
    ndim: i32,
    /// The kind of number, its bits, and 1 lane as 16 bits.
    dtype: [u8; 4],
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
    manager_context: *const c_void,
    deleter: unsafe extern "C" fn(*mut Tensor),
    sizes: Box<[[i64; 4]; 2]>,
    batch: Arc<Batch>,
}

const _: () = assert!(std::mem::offset_of!(Tensor, deleter) == 56);

/// One tensor for each array. The batch is dropped with the last of them.
pub fn tensors(batch: Batch) -> Vec<*mut Tensor> {
    let Location::Device(_, device) = batch.location() else { return Vec::new() };
    let batch = Arc::new(batch);
    let tensor = |array: Array| {
        let shape = array.dims.map(i64::from);
        let sizes = Box::new([shape, std::array::from_fn(|dim| shape[dim + 1..].iter().product())]);
        let kind = match array.dtype {
            Dtype::Int32 | Dtype::Int64 => 0,
            Dtype::Float16 | Dtype::Float32 => 2,
            Dtype::Bfloat16 => 4,
            Dtype::Bool => 6,
        };
        let [low, high] = 1u16.to_ne_bytes();
        Box::into_raw(Box::new(Tensor {
            data: batch.address_of(&array),
            device: [CUDA, device],
            ndim: array.ndim as i32,
            dtype: [kind, 8 * array.dtype.bytes() as u8, low, high],
            shape: sizes[0].as_ptr(),
            strides: sizes[1].as_ptr(),
            byte_offset: 0,
            manager_context: std::ptr::null(),
            deleter: delete,
            sizes,
            batch: batch.clone(),
        }))
    };
    batch.arrays().map(tensor).collect()
}

unsafe extern "C" fn delete(tensor: *mut Tensor) {
    let _ = contain_panic(|| {
        // SAFETY: DLPack's consumer calls this once, with the pointer that `tensors` made.
        drop(unsafe { Box::from_raw(tensor) });
        Ok(())
    });
}

//! Device batches as DLPack tensors, which torch takes without a copy.
//!
//! The deleter and the capsule's destructor are native because they run on any thread, and also
//! while Python unwinds. A tensor always has one owner: the reader, then a capsule, then torch.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::{Arc, OnceLock};

use client_core::client::{Array, Batch, BatchLocation, Dtype, contain_panic};

const CUDA: i32 = 2;
/// A consumer renames the capsule whose tensor it takes.
const UNUSED: &CStr = c"dltensor";

/// A `PyObject *`.
pub type Object = *mut c_void;

/// CPython's `PyCapsule_*` functions. The package hands them over, as C programs link no Python.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Capsules {
    new: unsafe extern "C" fn(*mut Tensor, *const c_char, unsafe extern "C" fn(Object)) -> Object,
    is_valid: unsafe extern "C" fn(Object, *const c_char) -> c_int,
    get_pointer: unsafe extern "C" fn(Object, *const c_char) -> *mut Tensor,
}

static CAPSULES: OnceLock<Capsules> = OnceLock::new();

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
pub fn tensors(batch: Batch) -> Vec<Tensor> {
    let BatchLocation::Device(_, device) = batch.location() else { return Vec::new() };
    let batch = Arc::new(batch);
    let tensor = |array: Array| {
        let shape = array.dims.map(i64::from);
        let sizes = Box::new([shape, std::array::from_fn(|dim| shape[dim + 1..].iter().product())]);
        let kind = match array.dtype {
            Dtype::Int32 | Dtype::Int64 => 0,
            Dtype::Float16 | Dtype::Float32 | Dtype::Float64 => 2,
            Dtype::Bfloat16 => 4,
            Dtype::Bool => 6,
        };
        let [low, high] = 1u16.to_ne_bytes();
        Tensor {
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
        }
    };
    batch.arrays().map(tensor).collect()
}

/// A capsule that frees `tensor` unless a consumer takes it, or NULL with Python's error set.
///
/// # Safety
/// The thread must hold the GIL, and `capsules` must be CPython's.
pub unsafe fn into_capsule(tensor: Tensor, capsules: Capsules) -> Object {
    let (capsules, tensor) = (CAPSULES.get_or_init(|| capsules), Box::into_raw(Box::new(tensor)));
    // SAFETY: passed on from the caller. Without a capsule, the tensor is still this function's.
    unsafe {
        let capsule = (capsules.new)(tensor, UNUSED.as_ptr(), delete_if_unused);
        if capsule.is_null() {
            delete(tensor);
        }
        capsule
    }
}

unsafe extern "C" fn delete_if_unused(capsule: Object) {
    let Some(capsules) = CAPSULES.get() else { return };
    // SAFETY: Python calls this once, with the GIL, and a capsule with this name owns its tensor.
    unsafe {
        if (capsules.is_valid)(capsule, UNUSED.as_ptr()) != 0 {
            delete((capsules.get_pointer)(capsule, UNUSED.as_ptr()));
        }
    }
}

unsafe extern "C" fn delete(tensor: *mut Tensor) {
    let _ = contain_panic(|| {
        // SAFETY: DLPack's consumer calls this once, with the pointer that `into_capsule` made.
        drop(unsafe { Box::from_raw(tensor) });
        Ok(())
    });
}

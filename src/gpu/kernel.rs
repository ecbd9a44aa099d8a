//! One kernel, and the arguments that all kernels share.

use std::ffi::{CStr, c_void};
use std::ptr::null_mut;

use bytemuck::{Pod, Zeroable};
use cudarc::driver::sys;

use super::driver::{DevicePointer, StreamId, call};
use crate::batch::{Array, Dtype, Flat, Form};
use crate::error::Result;

const THREADS: usize = 256;
pub(super) const WARP_THREADS: usize = 32;
/// This many blocks fill any card several times over. The kernels do larger work in strides.
const MAX_BLOCKS: usize = 8192;

pub(super) struct Kernel(sys::CUfunction);

/// `struct Batch` of the kernels.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(super) struct BatchArgument {
    arrays: [DevicePointer; 4],
    pub rows: u32,
    pub width: u32,
    segments: u32,
    runs: u32,
    cp_share: [u32; 2],
    window: u32,
    ignore_index: i32,
    is_masked: u32,
    unused: u32,
}

const _: () = assert!(size_of::<BatchArgument>() == 72);

/// An array, and its address on the device.
pub(super) struct Output {
    pub array: Array,
    pub start: DevicePointer,
}

impl BatchArgument {
    /// Describes a flat batch that lies at `start` on the device.
    pub fn new(form: &Form, cp_share: [u32; 2], flat: Flat, start: DevicePointer) -> Self {
        let (Flat { rows, width, segments, runs, .. }, offsets) = (flat, flat.offsets());
        let arrays = std::array::from_fn(|array| start + offsets[array] as u64);
        let is_masked = form.of_job.is_masked.into();
        let (window, ignore_index) = (form.window(), form.ignore_index);
        Self {
            arrays,
            rows,
            width,
            segments,
            runs,
            cp_share,
            window,
            ignore_index,
            is_masked,
            unused: 0,
        }
    }
}

impl Output {
    pub fn new(start: DevicePointer, array: Array) -> Self {
        assert!(start != 0 && start.is_multiple_of(16), "an array's address is not aligned");
        Self { array, start }
    }

    /// The array's number in `enum Array` of the kernels.
    pub fn number(&self) -> usize {
        self.array.field as usize + self.array.table
    }

    /// The threads that write the array in one stride.
    pub fn threads(&self) -> usize {
        self.array.span.len().div_ceil(16)
    }
}

/// The last three arguments of a dense mask's kernel: `element_bytes`, `seen` and `hidden`.
pub(super) fn mask_arguments(dtype: Dtype) -> [u32; 3] {
    let [seen, hidden] = dtype.mask_words();
    [dtype.bytes() as u32, seen, hidden]
}

pub(super) fn by_address<T>(argument: &T) -> *mut c_void {
    std::ptr::from_ref(argument).cast_mut().cast()
}

impl Kernel {
    pub fn find(module: sys::CUmodule, name: &CStr) -> Result<Self> {
        let mut kernel = null_mut();
        // SAFETY: it writes one handle.
        unsafe { call!(cuModuleGetFunction(&mut kernel, module, name.as_ptr())) }?;
        Ok(Self(kernel))
    }

    /// Launches `layers` values of `blockIdx.y`, each with work for `threads` threads, if any.
    ///
    /// # Safety
    /// The context must be current, and `arguments` must point at the kernel's own. The driver copies
    /// them, but the memory that they name must stay valid until `stream` has passed the launch.
    pub unsafe fn launch<const N: usize>(
        &self,
        threads: usize,
        layers: usize,
        stream: StreamId,
        mut arguments: [*mut c_void; N],
    ) -> Result<()> {
        if layers == 0 {
            return Ok(());
        }
        let [x, y, size] =
            [threads.div_ceil(THREADS).min(MAX_BLOCKS), layers, THREADS].map(|it| it as u32);
        let (stream, arguments) = (stream.handle(), arguments.as_mut_ptr());
        // SAFETY: passed on from the caller.
        unsafe {
            call!(cuLaunchKernel(self.0, x, y, 1, size, 1, 1, 0, stream, arguments, null_mut()))
        }
    }
}

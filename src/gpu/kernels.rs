//! Launches of kernels/expand.cu.

use std::ffi::{CStr, c_void};
use std::ptr::{NonNull, null_mut};

use cudarc::driver::sys;

use super::driver::call;
use super::{DevicePointer, Gpu, StreamId};
use crate::batch::{Array, Flat, Shape};
use crate::error::Result;
use crate::job::{Field, Form};

const PTX: &str = concat!(include_str!("../../kernels/expand.ptx"), "\0");

const THREADS: u32 = 256;
/// This many blocks fill any card several times over. The kernels do larger work in strides.
const MAX_BLOCKS: usize = 8192;

pub(super) struct Kernels {
    expand_arrays: sys::CUfunction,
    dense_mask: sys::CUfunction,
}

/// `struct Batch` of the kernels.
#[repr(C)]
struct BatchArgument {
    arrays: [DevicePointer; 4],
    sizes: [u32; 4],
    cp_share: [u32; 2],
    window: u32,
    unused: u32,
}

const _: () = assert!(size_of::<BatchArgument>() == 64);

/// One batch's way from its flat form in host memory to its arrays on the device.
pub struct Launch<'a> {
    pub form: &'a Form,
    /// `cp_rank` and `cp_size`.
    pub cp_share: [u32; 2],
    pub shape: Shape,
    pub flat: Flat,
    /// Host memory that holds the flat batch at its start.
    pub staged: NonNull<[u8]>,
    /// Room for the flat batch on the device.
    pub scratch: DevicePointer,
}

impl Launch<'_> {
    /// Puts the upload and the kernels on `stream`. `address_of` says where each array goes, given its
    /// index; that must be a multiple of 16.
    ///
    /// # Safety
    /// `staged` must hold a flat batch of these sizes. It, the scratch and the arrays must stay
    /// valid, and untouched by anyone else, until `stream` has passed the launch.
    pub unsafe fn run(
        &self,
        gpu: &Gpu,
        stream: StreamId,
        address_of: impl Fn(usize, &Array) -> DevicePointer,
    ) -> Result<()> {
        let (_entered, kernels) = (gpu.enter()?, Kernels::of(gpu)?);
        let (Flat { rows, width, segments, runs, .. }, offsets) = (self.flat, self.flat.offsets());
        assert!(self.flat.bytes() <= self.staged.len());
        let staged = NonNull::slice_from_raw_parts(self.staged.cast(), self.flat.bytes());
        // SAFETY: passed on from the caller.
        unsafe { gpu.upload(staged, self.scratch, stream) }?;

        let batch = BatchArgument {
            arrays: std::array::from_fn(|array| self.scratch + offsets[array] as u64),
            sizes: [rows, width, segments, runs],
            cp_share: self.cp_share,
            window: self.form.window(),
            unused: 0,
        };
        let launch = |kernel, blocks: usize, layers: usize, arguments: &mut [*mut c_void]| {
            let (x, y) = (blocks.min(MAX_BLOCKS) as u32, layers as u32);
            let (stream, arguments) = (stream.handle(), arguments.as_mut_ptr());
            // SAFETY: the arguments below are the kernel's, and the driver copies them. The memory
            // that they name is the caller's promise.
            unsafe {
                call!(cuLaunchKernel(
                    kernel,
                    x,
                    y,
                    1,
                    THREADS,
                    1,
                    1,
                    0,
                    stream,
                    arguments,
                    null_mut()
                ))
            }
        };

        let (mut outputs, mut layers, mut most_bytes) = ([0; Array::MAX_COUNT - 1], 0, 0);
        for (index, array) in self.form.arrays(self.shape).enumerate() {
            let out = address_of(index, &array);
            assert!(out != 0 && out.is_multiple_of(16), "an array's address is not aligned");
            if array.field == Field::DenseMask {
                let ([seen, hidden], size) = (array.dtype.mask_words(), array.dtype.bytes() as u32);
                let blocks = (rows * width).div_ceil(THREADS / 32) as usize;
                let mut arguments = [
                    by_address(&batch),
                    by_address(&out),
                    by_address(&size),
                    by_address(&seen),
                    by_address(&hidden),
                ];
                launch(kernels.dense_mask, blocks, 1, &mut arguments)?;
            } else {
                let layer = array.field as usize + array.table;
                outputs[layer] = out;
                (layers, most_bytes) = (layers.max(layer + 1), most_bytes.max(array.span.len()));
            }
        }
        if layers == 0 {
            return Ok(());
        }
        let blocks = most_bytes.div_ceil(16 * THREADS as usize);
        launch(
            kernels.expand_arrays,
            blocks,
            layers,
            &mut [by_address(&batch), by_address(&outputs)],
        )
    }
}

fn by_address<T>(argument: &T) -> *mut c_void {
    std::ptr::from_ref(argument).cast_mut().cast()
}

impl Kernels {
    /// The driver compiles the PTX for its card at the first use, and caches that on disk.
    /// The context must be current.
    fn of(gpu: &Gpu) -> Result<&Self> {
        if let Some(kernels) = gpu.kernels.get() {
            return Ok(kernels);
        }
        let mut module = null_mut();
        // SAFETY: the text ends in a zero. The module goes with its context.
        unsafe { call!(cuModuleLoadData(&mut module, PTX.as_ptr().cast())) }?;
        let find = |name: &CStr| {
            let mut kernel = null_mut();
            // SAFETY: it writes one handle.
            unsafe { call!(cuModuleGetFunction(&mut kernel, module, name.as_ptr())) }
                .map(|()| kernel)
        };
        let kernels =
            Self { expand_arrays: find(c"expand_arrays")?, dense_mask: find(c"dense_mask")? };
        Ok(gpu.kernels.get_or_init(|| kernels))
    }
}

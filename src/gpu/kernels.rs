//! Launches of kernels/expand.cu.

use std::ffi::{CStr, c_void};
use std::ptr::{NonNull, null_mut};

use bytemuck::{Pod, Zeroable};
use cudarc::driver::sys;

use super::driver::call;
use super::trial::{Trial, Variants};
use super::{DevicePointer, Gpu, StreamId};
use crate::batch::{Array, Dtype, Field, Flat, Form, Shape};
use crate::error::Result;

const PTX: &str = concat!(include_str!("../../kernels/expand.ptx"), "\0");

const THREADS: usize = 256;
pub(super) const WARP_THREADS: usize = 32;
/// This many blocks fill any card several times over. The kernels do larger work in strides.
const MAX_BLOCKS: usize = 8192;

pub(super) struct Kernels {
    expand_arrays: Kernel,
    pub expand_burst: Kernel,
    dense_mask: Kernel,
    pub variants: Variants,
}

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
    unused: u32,
}

const _: () = assert!(size_of::<BatchArgument>() == 64);

/// An array, and its address on the device.
#[derive(Clone)]
pub(super) struct Output {
    pub array: Array,
    pub start: DevicePointer,
}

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
        assert!(self.flat.bytes() <= self.staged.len());
        let staged = NonNull::slice_from_raw_parts(self.staged.cast(), self.flat.bytes());
        let batch = BatchArgument::new(self.form, self.cp_share, self.flat, self.scratch);
        let outputs = self.form.arrays(self.shape).enumerate();
        let outputs = outputs.map(|(index, array)| Output::new(address_of(index, &array), array));
        // SAFETY: passed on from the caller.
        unsafe {
            gpu.upload(staged, self.scratch, stream)?;
            match Trial::current() {
                None => kernels.expand(&batch, outputs, stream),
                Some(trial) => trial.expand(kernels, &batch, outputs.collect(), stream),
            }
        }
    }
}

impl BatchArgument {
    /// For a flat batch that lies at `start` on the device.
    pub fn new(form: &Form, cp_share: [u32; 2], flat: Flat, start: DevicePointer) -> Self {
        let (Flat { rows, width, segments, runs, .. }, offsets) = (flat, flat.offsets());
        let arrays = std::array::from_fn(|array| start + offsets[array] as u64);
        Self { arrays, rows, width, segments, runs, cp_share, window: form.window(), unused: 0 }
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

impl Kernels {
    /// The driver compiles the PTX for its card at the first use, and caches that on disk.
    /// The context must be current.
    pub fn of(gpu: &Gpu) -> Result<&Self> {
        if let Some(kernels) = gpu.kernels.get() {
            return Ok(kernels);
        }
        let mut module = null_mut();
        // SAFETY: the text ends in a zero. The module goes with its context.
        unsafe { call!(cuModuleLoadData(&mut module, PTX.as_ptr().cast())) }?;
        let kernels = Self {
            expand_arrays: Kernel::find(module, c"expand_arrays")?,
            expand_burst: Kernel::find(module, c"expand_burst")?,
            dense_mask: Kernel::find(module, c"dense_mask")?,
            variants: Variants::find(module)?,
        };
        Ok(gpu.kernels.get_or_init(|| kernels))
    }

    /// Launches the kernels that build `outputs`: one for a dense mask, and one for all the rest.
    ///
    /// # Safety
    /// The context must be current. The memory that `batch` and `outputs` name must stay valid, and
    /// untouched by anyone else, until `stream` has passed the launches.
    pub unsafe fn expand(
        &self,
        batch: &BatchArgument,
        outputs: impl Iterator<Item = Output>,
        stream: StreamId,
    ) -> Result<()> {
        let (mut starts, mut layers, mut threads) = ([0; Array::MAX_COUNT - 1], 0, 0);
        for output in outputs {
            if output.array.field == Field::DenseMask {
                let [size, seen, hidden] = &mask_arguments(output.array.dtype);
                let [size, seen, hidden] = [size, seen, hidden].map(by_address);
                let arguments = [by_address(batch), by_address(&output.start), size, seen, hidden];
                let warps = (batch.rows * batch.width) as usize;
                // SAFETY: these are the kernel's arguments; the rest is passed on from the caller.
                unsafe { self.dense_mask.launch(warps * WARP_THREADS, 1, stream, arguments) }?;
            } else {
                starts[output.number()] = output.start;
                (layers, threads) =
                    (layers.max(output.number() + 1), threads.max(output.threads()));
            }
        }
        // SAFETY: as above.
        unsafe {
            self.expand_arrays.launch(
                threads,
                layers,
                stream,
                [by_address(batch), by_address(&starts)],
            )
        }
    }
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

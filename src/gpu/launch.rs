//! One batch's upload, and the kernels that follow it.

use std::cell::Cell;
use std::ptr::NonNull;

use super::device::Gpu;
use super::driver::{DevicePointer, StreamId};
use super::kernel::{BatchArgument, Output};
use crate::batch::{Array, Flat, Form, Shape};
use crate::error::Result;

thread_local!(static REPEATS: Cell<u32> = const { Cell::new(1) });

/// Makes this thread launch each batch's kernels `count` times after the one upload. That is how
/// `python -m batchring --check-gpu` times them, and no setting leads here.
pub fn repeat_kernels(count: u32) {
    REPEATS.set(count.max(1));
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
        let (_entered, kernels) = (gpu.enter()?, gpu.kernels()?);
        assert!(self.flat.bytes() <= self.staged.len());
        let staged = NonNull::slice_from_raw_parts(self.staged.cast(), self.flat.bytes());
        let batch = BatchArgument::new(self.form, self.cp_share, self.flat, self.scratch);
        let output = |(index, array)| Output::new(address_of(index, &array), array);
        let outputs = || self.form.filled_arrays(self.shape).map(output);
        // SAFETY: passed on from the caller.
        unsafe {
            gpu.upload(staged, self.scratch, stream)?;
            (0..REPEATS.get()).try_for_each(|_| kernels.expand(&batch, outputs(), stream))
        }
    }
}

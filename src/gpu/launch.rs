//! One batch's upload, and the kernels that follow it.

use std::ptr::NonNull;

use super::device::Gpu;
use super::driver::{DevicePointer, StreamId};
use super::kernel::{BatchArgument, Output};
use super::trial::Trial;
use crate::batch::{Array, Flat, Form, Shape};
use crate::error::Result;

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

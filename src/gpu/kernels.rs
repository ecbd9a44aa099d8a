//! Launches of kernels/expand.cu.

use std::ptr::null_mut;

use super::driver::{StreamId, call};
use super::kernel::{BatchArgument, Kernel, Output, WARP_THREADS, by_address, mask_arguments};
use crate::batch::{Array, Field};
use crate::error::Result;

const PTX: &str = concat!(include_str!("../../kernels/expand.ptx"), "\0");

pub(super) struct Kernels {
    expand_arrays: Kernel,
    pub expand_burst: Kernel,
    dense_mask: Kernel,
}

impl Kernels {
    /// The driver compiles the PTX for its card, and caches that on disk. The context must be current.
    pub fn load() -> Result<Self> {
        let mut module = null_mut();
        // SAFETY: the text ends in a zero. The module goes with its context.
        unsafe { call!(cuModuleLoadData(&mut module, PTX.as_ptr().cast())) }?;
        Ok(Self {
            expand_arrays: Kernel::find(module, c"expand_arrays")?,
            expand_burst: Kernel::find(module, c"expand_burst")?,
            dense_mask: Kernel::find(module, c"dense_mask")?,
        })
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

//! Launches of kernels/variants.cu, which only a trial makes.

use cudarc::driver::sys;

use super::driver::StreamId;
use super::kernel::{BatchArgument, Kernel, Output, WARP_THREADS, by_address, mask_arguments};
use crate::batch::{BLOCK_TOKENS, Field};
use crate::error::Result;

/// A mask is cut into about this many tiles, which fill a large card twice.
const TILES: usize = 1 << 14;

pub(super) struct Variants {
    dense_mask: Kernel,
    block_tables: Kernel,
}

impl Variants {
    pub fn find(module: sys::CUmodule) -> Result<Self> {
        Ok(Self {
            dense_mask: Kernel::find(module, c"dense_mask_by_tiles")?,
            block_tables: Kernel::find(module, c"block_tables_by_lines")?,
        })
    }

    /// # Safety
    /// As for `Kernels::expand`.
    pub unsafe fn expand(
        &self,
        batch: &BatchArgument,
        masks: &[Output],
        stream: StreamId,
    ) -> Result<()> {
        let (mut starts, mut passes) = ([[0; 4]; 2], 0);
        for Output { array, start } in masks {
            if array.field == Field::BlockMask {
                (starts[array.table / 4][array.table % 4], passes) = (*start, 2);
                continue;
            }
            let tile_bytes =
                (array.span.len() / TILES).next_power_of_two().clamp(2 << 10, 32 << 10);
            let (threads, tile_bytes) =
                (array.span.len().div_ceil(tile_bytes) * WARP_THREADS, tile_bytes as u32);
            let [size, seen, hidden] = &mask_arguments(array.dtype);
            let [size, seen, hidden, tile_bytes] =
                [size, seen, hidden, &tile_bytes].map(by_address);
            let arguments = [by_address(batch), by_address(start), size, seen, hidden, tile_bytes];
            // SAFETY: these are the kernel's arguments; the rest is passed on from the caller.
            unsafe { self.dense_mask.launch(threads, 1, stream, arguments) }?;
        }
        let threads = (batch.rows * batch.width.div_ceil(BLOCK_TOKENS)) as usize * WARP_THREADS;
        // SAFETY: as above.
        unsafe {
            self.block_tables.launch(
                threads,
                passes,
                stream,
                [by_address(batch), by_address(&starts[0]), by_address(&starts[1])],
            )
        }
    }
}

//! Many batches on their way to the device together, with one upload and one launch.
//!
//! The upload holds the flat batches end to end, and then a task for each of their arrays. A dense
//! mask has a launch of its own, right behind.

use std::ptr::NonNull;

use bytemuck::{Pod, Zeroable, cast_slice};

use super::kernel::{BatchArgument, Output, by_address};
use super::memory::Staging;
use super::{DeviceMemory, DevicePointer, Gpu, StreamId};
use crate::batch::{Array, CompactBatch, Field, Flat, Form, Shape};
use crate::error::Result;

/// A burst takes no more batches once their flat forms have this many bytes.
const FULL_BYTES: usize = 4 << 20;
/// Each flat batch starts at a multiple of this, and so do the tasks.
const ALIGNMENT: usize = 128;

/// `struct Task` of the kernels.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Task {
    batch: BatchArgument,
    out: DevicePointer,
    array: u32,
    unused: u32,
}

const _: () = assert!(size_of::<Task>() == 88);

pub struct Burst {
    gpu: &'static Gpu,
    /// The batches are staged here and not in the ring's slots, because the kernels trust a flat
    /// batch and a reader could change a slot.
    staging: Staging,
    scratch: DeviceMemory,
    form: Form,
    cp_share: [u32; 2],
    gathered: Gathered,
}

/// What was added since the last launch.
#[derive(Default)]
struct Gathered {
    bytes: usize,
    tasks: Vec<Task>,
    /// The threads that the largest task needs.
    threads: usize,
    masks: Vec<(BatchArgument, Output)>,
}

impl Burst {
    /// Makes a burst with room for `count` batches. `cp_share` is `cp_rank` and `cp_size`.
    pub fn new(
        gpu: &'static Gpu,
        form: &Form,
        cp_share: [u32; 2],
        largest: Shape,
        count: usize,
    ) -> Result<Self> {
        let flat_bytes = Flat::max_bytes(form, largest).next_multiple_of(ALIGNMENT);
        let bytes = flat_bytes
            + FULL_BYTES.min((count - 1) * flat_bytes)
            + count * Array::MAX_COUNT * size_of::<Task>();
        let (staging, scratch) = (Staging::new(gpu, bytes)?, DeviceMemory::private(gpu, bytes)?);
        Ok(Self {
            gpu,
            staging,
            scratch,
            form: form.clone(),
            cp_share,
            gathered: Gathered::default(),
        })
    }

    pub fn is_full(&self) -> bool {
        self.gathered.bytes >= FULL_BYTES
    }

    /// Adds a batch, whose arrays go to `results` and on. The burst must have room.
    ///
    /// # Safety
    /// The stream of the burst's last launch must have passed that launch.
    pub unsafe fn add(&mut self, batch: &CompactBatch, results: DevicePointer) {
        // SAFETY: passed on from the caller.
        let (staged, gathered) = (unsafe { self.staging.bytes.as_mut() }, &mut self.gathered);
        let flat = batch.flatten(&self.form, &mut staged[gathered.bytes..]);
        let start = self.scratch.start + gathered.bytes as u64;
        let argument = BatchArgument::new(&self.form, self.cp_share, flat, start);
        gathered.bytes += flat.bytes().next_multiple_of(ALIGNMENT);
        for array in self.form.arrays(batch.shape()) {
            let output = Output::new(results + array.span.start as u64, array);
            if output.array.field == Field::DenseMask {
                gathered.masks.push((argument, output));
            } else {
                let (out, array) = (output.start, output.number() as u32);
                gathered.tasks.push(Task { batch: argument, out, array, unused: 0 });
                gathered.threads = gathered.threads.max(output.threads());
            }
        }
    }

    /// Puts all that was added on `stream`, and leaves the burst empty.
    ///
    /// # Safety
    /// Each batch's results must have room. They and the burst must stay valid, and untouched by
    /// anyone else, until `stream` has passed the launch.
    pub unsafe fn launch(&mut self, stream: StreamId) -> Result<()> {
        let Gathered { bytes, tasks, threads, masks } = std::mem::take(&mut self.gathered);
        if bytes == 0 {
            return Ok(());
        }
        // SAFETY: a batch was added, so the last launch has done with this memory.
        let staged = unsafe { &mut self.staging.bytes.as_mut()[..bytes + size_of_val(&tasks[..])] };
        staged[bytes..].copy_from_slice(cast_slice(&tasks));
        let (_entered, kernels) = (self.gpu.enter()?, self.gpu.kernels()?);
        let first_task = self.scratch.start + bytes as u64;
        // SAFETY: the scratch is as large as the staging memory; the rest is passed on from the caller.
        unsafe {
            self.gpu.upload(NonNull::from(staged), self.scratch.start, stream)?;
            kernels.expand_burst.launch(threads, tasks.len(), stream, [by_address(&first_task)])?;
            masks
                .into_iter()
                .try_for_each(|(batch, mask)| kernels.expand(&batch, [mask].into_iter(), stream))
        }
    }
}

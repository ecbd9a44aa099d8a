//! The self-check: a small batch with every array goes through a GPU, and must equal the CPU twin.

use std::ptr::NonNull;

use bytemuck::{cast_slice, cast_slice_mut};

use super::{CudaStream, DeviceMemory, Gpu, Launch};
use crate::batch::{CompactBatch, Field, Flat, Form, JobFields, expand};
use crate::error::{Error, Result, fail};

/// The width is odd and past two blocks, so that there are full blocks and unaligned lines.
const WIDTH: u32 = 301;
const ROWS: [&[u32]; 2] = [&[290, 1, 7], &[45, 256]];

pub struct SelfCheck<'a> {
    gpu: &'static Gpu,
    stream: CudaStream,
    /// The check uses the first [`SelfCheck::BYTES`] of this memory. The arrays lie at their start,
    /// and the flat batch at their end.
    memory: &'a DeviceMemory,
    batch: CompactBatch,
    form: Form,
}

impl<'a> SelfCheck<'a> {
    /// The device memory that a self-check needs.
    pub const BYTES: usize = 256 << 10;

    pub fn new(gpu: &'static Gpu, memory: &'a DeviceMemory) -> Result<Self> {
        assert!(memory.bytes >= Self::BYTES);
        let (mut batch, mut next_id) = (CompactBatch::default(), 70_000..);
        batch.begin(WIDTH, 3, false);
        for row in ROWS {
            for &len in row {
                let append = |ids: &mut Vec<u32>| {
                    ids.extend(next_id.by_ref().take(len as usize));
                    Ok::<_, Error>(())
                };
                let id = u64::from(len) << 33 | 0x8000_0001;
                batch.push_segment(len as usize, id, [1..len / 3, len / 2 + 1..len], append)?;
                let weights = [(0, 1.0 / len as f32), (len * 2 / 3 + 1, 2.5)];
                batch.add_values(&[-0.1, len.into()], weights.into_iter().filter(|it| it.0 < len));
            }
            batch.end_row();
        }
        batch.pair_segments(Some(7));
        batch.finish(0, 1);
        let of_job = JobFields { carry: vec!["a".into(), "b".into()], ..JobFields::default() };
        let form =
            Form { sliding_window: Some(270), ignore_index: -7, of_job, ..Form::of(&Field::ALL) };
        Ok(Self { gpu, stream: CudaStream::new(gpu)?, memory, batch, form })
    }

    /// Builds the arrays with the kernels, and compares.
    pub fn kernels(&self) -> Result<()> {
        let (shape, start) = (self.batch.shape(), self.memory.start);
        let mut words = vec![0u32; Flat::max_bytes(&self.form, shape) / 4];
        let flat = self.batch.flatten(&self.form, cast_slice_mut(&mut words));
        let scratch = Self::BYTES - flat.bytes();
        assert!(self.form.bytes(shape) <= scratch);
        let staged = NonNull::from(cast_slice::<_, u8>(&words));
        let launch = Launch {
            form: &self.form,
            cp_share: [0, 1],
            shape,
            flat,
            staged,
            scratch: start + scratch as u64,
        };
        // SAFETY: everything fits the memory, and the stream finishes while `words` lives.
        let launched = unsafe {
            launch.run(self.gpu, self.stream.id, |_, array| start + array.span.start as u64)
        };
        launched.and(self.stream.finish())?;
        self.compare()
    }

    /// Builds the arrays as the daemon does, in a burst, and compares.
    pub fn burst(&self) -> Result<()> {
        let mut burst = super::Burst::new(self.gpu, &self.form, [0, 1], self.batch.shape(), 1)?;
        // SAFETY: the burst is new, the arrays fit the memory, and the stream finishes while both live.
        let launched = unsafe {
            burst.add(&self.batch, self.memory.start);
            burst.launch(self.stream.id)
        };
        launched.and(self.stream.finish())?;
        self.compare()
    }

    /// Copies the CPU's arrays to the device, and compares.
    pub fn copies(&self) -> Result<()> {
        let expected = self.expected();
        let bytes = NonNull::from(cast_slice::<_, u8>(&expected));
        // SAFETY: they fit the memory, and the stream finishes while `expected` lives.
        let copied = unsafe { self.gpu.upload(bytes, self.memory.start, self.stream.id) };
        copied.and(self.stream.finish())?;
        self.compare()
    }

    /// Compares the arrays that are in the memory, which another process may have built.
    pub fn compare(&self) -> Result<()> {
        let expected = self.expected();
        let mut found = vec![0u8; 8 * expected.len()];
        // SAFETY: the memory has that many bytes, and the stream finishes while `found` lives.
        let copied = unsafe {
            self.gpu.download(self.memory.start, NonNull::from(&mut found[..]), self.stream.id)
        };
        copied.and(self.stream.finish())?;
        for array in self.form.arrays(self.batch.shape()) {
            if found[array.span.clone()] != cast_slice::<_, u8>(&expected)[array.span.clone()] {
                let (name, device) = (self.form.name_of(&array), &self.gpu.device.name);
                fail!(
                    Gpu,
                    "the self-check failed: {name} from the {device} differs from the CPU's. Please report this"
                );
            }
        }
        Ok(())
    }

    /// The CPU twin's arrays. They are held in words, for the alignment that they need.
    fn expected(&self) -> Vec<u64> {
        let mut words = vec![0; self.form.bytes(self.batch.shape()).div_ceil(8)];
        expand(&self.batch, &self.form, cast_slice_mut(&mut words));
        words
    }
}

//! A batch in the reader's hands.

use std::ptr::NonNull;
use std::sync::Arc;

use super::gpu_ring::GuardedSlot;
use super::slot::Taken;
use crate::batch::{Array, Form, Header};
use crate::error::Result;
use crate::gpu::{DevicePointer, StreamId};
use crate::ring::HeldSlot;

/// A batch's memory is valid and unchanged until it is dropped, whatever happens to reader or daemon.
pub struct Batch {
    header: Header,
    form: Arc<Form>,
    location: BatchLocation,
    storage: BatchMemory,
}

/// Where a batch's first array starts. The holder may read and write the arrays.
#[derive(Clone, Copy)]
pub enum BatchLocation {
    /// Host memory, with as many bytes as a slot's payload can have.
    Host(NonNull<[u8]>),
    /// Device memory, and the device's number in this process.
    Device(DevicePointer, i32),
}

/// Keeps a batch's location alive.
#[expect(dead_code)]
pub(super) enum BatchMemory {
    Slot(HeldSlot),
    Guarded(GuardedSlot),
    /// In words, for the alignment that the fields need.
    Copy(Vec<u64>),
}

// SAFETY: `location` points into `storage`, which may move between threads.
unsafe impl Send for Batch {}
// SAFETY: a shared batch gives out only numbers and addresses.
unsafe impl Sync for Batch {}

impl Taken {
    /// The payload in private memory.
    pub fn copy_out(&self) -> (BatchLocation, BatchMemory) {
        let used = self.header.payload_bytes as usize;
        // As long as a slot's, so that views need only one length. The rest is never touched.
        let mut words = vec![0u64; self.room().len() / 8];
        let copy: &mut [u8] = bytemuck::cast_slice_mut(&mut words);
        // SAFETY: the slot is held, and nobody has been given a pointer into it yet.
        copy[..used].copy_from_slice(unsafe { &self.room().as_ref()[..used] });
        (BatchLocation::Host(NonNull::from(copy)), BatchMemory::Copy(words))
    }
}

impl Batch {
    pub(super) fn new(
        header: Header,
        form: Arc<Form>,
        (location, storage): (BatchLocation, BatchMemory),
    ) -> Self {
        Self { header, form, location, storage }
    }

    /// The batch's shape, position and counts.
    pub fn header(&self) -> &Header {
        &self.header
    }

    /// Where the batch's arrays are.
    pub fn location(&self) -> BatchLocation {
        self.location
    }

    /// The address of one of its arrays, in host or device memory.
    pub fn address_of(&self, array: &Array) -> usize {
        let start = match self.location {
            BatchLocation::Host(bytes) => bytes.as_ptr().expose_provenance(),
            BatchLocation::Device(start, _) => start as usize,
        };
        start + array.span.start
    }

    /// The batch's arrays, in the order of the `fields` setting.
    pub fn arrays(&self) -> impl Iterator<Item = Array> {
        self.form.arrays(self.header.shape)
    }

    /// Says that `stream` reads the batch too, so that its slot waits for that stream when it is dropped.
    pub fn note_use(&self, stream: StreamId) {
        if let BatchMemory::Guarded(slot) = &self.storage {
            slot.note_use(stream);
        }
    }

    /// The public name of one of its arrays.
    pub fn name_of(&self, array: &Array) -> &str {
        self.form.name_of(array)
    }

    /// Drops the batch. If a GPU can reach its slot, that is reused only after all that is on `stream` now.
    pub fn release_after(self, stream: StreamId) -> Result<()> {
        match self.storage {
            BatchMemory::Guarded(slot) => slot.release_after(stream),
            _ => Ok(()),
        }
    }
}

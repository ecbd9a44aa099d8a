//! A ring whose slots a GPU reads: they go back to the daemon only when the trainer's streams have
//! passed their last use.
//!
//! Dropping a slot calls no driver function, because finalizers run anywhere: on autograd's threads,
//! during a graph capture, at exit. A later take puts events on the streams instead, which is later
//! than the last use and so just as safe. Only the very last slot of a ring that its reader has left
//! waits for the streams, and gives the memory back.

use std::mem::ManuallyDrop;
use std::ptr::NonNull;
use std::sync::{Arc, Mutex, MutexGuard};

use super::releases::Releases;
use super::slot::{Taken, damaged};
use crate::batch::{Array, Flat};
use crate::error::Result;
use crate::gpu::{
    CudaEvent, CudaStream, DeviceMemory, DevicePointer, Gpu, Launch, Pinned, StreamId,
};
use crate::job::{ExpandOn, ReaderSettings};
use crate::protocol::{DeviceSlots, Process};
use crate::ring::HeldSlot;
use crate::sync::Unpoisoned;

pub struct GpuRing {
    pub gpu: &'static Gpu,
    /// A forked child must not give its parent's resources back to the driver.
    owned: ManuallyDrop<Owned>,
    process: Process,
}

pub struct Owned {
    /// Serves a caller that names no stream. It is dropped first, so its work ends before the memory.
    pub stream: CudaStream,
    /// The device slots: device memory for the arrays of each slot of the ring.
    pub slots: Option<(DeviceMemory, DeviceSlots)>,
    pub pinned: Option<Pinned>,
    pub releases: Mutex<Releases>,
}

/// A held slot, which leaves by way of its ring when it is dropped.
pub struct GuardedSlot {
    slot: Option<HeldSlot>,
    ring: Arc<GpuRing>,
}

// SAFETY: the driver's handles may be used from any thread, and `leaving` is behind its lock.
unsafe impl Sync for GpuRing {}

impl GpuRing {
    pub fn new(gpu: &'static Gpu, owned: Owned) -> Arc<Self> {
        Arc::new(Self { gpu, owned: ManuallyDrop::new(owned), process: Process::current() })
    }

    pub fn is_pinned(&self) -> bool {
        self.owned.pinned.is_some()
    }

    pub fn own_stream(&self) -> &CudaStream {
        &self.owned.stream
    }

    /// Where a slot's device slot starts and ends, if the ring has device slots.
    pub fn device_slot(&self, slot: &HeldSlot) -> Option<[DevicePointer; 2]> {
        let (memory, DeviceSlots { offset, stride, .. }) = self.owned.slots.as_ref()?;
        Some([0, 1].map(|end| memory.start + (offset + (slot.index + end) * stride) as u64))
    }

    /// Holds a slot that will be used on `streams`.
    pub fn guard(
        self: &Arc<Self>,
        slot: HeldSlot,
        streams: impl Iterator<Item = StreamId>,
    ) -> GuardedSlot {
        let mut releases = self.releases();
        streams.for_each(|stream| releases.note_use(slot.index, stream));
        GuardedSlot { slot: Some(slot), ring: self.clone() }
    }

    /// Releases a slot once `stream` has passed what is on it now.
    pub fn release_after(&self, slot: HeldSlot, stream: StreamId) {
        let mut releases = self.releases();
        releases.add(slot, Some(stream));
        // A failure here comes again at the next take, which can report it.
        let _ = releases.mark_due();
    }

    pub fn releases(&self) -> MutexGuard<'_, Releases> {
        self.owned.releases.lock().unpoisoned()
    }

    /// Puts on `stream` whatever brings a slot's batch to the device memory that `address_of` names.
    ///
    /// # Safety
    /// The addresses, and for a flat batch `scratch`, must have room, and stay valid until the stream
    /// has passed this. So must the slot stay held.
    pub unsafe fn transfer(
        &self,
        taken: &Taken,
        reader: &ReaderSettings,
        address_of: impl Fn(usize, &Array) -> DevicePointer,
        scratch: DevicePointer,
        stream: StreamId,
    ) -> Result<()> {
        let (gpu, form, shape) = (self.gpu, &reader.form, taken.header.shape);
        let mut arrays = form.filled_arrays(shape);
        let outcome = match reader.placement.expand_on {
            ExpandOn::TrainerGpu => {
                let flat =
                    Flat::of(form, shape, reader.cp_size, taken.header.payload_bytes as usize);
                let (flat, cp_share) =
                    (flat.ok_or_else(damaged)?, [reader.cp_rank, reader.cp_size]);
                let launch = Launch { form, cp_share, shape, flat, staged: taken.room(), scratch };
                // SAFETY: the daemon wrote a flat batch; the rest is passed on from the caller.
                unsafe { launch.run(gpu, stream, address_of) }
            }
            ExpandOn::DaemonGpu => arrays.try_for_each(|(index, array)| {
                let [start, _] =
                    self.device_slot(&taken.slot).expect("the daemon's slots are mapped");
                let from = start + array.span.start as u64;
                // SAFETY: passed on from the caller.
                unsafe { gpu.copy(from, address_of(index, &array), array.span.len(), stream) }
            }),
            _ => arrays.try_for_each(|(index, array)| {
                // SAFETY: the slot is held, and the daemon has done with it.
                let from = NonNull::from(unsafe { &taken.room().as_ref()[array.span.clone()] });
                // SAFETY: passed on from the caller.
                unsafe { gpu.upload(from, address_of(index, &array), stream) }
            }),
        };
        // After a failure the caller may drop the memory, so the part that was begun must end first.
        let finish = |begun: CudaEvent| begun.record(stream).and_then(|()| begun.wait());
        outcome.inspect_err(|_| drop(CudaEvent::new(gpu).and_then(finish)))
    }
}

impl Drop for GpuRing {
    fn drop(&mut self) {
        if self.process.has_forked() {
            return;
        }
        // If this fails, the context is lost and runs nothing more.
        let _ = self.releases().wait();
        // SAFETY: it is not used again.
        unsafe { ManuallyDrop::drop(&mut self.owned) };
    }
}

impl GuardedSlot {
    pub fn note_use(&self, stream: StreamId) {
        if let Some(slot) = self.slot.as_ref().filter(|_| !self.ring.process.has_forked()) {
            self.ring.releases().note_use(slot.index, stream);
        }
    }

    /// Lets the slot leave after `stream` too. It marks the streams now, as the caller may destroy
    /// them next.
    pub fn release_after(mut self, stream: StreamId) -> Result<()> {
        self.leave(Some(stream)).map_or(Ok(()), |mut releases| releases.mark_all())
    }

    fn leave(&mut self, last: Option<StreamId>) -> Option<MutexGuard<'_, Releases>> {
        let slot = self.slot.take().filter(|_| !self.ring.process.has_forked())?;
        let mut releases = self.ring.releases();
        releases.add(slot, last);
        Some(releases)
    }
}

impl Drop for GuardedSlot {
    fn drop(&mut self) {
        drop(self.leave(None));
    }
}

//! `expand_on="daemon-gpu"`: batches go through the GPU in bursts, on two streams in turn, so that
//! one's copies overlap the other's kernels.
//!
//! Work from this process makes the card leave the trainer's context. So a burst takes every slot
//! that is free, and ends early only if the data is late or the reader has nothing left.
//!
//! A slot is published only when its stream is done, so a reader needs no event from this process.

use std::cell::RefCell;
use std::os::fd::OwnedFd;
use std::ptr::NonNull;
use std::time::Instant;

use super::monitor::Monitored;
use super::served::LINGER;
use super::slot::describe;
use crate::batch::{HEADER_BYTES, Shape};
use crate::error::{Result, fail};
use crate::gpu::{Burst, CudaStream, Device, DeviceMemory, DevicePointer, Gpu, Pinned, SelfCheck};
use crate::job::ReaderSettings;
use crate::protocol::{Channel, DeviceSlots};
use crate::ring::{ClaimedSlot, LONGEST_BURST, RingWriter};
use crate::stream::Delivery;
use crate::sync::{Waiter, spawn};

const MOST_BATCHES_A_BURST: usize = 64;
/// A host reader's burst has at most this many bytes of results, unless one batch has more.
const HOST_BURST_BYTES: usize = 4 << 20;

pub struct GpuDelivery<'a> {
    /// The carrier that takes batches. The carriers come first, so that their streams finish before
    /// the memory below is dropped.
    gathering: Carrier,
    /// The carrier that the GPU works on.
    flying: Carrier,
    batches_a_burst: usize,
    /// When the gathering carrier took its first slot.
    burst_began: Instant,
    /// A burst that failed is lost, so nothing may be published after it.
    outcome: Result<()>,
    /// The self-check's room, then an area for each slot of a GPU reader, or else for each batch of
    /// each carrier.
    results: DeviceMemory,
    stride: usize,
    /// Set for a host reader, whose slots the results are copied into.
    pinned: Option<Pinned>,
    ring: RingWriter,
    gpu: &'static Gpu,
    reader: &'a ReaderSettings,
    /// Last, as everything above needs the context.
    _lease: Lease,
}

/// A context takes hundreds of MB of its card, so the daemon keeps one only for readers that use it.
struct Lease(&'static Gpu);

impl Drop for Lease {
    fn drop(&mut self) {
        let gpu = self.0;
        let _ = spawn("gpu-linger", move || {
            // A reader that seeks comes back at once.
            std::thread::sleep(LINGER);
            // SAFETY: the lease was dropped after all that was made with the context.
            unsafe { gpu.close() };
        });
    }
}

/// Takes one burst at a time through the GPU.
struct Carrier {
    stream: CudaStream,
    burst: Burst,
    slots: Vec<ClaimedSlot>,
    /// For a host reader: the carrier's first area, and the copies from its areas into its slots.
    first_area: usize,
    downloads: Vec<(DevicePointer, NonNull<[u8]>)>,
}

impl<'a> GpuDelivery<'a> {
    /// Also returns the descriptor of a GPU reader's device slots.
    pub fn new(
        ring: RingWriter,
        reader: &'a ReaderSettings,
        largest: Shape,
        uuid: &str,
    ) -> Result<(Self, Option<OwnedFd>)> {
        let device = Device::with_uuid(uuid)?;
        if !device.is_shared {
            fail!(Gpu, "the {} is in a compute mode that admits no second process", device.name);
        }
        let (is_on_gpu, slots) = (reader.placement.is_on_gpu(), ring.memory.spec.slots);
        let stride = reader.form.bytes(largest).next_multiple_of(512);
        let room = if is_on_gpu { slots } else { (HOST_BURST_BYTES / stride).min(slots / 2) };
        let batches_a_burst = room.clamp(1, MOST_BATCHES_A_BURST);
        let areas = if is_on_gpu { slots } else { 2 * batches_a_burst };
        device.check_budget(&reader.form, largest, areas)?;

        let lease = Lease(device.open()?);
        let (gpu, bytes) = (lease.0, SelfCheck::BYTES + areas * stride);
        let (results, exported, pinned) = if is_on_gpu {
            let (results, exported) = DeviceMemory::exported(gpu, bytes)?;
            (results, Some(exported), None)
        } else {
            (DeviceMemory::private(gpu, bytes)?, None, Some(Pinned::new(gpu, ring.memory.clone())?))
        };
        // A GPU reader compares the same bytes again, through its own mapping.
        SelfCheck::new(gpu, &results)?.burst()?;

        let carrier = |first_area| -> Result<_> {
            let cp_share = [reader.cp_rank, reader.cp_size];
            let burst = Burst::new(gpu, &reader.form, cp_share, largest, batches_a_burst)?;
            let stream = CudaStream::new(gpu)?;
            Ok(Carrier { stream, burst, slots: Vec::new(), first_area, downloads: Vec::new() })
        };
        let on_gpu = Self {
            gathering: carrier(0)?,
            flying: carrier(batches_a_burst)?,
            batches_a_burst,
            burst_began: Instant::now(),
            outcome: Ok(()),
            results,
            stride,
            pinned,
            ring,
            gpu,
            reader,
            _lease: lease,
        };
        Ok((on_gpu, exported))
    }

    pub fn device_slots(&self) -> Option<DeviceSlots> {
        let (bytes, stride) = (self.results.bytes, self.stride);
        self.pinned.is_none().then_some(DeviceSlots { bytes, offset: SelfCheck::BYTES, stride })
    }

    /// Delivers until that fails or the reader leaves.
    pub fn run(self, channel: &mut Channel, mut batches: Monitored) -> Result<()> {
        let on_gpu = RefCell::new(self);
        loop {
            let slot = on_gpu.borrow_mut().claim(channel)?;
            match batches.next(&Launching { on_gpu: &on_gpu, channel }) {
                Ok(delivery) => on_gpu.borrow_mut().add(slot, &delivery)?,
                Err(error) => return on_gpu.borrow_mut().drain().and(Err(error)),
            }
        }
    }

    fn claim(&mut self, channel: &mut Channel) -> Result<ClaimedSlot> {
        if let Some(slot) = self.ring.try_claim() {
            return Ok(slot);
        }
        self.drain()?;
        self.ring.claim(channel)
    }

    fn add(&mut self, slot: ClaimedSlot, delivery: &Delivery) -> Result<()> {
        let (carrier, mut payload_bytes) = (&mut self.gathering, 0);
        if carrier.slots.is_empty() {
            self.burst_began = Instant::now();
        }
        if let Some(batch) = delivery.batch {
            let area = if self.pinned.is_some() {
                carrier.first_area + carrier.slots.len()
            } else {
                slot.0
            };
            let results = self.results.start + (SelfCheck::BYTES + area * self.stride) as u64;
            // SAFETY: a carrier gathers only once its stream has finished.
            unsafe { carrier.burst.add(batch, results) };
            if self.pinned.is_some() {
                payload_bytes = self.reader.form.bytes(batch.shape());
                let payload = &mut self.ring.bytes(&slot)[HEADER_BYTES..][..payload_bytes];
                carrier.downloads.push((results, NonNull::from(payload)));
            }
        }
        describe(delivery, payload_bytes, self.ring.bytes(&slot));
        carrier.slots.push(slot);

        let is_full = carrier.slots.len() == self.batches_a_burst || carrier.burst.is_full();
        let is_awaited =
            self.ring.memory.control().ready() == 0 && self.burst_began.elapsed() > LONGEST_BURST;
        if is_full || is_awaited { self.turn() } else { Ok(()) }
    }

    fn turn(&mut self) -> Result<()> {
        self.outcome = self.outcome.clone().and_then(|()| self.launch_and_publish());
        self.outcome.clone()
    }

    /// Launches the gathering carrier, publishes the flying one, and swaps the two.
    fn launch_and_publish(&mut self) -> Result<()> {
        if self.gathering.slots.is_empty() && self.flying.slots.is_empty() {
            return Ok(());
        }
        let _entered = self.gpu.enter()?;
        let launched = self.gathering.launch(self.gpu);
        if !self.flying.slots.is_empty() {
            self.flying.stream.finish()?;
            self.ring.publish_together(self.flying.slots.drain(..));
        }
        std::mem::swap(&mut self.gathering, &mut self.flying);
        launched
    }

    fn drain(&mut self) -> Result<()> {
        self.turn().and_then(|()| self.turn())
    }
}

impl Carrier {
    fn launch(&mut self, gpu: &Gpu) -> Result<()> {
        let stream = self.stream.id;
        // SAFETY: areas and slots are sized for the largest batch. They and the burst are not used
        // again until the stream has finished.
        unsafe {
            self.burst.launch(stream)?;
            self.downloads.drain(..).try_for_each(|(from, to)| gpu.download(from, to, stream))
        }
    }
}

/// The reader's thread while it has batches in flight on the GPU.
struct Launching<'a, 'b> {
    on_gpu: &'a RefCell<GpuDelivery<'b>>,
    channel: &'a Channel,
}

impl Waiter for Launching<'_, '_> {
    fn is_wanted(&self) -> bool {
        self.channel.is_open()
    }

    fn before_wait(&self) -> Result<()> {
        self.on_gpu.borrow_mut().drain()
    }
}

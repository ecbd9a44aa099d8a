//! `expand_on="daemon-gpu"`: batches go through the GPU on two streams in turn, so that one's copies
//! overlap the other's kernels.
//!
//! A slot is published only when its stream is done, so a reader needs no event from this process.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::os::fd::OwnedFd;
use std::ptr::NonNull;

use super::delivery::describe;
use super::monitor::Monitored;
use crate::batch::{CompactBatch, Flat, HEADER_BYTES, Shape};
use crate::error::{Result, fail};
use crate::gpu::{CudaStream, Device, DeviceMemory, Gpu, Launch, Pinned, SelfCheck, Staging};
use crate::job::ReaderSettings;
use crate::ring::{Channel, ClaimedSlot, DeviceSlots, RingWriter};
use crate::stream::Delivery;

const LANES: usize = 2;

pub struct Lanes<'a> {
    /// First, so that their streams finish before the memory below is dropped.
    lanes: Vec<Lane>,
    /// The slots in flight, oldest first, each with its lane.
    in_flight: VecDeque<(ClaimedSlot, usize)>,
    /// The self-check's room, then a place for each slot of a GPU reader, or else for each lane.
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
        let _ = super::spawn("gpu-linger", move || {
            // A reader that seeks comes back at once.
            std::thread::sleep(super::LINGER);
            // SAFETY: the lease was dropped after all that was made with the context.
            unsafe { gpu.close() };
        });
    }
}

struct Lane {
    stream: CudaStream,
    /// Not the ring's slot, because the kernels trust the flat batch and a reader could change it.
    staging: Staging,
    scratch: DeviceMemory,
}

impl<'a> Lanes<'a> {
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
        let is_on_gpu = reader.placement.is_on_gpu();
        let places = if is_on_gpu { ring.memory.spec.slots } else { LANES };
        device.check_budget(&reader.form, largest, places)?;

        let lease = Lease(device.open()?);
        let gpu = lease.0;
        let stride = reader.form.bytes(largest).next_multiple_of(512);
        let bytes = SelfCheck::BYTES + places * stride;
        let (results, exported, pinned) = if is_on_gpu {
            let (results, exported) = DeviceMemory::exported(gpu, bytes)?;
            (results, Some(exported), None)
        } else {
            (DeviceMemory::private(gpu, bytes)?, None, Some(Pinned::new(gpu, ring.memory.clone())?))
        };
        // A GPU reader compares the same bytes again, through its own mapping.
        SelfCheck::new(gpu, &results)?.kernels()?;

        let flat_bytes = Flat::max_bytes(&reader.form, largest);
        let lane = |_| {
            let (staging, scratch) =
                (Staging::new(gpu, flat_bytes)?, DeviceMemory::private(gpu, flat_bytes)?);
            Ok(Lane { stream: CudaStream::new(gpu)?, staging, scratch })
        };
        let lanes = (0..LANES).map(lane).collect::<Result<_>>()?;
        let in_flight = VecDeque::new();
        Ok((
            Self { lanes, in_flight, results, stride, pinned, ring, gpu, reader, _lease: lease },
            exported,
        ))
    }

    pub fn device_slots(&self) -> Option<DeviceSlots> {
        let (bytes, stride) = (self.results.bytes, self.stride);
        self.pinned.is_none().then_some(DeviceSlots { bytes, offset: SelfCheck::BYTES, stride })
    }

    /// Delivers until that fails or the reader leaves.
    pub fn run(self, channel: &mut Channel, mut batches: Monitored) -> Result<()> {
        let lanes = RefCell::new(self);
        loop {
            let slot = lanes.borrow_mut().claim(channel)?;
            // Patience is asked before every wait for data, which must hold back no finished batch.
            let delivery =
                batches.next(&|| lanes.borrow_mut().drain().is_ok() && channel.is_open());
            match delivery {
                Ok(delivery) => lanes.borrow_mut().start(slot, &delivery)?,
                Err(error) => return lanes.borrow_mut().drain().and(Err(error)),
            }
        }
    }

    /// A free slot, at a time when a lane is free too.
    fn claim(&mut self, channel: &mut Channel) -> Result<ClaimedSlot> {
        while !self.in_flight.is_empty() {
            if self.in_flight.len() < LANES
                && let Some(slot) = self.ring.try_claim()
            {
                return Ok(slot);
            }
            self.publish_oldest()?;
        }
        self.ring.claim(channel)
    }

    fn start(&mut self, slot: ClaimedSlot, delivery: &Delivery) -> Result<()> {
        let lane = self.in_flight.back().map_or(0, |(_, busy)| (busy + 1) % LANES);
        let payload_bytes =
            delivery.batch.map_or(Ok(0), |batch| self.launch(batch, &slot, lane))?;
        describe(delivery, payload_bytes, self.ring.bytes(&slot));
        self.in_flight.push_back((slot, lane));
        Ok(())
    }

    /// Returns the size of the payload that the ring's slot will get.
    fn launch(&mut self, batch: &CompactBatch, slot: &ClaimedSlot, lane: usize) -> Result<usize> {
        let place = if self.pinned.is_some() { lane } else { slot.0 };
        let results = self.results.start + (SelfCheck::BYTES + place * self.stride) as u64;
        let (Lane { stream, staging, scratch }, reader) = (&mut self.lanes[lane], self.reader);
        let launch = Launch {
            form: &reader.form,
            cp_share: [reader.cp_rank, reader.cp_size],
            shape: batch.shape(),
            // SAFETY: the lane is free, so its stream has done with its staging memory.
            flat: batch.flatten(&reader.form, unsafe { staging.bytes.as_mut() }),
            staged: staging.bytes,
            scratch: scratch.start,
        };
        // SAFETY: the lane and the slot are sized for the largest batch, and are not used again
        // until the stream has finished.
        unsafe { launch.run(self.gpu, stream.id, |_, array| results + array.span.start as u64) }?;
        if self.pinned.is_none() {
            return Ok(0);
        }
        let payload = &mut self.ring.bytes(slot)[HEADER_BYTES..][..reader.form.bytes(launch.shape)];
        // SAFETY: as above.
        unsafe { self.gpu.download(results, NonNull::from(&mut *payload), stream.id) }?;
        Ok(payload.len())
    }

    fn publish_oldest(&mut self) -> Result<()> {
        self.lanes[self.in_flight[0].1].stream.finish()?;
        let (slot, _) = self.in_flight.pop_front().expect("it was just looked at");
        self.ring.publish(slot);
        Ok(())
    }

    fn drain(&mut self) -> Result<()> {
        (0..self.in_flight.len()).try_for_each(|_| self.publish_oldest())
    }
}

//! One ring of a reader: its slots as batches, and the wait for more.

use std::sync::Arc;
use std::time::Duration;

use super::attaching::Plan;
use super::batch::{Batch, Location, Storage, Taken, damaged};
use super::call;
use super::gpu_ring::GpuRing;
use super::reader::{Next, WhenFull};
use super::remains::Remains;
use crate::batch::{Header, Note};
use crate::error::{Error, Result, error, fail};
use crate::gpu::{DevicePointer, StreamId};
use crate::job::{ExpandOn, Form};
use crate::ring::{About, Attached, Channel, Event, HeldSlot, RingReader, RingSpec, Wait};

/// An event cannot be waited for together with a socket, so it is asked this often.
const EVENT_INTERVAL: Duration = Duration::from_micros(500);

pub struct Attachment {
    pub plan: Plan,
    pub about: About,
    pub spec: RingSpec,
    /// The fallbacks that attaching took, for the user.
    pub warning: Option<String>,
    /// The error to report once the published slots have been taken.
    pub end: Option<Error>,
    /// Whether `end` is the daemon's death.
    pub has_died: bool,
    pub remains: Remains,
    form: Arc<Form>,
    /// The next slot, while it waits for memory or after a failure. The position is still before it.
    taken: Option<Taken>,
    gpu: Option<Arc<GpuRing>>,
    pub ring: RingReader,
    channel: Channel,
}

/// What a slot tells the reader once the caller has its batch.
pub struct Progress {
    pub header: Header,
    pub note: Option<Note>,
    pub was_copied: bool,
}

impl Attachment {
    pub fn new(
        plan: Plan,
        Attached { ring: spec, about, .. }: Attached,
        channel: Channel,
        ring: RingReader,
        gpu: Option<Arc<GpuRing>>,
        remains: Remains,
        warning: Option<String>,
    ) -> Self {
        let form = Arc::new(plan.settings.form.clone());
        Self {
            plan,
            about,
            spec,
            warning,
            end: None,
            has_died: false,
            remains,
            form,
            taken: None,
            gpu,
            ring,
            channel,
        }
    }

    pub fn is_pinned(&self) -> bool {
        self.gpu.as_ref().is_some_and(|gpu| gpu.is_pinned())
    }

    /// Whether the daemon has no slot to fill until the trainer's streams have passed one.
    pub fn waits_for_gpu(&self) -> bool {
        self.gpu.is_some() && self.ring.held() >= self.spec.slots
    }

    /// Takes what is ready, for use on `stream`, or on any stream if that is `None`.
    pub fn next(&mut self, stream: Option<StreamId>) -> Result<(Next, Option<Progress>)> {
        let leaving =
            self.gpu.as_ref().map_or(Ok(0), |gpu| gpu.release_passed(self.ring.ready()))?;
        if self.taken.is_none() {
            self.taken = self.ring.take().map(Taken::read).transpose()?;
        }
        let holds_all = self.ring.held() - leaving >= self.spec.slots;
        let Some(taken) = &self.taken else {
            let next = if holds_all { Next::SlotsHeld } else { Next::Pending };
            return self.end.clone().map_or(Ok((next, None)), Err);
        };
        let (header, copies) = (taken.header, self.plan.when_full == WhenFull::Copy && holds_all);
        if header.ends_epoch != 0 {
            return Ok((Next::EndOfEpoch, Some(self.pass(false).1)));
        }

        let placement = self.plan.settings.placement;
        let location = match self.gpu.as_ref().filter(|_| placement.is_on_gpu()) {
            None if self.form.bytes(header.shape) as u64 != header.payload_bytes => {
                return Err(damaged());
            }
            None if copies => {
                let batch = Batch::new(header, self.form.clone(), taken.copy_out());
                return Ok((Next::Batch(batch), Some(self.pass(true).1)));
            }
            None => Location::Host(taken.room()),
            Some(gpu) => match gpu.device_slot(&taken.slot).filter(|_| !copies) {
                Some(bounds) => self.fill(gpu, taken, bounds, stream)?,
                None => {
                    let scratch_bytes = self.scratch_bytes(&header);
                    return Ok((Next::NeedsMemory { header, scratch_bytes }, None));
                }
            },
        };
        let (slot, progress) = self.pass(false);
        let storage = match &self.gpu {
            Some(gpu) => {
                // Python names no stream at the release, and a batch is often taken under a side
                // stream and then trained on. In C, an event on the default stream would stall others.
                let default = (self.plan.when_full == WhenFull::Copy).then_some(StreamId::DEFAULT);
                Storage::Guarded(gpu.guard(slot, [stream, default]))
            }
            None => Storage::Slot(slot),
        };
        Ok((
            Next::Batch(Batch::new(header, self.form.clone(), (location, storage))),
            Some(progress),
        ))
    }

    /// Sends the batch that needed memory to `addresses`, one for each array.
    ///
    /// # Safety
    /// As for [`GpuRing::transfer`].
    pub unsafe fn place(
        &mut self,
        addresses: &[DevicePointer],
        scratch: DevicePointer,
        stream: StreamId,
    ) -> Result<Progress> {
        let (Some(gpu), Some(taken)) = (self.gpu.clone(), &self.taken) else {
            fail!(System, "no batch is waiting for memory");
        };
        let (reader, _entered) = (&self.plan.settings, gpu.gpu.enter()?);
        // SAFETY: passed on from the caller; the slot is released only after the stream has passed.
        unsafe { gpu.transfer(taken, reader, |index, _| addresses[index], scratch, stream) }?;
        let (slot, progress) = self.pass(reader.placement.expand_on == ExpandOn::DaemonGpu);
        gpu.release_after(slot, stream);
        Ok(progress)
    }

    /// Waits for news. `None` if `wait` ends first.
    pub fn wait(&mut self, wait: Wait) -> Result<Option<()>> {
        if !self.ring.may_sleep() {
            return Ok(Some(()));
        }
        let watches_events = self.gpu.as_ref().is_some_and(|gpu| gpu.leaving().count() > 0);
        let nap = if watches_events { wait.capped(EVENT_INTERVAL) } else { wait };
        self.end = match self.channel.receive(nap)? {
            Event::Nothing => return Ok((nap.is_over() && !wait.is_over()).then_some(())),
            Event::Bell => None,
            Event::Message(bytes) => {
                Some(call::parse(&bytes).err().unwrap_or_else(call::out_of_turn))
            }
            Event::Closed => {
                self.has_died = true;
                let (pid, last_words) = (self.about.daemon_pid, self.remains.last_words());
                Some(error!(
                    DaemonLost,
                    "the daemon (pid {pid}) has gone. Batches already returned are still valid, and \
                     the state can be saved and loaded to go on. {last_words}"
                ))
            }
        };
        Ok(Some(()))
    }

    /// Brings a batch to its device slot, unless the daemon has built it there.
    fn fill(
        &self,
        gpu: &GpuRing,
        taken: &Taken,
        [start, end]: [DevicePointer; 2],
        stream: Option<StreamId>,
    ) -> Result<Location> {
        let (reader, header) = (&self.plan.settings, &taken.header);
        let scratch = start + self.form.bytes(header.shape).next_multiple_of(4) as u64;
        if scratch + self.scratch_bytes(header) > end {
            return Err(damaged());
        }
        if reader.placement.expand_on != ExpandOn::DaemonGpu {
            let (on, _entered) = (stream.unwrap_or(gpu.own_stream().id), gpu.gpu.enter()?);
            // SAFETY: the device slot has room, and goes with the slot, which is guarded on `on`.
            unsafe {
                gpu.transfer(taken, reader, |_, it| start + it.span.start as u64, scratch, on)
            }?;
            if stream.is_none() {
                gpu.own_stream().finish()?;
            }
        }
        Ok(Location::Device(start, gpu.gpu.device.number))
    }

    /// The device memory that a batch needs beside its arrays.
    fn scratch_bytes(&self, header: &Header) -> u64 {
        let is_flat = self.plan.settings.placement.expand_on == ExpandOn::TrainerGpu;
        if is_flat { header.payload_bytes } else { 0 }
    }

    /// Moves past the slot that was taken.
    fn pass(&mut self, was_copied: bool) -> (HeldSlot, Progress) {
        let Taken { slot, header, note } = self.taken.take().expect("a slot was taken");
        (slot, Progress { header, note, was_copied })
    }
}

//! One ring of a reader: its slots as batches, and the wait for more.

use std::sync::Arc;
use std::time::Duration;

use super::ahead::{Ahead, Made};
use super::batch::{Batch, BatchLocation, BatchMemory};
use super::call;
use super::daemon_log::DaemonLog;
use super::gpu_ring::GpuRing;
use super::next::{Next, SlotNews, ToMake};
use super::options::{ReaderOptions, WhenFull};
use super::ramp_progress::RampProgress;
use super::slot::{Taken, damaged};
use crate::batch::{Form, Header, Shape};
use crate::error::{Error, Result, error, fail};
use crate::gpu::{DevicePointer, StreamId};
use crate::job::ExpandOn;
use crate::ledger::Repeats;
use crate::protocol::{About, Attached, Channel, Event, Wait};
use crate::ring::{HeldSlot, RingReader, RingSpec};
use crate::state::Position;

/// An event cannot be waited for together with a socket, so it is asked this often.
const EVENT_INTERVAL: Duration = Duration::from_micros(500);

pub struct Attachment {
    pub options: ReaderOptions,
    pub about: About,
    pub spec: RingSpec,
    /// Where its first batch comes from.
    pub start: Position,
    pub repeats: Option<Repeats>,
    /// What the user should hear of a replan, and of the fallbacks that attaching took.
    pub warnings: Vec<String>,
    /// The error to report once the published slots have been taken.
    pub end: Option<Error>,
    /// Whether `end` is the daemon's death.
    pub has_died: bool,
    pub daemon_log: DaemonLog,
    form: Arc<Form>,
    /// Whether the daemon has been told to start.
    has_asked: bool,
    /// The next slot, while it waits for memory or after a failure. The position is before it.
    taken: Option<Taken>,
    /// Whether the caller was last told to allocate for `taken`.
    needs_memory: bool,
    ahead: Ahead,
    gpu: Option<Arc<GpuRing>>,
    pub ring: RingReader,
    channel: Channel,
}

impl Attachment {
    pub fn new(
        options: ReaderOptions,
        Attached { ring: spec, about, position, repeats, warning, .. }: Attached,
        channel: Channel,
        ring: RingReader,
        gpu: Option<Arc<GpuRing>>,
        daemon_log: DaemonLog,
        fallbacks: Option<String>,
    ) -> Self {
        let form = Arc::new(options.settings.form.clone());
        let ahead =
            Ahead::new(spec.slots, form.bytes(Shape::largest(&options.settings, about.seq_len)));
        Self {
            options,
            about,
            spec,
            start: position,
            repeats,
            has_asked: false,
            warnings: warning.into_iter().chain(fallbacks).collect(),
            end: None,
            has_died: false,
            daemon_log,
            form,
            taken: None,
            needs_memory: false,
            ahead,
            gpu,
            ring,
            channel,
        }
    }

    /// For a run that had made `steps` when it got this ring.
    pub fn ramp_after(&self, steps: u64) -> RampProgress {
        RampProgress::new(steps, &self.options.settings, &self.about.identity.fingerprint)
    }

    pub fn is_pinned(&self) -> bool {
        self.gpu.as_ref().is_some_and(|gpu| gpu.is_pinned())
    }

    /// Whether the daemon has no slot to fill until the trainer's streams have passed one.
    pub fn waits_for_gpu(&self) -> bool {
        self.gpu.is_some() && self.ring.held() >= self.spec.slots
    }

    /// The batches that can be taken without a wait.
    pub fn ready(&self) -> usize {
        self.ring.ready() + self.ahead.count()
    }

    /// Takes what is ready, for use on `stream`, or on any stream if that is `None`.
    pub fn next(&mut self, stream: Option<StreamId>) -> Result<(Next, Option<SlotNews>)> {
        if let Some(gpu) = &self.gpu {
            gpu.releases().release_passed(self.ready())?;
            let stream = stream.unwrap_or(StreamId::DEFAULT);
            if let Some(Made { progress, slot }) = self.ahead.hand_out(stream) {
                slot.inspect(|&slot| gpu.releases().note_use(slot, stream));
                return Ok((Next::Made, Some(progress)));
            }
        }
        let (header, holds_all) = (self.look()?, self.holds_all());
        let (Some(header), Some(taken)) = (header, &self.taken) else {
            let next = if holds_all { Next::SlotsHeld } else { Next::Pending };
            return self.end.clone().map_or(Ok((next, None)), Err);
        };
        if header.ends_epoch != 0 {
            return Ok((Next::EndOfEpoch, Some(self.pass(false).1)));
        }

        let may_copy = self.options.when_full == WhenFull::Copy;
        let location =
            match self.gpu.as_ref().filter(|_| self.options.settings.placement.is_on_gpu()) {
                None if self.form.bytes(header.shape) as u64 != header.payload_bytes => {
                    return Err(damaged());
                }
                None if may_copy && holds_all => {
                    let batch = Batch::new(header, self.form.clone(), taken.copy_out());
                    return Ok((Next::Batch(batch), Some(self.pass(true).1)));
                }
                None => BatchLocation::Host(taken.room()),
                Some(_) if may_copy => return Ok((Next::Unmade, None)),
                Some(gpu) => self.fill(gpu, taken, stream)?,
            };
        let (batch, progress) = self.hold(location, stream);
        Ok((Next::Batch(batch), Some(progress)))
    }

    /// Whether the next slot is an epoch's end, unless `wait` ends first.
    pub fn has_end_next(&mut self, wait: Wait) -> Result<Option<bool>> {
        while self.made() == 0 {
            if let Some(header) = self.look()? {
                return Ok(Some(header.ends_epoch != 0));
            }
            // No slot will come then.
            if self.end.is_some() || self.ring.held() >= self.spec.slots {
                break;
            }
            if self.wait(wait)?.is_none() {
                return Ok(None);
            }
        }
        Ok(Some(false))
    }

    /// The next batch for the caller to make tensors of, if it is ready and not too far ahead.
    pub fn make_ahead(&mut self, stream: StreamId) -> Result<Option<ToMake>> {
        self.needs_memory = false;
        let header = if self.ahead.has_room(stream) { self.look()? } else { None };
        let header = header.filter(|header| header.ends_epoch == 0);
        let (Some(header), Some(taken), Some(gpu)) = (header, &self.taken, &self.gpu) else {
            return Ok(None);
        };
        let has_device_slot = gpu.device_slot(&taken.slot).is_some();
        if has_device_slot && !self.holds_all() {
            let (slot, location) = (Some(taken.slot.index), self.fill(gpu, taken, Some(stream))?);
            let (batch, progress) = self.hold(location, None);
            self.ahead.push(Made { progress, slot });
            return Ok(Some(ToMake::View(batch)));
        }
        // The last device slot is copied only at its turn, as the caller may drop another by then.
        self.needs_memory = !has_device_slot || self.ahead.count() == 0;
        Ok(self
            .needs_memory
            .then(|| ToMake::Memory { header, scratch_bytes: self.scratch_bytes(&header) }))
    }

    /// The batches that were made ahead and are not yet handed out.
    pub fn made(&self) -> usize {
        self.ahead.count()
    }

    /// Sends the batch that needed memory to `addresses`, one for each array.
    ///
    /// # Safety
    /// As for [`GpuRing::transfer`].
    pub unsafe fn transfer(
        &mut self,
        addresses: &[DevicePointer],
        scratch: DevicePointer,
        stream: StreamId,
    ) -> Result<()> {
        let needs_memory = std::mem::take(&mut self.needs_memory);
        let (true, Some(gpu), Some(taken)) = (needs_memory, self.gpu.clone(), &self.taken) else {
            fail!(System, "no batch is waiting for memory");
        };
        let (reader, _entered) = (&self.options.settings, gpu.gpu.enter()?);
        // SAFETY: passed on from the caller; the slot is released only after the stream has passed.
        unsafe { gpu.transfer(taken, reader, |index, _| addresses[index], scratch, stream) }?;
        let (slot, progress) = self.pass(reader.placement.expand_on == ExpandOn::DaemonGpu);
        gpu.release_after(slot, stream);
        self.ahead.push(Made { progress, slot: None });
        Ok(())
    }

    /// Waits for news. `None` if `wait` ends first.
    pub fn wait(&mut self, wait: Wait) -> Result<Option<()>> {
        if !self.ring.may_sleep() {
            return Ok(Some(()));
        }
        let watches_events = self.gpu.as_ref().is_some_and(|gpu| gpu.releases().count() > 0);
        let nap = if watches_events { wait.capped(EVENT_INTERVAL) } else { wait };
        self.end = match self.channel.receive(nap)? {
            Event::Nothing => return Ok((nap.is_over() && !wait.is_over()).then_some(())),
            Event::Bell => None,
            Event::Message(bytes) => {
                Some(call::parse(&bytes).err().unwrap_or_else(call::out_of_turn))
            }
            Event::Closed => {
                self.has_died = true;
                let (pid, last_words) = (self.about.daemon_pid, self.daemon_log.last_words());
                Some(error!(
                    DaemonLost,
                    "the daemon (pid {pid}) has gone. Batches already returned are still valid, and \
                     the state can be saved and loaded to go on. {last_words}"
                ))
            }
        };
        Ok(Some(()))
    }

    /// The next slot's header, if that slot is published.
    fn look(&mut self) -> Result<Option<Header>> {
        if !std::mem::replace(&mut self.has_asked, true) {
            self.channel.bell().ring();
        }
        if self.taken.is_none() {
            self.taken = self.ring.take().map(Taken::read).transpose()?;
        }
        Ok(self.taken.as_ref().map(|taken| taken.header))
    }

    /// Whether the caller's batches and the next slot leave the daemon none.
    fn holds_all(&self) -> bool {
        let releases = self.gpu.as_ref().map_or(0, |gpu| gpu.releases().count());
        self.ring.held() - releases >= self.spec.slots
    }

    /// Turns the slot that was taken into a batch that holds it.
    fn hold(&mut self, location: BatchLocation, stream: Option<StreamId>) -> (Batch, SlotNews) {
        let (slot, progress) = self.pass(false);
        let storage = match &self.gpu {
            Some(gpu) => {
                // Python names no stream at the release, and a batch is often taken under a side
                // stream and then trained on. In C, an event on the default stream would stall others.
                let default =
                    (self.options.when_full == WhenFull::Copy).then_some(StreamId::DEFAULT);
                BatchMemory::Guarded(gpu.guard(slot, stream.into_iter().chain(default)))
            }
            None => BatchMemory::Slot(slot),
        };
        (Batch::new(progress.header, self.form.clone(), (location, storage)), progress)
    }

    /// Brings a batch to its device slot, unless the daemon has built it there.
    fn fill(
        &self,
        gpu: &GpuRing,
        taken: &Taken,
        stream: Option<StreamId>,
    ) -> Result<BatchLocation> {
        let [start, end] = gpu.device_slot(&taken.slot).expect("the ring has device slots");
        let (reader, header) = (&self.options.settings, &taken.header);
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
        Ok(BatchLocation::Device(start, gpu.gpu.device.number))
    }

    /// The device memory that a batch needs beside its arrays.
    fn scratch_bytes(&self, header: &Header) -> u64 {
        let is_flat = self.options.settings.placement.expand_on == ExpandOn::TrainerGpu;
        if is_flat { header.payload_bytes } else { 0 }
    }

    /// Moves past the slot that was taken.
    fn pass(&mut self, was_copied: bool) -> (HeldSlot, SlotNews) {
        let Taken { slot, header, note } = self.taken.take().expect("a slot was taken");
        (slot, SlotNews { header, note, was_copied })
    }
}

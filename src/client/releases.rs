//! Slots that the trainer has done with, on their way back to the daemon.
//!
//! A slot goes back only when the streams that used it have passed an event. Slots go in groups. One
//! event on the default stream then serves a whole group, and the daemon refills a group at once,
//! which under `daemon-gpu` makes the card change context once a group and not once a batch.

use crate::error::Result;
use crate::gpu::{CudaEvent, Gpu, StreamId};
use crate::ring::HeldSlot;

/// A full group is one part in this many of the ring. While the GPU works through one group and the
/// daemon refills a second, the trainer has a third, and a fourth is ready for it.
pub const GROUPS_A_RING: usize = 4;

pub struct Releases {
    gpu: &'static Gpu,
    full_group: usize,
    /// For each slot that is held, the streams that it is known to be used on.
    uses: Vec<Vec<StreamId>>,
    /// The group that slots are joining.
    open: SlotGroup,
    /// The streams that the open group's slots were used on since their last event.
    unmarked: Vec<StreamId>,
    /// The groups that have all their events.
    closed: Vec<SlotGroup>,
    /// Events that have passed, to be used again.
    spare: Vec<CudaEvent>,
}

#[derive(Default)]
struct SlotGroup {
    slots: Vec<HeldSlot>,
    /// The events that are not yet known to have passed, oldest first.
    events: Vec<CudaEvent>,
}

impl Releases {
    pub fn new(gpu: &'static Gpu, ring_slots: usize) -> Self {
        let (full_group, open) = ((ring_slots / GROUPS_A_RING).max(1), SlotGroup::default());
        let uses = vec![Vec::new(); ring_slots];
        Self {
            gpu,
            full_group,
            uses,
            open,
            unmarked: Vec::new(),
            closed: Vec::new(),
            spare: Vec::new(),
        }
    }

    /// The slots that have yet to go back.
    pub fn count(&self) -> usize {
        self.closed.iter().chain([&self.open]).map(|group| group.slots.len()).sum()
    }

    /// Makes a slot that is held wait for `stream` when it leaves.
    pub fn note_use(&mut self, slot: usize, stream: StreamId) {
        self.uses[slot].push(stream);
    }

    /// Takes a slot whose last uses are by now on its streams, and on `last`. It calls no driver
    /// function.
    pub fn add(&mut self, slot: HeldSlot, last: Option<StreamId>) {
        for stream in self.uses[slot.index].drain(..).chain(last) {
            if !self.unmarked.contains(&stream) {
                self.unmarked.push(stream);
            }
        }
        self.open.slots.push(slot);
    }

    /// Puts an event on each stream that needs one.
    pub fn mark_all(&mut self) -> Result<()> {
        self.mark(|_| true)
    }

    /// Closes the open group if it is full. Otherwise it marks only the streams that their owner may
    /// destroy: the default stream lasts, so its event can wait for the rest of the group.
    pub fn mark_due(&mut self) -> Result<()> {
        if self.open.slots.len() >= self.full_group {
            return self.close();
        }
        self.mark(|stream| stream != StreamId::DEFAULT)
    }

    /// Releases the groups that their streams have passed. `ready` batches wait in the ring.
    pub fn release_passed(&mut self, ready: usize) -> Result<()> {
        if self.closed.is_empty() && !self.should_close(ready) {
            return self.mark_due();
        }
        let _entered = self.gpu.enter()?;
        for index in (0..self.closed.len()).rev() {
            self.release_if_passed(index)?;
        }
        if !self.should_close(ready) {
            return self.mark_due();
        }
        self.close()?;
        self.release_if_passed(self.closed.len() - 1)
    }

    /// Sleeps until no stream uses any of the slots.
    pub fn wait(&mut self) -> Result<()> {
        let marked = self.mark_all();
        let mut events = self.closed.iter().chain([&self.open]).flat_map(|group| &group.events);
        events.try_for_each(CudaEvent::wait).and(marked)
    }

    /// A group closes early if the ring is running dry and no other group is on its way back. So no
    /// take waits for a group to fill, however many slots the trainer holds.
    fn should_close(&self, ready: usize) -> bool {
        let size = self.open.slots.len();
        size >= self.full_group || (self.closed.is_empty() && size >= ready.max(1))
    }

    fn close(&mut self) -> Result<()> {
        self.mark_all()?;
        self.closed.push(std::mem::take(&mut self.open));
        Ok(())
    }

    fn mark(&mut self, is_due: impl Fn(StreamId) -> bool) -> Result<()> {
        while let Some(index) = self.unmarked.iter().position(|&stream| is_due(stream)) {
            let event = self.spare.pop().map_or_else(|| CudaEvent::new(self.gpu), Ok)?;
            event.record(self.unmarked[index])?;
            self.open.events.push(event);
            self.unmarked.swap_remove(index);
        }
        Ok(())
    }

    fn release_if_passed(&mut self, index: usize) -> Result<()> {
        let events = &mut self.closed[index].events;
        // The newest event is the likeliest to be pending, so a group that must wait costs one query.
        while let Some(newest) = events.last() {
            if !newest.has_passed()? {
                return Ok(());
            }
            self.spare.extend(events.pop());
        }
        HeldSlot::release_together(self.closed.swap_remove(index).slots);
        Ok(())
    }
}

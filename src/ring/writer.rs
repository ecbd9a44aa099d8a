//! The daemon's end of a ring.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use super::channel::Bell;
use super::memory::Memory;
use super::{Channel, Event, Wait};
use crate::error::{Result, fail};
use crate::job::Backing;

pub struct RingWriter {
    pub memory: Arc<Memory>,
    bell: Bell,
    published: u64,
}

/// A slot that the writer may fill, until it publishes it.
pub struct ClaimedSlot(pub usize);

impl RingWriter {
    /// Also returns the descriptor to send with the spec, unless the ring is named.
    pub fn create(
        slots: usize,
        slot_bytes: usize,
        backing: Backing,
        channel: &Channel,
    ) -> Result<(Self, Option<OwnedFd>)> {
        let (memory, fd) = Memory::create(slots, slot_bytes, backing)?;
        Ok((Self { memory: Arc::new(memory), bell: channel.bell(), published: 0 }, fd))
    }

    pub fn try_claim(&mut self) -> Option<ClaimedSlot> {
        self.memory.control().claim().map(ClaimedSlot)
    }

    /// Waits for a free slot. Fails if the reader leaves.
    pub fn claim(&mut self, channel: &mut Channel) -> Result<ClaimedSlot> {
        loop {
            if let Some(slot) = self.try_claim() {
                return Ok(slot);
            }
            if self.memory.control().writer_may_sleep() {
                match channel.receive(Wait::FOREVER)? {
                    Event::Bell | Event::Nothing => {}
                    Event::Message(_) => {
                        fail!(System, "a reader may send only bells once attached")
                    }
                    Event::Closed => fail!(System, "the reader has left"),
                }
            }
        }
    }

    /// The slot's bytes. They must only be written, because the reader could change them.
    pub fn bytes(&mut self, slot: &ClaimedSlot) -> &mut [u8] {
        // SAFETY: the slot is claimed, so a reader that keeps the protocol does not touch it. One
        // that breaks it can spoil only its own batch, because these bytes are never read.
        unsafe { self.memory.slot(slot.0).as_mut() }
    }

    pub fn publish(&mut self, slot: ClaimedSlot) {
        if self.memory.control().publish(self.published, slot.0) {
            self.bell.ring();
        }
        self.published += 1;
    }
}

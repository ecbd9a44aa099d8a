//! The daemon's end of a ring.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::memory::Memory;
use crate::error::{Result, fail};
use crate::job::Backing;
use crate::protocol::{Bell, Channel, Event, Wait};

/// A reader that has no batch is left waiting for at most this long while a burst goes on.
pub const LONGEST_BURST: Duration = Duration::from_millis(1);

pub struct RingWriter {
    pub memory: Arc<Memory>,
    /// No slot is claimed while this many are being filled or wait for the reader.
    pub most_ready: u64,
    bell: Bell,
    claimed: u64,
    published: u64,
    burst_began: Instant,
}

/// A slot that the writer may fill, until it publishes it.
pub struct ClaimedSlot(pub usize);

impl RingWriter {
    /// Makes a ring, and the descriptor to send with its spec unless the ring is named.
    pub fn create(
        slots: usize,
        slot_bytes: usize,
        backing: Backing,
        channel: &Channel,
    ) -> Result<(Self, Option<OwnedFd>)> {
        let (memory, fd) = Memory::create(slots, slot_bytes, backing)?;
        Ok((
            Self {
                memory: Arc::new(memory),
                most_ready: u64::MAX,
                bell: channel.bell(),
                claimed: 0,
                published: 0,
                burst_began: Instant::now(),
            },
            fd,
        ))
    }

    pub fn try_claim(&mut self) -> Option<ClaimedSlot> {
        if self.is_far_enough_ahead() {
            None
        } else {
            self.memory.control().claim().map(ClaimedSlot).inspect(|_| self.claimed += 1)
        }
    }

    /// Waits for a free slot. Fails if the reader leaves.
    pub fn claim(&mut self, channel: &mut Channel) -> Result<ClaimedSlot> {
        loop {
            if let Some(slot) = self.try_claim() {
                return Ok(slot);
            }
            self.wake_reader();
            // In this order, so that the count of batches taken is read after the fence.
            if self.memory.control().writer_may_sleep() || self.is_far_enough_ahead() {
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

    pub fn publish_together(&mut self, slots: impl Iterator<Item = ClaimedSlot>) {
        slots.for_each(|slot| self.publish_quietly(slot));
        self.wake_reader();
    }

    /// Lets a sleeping reader sleep on while batches come quickly, as waking it costs more than
    /// taking one. The caller must call [`Self::wake_reader`] before it waits for data.
    pub fn publish_in_burst(&mut self, slot: ClaimedSlot) {
        self.publish_quietly(slot);
        let is_half_full = self.memory.control().ready() >= self.memory.spec.slots as u64 / 2;
        if is_half_full || self.burst_began.elapsed() > LONGEST_BURST {
            self.burst_began = Instant::now();
            self.wake_reader();
        }
    }

    pub fn wake_reader(&self) {
        if self.memory.control().must_wake_reader() {
            self.bell.ring();
        }
    }

    fn is_far_enough_ahead(&self) -> bool {
        self.most_ready < self.memory.spec.slots as u64
            && self.memory.control().ready() + (self.claimed - self.published) >= self.most_ready
    }

    fn publish_quietly(&mut self, slot: ClaimedSlot) {
        self.memory.control().publish(self.published, slot.0);
        self.published += 1;
    }
}

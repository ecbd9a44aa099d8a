//! The client's end of a ring.

use std::os::fd::OwnedFd;
use std::ptr::NonNull;
use std::sync::Arc;

use super::control::BeforeSleep;
use super::memory::{Memory, RingSpec};
use crate::error::Result;
use crate::protocol::Bell;

pub struct RingReader {
    shared: Arc<RingEnd>,
    taken: u64,
}

/// The reader and each held slot own one reference, so the mapping outlives the last of them.
struct RingEnd {
    memory: Arc<Memory>,
    bell: Bell,
}

/// A published slot, which the daemon leaves alone until this is dropped.
pub struct HeldSlot {
    shared: Arc<RingEnd>,
    pub index: usize,
    bytes: NonNull<[u8]>,
    /// Whether releasing the slot may wake the writer.
    rings: bool,
}

// SAFETY: `bytes` points into the mapping that `shared` keeps alive, for any thread.
unsafe impl Send for HeldSlot {}

impl RingReader {
    pub fn open(spec: RingSpec, fd: Option<OwnedFd>, bell: Bell) -> Result<Self> {
        let memory = Arc::new(Memory::open(spec, fd)?);
        Ok(Self { shared: Arc::new(RingEnd { memory, bell }), taken: 0 })
    }

    pub fn memory(&self) -> Arc<Memory> {
        self.shared.memory.clone()
    }

    /// The next slot, if it is published. Makes no system call.
    pub fn take(&mut self) -> Option<HeldSlot> {
        let slot = self.shared.memory.control().take(self.taken)?;
        self.taken += 1;
        Some(HeldSlot {
            bytes: self.shared.memory.slot(slot),
            shared: self.shared.clone(),
            index: slot,
            rings: true,
        })
    }

    /// The slots that are published and not yet taken.
    pub fn ready(&self) -> usize {
        self.shared.memory.control().ready() as usize
    }

    /// The slots that were taken and are not yet released.
    pub fn held(&self) -> usize {
        Arc::strong_count(&self.shared) - 1
    }

    /// Asks the writer to ring when it publishes the next slot. Returns false if that has come
    /// meanwhile.
    pub fn may_sleep(&self) -> bool {
        let BeforeSleep { must_ring, may_sleep } =
            self.shared.memory.control().reader_may_sleep(self.taken);
        if must_ring {
            self.shared.bell.ring();
        }
        may_sleep
    }
}

impl HeldSlot {
    /// The slot's bytes, which are valid and the reader's alone for as long as `self` lives.
    pub fn bytes(&self) -> NonNull<[u8]> {
        self.bytes
    }

    /// Releases slots of one ring, so that a writer that wakes for them finds them all free.
    pub fn release_together(mut slots: Vec<Self>) {
        let last = slots.pop();
        slots.iter_mut().for_each(|slot| slot.rings = false);
        drop(slots);
        drop(last);
    }
}

impl Drop for HeldSlot {
    fn drop(&mut self) {
        // A forked child has a copy of this value, but the slot is still its parent's.
        if self.shared.bell.is_inherited() {
            return;
        }
        let control = self.shared.memory.control();
        if !self.rings {
            control.release_quietly(self.index);
        } else if control.release(self.index) {
            self.shared.bell.ring();
        }
    }
}

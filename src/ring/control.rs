//! Who may touch which slot, and who must be woken: the ring's ordering, and nothing else.
//!
//! The code is written over [`ControlWords`], so that loom can run this very code on its own atomics.
//!
//! Sleep is Dekker's pattern. The sleeper sets its flag, fences, and looks for work once more; the
//! other side makes work, fences, and looks at the flag. At least one of them sees the other.

use std::sync::atomic::Ordering::{self, Acquire, Relaxed, Release};

// Indices of 64-bit words. ControlWords 0 to 7 describe the ring; each of the next four has a cache line.
/// Batches published so far. The writer stores it.
const PUBLISHED: usize = 8;
/// The daemon's traffic on the network. The writer stores these for people to look at.
const TRAFFIC: usize = 9;
/// Batches taken so far. The reader stores it, only as a hint for when to ring.
const TAKEN: usize = 16;
/// How long the reader has waited for each stage. The reader stores these for people to look at.
const WAITS: usize = 17;
const READER_ASLEEP: usize = 24;
const WRITER_ASLEEP: usize = 32;
/// What the daemon has had of its cache. The writer stores these for people to look at.
const CACHE: usize = 33;
/// One word a slot: the slot that holds batch n is in word `ORDER + n % slots`. After these comes
/// one more word a slot, which is 1 from its claim to its release.
const ORDER: usize = 40;

/// An array of atomic words.
pub trait ControlWords {
    fn load(&self, index: usize, order: Ordering) -> u64;
    fn store(&self, index: usize, value: u64, order: Ordering);
    /// Sets a word to 0, and returns whether it had another value.
    fn clear(&self, index: usize) -> bool;
    /// A sequentially consistent fence.
    fn fence(&self);
}

pub const fn word_count(slots: usize) -> usize {
    ORDER + 2 * slots
}

pub struct Control<W> {
    pub words: W,
    pub slots: usize,
}

/// What a reader that has found no batch must do.
pub struct BeforeSleep {
    /// The writer is asleep, and earlier releases have not rung for it.
    pub must_ring: bool,
    /// False if the batch has come meanwhile.
    pub may_sleep: bool,
}

/// The writer's side. No value that it loads is used as an index, so a reader can harm only itself.
impl<W: ControlWords> Control<W> {
    /// Takes a free slot to fill.
    pub fn claim(&self) -> Option<usize> {
        self.free_slot().inspect(|&slot| self.words.store(self.busy(slot), 1, Relaxed))
    }

    fn free_slot(&self) -> Option<usize> {
        // Acquire, with the store in `release_quietly`: the reader's last use comes before our writes.
        (0..self.slots).find(|&slot| self.words.load(self.busy(slot), Acquire) == 0)
    }

    /// Hands over `slot` as batch `number`, counted from 0.
    pub fn publish(&self, number: u64, slot: usize) {
        self.words.store(self.order(number), slot as u64, Relaxed);
        // Release, with the load in `take`: the slot's bytes, its claim and the word above.
        self.words.store(PUBLISHED, number + 1, Release);
    }

    /// Whether to ring for the published batches. The writer must ask this before it waits for
    /// anything.
    pub fn must_wake_reader(&self) -> bool {
        self.must_wake(READER_ASLEEP)
    }

    /// Announces that the writer will sleep. Returns false if a slot came free meanwhile.
    pub fn writer_may_sleep(&self) -> bool {
        self.words.store(WRITER_ASLEEP, 1, Relaxed);
        self.words.fence();
        self.free_slot().is_none()
    }
}

/// The reader's side. `release` may run on any thread.
impl<W: ControlWords> Control<W> {
    /// The slot of batch `number`, if it is published.
    pub fn take(&self, number: u64) -> Option<usize> {
        // Acquire, with the store in `publish`.
        (self.words.load(PUBLISHED, Acquire) > number).then(|| {
            self.words.store(TAKEN, number + 1, Relaxed);
            self.words.load(self.order(number), Relaxed) as usize
        })
    }

    /// Frees a slot. Returns whether to ring, which waits until half the ring has drained: the
    /// writer then refills many slots for one system call.
    pub fn release(&self, slot: usize) -> bool {
        self.release_quietly(slot);
        self.ready() <= self.slots as u64 / 2 && self.must_wake(WRITER_ASLEEP)
    }

    /// Frees a slot, and leaves the bell to the next `release` or `reader_may_sleep`.
    pub fn release_quietly(&self, slot: usize) {
        // Release, with the load in `free_slot`.
        self.words.store(self.busy(slot), 0, Release);
    }

    /// Announces that the reader will sleep until batch `number` is published.
    pub fn reader_may_sleep(&self, number: u64) -> BeforeSleep {
        self.words.store(READER_ASLEEP, 1, Relaxed);
        let must_ring = self.must_wake(WRITER_ASLEEP);
        BeforeSleep { must_ring, may_sleep: self.words.load(PUBLISHED, Relaxed) <= number }
    }
}

impl<W: ControlWords> Control<W> {
    /// The batches that are published and not yet taken.
    pub fn ready(&self) -> u64 {
        let taken = self.words.load(TAKEN, Relaxed);
        self.words.load(PUBLISHED, Relaxed).saturating_sub(taken)
    }

    pub fn show_waits<const N: usize>(&self, waits: [u64; N]) {
        const { assert!(WAITS + N <= READER_ASLEEP) };
        (WAITS..).zip(waits).for_each(|(index, wait)| self.words.store(index, wait, Relaxed));
    }

    pub fn waits<const N: usize>(&self) -> [u64; N] {
        std::array::from_fn(|stage| self.words.load(WAITS + stage, Relaxed))
    }

    pub fn show_traffic(&self, counts: [u64; 4]) {
        (TRAFFIC..).zip(counts).for_each(|(index, count)| self.words.store(index, count, Relaxed));
    }

    pub fn traffic(&self) -> [u64; 4] {
        std::array::from_fn(|count| self.words.load(TRAFFIC + count, Relaxed))
    }

    pub fn show_cache(&self, counts: [u64; 5]) {
        (CACHE..).zip(counts).for_each(|(index, count)| self.words.store(index, count, Relaxed));
    }

    pub fn cache(&self) -> [u64; 5] {
        std::array::from_fn(|count| self.words.load(CACHE + count, Relaxed))
    }

    fn must_wake(&self, flag: usize) -> bool {
        self.words.fence();
        self.words.load(flag, Relaxed) != 0 && self.words.clear(flag)
    }

    fn order(&self, number: u64) -> usize {
        ORDER + (number % self.slots as u64) as usize
    }

    fn busy(&self, slot: usize) -> usize {
        ORDER + self.slots + slot
    }
}

#[cfg(test)]
#[path = "control_model.rs"]
mod model;

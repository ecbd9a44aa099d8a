//! The ring's ordering under loom, which fails on a data race in a slot and on a missed wake-up.

use loom::cell::UnsafeCell;
use loom::sync::atomic::{AtomicU64, fence};
use loom::sync::{Arc, Condvar, Mutex};
use loom::thread;

use super::*;

impl ControlWords for Vec<AtomicU64> {
    fn load(&self, index: usize, order: Ordering) -> u64 {
        self[index].load(order)
    }

    fn store(&self, index: usize, value: u64, order: Ordering) {
        self[index].store(value, order);
    }

    fn clear(&self, index: usize) -> bool {
        self[index].swap(0, Relaxed) != 0
    }

    fn fence(&self) {
        fence(Ordering::SeqCst);
    }
}

/// One direction of the socket: a ring is remembered until it is heard.
#[derive(Default)]
struct ModelBell(Mutex<bool>, Condvar);

impl ModelBell {
    fn ring_if(&self, ring: bool) {
        if ring {
            *self.0.lock().unwrap() = true;
            self.1.notify_one();
        }
    }

    fn wait(&self) {
        let mut rung = self.0.lock().unwrap();
        while !std::mem::take(&mut *rung) {
            rung = self.1.wait(rung).unwrap();
        }
    }
}

struct Ring {
    control: Control<Vec<AtomicU64>>,
    contents: Vec<UnsafeCell<u64>>,
    to_reader: ModelBell,
    to_writer: ModelBell,
}

impl Ring {
    fn write(&self, batches: u64) {
        for number in 0..batches {
            let slot = loop {
                if let Some(slot) = self.control.claim() {
                    break slot;
                }
                self.to_reader.ring_if(self.control.must_wake_reader());
                if self.control.writer_may_sleep() {
                    self.to_writer.wait();
                }
            };
            // SAFETY: that the access is exclusive is what loom checks.
            self.contents[slot].with_mut(|content| unsafe { *content = number });
            self.control.publish(number, slot);
            // The second is part of a burst.
            self.to_reader.ring_if(number != 1 && self.control.must_wake_reader());
        }
    }

    fn take(&self, number: u64) -> usize {
        loop {
            if let Some(slot) = self.control.take(number) {
                return slot;
            }
            let BeforeSleep { must_ring, may_sleep } = self.control.reader_may_sleep(number);
            self.to_writer.ring_if(must_ring);
            if may_sleep {
                self.to_reader.wait();
            }
        }
    }

    fn check_and_release(&self, slot: usize, number: u64) {
        // SAFETY: as above.
        assert_eq!(self.contents[slot].with(|content| unsafe { *content }), number);
        self.to_writer.ring_if(self.control.release(slot));
    }
}

fn explore(slots: usize, batches: u64, preemptions: usize, read: fn(&Arc<Ring>)) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(preemptions);
    model.check(move || {
        let words = (0..word_count(slots)).map(|_| AtomicU64::new(0)).collect();
        let ring = Arc::new(Ring {
            control: Control { words, slots },
            contents: (0..slots).map(|_| UnsafeCell::new(u64::MAX)).collect(),
            to_reader: ModelBell::default(),
            to_writer: ModelBell::default(),
        });
        let for_writer = ring.clone();
        let writer = thread::spawn(move || for_writer.write(batches));
        read(&ring);
        writer.join().unwrap();
    });
}

#[test]
fn batches_arrive_in_order_through_reused_slots() {
    explore(2, 3, 3, |ring| {
        for number in 0..3 {
            ring.check_and_release(ring.take(number), number);
        }
    });
}

#[test]
fn a_held_slot_stays_unchanged_while_the_other_turns_over() {
    explore(2, 4, 2, |ring| {
        let held = ring.take(0);
        for number in 1..4 {
            ring.check_and_release(ring.take(number), number);
        }
        ring.check_and_release(held, 0);
    });
}

#[test]
fn a_release_that_did_not_ring_is_made_up_for_before_sleeping() {
    explore(3, 4, 2, |ring| {
        ring.check_and_release(ring.take(0), 0);
        let held = [1, 2, 3].map(|number| (ring.take(number), number));
        held.into_iter().for_each(|(slot, number)| ring.check_and_release(slot, number));
    });
}

#[test]
fn another_thread_may_release_while_the_reader_waits() {
    explore(2, 3, 2, |ring| {
        let (first, for_releaser) = (ring.take(0), ring.clone());
        let releaser = thread::spawn(move || for_releaser.check_and_release(first, 0));
        for number in 1..3 {
            ring.check_and_release(ring.take(number), number);
        }
        releaser.join().unwrap();
    });
}

//! Counting the use of the network.

use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use crate::ledger::Traffic;
use crate::sync::Unpoisoned;

#[derive(Debug, Default)]
pub struct TrafficCounters {
    pub(super) bytes: AtomicU64,
    pub(super) requests: AtomicU64,
    pub(super) retries: AtomicU64,
    clock: Mutex<WaitClock>,
}

/// It runs while any thread waits, so waits that overlap count once.
#[derive(Debug, Default)]
struct WaitClock {
    threads: usize,
    since: Option<Instant>,
    ended: Duration,
}

impl TrafficCounters {
    /// Counts the time that `wait` takes as time spent waiting for the network.
    pub fn waiting<T>(&self, wait: impl FnOnce() -> T) -> T {
        let mut clock = self.clock.lock().unpoisoned();
        clock.threads += 1;
        clock.since.get_or_insert_with(Instant::now);
        drop(clock);
        let outcome = wait();
        let mut clock = self.clock.lock().unpoisoned();
        clock.threads -= 1;
        if clock.threads == 0
            && let Some(since) = clock.since.take()
        {
            clock.ended += since.elapsed();
        }
        outcome
    }

    pub fn traffic(&self) -> Traffic {
        let clock = self.clock.lock().unpoisoned();
        let waited = clock.ended + clock.since.map_or(Duration::ZERO, |since| since.elapsed());
        Traffic {
            bytes: self.bytes.load(Relaxed),
            requests: self.requests.load(Relaxed),
            retries: self.retries.load(Relaxed),
            wait_ns: waited.as_nanos() as u64,
        }
    }
}

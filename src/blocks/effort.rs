//! The time that a stream has spent in each stage, which tells what holds its readers up.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use crate::ledger::Stage;

const STAGES: [Stage; 3] = [Stage::Read, Stage::Tokenize, Stage::Pack];

#[derive(Default)]
pub struct Effort([AtomicU64; Stage::ALL.len()]);

impl Effort {
    pub fn add(&self, stage: Stage, time: Duration) {
        self.0[stage as usize].fetch_add(time.as_nanos() as u64, Relaxed);
    }

    pub fn seconds(&self) -> impl Iterator<Item = (Stage, f64)> {
        STAGES.into_iter().map(|stage| (stage, self.0[stage as usize].load(Relaxed) as f64 / 1e9))
    }

    /// The workers share reading and tokenizing, and one thread packs beside them.
    pub fn slowest(&self, workers: usize) -> Stage {
        let [read, tokenize, pack] = STAGES.map(|stage| self.0[stage as usize].load(Relaxed));
        match pack * workers as u64 > read + tokenize {
            true => Stage::Pack,
            false if read > tokenize => Stage::Read,
            false => Stage::Tokenize,
        }
    }
}

/// The CPU time of this thread, which leaves out its waits for the workers.
pub fn thread_time() -> Duration {
    nix::time::ClockId::CLOCK_THREAD_CPUTIME_ID.now().map(Duration::from).unwrap_or_default()
}

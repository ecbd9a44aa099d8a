//! The memory that a stream may use to read. It decides how fast rows come, and never which.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::frozen::BLOCK_BYTES;

/// Decoders may hold a quarter of the limit, and blocks that are read ahead a sixteenth.
const DECODERS_DIVISOR: u64 = 4;
const READ_AHEAD_DIVISOR: u64 = 16;

pub struct Budget {
    /// The memory of the machine, or of the container if that is less.
    pub limit_bytes: u64,
    decoders_hold: AtomicU64,
}

impl Budget {
    pub fn new(limit_bytes: u64) -> Self {
        Self { limit_bytes, decoders_hold: 0.into() }
    }

    pub fn decoder_bytes(&self) -> u64 {
        self.limit_bytes / DECODERS_DIVISOR
    }

    /// How many blocks of the usual size may be read ahead.
    pub fn read_ahead(&self) -> u64 {
        (self.limit_bytes / READ_AHEAD_DIVISOR / BLOCK_BYTES).max(1)
    }

    /// Changes the bytes that a decoder holds from `before` to `now`, if there is room. A decoder
    /// that is alone always has room.
    pub fn try_hold(&self, before: u64, now: u64) -> bool {
        let change = |all: u64| {
            let others = all - before;
            (now <= before || others == 0 || others + now <= self.decoder_bytes())
                .then_some(others + now)
        };
        self.decoders_hold.fetch_update(Relaxed, Relaxed, change).is_ok()
    }
}

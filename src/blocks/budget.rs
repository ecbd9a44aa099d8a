//! The memory that a stream may use to read. It decides how fast rows come, and never which.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::catalog::Inputs;
use crate::error::{Result, fail};
use crate::frozen::BLOCK_BYTES;
use crate::job::Job;

/// Decoders may hold a quarter of the limit, and blocks that are read ahead a sixteenth.
const DECODERS_DIVISOR: u64 = 4;
const READ_AHEAD_DIVISOR: u64 = 16;

pub struct Budget {
    /// The memory of the machine, or of the container if that is less, without the remote indexes.
    pub limit_bytes: u64,
    decoders_hold: AtomicU64,
}

impl Budget {
    pub fn new(limit_bytes: u64) -> Self {
        Self { limit_bytes, decoders_hold: 0.into() }
    }

    /// The index of a remote file is copied to memory for as long as the job runs, so the other shares
    /// are taken from the rest. A local index is mapped, and the kernel can drop its pages.
    pub fn beside_indexes(limit_bytes: u64, inputs: &Inputs, job: &Job) -> Result<Self> {
        let files = inputs.listings.iter().flat_map(|listing| &listing.files);
        let sources = inputs.listings.iter().zip(&inputs.steering);
        let with_ids = sources.filter(|(_, steering)| steering.needs_ids(job));
        let ids = with_ids.map(|(listing, _)| listing.remote_origins_bytes());
        let copied: u64 = files.map(|file| file.remote_index_bytes()).chain(ids).sum();
        if copied >= limit_bytes {
            fail!(
                Settings,
                "the indexes of the remote files need {} MiB, and this process can have {} MiB: copy \
                 the data to a disk, or give fewer files",
                copied >> 20,
                limit_bytes >> 20
            );
        }
        Ok(Self::new(limit_bytes - copied))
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

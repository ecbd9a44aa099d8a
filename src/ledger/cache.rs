//! What a daemon has had of its cache.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use bytemuck::{Pod, Zeroable};
use serde::Serialize;

/// docs/monitoring.md defines each count.
#[derive(Clone, Copy, Default, Pod, Zeroable, Serialize)]
#[repr(C)]
pub struct CacheCounts {
    hits: u64,
    misses: u64,
    damaged: u64,
    read_bytes: u64,
    written_bytes: u64,
}

#[derive(Default)]
pub struct CacheCounters {
    pub hits: AtomicU64,
    pub misses: AtomicU64,
    pub damaged: AtomicU64,
    pub read_bytes: AtomicU64,
    pub written_bytes: AtomicU64,
}

impl CacheCounters {
    pub fn counts(&self) -> CacheCounts {
        let Self { hits, misses, damaged, read_bytes, written_bytes } = self;
        bytemuck::cast(
            [hits, misses, damaged, read_bytes, written_bytes].map(|it| it.load(Relaxed)),
        )
    }
}

//! Has the C library's allocator give decoders' windows back to the system.

/// Allocations from this size on get a mapping of their own. It is the window of zstd's default
/// level.
#[cfg(target_env = "gnu")]
const MAPPED_BYTES: i32 = 2 << 20;
/// Each thread's heap keeps this much free memory, so that blocks do not fault their pages in anew.
#[cfg(target_env = "gnu")]
const KEPT_BYTES: i32 = 16 << 20;

/// Left alone, glibc moves large allocations into its heaps once it has seen one freed. Decoders
/// that come and go then leave holes there, which double the daemon's memory.
pub fn map_large_allocations() {
    // SAFETY: mallopt takes two integers, and changes its settings under the allocator's lock.
    #[cfg(target_env = "gnu")]
    unsafe {
        nix::libc::mallopt(nix::libc::M_MMAP_THRESHOLD, MAPPED_BYTES);
        nix::libc::mallopt(nix::libc::M_TRIM_THRESHOLD, KEPT_BYTES);
    }
}

//! Makes glibc's allocator give decoders' windows back to the system.

/// Allocations from this size on get a mapping of their own. It is the window of zstd's default
/// level.
#[cfg(target_env = "gnu")]
const MAPPED_BYTES: i32 = 2 << 20;
/// Each thread's heap keeps this much free memory, so that blocks do not fault their pages in anew.
#[cfg(target_env = "gnu")]
const KEPT_BYTES: i32 = 16 << 20;
/// A heap grows by this much at once, because each growth interrupts the other cores.
#[cfg(target_env = "gnu")]
const GROWTH_BYTES: i32 = 4 << 20;

/// Left alone, glibc moves large allocations into its heaps once it has seen one freed. Decoders
/// that come and go then leave holes there, which double the daemon's memory.
pub fn map_large_allocations() {
    // SAFETY: mallopt takes two integers, and changes its settings under the allocator's lock.
    #[cfg(target_env = "gnu")]
    unsafe {
        nix::libc::mallopt(nix::libc::M_MMAP_THRESHOLD, MAPPED_BYTES);
        nix::libc::mallopt(nix::libc::M_TRIM_THRESHOLD, KEPT_BYTES);
        nix::libc::mallopt(nix::libc::M_TOP_PAD, GROWTH_BYTES);
    }
}

#[cfg(all(test, target_env = "gnu"))]
mod tests {
    use std::hint::black_box;
    use std::process::Command;

    /// Set for a process in which the test runs alone, as the allocator's settings are global.
    const ARM_VARIABLE: &str = "BATCHRING_ALLOCATOR_TEST";

    /// How many MiB stay resident when 16 windows of 4 MiB are freed, and a block after them is not.
    fn mebibytes_kept() -> u64 {
        let resident = || crate::machine::kibibytes("/proc/self/status", "VmRSS:").unwrap() >> 10;
        let filled = |bytes| black_box(vec![1u8; bytes]);
        drop(filled(8 << 20));
        let before = resident();
        let pairs = (0..16).map(|_| (filled(4 << 20), filled(64 << 10)));
        let (windows, _blocks): (Vec<_>, Vec<_>) = pairs.unzip();
        drop(windows);
        resident().saturating_sub(before)
    }

    #[test]
    fn freed_windows_go_back_to_the_system() {
        if let Ok(arm) = std::env::var(ARM_VARIABLE) {
            if arm == "tuned" {
                super::map_large_allocations();
            }
            return eprint!("{}", mebibytes_kept());
        }
        let kept = |arm| -> u64 {
            let mut alone = Command::new(std::env::current_exe().unwrap());
            alone.args(["freed_windows_go_back_to_the_system", "--nocapture"]);
            let said = alone.env(ARM_VARIABLE, arm).output().unwrap().stderr;
            String::from_utf8(said).unwrap().parse().unwrap()
        };
        let (tuned, untuned) = (kept("tuned"), kept("untuned"));
        let allowed = super::KEPT_BYTES as u64 >> 20;
        assert!(tuned <= allowed && untuned > 2 * allowed, "{tuned} MiB, and {untuned} untuned");
    }
}

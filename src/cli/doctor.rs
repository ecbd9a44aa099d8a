//! `batchring doctor`: what this machine offers, found by trying it.

use std::sync::Arc;

use super::output::print;
use crate::error::{Result, fail};
use crate::gpu::{Device, DeviceMemory, Pinned, SelfCheck, driver_version};
use crate::job::Backing;
use crate::ring::Memory;
use crate::text::printable;

const RING_BYTES: usize = 1 << 20;

/// Fails if no ring can be made, or if a GPU that is there has a fault. Having none is no fault.
pub fn run() -> Result<()> {
    print(&format!("batchring {}\n\nshared memory\n", env!("CARGO_PKG_VERSION")))?;
    let ring = |backing| Memory::create(1, RING_BYTES, backing).map(|(memory, _)| Arc::new(memory));
    let room = nix::sys::statvfs::statvfs("/dev/shm");
    let free = room.map_or(0, |room| room.blocks_available() * room.fragment_size());
    let has_memfd = report("memfd", ring(Backing::Memfd).map(|_| "works".into()))?;
    let named =
        ring(Backing::Named).map(|_| format!("works; /dev/shm has {} MiB free", free >> 20));
    let mut is_sound = report("named", named)? || has_memfd;

    print("\nCUDA\n")?;
    let has_driver =
        report("driver", driver_version().map(|version| format!("for CUDA {version}")))?;
    for device in if has_driver { Device::all()? } else { Vec::new() } {
        let Device { number, name, uuid, bytes, is_shared, .. } = &device;
        print(&format!("\ncuda:{number}  {}, {} MiB, {uuid}\n", printable(name), bytes >> 20))?;
        let sharing =
            if *is_shared { "works" } else { "no, by its compute mode: daemon-gpu is out" };
        report("sharing", Ok(sharing.into()))?;

        let gpu = || device.clone().open();
        let pinning = || Pinned::new(gpu()?, ring(Backing::Auto)?).map(drop);
        let kernels = || {
            let memory = DeviceMemory::private(gpu()?, SelfCheck::BYTES)?;
            SelfCheck::new(gpu()?, &memory)?.kernels()
        };
        let export = || {
            let (memory, descriptor) = DeviceMemory::exported(gpu()?, SelfCheck::BYTES)?;
            SelfCheck::new(gpu()?, &memory)?.burst()?;
            let mapped = DeviceMemory::imported(gpu()?, descriptor, memory.bytes)?;
            drop(memory);
            SelfCheck::new(gpu()?, &mapped)?.compare()
        };
        for (what, outcome) in
            [("pinning", pinning()), ("export", export()), ("self-check", kernels())]
        {
            is_sound &= report(what, outcome.map(|()| "works".into()))?;
        }
    }
    if !is_sound {
        fail!(System, "something above does not work; expand_on \"auto\" goes round what it can");
    }
    Ok(())
}

/// Prints one finding, and returns whether it is good.
fn report(what: &str, finding: Result<String>) -> Result<bool> {
    let text = finding.as_ref().map_or_else(|error| format!("no: {error}"), String::clone);
    print(&format!("  {what:11} {text}\n")).map(|()| finding.is_ok())
}

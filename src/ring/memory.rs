//! A ring's shared memory: a sealed memfd, or a named segment where that cannot be had.
//!
//! Either is reserved in full before use, so touching a page can never raise SIGBUS.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU64, Ordering, fence};

use memmap2::{MmapOptions, MmapRaw};
use nix::fcntl::{FcntlArg, OFlag, SealFlag, fcntl, posix_fallocate};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::mman::{shm_open, shm_unlink};
use nix::sys::stat::Mode;
use serde::{Deserialize, Serialize};
use shared_memory::{Shmem, ShmemConf, ShmemError};

use super::control::{self, Control, ControlWords};
use crate::error::{Result, error, fail};
use crate::job::Backing;

const MAGIC: u64 = u64::from_le_bytes(*b"BATCHRNG");
const LAYOUT_VERSION: u64 = 1;
const PAGE_BYTES: usize = 4096;
const MORE_DESCRIPTORS: &str = "raise ulimit -n or close other loaders";

/// A ring's size, and its name if it has one.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RingSpec {
    pub slots: usize,
    pub slot_bytes: usize,
    pub name: Option<String>,
}

impl RingSpec {
    fn slots_offset(&self) -> usize {
        (8 * control::word_count(self.slots)).next_multiple_of(PAGE_BYTES)
    }

    fn total_bytes(&self) -> usize {
        self.slots_offset() + self.slots * self.slot_bytes
    }

    fn description(&self) -> [u64; 4] {
        [MAGIC, LAYOUT_VERSION, self.slots as u64, self.slot_bytes as u64]
    }
}

pub struct Memory {
    base: NonNull<u8>,
    pub spec: RingSpec,
    _mapping: Mapping,
}

/// A ring's mapping, which is held only to be unmapped on drop.
#[expect(dead_code)]
enum Mapping {
    Memfd(MmapRaw),
    Named(Shmem),
}

// SAFETY: a mapping belongs to no thread. Its words are atomic, and the control protocol gives
// each slot to one user at a time.
unsafe impl Send for Memory {}
// SAFETY: as above.
unsafe impl Sync for Memory {}

impl Memory {
    /// Makes a ring's memory, and the descriptor to send to its reader unless it is named.
    pub fn create(
        slots: usize,
        slot_bytes: usize,
        backing: Backing,
    ) -> Result<(Self, Option<OwnedFd>)> {
        let spec = RingSpec { slots, slot_bytes, name: None };
        let mebibytes = spec.total_bytes().div_ceil(1 << 20);
        let available = crate::machine::available_bytes();
        let created = match (backing != Backing::Named).then(memfd) {
            _ if spec.total_bytes() as u64 > available => {
                Err(io::Error::other(format!("this process can have {} MiB", available >> 20)))
            }
            Some(Ok(fd)) => Self::create_sealed(spec, fd),
            Some(Err(cause)) if backing == Backing::Memfd => Err(cause.into()),
            _ => {
                Self::create_named(spec).map_err(|e| io::Error::other(format!("in /dev/shm, {e}")))
            }
        };
        let (memory, fd) = created.map_err(|cause| {
            error!(
                System,
                "cannot reserve {mebibytes} MiB of shared memory for a ring: {cause}; \
                 make room, or lower slots or micro_batch_size"
            )
        })?;
        for (index, word) in memory.spec.description().into_iter().enumerate() {
            (&memory).store(index, word, Ordering::Relaxed);
        }
        Ok((memory, fd))
    }

    pub fn would_be_named(backing: Backing) -> bool {
        backing == Backing::Named || (backing == Backing::Auto && memfd().is_err())
    }

    /// Maps the ring that a daemon has described.
    pub fn open(spec: RingSpec, fd: Option<OwnedFd>) -> Result<Self> {
        let opened = match (spec.name.clone(), fd) {
            (Some(name), _) => Self::open_named(spec, &name),
            (None, Some(fd)) => Self::open_sealed(spec, fd),
            (None, None) => fail!(
                System,
                "the ring's descriptor did not arrive: leave ring_backing out, or {MORE_DESCRIPTORS}"
            ),
        };
        let memory = opened.map_err(|cause| match cause.raw_os_error() {
            Some(nix::libc::EMFILE) => {
                error!(System, "cannot map the ring: {cause}; {MORE_DESCRIPTORS}")
            }
            _ => error!(System, "cannot map the ring: {cause}"),
        })?;
        if [0, 1, 2, 3].map(|index| (&memory).load(index, Ordering::Relaxed))
            != memory.spec.description()
        {
            fail!(
                System,
                "the ring is not of layout version {LAYOUT_VERSION}: reinstall batchring"
            );
        }
        Ok(memory)
    }

    /// Removes the named rings of a daemon that has died.
    pub fn remove_named_of(pid: u32) {
        let prefix = name_prefix(pid);
        let entries = std::fs::read_dir("/dev/shm").into_iter().flatten().flatten();
        for name in entries.filter_map(|entry| entry.file_name().into_string().ok()) {
            if name.starts_with(&prefix) {
                let _ = shm_unlink(&*format!("/{name}"));
            }
        }
    }

    pub fn control(&self) -> Control<&Self> {
        Control { words: self, slots: self.spec.slots }
    }

    /// The whole mapping.
    pub fn all(&self) -> NonNull<[u8]> {
        NonNull::slice_from_raw_parts(self.base, self.spec.total_bytes())
    }

    /// A slot's bytes, which start on a page. The caller must have the slot by the protocol.
    pub fn slot(&self, slot: usize) -> NonNull<[u8]> {
        assert!(slot < self.spec.slots, "the ring names a slot that it does not have");
        // SAFETY: the mapping has `total_bytes`, which is room for every slot below `slots`.
        let start =
            unsafe { self.base.add(self.spec.slots_offset() + slot * self.spec.slot_bytes) };
        NonNull::slice_from_raw_parts(start, self.spec.slot_bytes)
    }

    fn create_sealed(spec: RingSpec, fd: OwnedFd) -> io::Result<(Self, Option<OwnedFd>)> {
        reserve(&fd, &spec)?;
        let seals = SealFlag::F_SEAL_SHRINK | SealFlag::F_SEAL_GROW | SealFlag::F_SEAL_SEAL;
        fcntl(&fd, FcntlArg::F_ADD_SEALS(seals))?;
        Ok((Self::open_sealed(spec, fd.try_clone()?)?, Some(fd)))
    }

    fn open_sealed(spec: RingSpec, fd: OwnedFd) -> io::Result<Self> {
        let seals = SealFlag::from_bits_truncate(fcntl(&fd, FcntlArg::F_GET_SEALS)?);
        if !seals.contains(SealFlag::F_SEAL_SHRINK) {
            return Err(io::Error::other("it is not sealed"));
        }
        let mapping = MmapOptions::new().populate().map_raw(&File::from(fd))?;
        Self::new(spec, mapping.as_mut_ptr(), mapping.len(), Mapping::Memfd(mapping))
    }

    fn create_named(mut spec: RingSpec) -> io::Result<(Self, Option<OwnedFd>)> {
        let unique = std::hash::BuildHasher::hash_one(&std::hash::RandomState::new(), ());
        let name = format!("/{}{unique:016x}", name_prefix(std::process::id()));
        let segment = ShmemConf::new().os_id(&name).size(spec.total_bytes()).create();
        let segment = segment.map_err(io::Error::other)?;
        // The crate only sets the length, and a full /dev/shm would show as SIGBUS.
        reserve(shm_open(&*name, OFlag::O_RDWR, Mode::empty())?, &spec)?;
        spec.name = Some(name);
        Ok((Self::new(spec, segment.as_ptr(), segment.len(), Mapping::Named(segment))?, None))
    }

    fn open_named(spec: RingSpec, name: &str) -> io::Result<Self> {
        let segment = ShmemConf::new().os_id(name).open().map_err(|cause| match cause {
            ShmemError::MapOpenFailed(code) => io::Error::from_raw_os_error(code as i32),
            other => io::Error::other(other),
        })?;
        // Both ends have it mapped now, so not even SIGKILL can leave it behind.
        let _ = shm_unlink(name);
        Self::new(spec, segment.as_ptr(), segment.len(), Mapping::Named(segment))
    }

    fn new(spec: RingSpec, base: *mut u8, len: usize, mapping: Mapping) -> io::Result<Self> {
        let plausible = spec.slots <= len
            && spec.slot_bytes.is_multiple_of(PAGE_BYTES)
            && spec
                .slots
                .checked_mul(spec.slot_bytes)
                .is_some_and(|bytes| (1..len).contains(&bytes));
        match NonNull::new(base) {
            Some(base) if plausible && spec.total_bytes() == len => {
                Ok(Self { base, spec, _mapping: mapping })
            }
            _ => Err(io::Error::other("its size is not the one announced")),
        }
    }

    fn word(&self, index: usize) -> &AtomicU64 {
        assert!(index < control::word_count(self.spec.slots));
        // SAFETY: the word is inside the page-aligned mapping, and is only ever used atomically.
        unsafe { self.base.cast::<AtomicU64>().add(index).as_ref() }
    }
}

fn memfd() -> nix::Result<OwnedFd> {
    memfd_create(c"batchring", MFdFlags::MFD_CLOEXEC | MFdFlags::MFD_ALLOW_SEALING)
}

fn name_prefix(pid: u32) -> String {
    format!("batchring-{pid}-")
}

fn reserve(fd: impl AsFd, spec: &RingSpec) -> io::Result<()> {
    Ok(posix_fallocate(fd, 0, spec.total_bytes() as i64)?)
}

impl ControlWords for &Memory {
    fn load(&self, index: usize, order: Ordering) -> u64 {
        self.word(index).load(order)
    }

    fn store(&self, index: usize, value: u64, order: Ordering) {
        self.word(index).store(value, order);
    }

    fn clear(&self, index: usize) -> bool {
        self.word(index).swap(0, Ordering::Relaxed) != 0
    }

    fn fence(&self) {
        fence(Ordering::SeqCst);
    }
}

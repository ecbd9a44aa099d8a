//! A file mapped for random access, which may shrink without killing the process.
//!
//! Touching a mapped page that its file no longer has raises SIGBUS. While a thread reads one of
//! these maps, a handler puts zeros in that page's place and notes it, and the read then fails.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicBool, Ordering, compiler_fence, fence};
use std::sync::{Arc, Mutex, OnceLock};

use memmap2::Mmap;
use nix::libc;
use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, sigaction};

use super::failure::fatal;
use super::object::Object;
use crate::error::{Result, error, fail};
use crate::sync::Unpoisoned;

thread_local!(static READING: Cell<*const Mapped> = const { Cell::new(std::ptr::null()) });
static EARLIER_HANDLER: OnceLock<nix::Result<SigAction>> = OnceLock::new();

pub struct Mapped {
    pub file: Arc<Object>,
    map: Mmap,
    lost_a_page: AtomicBool,
    /// Whether it has been read since the file was last found unchanged.
    is_unchecked: AtomicBool,
    /// A check holds this lock, so that another does not pass while that one may yet fail.
    checking: Mutex<()>,
}

impl Mapped {
    pub fn open(file: &Arc<Object>) -> Result<Self> {
        EARLIER_HANDLER.get_or_init(|| {
            let flags = SaFlags::SA_SIGINFO | SaFlags::SA_ONSTACK;
            let action =
                SigAction::new(SigHandler::SigAction(on_bus_error), flags, SigSet::empty());
            // SAFETY: the handler makes only system calls, and touches only atomics and a plain cell.
            unsafe { sigaction(Signal::SIGBUS, &action) }
        });
        let opened = file.open()?;
        let map = opened.map().map_err(|cause| {
            let path = file.path.display();
            fatal(&cause).unwrap_or_else(|| {
                error!(System, "cannot map {path}: {cause}; see vm.max_map_count")
            })
        })?;
        file.check_unchanged(&*opened)?;
        let (lost_a_page, is_unchecked, checking) = Default::default();
        Ok(Self { file: file.clone(), map, lost_a_page, is_unchecked, checking })
    }

    /// What `read` makes of the bytes. It must not read another map. The result counts only after
    /// [`Self::check_reads`].
    pub fn read<T>(&self, read: impl FnOnce(&[u8]) -> T) -> Result<T> {
        struct Reading;
        impl Drop for Reading {
            fn drop(&mut self) {
                compiler_fence(Ordering::SeqCst);
                READING.set(std::ptr::null());
            }
        }
        READING.set(self);
        // The fences keep the reads between the two stores, which the compiler sees no use for.
        compiler_fence(Ordering::SeqCst);
        let reading = Reading;
        let value = read(&self.map);
        drop(reading);
        if self.lost_a_page.load(Ordering::SeqCst) {
            self.file.check_path_unchanged()?;
            fail!(Data, "cannot read {}: its storage failed", self.file.path.display());
        }
        // A store at every read would make the workers fight over this cache line.
        fence(Ordering::Acquire);
        if !self.is_unchecked.load(Ordering::SeqCst) {
            self.is_unchecked.store(true, Ordering::SeqCst);
        }
        Ok(value)
    }

    /// Fails if the file has changed, unless nothing has been read since the last check.
    pub fn check_reads(&self) -> Result<()> {
        let _checking = self.checking.lock().unpoisoned();
        if !self.is_unchecked.swap(false, Ordering::SeqCst) {
            return Ok(());
        }
        let outcome = self.file.check_path_unchanged();
        outcome.inspect_err(|_| self.is_unchecked.store(true, Ordering::SeqCst))
    }
}

extern "C" fn on_bus_error(_: c_int, info: *mut libc::siginfo_t, _: *mut c_void) {
    // SAFETY: the kernel passes a valid `info`, and `READING` is set only while its map is borrowed.
    let (address, reading) = unsafe { ((*info).si_addr().cast::<u8>(), READING.get().as_ref()) };
    if let Some(Mapped { map, lost_a_page, .. }) = reading
        && map.as_ptr_range().contains(&address.cast_const())
    {
        lost_a_page.store(true, Ordering::SeqCst);
        let flags = libc::MAP_FIXED | libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
        // SAFETY: this replaces exactly the range that `map` owns, with readable memory.
        let zeros = unsafe {
            libc::mmap(map.as_ptr().cast_mut().cast(), map.len(), libc::PROT_READ, flags, -1, 0)
        };
        if zeros != libc::MAP_FAILED {
            return;
        }
    }
    // The fault is not ours. It happens again on return, and then goes to the earlier handler.
    let default = SigAction::new(SigHandler::SigDfl, SaFlags::empty(), SigSet::empty());
    let earlier = EARLIER_HANDLER.get().and_then(|earlier| earlier.as_ref().ok());
    // SAFETY: it restores a handler that the process had.
    let _ = unsafe { sigaction(Signal::SIGBUS, earlier.unwrap_or(&default)) };
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_that_shrinks_under_its_map_is_an_error() {
        let scratch = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&scratch, vec![7; 1 << 20]).unwrap();
        let file = crate::storage::Storage::default().find(scratch.path().into()).unwrap().unwrap();
        let mapped = Mapped::open(&Arc::new(file)).unwrap();
        assert_eq!(mapped.read(|bytes| bytes[900_000]), Ok(7));
        scratch.as_file().set_len(10).unwrap();
        let error = mapped.read(|bytes| bytes[900_000]).unwrap_err();
        assert!(error.to_string().contains("was modified"), "{error}");
    }
}

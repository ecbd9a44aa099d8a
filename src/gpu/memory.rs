//! Device memory, private or shared between processes, and pinned host memory.
//!
//! None of these waits when it is dropped: its owner first sees the streams that use it finish.

use std::ffi::c_void;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::ptr::{NonNull, null_mut, without_provenance_mut};
use std::sync::Arc;

use cudarc::driver::sys::{self, CUmemAllocationHandleType as HandleType};

use super::driver::call;
use super::{DevicePointer, Gpu};
use crate::error::Result;
use crate::ring::Memory;

const DESCRIPTOR: HandleType = HandleType::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

pub struct DeviceMemory {
    gpu: &'static Gpu,
    pub start: DevicePointer,
    pub bytes: usize,
    is_mapped: bool,
}

/// Physical memory. It lasts while any process has a handle, a descriptor or a mapping of it.
struct Allocation(sys::CUmemGenericAllocationHandle);

/// A ring's memory, pinned in this process.
pub struct Pinned {
    gpu: &'static Gpu,
    memory: Arc<Memory>,
}

/// Pinned host memory that no reader can write.
pub struct Staging {
    gpu: &'static Gpu,
    pub bytes: NonNull<[u8]>,
}

impl DeviceMemory {
    pub fn private(gpu: &'static Gpu, bytes: usize) -> Result<Self> {
        let (_entered, mut start) = (gpu.enter()?, 0);
        // SAFETY: it writes one pointer.
        unsafe { call!(cuMemAlloc_v2(&mut start, bytes)) }?;
        Ok(Self { gpu, start, bytes, is_mapped: false })
    }

    /// Allocates at least `bytes`, and returns a descriptor by which another process can map them.
    /// Unlike that of the older IPC handles, this memory outlives the process that made it.
    pub fn exported(gpu: &'static Gpu, bytes: usize) -> Result<(Self, OwnedFd)> {
        let _entered = gpu.enter()?;
        let properties = sys::CUmemAllocationProp {
            type_: sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED,
            requestedHandleTypes: DESCRIPTOR,
            location: location(gpu),
            win32HandleMetaData: null_mut(),
            // SAFETY: the flags are plain numbers, and zero is their default.
            allocFlags: unsafe { std::mem::zeroed() },
        };
        let least = sys::CUmemAllocationGranularity_flags::CU_MEM_ALLOC_GRANULARITY_MINIMUM;
        let (mut unit, mut handle, mut fd) = (1, 0, -1);
        // SAFETY: each call writes into the variable that it is given. For this type of handle the
        // export writes a new descriptor, which nothing else owns.
        unsafe {
            call!(cuMemGetAllocationGranularity(&mut unit, &properties, least))?;
            let bytes = bytes.next_multiple_of(unit);
            call!(cuMemCreate(&mut handle, bytes, &properties, 0))?;
            let allocation = Allocation(handle);
            call!(cuMemExportToShareableHandle((&raw mut fd).cast(), handle, DESCRIPTOR, 0))?;
            let descriptor = OwnedFd::from_raw_fd(fd);
            Ok((Self::map(gpu, &allocation, bytes)?, descriptor))
        }
    }

    /// Maps what another process has exported. `bytes` is the size that it has there.
    pub fn imported(gpu: &'static Gpu, descriptor: OwnedFd, bytes: usize) -> Result<Self> {
        let (_entered, mut handle) = (gpu.enter()?, 0);
        // Importing takes the descriptor's value as a pointer, where exporting takes its address.
        let fd: *mut c_void = without_provenance_mut(descriptor.as_raw_fd() as usize);
        // SAFETY: it writes one handle, and leaves the descriptor ours to close.
        unsafe { call!(cuMemImportFromShareableHandle(&mut handle, fd, DESCRIPTOR)) }?;
        Self::map(gpu, &Allocation(handle), bytes)
    }

    fn map(gpu: &'static Gpu, allocation: &Allocation, bytes: usize) -> Result<Self> {
        let flags = sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
        let (access, mut start) = (sys::CUmemAccessDesc { location: location(gpu), flags }, 0);
        // SAFETY: the range is reserved here, so nothing else is mapped in it.
        unsafe {
            call!(cuMemAddressReserve(&mut start, bytes, 0, 0, 0))?;
            if let Err(error) = call!(cuMemMap(start, bytes, 0, allocation.0, 0)) {
                let _ = call!(cuMemAddressFree(start, bytes));
                return Err(error);
            }
            let memory = Self { gpu, start, bytes, is_mapped: true };
            call!(cuMemSetAccess(start, bytes, &access, 1)).map(|()| memory)
        }
    }
}

fn location(gpu: &Gpu) -> sys::CUmemLocation {
    let type_ = sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE;
    sys::CUmemLocation { type_, id: gpu.device.number }
}

impl Drop for DeviceMemory {
    fn drop(&mut self) {
        // SAFETY: the range is ours, and is not used again.
        self.gpu.give_back(|| unsafe {
            if !self.is_mapped {
                return call!(cuMemFree_v2(self.start));
            }
            call!(cuMemUnmap(self.start, self.bytes))?;
            call!(cuMemAddressFree(self.start, self.bytes))
        });
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: the handle is ours, and mappings do not need it.
        let _ = unsafe { call!(cuMemRelease(self.0)) };
    }
}

impl Pinned {
    pub fn new(gpu: &'static Gpu, memory: Arc<Memory>) -> Result<Self> {
        let (_entered, all) = (gpu.enter()?, memory.all());
        let flags = sys::CU_MEMHOSTREGISTER_PORTABLE;
        // SAFETY: `memory` keeps the range mapped until it is unregistered.
        unsafe { call!(cuMemHostRegister_v2(all.as_ptr().cast(), all.len(), flags)) }?;
        Ok(Self { gpu, memory })
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        // SAFETY: `new` registered this address.
        self.gpu
            .give_back(|| unsafe { call!(cuMemHostUnregister(self.memory.all().as_ptr().cast())) });
    }
}

impl Staging {
    pub fn new(gpu: &'static Gpu, bytes: usize) -> Result<Self> {
        let (_entered, mut start) = (gpu.enter()?, null_mut());
        // SAFETY: it points `start` at `bytes` bytes, which are then given a value.
        unsafe {
            call!(cuMemHostAlloc(&mut start, bytes, 0))?;
            start.cast::<u8>().write_bytes(0, bytes);
        }
        let start = NonNull::new(start.cast()).expect("the driver reported success");
        Ok(Self { gpu, bytes: NonNull::slice_from_raw_parts(start, bytes) })
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        // SAFETY: the memory is ours, and is not used again.
        self.gpu.give_back(|| unsafe { call!(cuMemFreeHost(self.bytes.as_ptr().cast())) });
    }
}

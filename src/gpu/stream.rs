//! Streams, the copies that run on them, and events that tell how far they are.

use std::ptr::{NonNull, null_mut};

use cudarc::driver::sys::{self, CUevent_flags, CUresult, CUstream_flags};

use super::driver::{call, check, status};
use super::{DevicePointer, Gpu};
use crate::error::Result;

/// A `CUstream`, which someone else may own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StreamId(pub usize);

/// A stream of our own, which waits for no other.
pub struct CudaStream {
    gpu: &'static Gpu,
    pub id: StreamId,
}

/// A point that a stream will pass.
pub struct CudaEvent {
    gpu: &'static Gpu,
    handle: sys::CUevent,
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for CudaEvent {}

impl StreamId {
    /// The legacy default stream, which is torch's too.
    pub const DEFAULT: Self = Self(0);

    pub(super) fn handle(self) -> sys::CUstream {
        std::ptr::with_exposed_provenance_mut(self.0)
    }
}

impl CudaStream {
    pub fn new(gpu: &'static Gpu) -> Result<Self> {
        let (_entered, mut handle) = (gpu.enter()?, null_mut());
        let flags = CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: it writes one handle.
        unsafe { call!(cuStreamCreate(&mut handle, flags)) }?;
        Ok(Self { gpu, id: StreamId(handle.expose_provenance()) })
    }

    /// Sleeps until all that was put on it is done.
    pub fn finish(&self) -> Result<()> {
        CudaEvent::after(self.gpu, self.id)?.wait()
    }
}

/// It finishes first, so a stream that is dropped before the memory it uses protects that memory.
impl Drop for CudaStream {
    fn drop(&mut self) {
        let _ = self.finish();
        // SAFETY: the stream is ours, and is not used again.
        self.gpu.give_back(|| unsafe { call!(cuStreamDestroy_v2(self.id.handle())) });
    }
}

impl CudaEvent {
    /// The point after all that is on `stream` now.
    pub fn after(gpu: &'static Gpu, stream: StreamId) -> Result<Self> {
        let (_entered, mut handle) = (gpu.enter()?, null_mut());
        // Without the first flag, a wait would spin on a core that the tokenizer needs.
        let flags = CUevent_flags::CU_EVENT_BLOCKING_SYNC as u32
            | CUevent_flags::CU_EVENT_DISABLE_TIMING as u32;
        // SAFETY: it writes one handle.
        unsafe { call!(cuEventCreate(&mut handle, flags)) }?;
        let event = Self { gpu, handle };
        // SAFETY: whoever names a stream keeps it alive.
        unsafe { call!(cuEventRecord(handle, stream.handle())) }?;
        Ok(event)
    }

    pub fn has_passed(&self) -> Result<bool> {
        let _entered = self.gpu.enter()?;
        // SAFETY: the event is ours.
        match unsafe { status!(cuEventQuery(self.handle)) }? {
            CUresult::CUDA_ERROR_NOT_READY => Ok(false),
            status => check("cuEventQuery", status).map(|()| true),
        }
    }

    pub fn wait(&self) -> Result<()> {
        let _entered = self.gpu.enter()?;
        // SAFETY: the event is ours.
        unsafe { call!(cuEventSynchronize(self.handle)) }
    }
}

impl Drop for CudaEvent {
    fn drop(&mut self) {
        // SAFETY: the event is ours, and is not used again.
        self.gpu.give_back(|| unsafe { call!(cuEventDestroy_v2(self.handle)) });
    }
}

/// Copies that return at once.
///
/// # Safety
/// For each, both sides must stay valid, and untouched by anyone else, until `stream` has passed it.
impl Gpu {
    pub unsafe fn upload(
        &self,
        from: NonNull<[u8]>,
        to: DevicePointer,
        stream: StreamId,
    ) -> Result<()> {
        let _entered = self.enter()?;
        // SAFETY: passed on from the caller.
        unsafe {
            call!(cuMemcpyHtoDAsync_v2(to, from.as_ptr().cast(), from.len(), stream.handle()))
        }
    }

    pub unsafe fn download(
        &self,
        from: DevicePointer,
        to: NonNull<[u8]>,
        stream: StreamId,
    ) -> Result<()> {
        let _entered = self.enter()?;
        // SAFETY: passed on from the caller.
        unsafe { call!(cuMemcpyDtoHAsync_v2(to.as_ptr().cast(), from, to.len(), stream.handle())) }
    }

    pub unsafe fn copy(
        &self,
        from: DevicePointer,
        to: DevicePointer,
        bytes: usize,
        stream: StreamId,
    ) -> Result<()> {
        let _entered = self.enter()?;
        // SAFETY: passed on from the caller.
        unsafe { call!(cuMemcpyDtoDAsync_v2(to, from, bytes, stream.handle())) }
    }
}

//! Streams, the copies that run on them, and events that tell how far they are.

use std::ptr::{NonNull, null_mut};

use cudarc::driver::sys::{self, CUevent_flags, CUresult, CUstream_flags};

use super::device::Gpu;
use super::driver::{DevicePointer, StreamId, call, check, status};
use crate::error::Result;

/// A stream of our own, which waits for no other.
pub struct CudaStream {
    gpu: &'static Gpu,
    pub id: StreamId,
    end: CudaEvent,
}

/// A point that a stream will pass.
pub struct CudaEvent {
    gpu: &'static Gpu,
    handle: sys::CUevent,
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for CudaEvent {}

impl CudaStream {
    pub fn new(gpu: &'static Gpu) -> Result<Self> {
        let (_entered, mut handle) = (gpu.enter()?, null_mut());
        let (end, flags) = (CudaEvent::new(gpu)?, CUstream_flags::CU_STREAM_NON_BLOCKING as u32);
        // SAFETY: it writes one handle.
        unsafe { call!(cuStreamCreate(&mut handle, flags)) }?;
        Ok(Self { gpu, id: StreamId(handle.expose_provenance()), end })
    }

    /// Sleeps until all that was put on the stream is done.
    pub fn finish(&self) -> Result<()> {
        let _entered = self.gpu.enter()?;
        self.end.record(self.id)?;
        self.end.wait()
    }
}

/// Dropping a stream waits for its work. So drop it before the memory that the work uses.
impl Drop for CudaStream {
    fn drop(&mut self) {
        let _ = self.finish();
        // SAFETY: the stream is ours, and is not used again.
        self.gpu.give_back(|| unsafe { call!(cuStreamDestroy_v2(self.id.handle())) });
    }
}

impl CudaEvent {
    pub fn new(gpu: &'static Gpu) -> Result<Self> {
        let (_entered, mut handle) = (gpu.enter()?, null_mut());
        // Without the first flag, a wait would spin on a core that the tokenizer needs.
        let flags = CUevent_flags::CU_EVENT_BLOCKING_SYNC as u32
            | CUevent_flags::CU_EVENT_DISABLE_TIMING as u32;
        // SAFETY: it writes one handle.
        unsafe { call!(cuEventCreate(&mut handle, flags)) }?;
        Ok(Self { gpu, handle })
    }

    /// Moves the event to the point after all that is on `stream` now.
    pub fn record(&self, stream: StreamId) -> Result<()> {
        let _entered = self.gpu.enter()?;
        // SAFETY: the event is ours, and whoever names a stream keeps it alive.
        unsafe { call!(cuEventRecord(self.handle, stream.handle())) }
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

impl Gpu {
    /// Whether `stream` records its work for a graph, and does not run it. The default one cannot.
    pub fn is_capturing(&self, stream: StreamId) -> Result<bool> {
        if stream == StreamId::DEFAULT {
            return Ok(false);
        }
        let idle = sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
        let (_entered, mut status) = (self.enter()?, idle);
        // SAFETY: it writes one status, and whoever names a stream keeps it alive.
        unsafe { call!(cuStreamIsCapturing(stream.handle(), &mut status)) }?;
        Ok(status != idle)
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

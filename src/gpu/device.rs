//! Devices, and the primary context of each, which is also the one that torch uses.

use std::cell::Cell;
use std::ffi::CStr;
use std::ptr::null_mut;
use std::sync::{Mutex, OnceLock};

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute};

use super::driver::{self, call};
use super::kernels::Kernels;
use crate::batch::{Form, Shape};
use crate::error::{Result, fail};
use crate::sync::Unpoisoned;

/// A reader's batches may take one part in this many of a device's memory.
const BUDGET_DIVISOR: usize = 4;

/// A GPU as this process sees it. This value takes none of the GPU's memory, as it has no context.
#[derive(Clone, Debug)]
pub struct Device {
    pub(super) handle: sys::CUdevice,
    /// The device's number in this process, which depends on `CUDA_VISIBLE_DEVICES`.
    pub number: i32,
    /// What names the device in every process.
    pub uuid: String,
    pub name: String,
    pub bytes: usize,
    /// Whether a second process may have a context on it.
    pub is_shared: bool,
}

/// A device with a context.
pub struct Gpu {
    pub device: Device,
    context: sys::CUcontext,
    kernels: OnceLock<Kernels>,
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Sync for Gpu {}

/// Keeps a context current on this thread, and then puts back the one that was.
pub struct Entered {
    /// The thread's earlier `ENTERED` and capture mode. `None` if the context was entered already.
    before: Option<(sys::CUcontext, sys::CUstreamCaptureMode)>,
}

thread_local! {
    /// The context that this thread is in by [`Gpu::enter`], or null.
    static ENTERED: Cell<sys::CUcontext> = const { Cell::new(null_mut()) };
}

/// Each open GPU, and how often it was opened and not closed.
static OPEN: Mutex<Vec<(&'static Gpu, usize)>> = Mutex::new(Vec::new());

impl Device {
    pub fn all() -> Result<Vec<Self>> {
        driver::version()?;
        let mut count = 0;
        // SAFETY: it writes one number.
        unsafe { call!(cuDeviceGetCount(&mut count)) }?;
        (0..count).map(Self::describe).collect()
    }

    /// Chooses the device of that number. Without one it takes the device that is current on this
    /// thread, or else the first.
    pub fn choose(number: Option<u16>) -> Result<Self> {
        let (all, mut current) = (Self::all()?, -1);
        // SAFETY: it writes one number, or fails because no context is current.
        let has_current = unsafe { call!(cuCtxGetDevice(&mut current)) }.is_ok();
        let is_wanted = |device: &&Self| match number {
            Some(number) => device.number == i32::from(number),
            None => !has_current || device.handle == current,
        };
        match all.iter().find(is_wanted) {
            Some(device) => Ok(device.clone()),
            None => fail!(
                Gpu,
                "there is no cuda:{}: this process sees {} GPUs",
                number.unwrap_or(0),
                all.len()
            ),
        }
    }

    /// The device that another process knows by `uuid`.
    pub fn with_uuid(uuid: &str) -> Result<Self> {
        match Self::all()?.into_iter().find(|device| device.uuid == uuid) {
            Some(device) => Ok(device),
            None => fail!(Gpu, "the daemon does not see the reader's GPU, {uuid}"),
        }
    }

    /// Refuses `count` batches of this form and shape if they would pass the budget.
    pub fn check_budget(&self, form: &Form, shape: Shape, count: usize) -> Result<()> {
        let budget = self.bytes / BUDGET_DIVISOR;
        if form.bytes(shape).saturating_mul(count) > budget {
            let limit = format!("a reader's budget on the {} is {} MiB", self.name, budget >> 20);
            fail!(Settings, "{}", form.too_large(shape, count, &limit));
        }
        Ok(())
    }

    /// Opens the device's primary context, which is made if there is none.
    pub fn open(self) -> Result<&'static Gpu> {
        let mut open = OPEN.lock().unpoisoned();
        if let Some((gpu, users)) = open.iter_mut().find(|it| it.0.device.handle == self.handle) {
            *users += 1;
            return Ok(gpu);
        }
        let mut context = null_mut();
        // SAFETY: it writes one handle.
        unsafe { call!(cuDevicePrimaryCtxRetain(&mut context, self.handle)) }?;
        let gpu = Box::leak(Box::new(Gpu { device: self, context, kernels: OnceLock::new() }));
        open.push((gpu, 1));
        Ok(gpu)
    }

    fn describe(number: i32) -> Result<Self> {
        let (mut handle, mut bytes, mut mode) = (0, 0, 0);
        let (mut uuid, mut name) = (sys::CUuuid { bytes: [0; 16] }, [0u8; 256]);
        // SAFETY: each call writes into the variable that it is given, and the name's last byte
        // stays zero.
        unsafe {
            call!(cuDeviceGet(&mut handle, number))?;
            call!(cuDeviceGetUuid_v2(&mut uuid, handle))?;
            call!(cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as i32 - 1, handle))?;
            call!(cuDeviceTotalMem_v2(&mut bytes, handle))?;
            call!(cuDeviceGetAttribute(
                &mut mode,
                Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_MODE,
                handle
            ))?;
        }
        let hex = format!("{:032x}", u128::from_be_bytes(bytemuck::cast(uuid.bytes)));
        let groups = [0..8, 8..12, 12..16, 16..20, 20..32].map(|digits| &hex[digits]);
        let name = CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy();
        Ok(Self {
            handle,
            number,
            uuid: format!("GPU-{}", groups.join("-")),
            name: name.into_owned(),
            bytes,
            is_shared: mode == sys::CUcomputemode::CU_COMPUTEMODE_DEFAULT as i32,
        })
    }
}

impl Gpu {
    /// Undoes one [`Device::open`]. The last to close frees the context's memory.
    ///
    /// # Safety
    /// All that the caller made with it must be gone, and it must not use it again.
    pub unsafe fn close(&self) {
        let mut open = OPEN.lock().unpoisoned();
        open.retain_mut(|(gpu, users)| {
            *users -= usize::from(std::ptr::eq(*gpu, self));
            if *users == 0 {
                // SAFETY: everyone who opened it has made the caller's promise.
                let _ = unsafe { call!(cuDevicePrimaryCtxRelease_v2(gpu.device.handle)) };
            }
            *users > 0
        });
    }

    /// Makes the context current. That takes four driver calls, or none inside another `enter`, so a
    /// caller with several things to do enters first.
    pub fn enter(&self) -> Result<Entered> {
        if ENTERED.get() == self.context {
            return Ok(Entered { before: None });
        }
        // In the usual mode, asking an event or freeing memory would spoil a graph capture that the
        // trainer has under way on any thread.
        let mut capture_mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the context lasts until it is closed, and the exchange writes one mode.
        unsafe {
            call!(cuCtxPushCurrent_v2(self.context))?;
            let _ = call!(cuThreadExchangeStreamCaptureMode(&mut capture_mode));
        }
        Ok(Entered { before: Some((ENTERED.replace(self.context), capture_mode)) })
    }

    /// The kernels are loaded at their first use. The context must be current.
    pub(super) fn kernels(&self) -> Result<&Kernels> {
        if let Some(kernels) = self.kernels.get() {
            return Ok(kernels);
        }
        let kernels = Kernels::load()?;
        Ok(self.kernels.get_or_init(|| kernels))
    }

    /// Gives something back to the driver. A failure is ignored, because it means that the context
    /// is lost with all that it held.
    pub(super) fn give_back(&self, free: impl FnOnce() -> Result<()>) {
        let _ = self.enter().and_then(|_entered| free());
    }
}

impl Drop for Entered {
    fn drop(&mut self) {
        let Some((context, mut capture_mode)) = self.before else { return };
        ENTERED.set(context);
        let mut popped = null_mut();
        // SAFETY: `enter` pushed a context on this thread, and got this mode from it.
        unsafe {
            let _ = call!(cuThreadExchangeStreamCaptureMode(&mut capture_mode));
            let _ = call!(cuCtxPopCurrent_v2(&mut popped));
        }
    }
}

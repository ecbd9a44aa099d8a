//! Calls into the driver, as results. cudarc itself panics on a missing library or symbol.

use std::ffi::{CStr, c_void};
use std::sync::LazyLock;

use cudarc::driver::sys::{self, CUresult};

use crate::error::{Result, error, fail};

/// The version of CUDA that compiled the embedded PTX, as the driver counts.
const OLDEST_VERSION: i32 = 11_080;

/// An address in a device's memory.
pub type DevicePointer = u64;

/// A `CUstream`, which someone else may own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StreamId(pub usize);

impl StreamId {
    /// The legacy default stream, which is torch's too.
    pub const DEFAULT: Self = Self(0);

    pub(super) fn handle(self) -> sys::CUstream {
        std::ptr::with_exposed_provenance_mut(self.0)
    }
}

/// Calls a driver function: `call!(cuMemFree_v2(pointer))`. The driver must have been started.
macro_rules! call {
    ($function:ident($($argument:expr),* $(,)?)) => {
        $crate::gpu::driver::status!($function($($argument),*))
            .and_then(|status| $crate::gpu::driver::check(stringify!($function), status))
    };
}

/// As `call!`, with the driver's answer left to the caller.
macro_rules! status {
    ($function:ident($($argument:expr),* $(,)?)) => {{
        static FOUND: std::sync::LazyLock<$crate::error::Result<()>> =
            std::sync::LazyLock::new(|| $crate::gpu::driver::look_up(stringify!($function)));
        match FOUND.clone() {
            Ok(()) => Ok(cudarc::driver::sys::$function($($argument),*)),
            Err(missing) => Err(missing),
        }
    }};
}

pub(super) use {call, status};

/// Loads and initialises the driver, once, and gives its version of CUDA, such as "12.8".
pub fn version() -> Result<String> {
    static STARTED: LazyLock<Result<String>> = LazyLock::new(|| {
        // SAFETY: it only tries to load the driver's library.
        if !unsafe { sys::is_culib_present() } {
            fail!(Gpu, "no NVIDIA driver is installed (libcuda.so.1 cannot be loaded)");
        }
        let mut version = 0;
        // SAFETY: neither call needs more than room for a number.
        unsafe { call!(cuInit(0)).and_then(|()| call!(cuDriverGetVersion(&mut version))) }?;
        let name = |version: i32| format!("{}.{}", version / 1000, version % 1000 / 10);
        if version < OLDEST_VERSION {
            let (found, needed) = (name(version), name(OLDEST_VERSION));
            fail!(
                Gpu,
                "the NVIDIA driver is for CUDA {found}: update it to one for {needed} or later"
            );
        }
        Ok(name(version))
    });
    STARTED.clone()
}

pub(super) fn look_up(function: &str) -> Result<()> {
    // SAFETY: the library is present, and the symbol is not used here.
    let found = unsafe { sys::culib().get::<*const c_void>(function.as_bytes()) };
    found.map(drop).map_err(|_| error!(Gpu, "the NVIDIA driver has no {function}: update it"))
}

pub(super) fn check(function: &str, status: CUresult) -> Result<()> {
    let advice = match status {
        CUresult::CUDA_SUCCESS => return Ok(()),
        CUresult::CUDA_ERROR_NO_DEVICE => "; no GPU is visible to this process",
        CUresult::CUDA_ERROR_STUB_LIBRARY => {
            "; a toolkit's stub hides the driver: take its stubs folder off LD_LIBRARY_PATH"
        }
        CUresult::CUDA_ERROR_OUT_OF_MEMORY => "; free some memory, or lower slots",
        CUresult::CUDA_ERROR_NOT_INITIALIZED => "; CUDA cannot be used after a fork",
        _ => "; `batchring doctor` may tell more",
    };
    let mut name = std::ptr::null();
    // SAFETY: the driver leaves the name null, or points it at a string that is never freed.
    let name = unsafe {
        let _ = status!(cuGetErrorName(status, &mut name));
        if name.is_null() { c"an unknown error" } else { CStr::from_ptr(name) }
    };
    fail!(Gpu, "{function} failed with {} ({}){advice}", name.to_string_lossy(), status as u32)
}

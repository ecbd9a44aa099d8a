//! The CUDA driver, loaded at run time: devices, memory, streams, and the kernels' launches.
//!
//! The daemon and the client share this module. Every call into the driver is in it.

#[cfg(feature = "daemon")]
mod burst;
mod check;
mod device;
mod driver;
mod kernels;
mod memory;
mod stream;
mod trial;

pub use check::SelfCheck;
pub use device::{Device, Gpu};
pub use kernels::Launch;
pub use memory::{DeviceMemory, Pinned};
pub use stream::{CudaEvent, CudaStream, StreamId};
pub use trial::Trial;
#[cfg(feature = "daemon")]
pub use {burst::Burst, driver::version as driver_version};

/// An address in a device's memory.
pub type DevicePointer = u64;

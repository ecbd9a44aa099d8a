//! The CUDA driver, loaded at run time: devices, memory, streams, and the kernels' launches.
//!
//! The daemon and the client share this module. Every call into the driver is in it.

mod burst;
mod check;
mod device;
mod driver;
mod kernel;
mod kernels;
mod launch;
mod memory;
mod stream;

pub use burst::Burst;
pub use check::SelfCheck;
pub use device::{Device, Gpu};
pub use driver::{DevicePointer, StreamId, version as driver_version};
pub use launch::{Launch, repeat_kernels};
pub use memory::{DeviceMemory, Pinned};
pub use stream::{CudaEvent, CudaStream};

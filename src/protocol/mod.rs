//! The socket between a client and its daemon, as docs/internals/protocol.md specifies it.

mod access;
mod address;
mod channel;
mod message;
mod process;
mod view;

pub use access::Access;
pub use address::Address;
pub use channel::{Bell, Channel, Event, Wait};
pub use message::{About, Attached, DeviceSlots, Identity, PROTOCOL_VERSION, Reply, Request, Want};
pub use process::Process;
pub use view::own_view;

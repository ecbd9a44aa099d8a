//! Shared memory and the socket protocol, as docs/protocol.md specifies them.
//!
//! A ring has one writer, the daemon, and one reader. The writer fills only free slots, and only
//! the reader frees a slot, so a batch that is held never changes. A side that cannot go on says so
//! in the ring and sleeps on the socket, where the other side's bell or its death wakes it. The
//! memory lasts as long as either side maps it.

mod access;
mod address;
mod capacity;
mod channel;
mod control;
mod memory;
mod message;
mod process;
mod reader;
mod saved;
mod view;
mod writer;

pub use access::Access;
pub use address::Address;
pub use channel::{Channel, Event, Wait};
pub use memory::{Memory, RingSpec};
pub use message::{
    About, Attached, DeviceSlots, Identity, PROTOCOL_VERSION, Reply, Request, Resumable, Want,
};
pub use process::Process;
pub use reader::{HeldSlot, RingReader};
pub use saved::Saved;
pub use view::own_view;
#[cfg(feature = "daemon")]
pub use {
    capacity::{kibibytes, limit_bytes},
    writer::{ClaimedSlot, LONGEST_BURST, RingWriter},
};

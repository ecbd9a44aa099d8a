//! The shared memory in which batches wait, as docs/internals/protocol.md specifies it.
//!
//! A ring has one writer, the daemon, and one reader. The writer fills only free slots, and only
//! the reader frees a slot, so a batch that is held never changes. A side that cannot go on says so
//! in the ring and sleeps on the socket, where the other side's bell or its death wakes it. The
//! memory lasts as long as either side maps it.

mod control;
mod memory;
mod reader;
mod writer;

pub use memory::{Memory, RingSpec};
pub use reader::{HeldSlot, RingReader};
pub use writer::{ClaimedSlot, LONGEST_BURST, RingWriter};

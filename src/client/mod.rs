//! The client: find or start a daemon, take batches, and keep the position.
//!
//! Every call that can block takes a [`Wait`], and returns `None` or [`Next::Pending`] when that
//! ends first, with nothing lost. This is how Python gets to run its signal handlers.

mod ahead;
mod attaching;
mod attachment;
mod batch;
mod bookmark;
mod call;
mod daemon_log;
mod gpu_ring;
mod launch;
mod list_files;
mod loading;
mod next;
mod opening;
mod options;
mod ramp_progress;
mod reader;
mod releases;
mod skipping;
mod slot;
mod stats;
mod terms;

pub use batch::{Batch, BatchLocation};
pub use bookmark::state_after;
pub use call::Counting;
pub use launch::read_job_file;
pub use next::{Next, ToMake};
pub use opening::{Host, Opening};
pub use options::WhenFull;
pub use reader::Reader;
pub use terms::Terms;

pub use crate::batch::{Array, BLOCK_TOKENS, Dtype, Field, Header, Shape};
pub use crate::error::{Error, ErrorKind, Result, contain_panic};
pub use crate::gpu::{StreamId, repeat_kernels};
pub use crate::job::{Place, Settings};
pub use crate::protocol::Wait;

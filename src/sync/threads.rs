//! Threads that nobody joins.

use std::thread;

use crate::error::{Result, error};

pub fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> Result<()> {
    let spawned = thread::Builder::new().name(name.to_owned()).spawn(work);
    spawned.map(drop).map_err(|cause| error!(System, "cannot start a thread: {cause}"))
}

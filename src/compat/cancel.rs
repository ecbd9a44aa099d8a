//! Ending a long call early, when Python has taken a Ctrl-C.

use std::sync::atomic::{AtomicBool, Ordering};

use crate::error::{Result, fail};

/// The flag that another thread sets to end the call.
#[derive(Clone, Copy)]
pub struct Cancel<'a>(pub &'a AtomicBool);

impl Cancel<'_> {
    pub fn check(self) -> Result<()> {
        if self.0.load(Ordering::Relaxed) {
            fail!(System, "the call was interrupted");
        }
        Ok(())
    }
}

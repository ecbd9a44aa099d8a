//! How a wait inside the pipeline reaches back to whoever asked for the work.

use crate::error::{Result, fail};

/// The caller's side of a wait.
pub trait Waiter {
    /// Whether the work is still wanted, for instance whether its reader is alive. Waits ask this
    /// several times a second, and so does long work that never waits.
    fn is_wanted(&self) -> bool;

    /// Hands on whatever the caller has finished and still holds back. The pipeline calls this
    /// before it sleeps, or a reader could be left asleep beside its batches.
    fn before_wait(&self) -> Result<()> {
        Ok(())
    }

    /// The pipeline calls this before it reads tokens from storage on the caller's thread, which
    /// may take as long as a wait.
    fn before_read(&self) -> Result<()> {
        self.before_wait()
    }

    /// Ends work that is no longer wanted. Nobody is left to see the error.
    fn check(&self) -> Result<()> {
        if !self.is_wanted() {
            fail!(System, "the work is no longer wanted");
        }
        Ok(())
    }
}

/// A caller that holds nothing back needs only a function for `is_wanted`.
impl<F: Fn() -> bool> Waiter for F {
    fn is_wanted(&self) -> bool {
        self()
    }
}

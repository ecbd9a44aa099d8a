//! Locks that outlive a panic.

use std::sync::{LockResult, PoisonError};

/// A panic is contained and becomes its reader's error. No lock here guards data that it could
/// leave half changed, so the other readers go on.
pub trait Unpoisoned<T> {
    fn unpoisoned(self) -> T;
}

impl<T> Unpoisoned<T> for LockResult<T> {
    fn unpoisoned(self) -> T {
        self.unwrap_or_else(PoisonError::into_inner)
    }
}

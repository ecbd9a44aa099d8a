//! Results that one thread makes and many use, alive for as long as anyone holds them.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::{Arc, Condvar, Mutex, OnceLock, Weak};
use std::time::Duration;

use crate::error::{Result, contain_panic, error, fail};
use crate::sync::Unpoisoned;

/// How often a waiter asks whether it still has a reason to wait.
const PATIENCE_INTERVAL: Duration = Duration::from_millis(200);

/// Says whether the work is still wanted, for instance whether its reader is alive.
pub type Patience<'a> = &'a dyn Fn() -> bool;

/// Ends work that is no longer wanted. Nobody is left to see the error.
pub fn check(patience: Patience) -> Result<()> {
    if !patience() {
        fail!(System, "the reader has left");
    }
    Ok(())
}

/// A value that is being made.
pub struct Promise<T> {
    value: OnceLock<T>,
    lock: Mutex<()>,
    kept: Condvar,
}

impl<T> Default for Promise<T> {
    fn default() -> Self {
        Self { value: OnceLock::new(), lock: Mutex::new(()), kept: Condvar::new() }
    }
}

impl<T: Send + Sync + 'static> Promise<Result<T>> {
    /// Does `work` on a thread of its own, so that those who wait for it can give up.
    pub fn spawn(name: &str, work: impl FnOnce() -> Result<T> + Send + 'static) -> Arc<Self> {
        let promise = Arc::new(Self::default());
        let kept = promise.clone();
        let thread = std::thread::Builder::new().name(name.into());
        if let Err(cause) = thread.spawn(move || kept.keep(contain_panic(work))) {
            promise.keep(Err(error!(System, "cannot start a thread: {cause}")));
        }
        promise
    }
}

impl<T> Promise<T> {
    pub fn keep(&self, value: T) {
        let _ = self.value.set(value);
        // A waiter holds the lock between its check and its sleep, so it cannot miss this.
        drop(self.lock.lock());
        self.kept.notify_all();
    }

    pub fn get(&self) -> Option<&T> {
        self.value.get()
    }

    pub fn wait(&self, patience: Patience) -> Result<&T> {
        loop {
            if let Some(value) = self.get() {
                return Ok(value);
            }
            check(patience)?;
            self.wait_at_most(PATIENCE_INTERVAL);
        }
    }

    pub(super) fn wait_at_most(&self, time: Duration) -> Option<&T> {
        let lock = self.lock.lock().unpoisoned();
        drop(self.kept.wait_timeout_while(lock, time, |()| self.get().is_none()));
        self.get()
    }
}

/// Finds the promises that someone still holds, by key.
pub struct Registry<K, T>(Mutex<HashMap<K, Weak<Promise<T>>>>);

impl<K, T> Default for Registry<K, T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<K: Hash + Eq, T> Registry<K, T> {
    /// The live promise for `key`, or a new one, which `start` must see kept.
    pub fn get_or_start(&self, key: K, start: impl FnOnce(&Arc<Promise<T>>)) -> Arc<Promise<T>> {
        let mut promises = self.0.lock().unpoisoned();
        if let Some(promise) = promises.get(&key).and_then(Weak::upgrade) {
            return promise;
        }
        // Sweeping only when full, and leaving as much room as was kept, costs O(1) an entry.
        if promises.len() == promises.capacity() {
            promises.retain(|_, promise| promise.strong_count() > 0);
            let live = promises.len();
            promises.reserve(live);
        }
        let promise = Arc::default();
        promises.insert(key, Arc::downgrade(&promise));
        drop(promises);
        start(&promise);
        promise
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn work_is_shared_while_held_and_forgotten_after() {
        let registry = Registry::default();
        let held = registry.get_or_start(0, |promise| promise.keep("first"));
        for key in 1..10_000 {
            registry.get_or_start(key, |promise| promise.keep("passing"));
        }
        assert!(registry.0.lock().unwrap().capacity() < 64);
        assert_eq!(registry.get_or_start(0, |promise| promise.keep("again")).get(), Some(&"first"));
        drop(held);
        assert_eq!(registry.get_or_start(0, |promise| promise.keep("again")).get(), Some(&"again"));
    }

    #[test]
    fn a_wait_ends_with_its_patience() {
        let never_kept = Registry::<_, ()>::default().get_or_start(0, |_| {});
        assert!(never_kept.wait(&|| false).is_err());
    }
}

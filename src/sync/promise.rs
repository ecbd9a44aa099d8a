//! Results that one thread makes and many use, alive for as long as anyone holds them.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Condvar, Mutex, OnceLock, Weak};
use std::time::Duration;

use super::locks::Unpoisoned;
use super::threads::spawn;
use super::waiter::Waiter;
use crate::error::{Result, contain_panic};

/// How often a waiter asks whether it still has a reason to wait.
const CHECK_INTERVAL: Duration = Duration::from_millis(200);

/// A value that is being made.
pub struct Promise<T> {
    value: OnceLock<T>,
    /// Whether anybody has slept on it. To wake nobody would cost a system call too.
    has_slept: Mutex<bool>,
    kept: Condvar,
    is_awaited: AtomicBool,
}

impl<T> Default for Promise<T> {
    fn default() -> Self {
        let (value, has_slept, kept, is_awaited) = Default::default();
        Self { value, has_slept, kept, is_awaited }
    }
}

impl<T: Send + Sync + 'static> Promise<Result<T>> {
    /// Does `work` on a thread of its own, so that those who wait for it can give up.
    pub fn spawn(name: &str, work: impl FnOnce() -> Result<T> + Send + 'static) -> Arc<Self> {
        let promise = Arc::new(Self::default());
        let kept = promise.clone();
        if let Err(error) = spawn(name, move || kept.keep(contain_panic(work))) {
            promise.keep(Err(error));
        }
        promise
    }
}

impl<T> Promise<T> {
    pub fn keep(&self, value: T) {
        let _ = self.value.set(value);
        // A waiter holds the lock between its check and its sleep, so it cannot miss this.
        let has_slept = *self.has_slept.lock().unpoisoned();
        if has_slept {
            self.kept.notify_all();
        }
    }

    pub fn get(&self) -> Option<&T> {
        self.value.get()
    }

    /// Tells its maker that somebody cannot go on without it.
    pub fn note_awaited(&self) {
        self.is_awaited.store(true, Relaxed);
    }

    pub fn is_awaited(&self) -> bool {
        self.is_awaited.load(Relaxed)
    }

    pub fn wait(&self, waiter: &dyn Waiter) -> Result<&T> {
        self.note_awaited();
        loop {
            if let Some(value) = self.wait_at_most(CHECK_INTERVAL, waiter)? {
                return Ok(value);
            }
        }
    }

    /// This is the pipeline's only sleep, so every wait can be given up.
    pub fn wait_at_most(&self, time: Duration, waiter: &dyn Waiter) -> Result<Option<&T>> {
        if self.get().is_none() {
            waiter.before_wait()?;
            waiter.check()?;
            let mut has_slept = self.has_slept.lock().unpoisoned();
            *has_slept = true;
            drop(self.kept.wait_timeout_while(has_slept, time, |_| self.get().is_none()));
        }
        Ok(self.get())
    }
}

/// Finds the promises that someone still holds, by key.
pub type Registry<K, T> = WeakMap<K, Promise<T>>;

/// Finds the values that someone still holds, by key.
pub struct WeakMap<K, V>(Mutex<HashMap<K, Weak<V>>>);

impl<K, V> Default for WeakMap<K, V> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<K: Hash + Eq, V> WeakMap<K, V> {
    pub fn get(&self, key: &K) -> Option<Arc<V>> {
        self.0.lock().unpoisoned().get(key).and_then(Weak::upgrade)
    }

    /// The live value for `key` or a new one, and whether it is new.
    pub fn get_or_insert(&self, key: K, new: impl FnOnce() -> V) -> (Arc<V>, bool) {
        let mut values = self.0.lock().unpoisoned();
        if let Some(value) = values.get(&key).and_then(Weak::upgrade) {
            return (value, false);
        }
        // Sweeping only when full, and leaving as much room as was kept, costs O(1) an entry.
        if values.len() == values.capacity() {
            values.retain(|_, value| value.strong_count() > 0);
            let live = values.len();
            values.reserve(live);
        }
        let value = Arc::new(new());
        values.insert(key, Arc::downgrade(&value));
        (value, true)
    }
}

impl<K: Hash + Eq, T> Registry<K, T> {
    /// The live promise for `key`, or a new one, which `start` must see kept.
    pub fn get_or_start(&self, key: K, start: impl FnOnce(&Arc<Promise<T>>)) -> Arc<Promise<T>> {
        let (promise, is_new) = self.get_or_insert(key, Promise::default);
        if is_new {
            start(&promise);
        }
        promise
    }
}

impl<K: Hash + Eq, T: Send + Sync + 'static> Registry<K, Result<T>> {
    /// The live promise for `key`, or a new one that `work` keeps on a thread of its own. The work is
    /// wanted for as long as anyone holds the promise.
    pub fn get_or_spawn(
        &self,
        key: K,
        name: &str,
        work: impl FnOnce(&dyn Waiter) -> Result<T> + Send + 'static,
    ) -> Arc<Promise<Result<T>>> {
        self.get_or_start(key, |promise| {
            let wanted = Arc::downgrade(promise);
            let run = move || {
                let outcome = contain_panic(|| work(&|| wanted.strong_count() > 0));
                wanted.upgrade().inspect(|promise| promise.keep(outcome));
            };
            if let Err(error) = spawn(name, run) {
                promise.keep(Err(error));
            }
        })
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
    fn a_wait_ends_when_it_is_not_wanted() {
        let never_kept = Registry::<_, ()>::default().get_or_start(0, |_| {});
        assert!(never_kept.wait(&|| false).is_err());
    }

    #[test]
    fn a_waiter_is_told_before_it_sleeps_and_only_then() {
        /// Keeps the promise when it is told of a wait, and counts how often that is.
        struct Keeper<'a>(&'a Promise<()>, std::cell::Cell<u32>);
        impl crate::sync::Waiter for Keeper<'_> {
            fn is_wanted(&self) -> bool {
                true
            }
            fn before_wait(&self) -> Result<()> {
                self.0.keep(());
                self.1.update(|count| count + 1);
                Ok(())
            }
        }
        let promise = Promise::default();
        let keeper = Keeper(&promise, 0.into());
        promise.wait(&keeper).unwrap();
        promise.wait(&keeper).unwrap();
        assert_eq!(keeper.1.get(), 1);
    }
}

//! Threads that read, or tokenize, taking tasks in the order they were asked for.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Condvar, Mutex};

use super::encoder::WorkerBuffers;
use crate::error::{Result, error};
use crate::sync::Unpoisoned;
use crate::tokenize::confined;

type Work = Box<dyn FnOnce(&mut WorkerBuffers) + Send>;

/// A pool's threads end when it is dropped.
pub struct Pool {
    shared: Arc<PoolState>,
    turns: AtomicU64,
    size: usize,
}

/// When a task was asked for. A block that the network delays keeps its turn, or its reader would
/// wait for all the later blocks that have overtaken it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Priority(u64, u64);

impl Priority {
    /// Returns a further turn each time, all of which come before any that was taken after this one.
    pub fn advance(&mut self) -> Self {
        self.1 += 1;
        *self
    }
}

#[derive(Default)]
struct PoolState {
    queue: Mutex<WorkQueue>,
    changed: Condvar,
}

#[derive(Default)]
struct WorkQueue {
    tasks: BTreeMap<Priority, Work>,
    is_closed: bool,
    /// The threads that have no task. To wake none would cost a system call too.
    idle: usize,
}

impl Pool {
    pub fn new(name: &str, size: usize) -> Result<Self> {
        let pool = Self { shared: Arc::default(), turns: 0.into(), size };
        for index in 0..size {
            let shared = pool.shared.clone();
            let work = move || {
                let mut buffers = WorkerBuffers::default();
                while let Some(task) = shared.next_task() {
                    confined(|| task(&mut buffers));
                }
            };
            std::thread::Builder::new().name(format!("{name}-{index}")).spawn(work).map_err(
                |cause| error!(System, "cannot start {size} threads: {cause}; lower workers"),
            )?;
        }
        Ok(pool)
    }

    pub fn size(&self) -> usize {
        self.size
    }

    pub fn take_turn(&self) -> Priority {
        Priority(self.turns.fetch_add(1, Relaxed), 0)
    }

    /// `task` must not panic.
    pub fn run(&self, task: impl FnOnce(&mut WorkerBuffers) + Send + 'static) {
        self.run_in_turn(self.take_turn(), task);
    }

    pub fn run_in_turn(
        &self,
        turn: Priority,
        task: impl FnOnce(&mut WorkerBuffers) + Send + 'static,
    ) {
        let task = Box::new(task);
        let mut queue = self.shared.queue.lock().unpoisoned();
        queue.tasks.insert(turn, task);
        if queue.idle > 0 {
            drop(queue);
            self.shared.changed.notify_one();
        }
    }
}

impl PoolState {
    /// `None` once the pool is dropped and no task is left.
    fn next_task(&self) -> Option<Work> {
        let is_idle = |queue: &mut WorkQueue| queue.tasks.is_empty() && !queue.is_closed;
        let mut queue = self.queue.lock().unpoisoned();
        queue.idle += 1;
        queue = self.changed.wait_while(queue, is_idle).unpoisoned();
        queue.idle -= 1;
        queue.tasks.pop_first().map(|(_, task)| task)
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.shared.queue.lock().unpoisoned().is_closed = true;
        self.shared.changed.notify_all();
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc::channel;

    use super::*;

    #[test]
    fn a_late_task_runs_before_those_that_were_asked_for_after_it() {
        let (pool, (go, held), (done, order)) =
            (Pool::new("test", 1).unwrap(), channel(), channel());
        pool.run(move |_| held.recv().unwrap());
        let (turn, first) = (pool.take_turn(), done.clone());
        pool.run(move |_| done.send("second").unwrap());
        pool.run_in_turn(turn, move |_| first.send("first").unwrap());
        go.send(()).unwrap();
        drop(pool);
        assert_eq!(Vec::from_iter(order), ["first", "second"]);
    }
}

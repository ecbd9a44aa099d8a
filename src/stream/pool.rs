//! Threads that read, or tokenize, taking tasks in the order they were asked for.

use std::sync::mpsc::{Sender, channel};
use std::sync::{Arc, Mutex};

use super::block::Scratch;
use crate::error::{Result, error};
use crate::tokenize::confined;

type Task = Box<dyn FnOnce(&mut Scratch) + Send>;

/// Its threads end when it is dropped.
pub struct Pool {
    tasks: Sender<Task>,
    size: usize,
}

impl Pool {
    pub fn new(name: &str, size: usize) -> Result<Self> {
        let (tasks, queue) = channel::<Task>();
        let queue = Arc::new(Mutex::new(queue));
        for index in 0..size {
            let queue = queue.clone();
            let work = move || {
                let mut scratch = Scratch::default();
                while let Some(task) = queue.lock().ok().and_then(|queue| queue.recv().ok()) {
                    confined(|| task(&mut scratch));
                }
            };
            std::thread::Builder::new().name(format!("{name}-{index}")).spawn(work).map_err(
                |cause| error!(System, "cannot start {size} threads: {cause}; lower workers"),
            )?;
        }
        Ok(Self { tasks, size })
    }

    pub fn size(&self) -> usize {
        self.size
    }

    /// `task` must not panic.
    pub fn run(&self, task: impl FnOnce(&mut Scratch) + Send + 'static) {
        self.tasks.send(Box::new(task)).expect("the workers live as long as the pool");
    }
}

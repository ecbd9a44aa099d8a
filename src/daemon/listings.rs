//! Listings of the job's inputs, shared among the readers that wait for one.

use std::sync::{Arc, Mutex};

use crate::catalog::Inputs;
use crate::error::Result;
use crate::job::Job;
use crate::storage::Storage;
use crate::sync::{Promise, Unpoisoned, Waiter};

type PromisedInputs = Arc<Promise<Result<Arc<Inputs>>>>;

#[derive(Default)]
pub struct Listings {
    /// Every listing uses it, so that all find the same commits and share their connections.
    pub storage: Storage,
    /// The lock that a listing holds while it is under way.
    turn: Mutex<()>,
    /// The listing that waits for its turn.
    next: Mutex<Option<PromisedInputs>>,
}

impl Listings {
    pub fn new(storage: Storage) -> Self {
        Self { storage, ..Self::default() }
    }

    /// The inputs as they are now. A listing that is under way may have missed a new file, so
    /// readers that come meanwhile share the next one.
    pub fn find(self: &Arc<Self>, job: &Arc<Job>, waiter: &dyn Waiter) -> Result<Arc<Inputs>> {
        let mut next = self.next.lock().unpoisoned();
        let waiting = next.take().filter(|listed| listed.get().is_none());
        let listed = next.insert(waiting.unwrap_or_else(|| self.start(job.clone()))).clone();
        drop(next);
        listed.wait(waiter)?.clone()
    }

    fn start(self: &Arc<Self>, job: Arc<Job>) -> PromisedInputs {
        let listings = self.clone();
        Promise::spawn("listing", move || {
            let _turn = listings.turn.lock().unpoisoned();
            listings.next.lock().unpoisoned().take();
            Inputs::find(&job, &listings.storage).map(Arc::new)
        })
    }
}

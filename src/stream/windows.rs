//! A stream: the windows of one plan, shared among all who read them.

use std::sync::Arc;

use super::draw::Queues;
use super::identity;
use super::plan::Plan;
use super::window::Window;
use crate::blocks::{Corpus, thread_time};
use crate::catalog::Inputs;
use crate::error::Result;
use crate::job::Job;
use crate::ledger::Stage;

use crate::state::{Fingerprint, History, SavedSource, WindowStart};
use crate::sync::{Promise, Registry};

pub type PromisedWindow = Arc<Promise<Result<Arc<Window>>>>;

/// One job's rows, for any number of readers at any positions.
pub struct Stream {
    pub corpus: Arc<Corpus>,
    pub fingerprint: Fingerprint,
    /// What a state says of its sources.
    pub saved_sources: Vec<SavedSource>,
    pub(super) plan: Plan,
    windows: Registry<WindowStart, Result<Arc<Window>>>,
}

impl Stream {
    pub fn open(job: Job, inputs: &Inputs, history: History) -> Result<Arc<Self>> {
        let plan = Plan::open(job, inputs, history)?;
        let Corpus { job, sources, tokenizer, has_examples, .. } = &*plan.corpus;
        let data = identity::data_part(job, sources, &plan.phases);
        let fingerprint = Fingerprint::new(job, data, tokenizer.digest().to_owned(), *has_examples);
        let (corpus, saved_sources) = (plan.corpus.clone(), identity::saved_sources(job, sources));
        Ok(Arc::new(Self {
            corpus,
            fingerprint,
            saved_sources,
            plan,
            windows: Registry::default(),
        }))
    }

    /// The window at `start`. It is built in the background, for as long as anyone holds the promise.
    pub fn window(self: &Arc<Self>, start: &WindowStart) -> PromisedWindow {
        self.window_holding(start, Arc::default())
    }

    /// The window that follows `before`, whose read-ahead is kept for it even if `before` is dropped.
    pub(super) fn window_after(self: &Arc<Self>, before: &Window) -> PromisedWindow {
        self.window_holding(&before.next, before.read_ahead.clone())
    }

    fn window_holding(self: &Arc<Self>, start: &WindowStart, read_ahead: Queues) -> PromisedWindow {
        let (stream, at) = (self.clone(), start.clone());
        self.windows.get_or_spawn(start.clone(), "window", move |waiter| {
            let window = Window::build(&stream.plan, at, &read_ahead, waiter);
            stream.corpus.effort.add(Stage::Pack, thread_time());
            window.map(Arc::new)
        })
    }
}

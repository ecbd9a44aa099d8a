//! A stream: the windows of one plan, shared among all who read them.

use std::sync::Arc;

use super::draw::Queues;
use super::plan::Plan;
use super::replan::Replan;
use super::window::Window;
use crate::blocks::{Corpus, thread_time};
use crate::catalog::Inputs;
use crate::error::{Result, contain_panic, error};
use crate::job::Job;
use crate::ledger::Stage;
use crate::order::Phases;
use crate::state::{Fingerprint, WindowStart};
use crate::sync::{Promise, Registry};

/// One job's rows, for any number of readers at any positions.
pub struct Stream {
    pub corpus: Arc<Corpus>,
    pub fingerprint: Fingerprint,
    pub(super) plan: Plan,
    windows: Registry<WindowStart, Result<Arc<Window>>>,
}

impl Stream {
    /// The stream of a run that may have been replanned to this job.
    pub fn open(job: Job, inputs: &Inputs, replan: Option<Replan>) -> Result<Arc<Self>> {
        let phases = Phases::new(job.phase_weights());
        let replan = replan.unwrap_or_else(|| Replan::none(&job));
        let widths = Vec::from_iter(replan.bookmarks.iter().map(|bookmark| bookmark.width));
        let corpus = Corpus::with_widths(job, inputs, &widths)?;
        let Corpus { job, sources, tokenizer, has_examples, .. } = &*corpus;
        let data = super::saved_data::describe(job, sources, &phases);
        let fingerprint = Fingerprint::new(job, data, tokenizer.digest().to_owned(), *has_examples);
        let plan = Plan { corpus: corpus.clone(), phases, replan };
        Ok(Arc::new(Self { corpus, fingerprint, plan, windows: Registry::default() }))
    }

    /// The window at `start`. It is built in the background, for as long as anyone holds the promise.
    pub fn window(self: &Arc<Self>, start: &WindowStart) -> Arc<Promise<Result<Arc<Window>>>> {
        self.window_holding(start, Arc::default())
    }

    /// The window that follows `before`, whose read-ahead is kept for it even if `before` is dropped.
    pub(super) fn window_after(
        self: &Arc<Self>,
        before: &Window,
    ) -> Arc<Promise<Result<Arc<Window>>>> {
        self.window_holding(&before.next, before.read_ahead.clone())
    }

    fn window_holding(
        self: &Arc<Self>,
        start: &WindowStart,
        read_ahead: Queues,
    ) -> Arc<Promise<Result<Arc<Window>>>> {
        self.windows.get_or_start(start.clone(), |promise| {
            let (stream, start, wanted) = (self.clone(), start.clone(), Arc::downgrade(promise));
            let build = move || {
                let still_wanted = || wanted.strong_count() > 0;
                let window = contain_panic(|| {
                    Window::build(&stream.plan, start, &read_ahead, &still_wanted)
                });
                stream.corpus.effort.add(Stage::Pack, thread_time());
                drop(read_ahead);
                if let Some(promise) = wanted.upgrade() {
                    promise.keep(window.map(Arc::new));
                }
            };
            if let Err(cause) = std::thread::Builder::new().name("window".into()).spawn(build) {
                promise.keep(Err(error!(System, "cannot start a thread: {cause}")));
            }
        })
    }
}

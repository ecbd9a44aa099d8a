//! The pipeline: workers tokenize blocks, blocks fill windows, and windows give steps of rows.
//!
//! Blocks and windows are pure functions of their position in the stream. Whoever needs one asks for
//! it by that position, and shares it with everyone else who holds it; nothing else is cached.

mod arrangement;
mod batches;
mod cursor;
mod dealer;
mod draw;
mod replan;
mod saved_data;
mod sections;
mod window;

use std::collections::HashSet;
use std::sync::{Arc, Weak};
use std::time::Instant;

pub use arrangement::{Arrangement, Document, Documents};
pub use batches::{Batches, Delivery};

pub use dealer::count_steps;

use crate::blocks::{Block, effort, first_records, remote, tokenizer};
use crate::catalog::Inputs;
use crate::sync::{Promise, Registry};
pub use replan::{Continuation, Replan};
pub use window::Window;

use crate::blocks::{Budget, Effort, Pool, Request, Source, Turn, Warning};
use crate::catalog::Listing;
use crate::error::{Result, contain_panic, error};
use crate::format::Lookup;
use crate::job::{Eos, Job};
use crate::ledger::Stage;
use crate::order::{BlockId, Phases};
use crate::state::{Fingerprint, WindowStart};
use crate::tokenize::{self, Tokenizer};
use draw::ReadAhead;

/// One job's rows, for any number of readers at any positions.
pub struct Stream {
    pub job: Job,
    pub sources: Vec<Arc<Source>>,
    pub tokenizer: Tokenizer,
    pub fingerprint: Fingerprint,
    pub effort: Effort,
    /// Whether the data has conversations or completions, raw or prepared.
    pub has_examples: bool,
    /// What samples of the records have shown.
    pub record_warnings: Vec<Warning>,
    pub phases: Phases,
    /// The last replan of the run that it goes on from, or what stands in for one.
    pub replan: Replan,
    pub budget: Arc<Budget>,
    pool: Pool,
    /// The threads that wait for remote data, so that no worker does.
    fetchers: Option<Pool>,
    blocks: Registry<(usize, BlockId), Block>,
    windows: Registry<WindowStart, Result<Arc<Window>>>,
}

impl Stream {
    pub fn open(job: Job, inputs: &Inputs) -> Result<Arc<Self>> {
        Self::open_after(job, inputs, None)
    }

    /// The stream of a run that has been replanned to this job.
    pub fn open_after(job: Job, inputs: &Inputs, replan: Option<Replan>) -> Result<Arc<Self>> {
        let count = inputs.listings.len();
        let phases = Phases::new(job.phase_weights());
        let replan = replan.unwrap_or_else(|| Replan::none(&job, &phases));
        let budget = Arc::new(Budget::new(crate::machine::limit_bytes()));
        let open = |(source, listing): (usize, &Arc<Listing>)| {
            let width = replan.bookmarks[source].width;
            Source::open(listing.clone(), &job, width, budget.clone()).map(Arc::new)
        };
        let sources: Vec<_> =
            inputs.listings.iter().enumerate().map(open).collect::<Result<_>>()?;
        for source in sources.iter().filter(|_| inputs.tokenizer.is_none()) {
            if let Some(text) = source.first_text()? {
                return Err(tokenize::missing(&source.describe(text, Lookup::IfNear)));
            }
        }
        let tokenizer =
            contain_panic(|| tokenizer::for_sources(inputs.tokenizer.as_ref(), &job, &sources))?;
        let mut record_warnings = Vec::new();
        for source in &sources {
            source.learn_endings(tokenizer.endings(), job.eos == Eos::None)?;
            record_warnings
                .extend(contain_panic(|| first_records::run(&job, source, count, &tokenizer))?);
        }
        let data = saved_data::describe(&job, &sources, &phases);
        let mut manifests = sources.iter().flat_map(|source| source.listing.prepared.values());
        let has_examples = tokenizer.reads_examples() || manifests.any(|it| it.examples);
        let cores = || std::thread::available_parallelism().map_or(1, usize::from);
        let workers = job.workers.unwrap_or_else(cores);
        let fetchers = remote::fetchers(workers);
        remote::share_out_memory(&sources, &budget);
        Ok(Arc::new(Self {
            fingerprint: Fingerprint::new(&job, data, tokenizer.digest().to_owned(), has_examples),
            has_examples,
            record_warnings,
            pool: Pool::new("worker", workers)?,
            fetchers: job.is_remote().then(|| Pool::new("fetcher", fetchers)).transpose()?,
            sources,
            effort: Effort::default(),
            blocks: Registry::default(),
            windows: Registry::default(),
            job,
            tokenizer,
            phases,
            replan,
            budget,
        }))
    }

    /// Why the job may not train on what its user means, as far as that is known without reading.
    pub fn warnings(&self) -> Vec<Warning> {
        let of_data = self.sources.iter().flat_map(|source| source.warnings(&self.job, None));
        // One of each kind is enough to send the user to the data, however many sources have it.
        let mut kinds = HashSet::new();
        let of_data = of_data.chain(self.record_warnings.iter().cloned());
        let of_data = of_data.filter(|warning| kinds.insert(warning.kind));
        self.tokenizer_warnings().chain(of_data).collect()
    }

    pub fn tokenizer_warnings(&self) -> impl Iterator<Item = Warning> {
        self.tokenizer.warnings().iter().map(|message| Warning::new("tokenizer", message))
    }

    pub fn workers(&self) -> usize {
        self.pool.size()
    }

    /// The window at `start`. It is built in the background, for as long as anyone holds the promise.
    pub fn window(self: &Arc<Self>, start: &WindowStart) -> Arc<Promise<Result<Arc<Window>>>> {
        self.window_holding(start, Arc::default())
    }

    /// The window that follows `before`, whose read-ahead is kept for it even if `before` is dropped.
    fn window_after(self: &Arc<Self>, before: &Window) -> Arc<Promise<Result<Arc<Window>>>> {
        self.window_holding(&before.next, before.read_ahead.clone())
    }

    fn window_holding(
        self: &Arc<Self>,
        start: &WindowStart,
        read_ahead: ReadAhead,
    ) -> Arc<Promise<Result<Arc<Window>>>> {
        self.windows.get_or_start(start.clone(), |promise| {
            let (stream, start, wanted) = (self.clone(), start.clone(), Arc::downgrade(promise));
            let build = move || {
                let still_wanted = || wanted.strong_count() > 0;
                let window =
                    contain_panic(|| Window::build(&stream, start, &read_ahead, &still_wanted));
                stream.effort.add(Stage::Pack, effort::thread_time());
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

    /// A source's block, tokenized by the pool unless everyone has let go of it by then.
    pub fn block(self: &Arc<Self>, source: usize, block: BlockId) -> Arc<Promise<Block>> {
        self.blocks.get_or_start((source, block.clone()), |promise| {
            let (request, wanted) = (self.sources[source].request(block), Arc::downgrade(promise));
            match self.fetchers.as_ref().filter(|_| self.sources[source].is_remote()) {
                Some(fetchers) => self.fetch_block(fetchers, source, request, wanted),
                None => self.queue_block(self.pool.take_turn(), source, request, wanted),
            }
        })
    }

    /// Passes a remote block on to the workers once reading it needs no more waiting.
    fn fetch_block(
        self: &Arc<Self>,
        fetchers: &Pool,
        source: usize,
        mut request: Request,
        wanted: Weak<Promise<Block>>,
    ) {
        let (stream, turn) = (self.clone(), self.pool.take_turn());
        fetchers.run(move |_| {
            let (files, started) = (&stream.sources[source], Instant::now());
            if wanted.strong_count() > 0 {
                files.fetch(&mut request);
            }
            while wanted.strong_count() > 0 && !files.approach(&request) {}
            // Fetchers wait side by side, and only a worker's share of that holds the stream up.
            let side_by_side = stream.fetchers.as_ref().map_or(1, Pool::size) / stream.workers();
            stream.effort.add(Stage::Read, started.elapsed() / side_by_side.max(1) as u32);
            stream.queue_block(turn, source, request, wanted);
        });
    }

    /// A block that is still far off after its turn goes to the back of the queue.
    fn queue_block(
        self: &Arc<Self>,
        turn: Turn,
        source: usize,
        request: Request,
        wanted: Weak<Promise<Block>>,
    ) {
        let stream = self.clone();
        self.pool.run_in_turn(turn, move |scratch| match wanted.upgrade() {
            Some(promise) if stream.sources[source].approach(&request) => {
                promise.keep(Block::read(&stream, source, &request, scratch));
            }
            Some(_) => stream.queue_block(stream.pool.take_turn(), source, request, wanted),
            None => {}
        });
    }
}

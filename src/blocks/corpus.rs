//! A job's opened sources, with the workers that turn a block's name into its documents.
//!
//! A block is a pure function of its name. Whoever asks for one shares it with everyone else who
//! holds it. Only a job with a `cache` keeps anything for longer.

use std::collections::HashSet;
use std::sync::{Arc, Weak};
use std::time::Instant;

use super::block::Block;
use super::budget::Budget;
use super::cached::{AskedBlock, CachedBlocks, Maker};
use super::effort::Effort;
use super::encoder::WorkerBuffers;
use super::pool::{Pool, Priority};
use super::source::{BlockRequest, Source, Warning};
use super::transformed::Transform;
use super::{builder, first_records, remote, tokenizer};
use crate::catalog::Inputs;
use crate::error::{Result, contain_panic};
use crate::format::Lookup;
use crate::job::{Job, LossWeight, Overflow, TokenChoice};
use crate::ledger::Stage;
use crate::order::{BlockId, Shuffle, widths};
use crate::record::Content;
use crate::storage::open_each;
use crate::sync::{Promise, Registry};
use crate::tokenize::{self, Definition, Tokenizer};

const SAMPLE_FOR_IDS: usize = 16;

pub struct Corpus {
    pub job: Job,
    pub sources: Vec<Arc<Source>>,
    pub tokenizer: Arc<Tokenizer>,
    /// What each pass makes of the documents, unless it takes them as they are.
    pub transform: Option<Transform>,
    pub effort: Arc<Effort>,
    /// Whether the data has conversations or completions, raw or prepared.
    pub has_examples: bool,
    /// What samples of the records have shown.
    pub record_warnings: Vec<Warning>,
    pub pool: Arc<Pool>,
    /// The threads that wait for remote data, so that no worker does.
    pub fetchers: Option<Arc<Pool>>,
    pub(super) cached: Option<Arc<CachedBlocks>>,
    pub(super) budget: Arc<Budget>,
    blocks: Registry<(usize, BlockId), Block>,
}

impl Corpus {
    pub fn open(job: Job, inputs: &Inputs) -> Result<Arc<Self>> {
        let widths = widths(&job);
        Self::with_widths(job, inputs, &widths)
    }

    /// A source's width is the number of its shards that are read side by side. It shapes the
    /// source's order, so a replanned run keeps the widths that it had.
    pub fn with_widths(job: Job, inputs: &Inputs, widths: &[u64]) -> Result<Arc<Self>> {
        let cache = inputs.storage().cache();
        let _start = cache.map(|cache| cache.keep_start());
        let count = inputs.listings.len();
        let budget = Arc::new(Budget::beside_indexes(crate::machine::limit_bytes(), inputs, &job)?);
        let is_remote = job.is_remote();
        let sources = open_each(&Vec::from_iter(0..count), is_remote, |&source| {
            let (listing, steering) = (&inputs.listings[source], &inputs.steering[source]);
            Source::open(listing.clone(), steering.clone(), &job, widths[source], budget.clone())
                .map(Arc::new)
        })?;
        remote::share_out_memory(&job, &sources, &budget);
        if inputs.tokenizer.is_none() {
            open_each(&sources, is_remote, |source| match source.first_text()? {
                Some(text) => Err(tokenize::missing(&source.describe(text, Lookup::IfNear))),
                None => Ok(()),
            })?;
        }
        let tokenizer =
            contain_panic(|| tokenizer::for_sources(inputs.tokenizer.as_ref(), &job, &sources))?;
        let mut shown = open_each(&sources, is_remote, |source| {
            source.learn_endings(tokenizer.endings(), job.eos == TokenChoice::None)?;
            contain_panic(|| source.refuse_mistaken_files(&tokenizer))?;
            contain_panic(|| first_records::run(&job, source, count, &tokenizer))
        })?;
        contain_panic(|| first_records::refuse_absent_fields(&sources, &mut shown))?;
        let record_warnings = shown.into_iter().flat_map(|it| it.warnings).collect();
        let mut manifests = sources.iter().flat_map(|source| source.listing.prepared.values());
        let has_examples = tokenizer.reads_examples() || manifests.any(|it| it.examples);
        let cores = || std::thread::available_parallelism().map_or(1, usize::from);
        let workers = job.workers.unwrap_or_else(cores);
        let fetchers = remote::fetchers(workers);
        let fetchers = job.is_remote().then(|| Pool::new("fetcher", fetchers).map(Arc::new));
        let (pool, fetchers) = (Arc::new(Pool::new("worker", workers)?), fetchers.transpose()?);
        let (tokenizer, effort) = (Arc::new(tokenizer), Arc::<Effort>::default());
        let transform = contain_panic(|| Transform::of(&job, &sources, &tokenizer))?;
        // The cache has no lines, nor the blocks of stream version 1.
        let cache = cache.filter(|_| !job.version().is_first() && !job.names_lines);
        let cached = cache.map(|cache| {
            let files = inputs.tokenizer.as_ref().map(Definition::stamp);
            let ids = format!("{files:?} {}", tokenizer.reading_facts());
            let workers = (pool.clone(), fetchers.clone(), effort.clone());
            let data = (cache.clone(), &job, sources.clone());
            CachedBlocks::new(Maker::new(data, (tokenizer.clone(), &ids), workers))
        });
        Ok(Arc::new(Self {
            has_examples,
            record_warnings,
            transform,
            pool,
            fetchers,
            cached: cached.transpose()?,
            sources,
            effort,
            blocks: Registry::default(),
            job,
            tokenizer,
            budget,
        }))
    }

    /// Why the job may not train on what its user means, as far as that is known without reading.
    pub fn warnings(&self) -> Vec<Warning> {
        let of_data = self.sources.iter().flat_map(|source| source.warnings(&self.job, None));
        // One of each kind is enough to send the user to the data, however many sources have it.
        let mut kinds = HashSet::new();
        let of_data = of_data.chain(self.record_warnings.iter().cloned());
        of_data.filter(|warning| kinds.insert(warning.kind)).chain(self.unusable_cache()).collect()
    }

    /// The folder is most often another user's, or on a file system that is not mounted here.
    fn unusable_cache(&self) -> Option<Warning> {
        let (folder, cache) =
            self.job.cache.as_ref().zip(self.sources[0].listing.storage.cache())?;
        let message = format!(
            "the cache in {folder} cannot be used ({}), so this machine does all the work itself: \
             give cache a folder that this user may write to",
            cache.obstacle()?
        );
        Some(Warning::new("unusable-cache", message))
    }

    /// What happens to a document of a block if it is longer than a row.
    pub fn overflow(&self, block: &Block, index: usize) -> Overflow {
        let file = &self.sources[block.source].listing.files[block.locator(index).file as usize];
        self.job.overflow_of(if self.job.is_mixture() { block.source } else { file.entry })
    }

    /// What `loss_weight` gives a document of a block.
    pub fn loss_weight(&self, block: &Block, index: usize) -> f64 {
        let source = &self.sources[block.source];
        let entry = source.listing.files[block.locator(index).file as usize].entry;
        match source.steering.entries.get(entry).and_then(|it| it.loss_weight.as_ref()) {
            Some(&LossWeight::Constant(weight)) => weight,
            _ => block.values(index).weight.unwrap_or(1.0),
        }
    }

    /// Whether the data has token ids, which may have a loss mask. This reads a sample.
    pub fn has_ids(&self) -> Result<bool> {
        let mut has_ids = false;
        for source in &self.sources {
            has_ids |= source.has_stored_documents();
            source.sample(SAMPLE_FOR_IDS, |_, record| {
                has_ids |= record.is_ok_and(|it| matches!(it.content, Content::Ids(_)));
            })?;
        }
        Ok(has_ids)
    }

    pub fn workers(&self) -> usize {
        self.pool.size()
    }

    /// Whether some tokens are read only when a row needs them.
    pub fn reads_tokens_late(&self) -> bool {
        self.cached.is_some() || self.sources.iter().any(|source| source.has_stored_documents())
    }

    /// A source's block, made by the pool unless everyone has let go of it by then. The `shuffle` of the
    /// pass that asks tells the cache which blocks are wanted together.
    pub fn block(
        self: &Arc<Self>,
        source: usize,
        block: BlockId,
        shuffle: Option<Shuffle>,
    ) -> Arc<Promise<Block>> {
        self.blocks.get_or_start((source, block.clone()), |promise| {
            let wanted = Arc::downgrade(promise);
            let Some(cached) = self.cached.as_ref().filter(|cached| cached.serves(source)) else {
                return self.start_block(source, block, wanted);
            };
            let (corpus, own_block, own_wanted) = (self.clone(), block.clone(), wanted.clone());
            let directly = Box::new(move || corpus.start_block(source, own_block, own_wanted));
            cached.ask(AskedBlock { source, block, shuffle, wanted, directly });
        })
    }

    fn start_block(self: &Arc<Self>, source: usize, block: BlockId, wanted: Weak<Promise<Block>>) {
        let request = self.sources[source].request(block);
        match self.fetchers.as_ref().filter(|_| self.sources[source].is_remote()) {
            Some(fetchers) => self.fetch_block(fetchers, source, request, wanted),
            None => self.queue_block(self.pool.take_turn(), source, request, wanted),
        }
    }

    /// Passes a remote block on to the workers once reading it needs no more waiting.
    fn fetch_block(
        self: &Arc<Self>,
        fetchers: &Pool,
        source: usize,
        mut request: BlockRequest,
        wanted: Weak<Promise<Block>>,
    ) {
        let (corpus, turn) = (self.clone(), self.pool.take_turn());
        fetchers.run(move |_| {
            let (files, started) = (&corpus.sources[source], Instant::now());
            if wanted.strong_count() > 0 {
                files.fetch(&mut request);
            }
            while wanted.strong_count() > 0 && !files.approach(&request) {}
            // Fetchers wait side by side, and only a worker's share of that holds the stream up.
            let side_by_side = corpus.fetchers.as_deref().map_or(1, Pool::size) / corpus.workers();
            corpus.effort.add(Stage::Read, started.elapsed() / side_by_side.max(1) as u32);
            corpus.queue_block(turn, source, request, wanted);
        });
    }

    /// A block that is still far off after its turn goes to the back of the queue.
    fn queue_block(
        self: &Arc<Self>,
        turn: Priority,
        source: usize,
        request: BlockRequest,
        wanted: Weak<Promise<Block>>,
    ) {
        let corpus = self.clone();
        self.pool.run_in_turn(turn, move |buffers| match wanted.upgrade() {
            Some(promise) if corpus.sources[source].approach(&request) => {
                promise.keep(corpus.read(source, &request, buffers));
            }
            Some(_) => corpus.queue_block(corpus.pool.take_turn(), source, request, wanted),
            None => {}
        });
    }

    fn read(&self, source: usize, request: &BlockRequest, buffers: &mut WorkerBuffers) -> Block {
        let started = Instant::now();
        let block = builder::build(&self.tokenizer, &self.sources[source], request, buffers);
        self.effort.add(Stage::Tokenize, block.tokenizing);
        self.effort.add(Stage::Read, started.elapsed().saturating_sub(block.tokenizing));
        Block { source, ..block }
    }
}

//! Getting a stretch: from the cache, or by tokenizing it for all machines.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, OnceLock};

use super::kept::{self, ChunkName, KeptChunk, KeptHead};
use super::keys::SourceKeys;
use super::stretch::{PassOrder, StretchName, blocks_of, index_of_block, slices_of};
use super::table::{GroupSize, TablePlan};
use crate::blocks::decoders::SharedDecoder;
use crate::blocks::effort::Effort;
use crate::blocks::encoder::WorkerBuffers;
use crate::blocks::pool::{Pool, Priority};
use crate::blocks::source::{BlockRequest, Source};
use crate::error::{Result, contain_panic, error, fail};
use crate::format::{Layout, Records};
use crate::job::Job;
use crate::order::{BlockId, Strand};
use crate::storage::{Cache, CacheEntry, CacheKey, CacheWait};
use crate::sync::{Promise, Unpoisoned, Waiter};
use crate::tokenize::Tokenizer;

/// A stretch is held in memory while it is made. One that grows beyond this is read without the cache.
const MOST_STRETCH_BYTES: u64 = 128 << 20;
/// The same for a file that is one block of more stored bytes than this.
const MOST_BLOCK_BYTES: u64 = 4 << 20;
/// The passes in whose stretches a block is looked for.
const MOST_ORDERS: usize = 8;

pub struct Maker {
    pub cache: Arc<Cache>,
    pub sources: Vec<Arc<Source>>,
    pub tokenizer: Arc<Tokenizer>,
    pub pool: Arc<Pool>,
    fetchers: Option<Arc<Pool>>,
    effort: Arc<Effort>,
    /// `None` for a source that is read without the cache.
    keys: Vec<Option<SourceKeys>>,
    /// For each source, the orders in which the cache has stretches of its blocks.
    orders: Vec<Mutex<Vec<PassOrder>>>,
}

/// A file, which is opened only to make something. It is `None` if that has failed.
pub type SharedLayout = OnceLock<Option<Arc<Layout>>>;

/// A stretch, with what its making shares with that of others.
pub struct StretchRequest {
    pub source: usize,
    pub name: StretchName,
    /// A number that all stretches of one strand have.
    pub share: u64,
    pub layout: Arc<SharedLayout>,
    /// The strand's decoder, if this machine has made the stretch or one before it.
    pub decoder: Mutex<Option<Arc<SharedDecoder>>>,
}

pub enum Product {
    /// Those of the job's own side of a hold-out, sorted by name.
    Chunks(Vec<KeptChunk>),
    Table(TablePlan),
    /// The cache is of no use for it.
    Nothing,
}

type PromisedChunks = Arc<Promise<Mutex<Option<Result<Vec<KeptChunk>>>>>>;

impl Maker {
    /// `ids` says all that decides the tokenizer's ids.
    pub fn new(
        (cache, job, sources): (Arc<Cache>, &Job, Vec<Arc<Source>>),
        (tokenizer, ids): (Arc<Tokenizer>, &str),
        (pool, fetchers, effort): (Arc<Pool>, Option<Arc<Pool>>, Arc<Effort>),
    ) -> Self {
        let keys = SourceKeys::of_job(job, &sources, ids);
        let mut maker =
            Self { cache, sources, tokenizer, pool, fetchers, effort, keys, orders: Vec::new() };
        let has_blocks = |at: usize| maker.serves(at) && maker.sources[at].blocks_alone() > 0;
        let orders = |at| if has_blocks(at) { maker.stored_orders(at) } else { Vec::new() };
        maker.orders = (0..maker.sources.len()).map(orders).map(Mutex::new).collect();
        maker
    }

    pub fn serves(&self, source: usize) -> bool {
        self.keys[source].is_some()
    }

    /// Whether stretches have a block that can be read alone. Every machine says the same.
    pub fn takes_block(&self, source: usize, number: u64) -> bool {
        self.sources[source].raw_block_bytes(number).is_some_and(|it| it <= MOST_BLOCK_BYTES)
    }

    pub fn has_other_order(&self, source: usize, order: PassOrder) -> bool {
        self.orders[source].lock().unpoisoned().iter().any(|other| *other != order)
    }

    pub fn share_of(&self, source: usize, strand: &Strand) -> u64 {
        self.key(source, Some(strand.file), &format!("share {:?}", strand.runs)).number()
    }

    fn key(&self, source: usize, file: Option<u32>, what: &str) -> CacheKey {
        let (keys, source) =
            (self.keys[source].as_ref().expect("it is served"), &self.sources[source]);
        let files = file.map_or_else(|| keys.of_all_files(source), |at| keys.of_file(source, at));
        self.cache.key(&format!("{files} {what}"))
    }

    /// A file's place in its source is no part of the key.
    fn key_of(&self, source: usize, name: &StretchName) -> CacheKey {
        let what = match name {
            StretchName::Blocks { order, index } => {
                format!("blocks {order:?} {index} {}", self.sources[source].blocks_alone())
            }
            StretchName::Slices { strand: Strand { runs, slices, .. }, index, count, is_table } => {
                format!("slices {runs:?} {slices} {index} {count} {is_table}")
            }
            StretchName::Groups { .. } => "groups".to_owned(),
            StretchName::Earlier(_) => unreachable!("it has no entry of its own"),
        };
        self.key(source, name.file(), &what)
    }

    /// `None` while another machine is waited for.
    pub fn get(
        self: &Arc<Self>,
        wanted: &StretchRequest,
        wait: &mut CacheWait,
        waiter: &dyn Waiter,
    ) -> Option<Result<Product>> {
        let &StretchRequest { source, ref name, share, .. } = wanted;
        let share = match name {
            &StretchName::Earlier(number) => return Some(Ok(self.find_earlier(source, number))),
            StretchName::Groups { strand, order } => {
                let sizes = self.group_sizes(wanted, wait)?;
                return Some(sizes.map(|it| Product::Table(TablePlan::new(&it, strand, *order))));
            }
            StretchName::Blocks { .. } => None,
            StretchName::Slices { .. } => Some(share),
        };
        let (key, is_own) = (self.key_of(source, name), |head: &_| self.is_own_side(wanted, head));
        let share = share.or(Some(key.number()));
        let found = self.cache.read_or_claim(key, share, wait, |it| kept::load(it, is_own))?;
        let chunks = found.or_else(|claim| {
            let chunks = self.make(wanted, Some(waiter))?;
            kept::store(&chunks, claim);
            if let StretchName::Blocks { order, .. } = name {
                self.store_order(source, *order);
            }
            // To hold the ids too would take megabytes for each lane.
            let left_on_disk = self.cache.find(key).and_then(|it| kept::load(it, is_own));
            Ok(left_on_disk.unwrap_or_else(|| self.own_side(wanted, chunks)))
        });
        if let StretchName::Blocks { order, .. } = name {
            note_order(&mut self.orders[source].lock().unpoisoned(), *order);
        }
        Some(chunks.map(Product::Chunks))
    }

    /// Makes a stretch again whose entry has failed since it was found. The caller may be a worker, so
    /// it does all the work itself.
    pub fn make_again(
        self: &Arc<Self>,
        wanted: &StretchRequest,
        failed: CacheKey,
    ) -> Result<Vec<KeptChunk>> {
        self.cache.discard(failed);
        let chunks = self.make(wanted, None)?;
        if !matches!(wanted.name, StretchName::Earlier(_)) {
            kept::store(&chunks, self.cache.claim(failed));
        }
        Ok(self.own_side(wanted, chunks))
    }

    fn is_own_side(
        &self,
        StretchRequest { source, name, .. }: &StretchRequest,
        head: &KeptHead,
    ) -> bool {
        let source = &self.sources[*source];
        let file = name.file().unwrap_or_else(|| source.file_of(head.name.0) as u32);
        head.is_validation == source.reads_validation(file)
    }

    fn own_side(&self, wanted: &StretchRequest, mut chunks: Vec<KeptChunk>) -> Vec<KeptChunk> {
        chunks.retain(|chunk| self.is_own_side(wanted, &chunk.head));
        chunks
    }

    fn find_earlier(&self, source: usize, number: u64) -> Product {
        let files = &self.sources[source];
        let side = files.reads_validation(files.file_of(number) as u32);
        let orders = self.orders[source].lock().unpoisoned().clone();
        let found = orders.into_iter().find_map(|order| {
            let index = index_of_block(number, files.blocks_alone(), order);
            let key = self.key_of(source, &StretchName::Blocks { order, index });
            let is_wanted = |head: &KeptHead| (head.name.0, head.is_validation) == (number, side);
            self.cache.read(key, |entry| kept::load(entry, is_wanted))
        });
        found.map_or(Product::Nothing, Product::Chunks)
    }

    fn stored_orders(&self, source: usize) -> Vec<PassOrder> {
        let bytes = self.cache.find(self.key(source, None, "orders")).and_then(|it| it.read_all());
        bytes.and_then(|bytes| postcard::from_bytes(&bytes).ok()).unwrap_or_default()
    }

    /// To look also keeps the list from being the first entry to go.
    fn store_order(&self, source: usize, order: PassOrder) {
        let mut orders = self.stored_orders(source);
        if note_order(&mut orders, order) {
            let bytes = postcard::to_stdvec(&orders).expect("orders are plain values");
            self.cache.claim(self.key(source, None, "orders")).publish(&[&bytes]);
        }
    }

    fn group_sizes(
        &self,
        wanted: &StretchRequest,
        wait: &mut CacheWait,
    ) -> Option<Result<Vec<GroupSize>>> {
        let key = self.key_of(wanted.source, &wanted.name);
        let read = |entry: CacheEntry| postcard::from_bytes(&entry.read_all()?).ok();
        Some(self.cache.read_or_claim(key, Some(wanted.share), wait, read)?.or_else(|claim| {
            let layout = self.layout(wanted, true)?;
            let table = layout.records().expect("it is a table");
            let sizes: Vec<GroupSize> =
                table.groups().into_iter().flatten().zip(table.runs()).collect();
            claim.publish(&[&postcard::to_stdvec(&sizes).expect("sizes are plain values")]);
            Ok(sizes)
        }))
    }

    /// Fails unless the file is what its name has suggested.
    fn layout(&self, wanted: &StretchRequest, is_table: bool) -> Result<Arc<Layout>> {
        let (source, file) =
            (&self.sources[wanted.source], wanted.name.file().expect("it has one"));
        let fits = |it: &Arc<Layout>| it.records().and_then(Records::groups).is_some() == is_table;
        let layout = wanted.layout.get_or_init(|| source.layout(file).filter(fits)).clone();
        let path = source.listing.files[file as usize].path.display();
        layout.ok_or_else(|| error!(Data, "{path} cannot be read as it was when it was cached"))
    }

    /// Without a `waiter`, nothing is left to the workers.
    fn make(
        self: &Arc<Self>,
        wanted: &StretchRequest,
        waiter: Option<&dyn Waiter>,
    ) -> Result<Vec<KeptChunk>> {
        let source = &self.sources[wanted.source];
        let (turn, (asked, done)) = (self.pool.take_turn(), Default::default());
        let mut made = Making { maker: self, source, waiter, turn, asked, done };
        match wanted.name {
            StretchName::Earlier(number) => made.add_alone(number)?,
            StretchName::Blocks { order, index } => {
                let mut numbers = Vec::from_iter(blocks_of(index, source.blocks_alone(), order));
                numbers.retain(|&number| self.takes_block(wanted.source, number));
                numbers.sort_unstable();
                numbers.into_iter().try_for_each(|number| made.add_alone(number))?;
            }
            StretchName::Slices { ref strand, index, count, is_table } => {
                let layout = self.layout(wanted, is_table)?;
                for slice in slices_of(strand, index, count) {
                    for part in 0.. {
                        let block =
                            BlockId::Slice { strand: strand.clone(), order: None, slice, part };
                        let request = source.request(block).in_layout(layout.clone());
                        *wanted.decoder.lock().unpoisoned() = request.decoder();
                        while !source.approach(&request) {
                            waiter.map_or(Ok(()), Waiter::check)?;
                        }
                        let continues = request.continues();
                        made.add(strand.file, (slice, part), request)?;
                        made.collect(2 * self.pool.size() + 4)?;
                        if !continues {
                            break;
                        }
                    }
                }
            }
            StretchName::Groups { .. } => unreachable!("it has no chunks"),
        }
        made.collect(0).map(|()| made.done)
    }
}

/// The chunks of a stretch, as the workers finish them.
struct Making<'a> {
    maker: &'a Arc<Maker>,
    source: &'a Arc<Source>,
    waiter: Option<&'a dyn Waiter>,
    /// Its chunks come before those of later stretches, so few stretches are half made at a time.
    turn: Priority,
    asked: VecDeque<PromisedChunks>,
    done: Vec<KeptChunk>,
}

impl Making<'_> {
    fn add_alone(&mut self, number: u64) -> Result<()> {
        let request = self.source.request(BlockId::Alone(number));
        self.add(self.source.file_of(number) as u32, (number, 0), request)
    }

    fn add(&mut self, file: u32, name: ChunkName, mut request: BlockRequest) -> Result<()> {
        let (maker, source) = (self.maker.clone(), self.source.clone());
        let tokenize = move |request: &BlockRequest, buffers: &mut WorkerBuffers| {
            let tools = (&*maker.tokenizer, &*maker.effort);
            KeptChunk::make(tools, &source, (file, name, request), buffers)
        };
        if self.waiter.is_none() {
            self.done.extend(tokenize(&request, &mut WorkerBuffers::default())?);
            return Ok(());
        }
        let promise = PromisedChunks::default();
        let (kept, pool, turn) =
            (Arc::downgrade(&promise), self.maker.pool.clone(), self.turn.advance());
        self.asked.push_back(promise);
        let is_far = self.source.is_remote() && request.decoder().is_none();
        let queue = move |request: BlockRequest| {
            pool.run_in_turn(turn, move |buffers| {
                if let Some(promise) = kept.upgrade() {
                    promise.keep(Some(contain_panic(|| tokenize(&request, buffers))).into());
                }
            });
        };
        match self.maker.fetchers.as_ref().filter(|_| is_far) {
            Some(fetchers) => {
                let source = self.source.clone();
                fetchers.run(move |_| {
                    source.fetch(&mut request);
                    queue(request);
                });
            }
            None => queue(request),
        }
        Ok(())
    }

    /// Waits until no more than `most` chunks are with the workers. It sleeps until several are done, as
    /// to be woken for each would cost more than to take it.
    fn collect(&mut self, most: usize) -> Result<()> {
        let Some(waiter) = self.waiter.filter(|_| self.asked.len() > most) else { return Ok(()) };
        let count = self.asked.len() - most / 2;
        self.asked[count - 1].wait(waiter)?;
        for promise in self.asked.drain(..count) {
            let chunks = promise.wait(waiter)?.lock().unpoisoned().take();
            self.done.extend(chunks.expect("it is taken once")?);
            if self.done.iter().map(KeptChunk::bytes).sum::<u64>() > MOST_STRETCH_BYTES {
                fail!(System, "a stretch of {} is too large for the cache", self.source.name());
            }
        }
        Ok(())
    }
}

/// Returns whether the order is new.
fn note_order(orders: &mut Vec<PassOrder>, order: PassOrder) -> bool {
    let is_new = !orders.contains(&order);
    if is_new {
        orders.truncate(MOST_ORDERS - 1);
        orders.insert(0, order);
    }
    is_new
}

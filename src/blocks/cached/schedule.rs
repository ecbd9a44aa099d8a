//! From a block to the stretches that it needs, and back once they have come.
//!
//! Blocks are asked for far ahead, so that every machine has stretches to make. No thread waits for one:
//! a block lies with its stretch, and a stretch that another machine makes lies in a list that is polled.

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::{Duration, Instant};

use super::kept::{ChunkName, KeptChunk};
use super::maker::{Maker, Product, SharedLayout, StretchRequest};
use super::replay::{KeptRecords, replay};
use super::stretch::{PassOrder, StretchName, index_of_block};
use crate::blocks::block::{Block, KeptReader};
use crate::blocks::pool::{Pool, Priority};
use crate::error::{Error, Result, contain_panic, error};
use crate::frozen::MOST_SLICE_BYTES;
use crate::order::{BlockId, Shuffle};
use crate::storage::CacheWait;
use crate::sync::{Promise, Unpoisoned, WeakMap, spawn};

/// Few stretches have more blocks. Twice as many are asked for ahead for each machine.
const BLOCKS_A_STRETCH: usize = 64;
const LEAST_STRETCHES_AHEAD: usize = 4;
/// The stretches that are made side by side from remote files, since each waits for the network.
const REMOTE_MAKERS: usize = 32;
/// A stretch is looked for again after as long as it has been waited for, within these.
const PAUSES: Range<Duration> = Duration::from_millis(100)..Duration::from_secs(1);
/// The pause grows by that much again for each so many stretches that are waited for.
const LOOKS_A_PAUSE: usize = 256;
/// One that holds up a reader is looked for this often.
const TICK: Duration = Duration::from_millis(20);

pub struct CachedBlocks {
    maker: Arc<Maker>,
    makers: Pool,
    stretches: WeakMap<(usize, StretchName), SharedStretch>,
    layouts: WeakMap<(usize, Option<u32>), SharedLayout>,
    /// The stretches that other machines are to make, each with the time to look again.
    awaited: Mutex<Awaited>,
    lanes: usize,
    /// The most chunks that a stretch has had, which is about its number of blocks.
    most_chunks: AtomicUsize,
}

#[derive(Default)]
struct Awaited {
    stretches: Vec<(Instant, Errand)>,
    is_polled: bool,
}

/// A block that has been asked for.
pub struct AskedBlock {
    pub source: usize,
    pub block: BlockId,
    /// The order of the pass that has first asked for it.
    pub shuffle: PassOrder,
    pub wanted: Weak<Promise<Block>>,
    /// Reads it without the cache.
    pub directly: Box<dyn FnOnce() + Send>,
}

struct PendingBlock {
    asked: AskedBlock,
    /// The stretches that it has needed so far.
    held: Vec<Arc<SharedStretch>>,
}

struct SharedStretch {
    request: StretchRequest,
    maker: Arc<Maker>,
    product: OnceLock<Product>,
    /// The blocks that wait for it. There are some exactly while an [`Errand`] is out for it.
    waiting: Mutex<Vec<PendingBlock>>,
    /// The stretch before it in its strand, until it has come itself.
    previous: Mutex<Option<Arc<SharedStretch>>>,
    made_again: OnceLock<Result<Vec<KeptChunk>>>,
}

struct Errand {
    stretch: Arc<SharedStretch>,
    turn: Priority,
    since: Instant,
    wait: CacheWait,
}

/// Where a block's records are: in one chunk of a stretch, or in rows of several.
enum BlockPlace {
    Chunk(Arc<SharedStretch>, ChunkName),
    Rows(Vec<(Range<u64>, Arc<SharedStretch>)>),
    Nowhere,
}

impl CachedBlocks {
    pub fn new(maker: Maker) -> Result<Arc<Self>> {
        let is_remote = maker.sources.iter().any(|source| source.is_remote());
        let makers = maker.pool.size() + if is_remote { REMOTE_MAKERS } else { 2 };
        Ok(Arc::new(Self {
            lanes: maker.sources.iter().map(|source| source.lanes()).sum(),
            makers: Pool::new("maker", makers)?,
            maker: maker.into(),
            stretches: WeakMap::default(),
            layouts: WeakMap::default(),
            awaited: Mutex::default(),
            most_chunks: 0.into(),
        }))
    }

    pub fn serves(&self, source: usize) -> bool {
        self.maker.serves(source)
    }

    /// The blocks that a source has in flight if it is the job's only one. Each lane's next stretch is
    /// made while its last is read. More would cost every machine time, as each window asks for them anew.
    pub fn blocks_ahead(&self) -> usize {
        let for_lanes = self.lanes * self.most_chunks.load(Relaxed).min(BLOCKS_A_STRETCH);
        let stretches = LEAST_STRETCHES_AHEAD.max(2 * self.maker.cache.machines());
        for_lanes.max(BLOCKS_A_STRETCH * stretches)
    }

    pub fn ask(self: &Arc<Self>, asked: AskedBlock) {
        self.advance(PendingBlock { asked, held: Vec::new() });
    }

    /// Leaves a block with the first stretch that it lacks, or else builds it. That costs less than to wake a
    /// worker for it.
    fn advance(self: &Arc<Self>, mut block: PendingBlock) {
        while block.asked.wanted.strong_count() > 0 {
            let lacking = match self.place_of(&mut block) {
                Ok(BlockPlace::Nowhere) => return (block.asked.directly)(),
                Ok(place) => return self.build(block, place),
                Err(lacking) => lacking,
            };
            let mut waiting = lacking.waiting.lock().unpoisoned();
            if lacking.product.get().is_none() {
                waiting.push(block);
                if waiting.len() == 1 {
                    let (stretch, turn) = (lacking.clone(), self.makers.take_turn());
                    self.send(Errand {
                        stretch,
                        turn,
                        since: Instant::now(),
                        wait: Default::default(),
                    });
                }
                return;
            }
        }
    }

    /// The error is a stretch that has to come first.
    fn place_of(&self, block: &mut PendingBlock) -> Result<BlockPlace, Arc<SharedStretch>> {
        let PendingBlock { asked: AskedBlock { source, block, shuffle, .. }, held, .. } = block;
        let (source, files) = (*source, &self.maker.sources[*source]);
        let mut get = |name: StretchName| {
            let stretch = self.stretch(source, name, block);
            if !held.iter().any(|other| Arc::ptr_eq(other, &stretch)) {
                held.push(stretch.clone());
            }
            stretch.first_lacking().map_or(Ok(stretch), Err)
        };
        let chunk = |stretch: Arc<SharedStretch>, name| match stretch.chunks() {
            Some(_) => BlockPlace::Chunk(stretch, name),
            None => BlockPlace::Nowhere,
        };
        Ok(match *block {
            BlockId::Alone(number) if self.maker.takes_block(source, number) => {
                let order = shuffle.map(|it| Shuffle { has_short_epochs: false, ..it });
                if self.maker.has_other_order(source, order)
                    && let earlier = get(StretchName::Earlier(number))?
                    && earlier.chunks().is_some()
                {
                    return Ok(BlockPlace::Chunk(earlier, (number, 0)));
                }
                let index = index_of_block(number, files.blocks_alone(), order);
                chunk(get(StretchName::Blocks { order, index })?, (number, 0))
            }
            // A file that has not divided as its name suggested is one slice, of any size.
            BlockId::Slice { ref strand, .. }
                if strand.bytes > strand.slices * MOST_SLICE_BYTES =>
            {
                BlockPlace::Nowhere
            }
            BlockId::Slice { ref strand, order, slice, .. } if files.is_table(strand.file) => {
                let groups = get(StretchName::Groups { strand: strand.clone(), order })?;
                let Some(Product::Table(plan)) = groups.product.get() else {
                    return Ok(BlockPlace::Nowhere);
                };
                let runs = plan.rows_of(slice).into_iter();
                let runs = runs.map(|(rows, name)| Ok((rows, get(name.clone())?)));
                let runs = runs.collect::<Result<Vec<_>, Arc<SharedStretch>>>()?;
                let is_whole = runs.iter().all(|(_, stretch)| stretch.chunks().is_some());
                if is_whole { BlockPlace::Rows(runs) } else { BlockPlace::Nowhere }
            }
            BlockId::Slice { ref strand, slice, part, .. } => {
                chunk(get(StretchName::of_archive(strand, slice))?, (slice, part))
            }
            _ => BlockPlace::Nowhere,
        })
    }

    fn stretch(&self, source: usize, name: StretchName, asking: &BlockId) -> Arc<SharedStretch> {
        if let Some(stretch) = self.stretches.get(&(source, name.clone())) {
            return stretch;
        }
        let previous = name.previous().and_then(|name| self.stretches.get(&(source, name)));
        let (layout, _) = self.layouts.get_or_insert((source, name.file()), OnceLock::new);
        let share = match asking {
            BlockId::Slice { strand, .. } => self.maker.share_of(source, strand),
            _ => 0,
        };
        let new = || SharedStretch {
            request: StretchRequest {
                source,
                name: name.clone(),
                share,
                layout,
                decoder: None.into(),
            },
            maker: self.maker.clone(),
            product: OnceLock::new(),
            waiting: Mutex::default(),
            previous: previous.into(),
            made_again: OnceLock::new(),
        };
        self.stretches.get_or_insert((source, name.clone()), new).0
    }

    fn build(&self, PendingBlock { asked, held }: PendingBlock, place: BlockPlace) {
        let block = contain_panic(|| place.to_block(&self.maker, asked.source, &asked.block));
        let Some(block) = block.ok().filter(|block| block.failure.is_none()) else {
            return (asked.directly)();
        };
        let block = Block { source: asked.source, _reading: Some(Arc::new(held)), ..block };
        asked.wanted.upgrade().inspect(|promise| promise.keep(block));
    }

    fn send(self: &Arc<Self>, errand: Errand) {
        let own = self.clone();
        self.makers.run_in_turn(errand.turn, move |_| own.run(errand));
    }

    fn run(self: &Arc<Self>, mut errand: Errand) {
        let stretch = errand.stretch.clone();
        let mut waiting = stretch.waiting.lock().unpoisoned();
        waiting.retain(|block| block.asked.wanted.strong_count() > 0);
        if waiting.is_empty() {
            return;
        }
        drop(waiting);
        if let Some(previous) = stretch.previous.lock().unpoisoned().take() {
            let decoder = previous.request.decoder.lock().unpoisoned().take();
            *stretch.request.decoder.lock().unpoisoned() = decoder;
        }
        errand.wait.is_needed = stretch.is_needed(usize::MAX);
        let is_wanted = || stretch.is_wanted();
        let get = || self.maker.get(&stretch.request, &mut errand.wait, &is_wanted).transpose();
        let product = match contain_panic(get) {
            Ok(None) => return self.await_peer(errand),
            Ok(Some(product)) => product,
            Err(_) if !is_wanted() => return self.send(errand),
            // To read its blocks without the cache tells what is wrong, at the step that needs them.
            Err(_) => Product::Nothing,
        };
        let mut waiting = stretch.waiting.lock().unpoisoned();
        let _ = stretch.product.set(product);
        let blocks = std::mem::take(&mut *waiting);
        drop(waiting);
        self.most_chunks.fetch_max(stretch.chunks().map_or(0, <[_]>::len), Relaxed);
        blocks.into_iter().for_each(|block| self.advance(block));
    }

    fn await_peer(self: &Arc<Self>, errand: Errand) {
        let pause = errand.since.elapsed().clamp(PAUSES.start, PAUSES.end);
        let (mut awaited, own) = (self.awaited.lock().unpoisoned(), self.clone());
        if !awaited.is_polled && spawn("cache-poll", move || own.poll()).is_err() {
            return self.send(errand);
        }
        awaited.is_polled = true;
        let pause = pause * (1 + awaited.stretches.len() / LOOKS_A_PAUSE) as u32;
        awaited.stretches.push((Instant::now() + pause, errand));
    }

    fn poll(self: &Arc<Self>) {
        loop {
            std::thread::sleep(TICK);
            let (mut awaited, now) = (self.awaited.lock().unpoisoned(), Instant::now());
            let is_due = |(time, errand): &mut (Instant, Errand)| {
                *time <= now || errand.stretch.is_needed(1)
            };
            awaited.stretches.extract_if(.., is_due).for_each(|(_, errand)| self.send(errand));
            if awaited.stretches.is_empty() {
                awaited.is_polled = false;
                return;
            }
        }
    }
}

impl SharedStretch {
    /// The earliest that has not come, of itself and those that its decoder passes first.
    fn first_lacking(self: &Arc<Self>) -> Option<Arc<Self>> {
        let lacks = |stretch: &Arc<Self>| stretch.product.get().is_none();
        let previous = |it: &Arc<Self>| it.previous.lock().unpoisoned().clone().filter(lacks);
        std::iter::successors(Some(self.clone()).filter(lacks), previous).last()
    }

    fn is_wanted(&self) -> bool {
        self.waiting.lock().unpoisoned().iter().any(|block| block.asked.wanted.strong_count() > 0)
    }

    /// Whether one of the first `count` blocks that wait for it holds up a reader. That is nearly always
    /// the very first.
    fn is_needed(&self, count: usize) -> bool {
        let waiting = self.waiting.lock().unpoisoned();
        let mut blocks = waiting.iter().filter_map(|it| it.asked.wanted.upgrade()).take(count);
        blocks.any(|block| block.is_awaited())
    }

    fn chunks(&self) -> Option<&[KeptChunk]> {
        if let Product::Chunks(chunks) = self.product.get()? { Some(chunks) } else { None }
    }
}

impl KeptReader for SharedStretch {
    fn append_ids(&self, index: usize, tokens: Range<u64>, out: &mut Vec<u32>) -> Result<()> {
        let chunk = &self.chunks().expect("a block was made of them")[index];
        if self.made_again.get().is_none() && chunk.append_ids(tokens.clone(), out).is_some() {
            return Ok(());
        }
        let failed = || self.chunks().into_iter().flatten().find_map(KeptChunk::entry);
        let make = || self.maker.make_again(&self.request, failed().expect("it has failed").key());
        let chunks = self.made_again.get_or_init(make).as_ref().map_err(Clone::clone)?;
        let again = chunks.get(index).filter(|it| it.head.name == chunk.head.name);
        again.and_then(|it| it.append_ids(tokens, out)).ok_or_else(other_records)
    }
}

impl BlockPlace {
    fn to_block(&self, maker: &Maker, source: usize, block: &BlockId) -> Result<Block> {
        let files = &*maker.sources[source];
        let (file, part, stored_bytes) = match *block {
            BlockId::Slice { ref strand, slice, part, .. } => {
                (strand.file, part, strand.bytes_of(slice, part))
            }
            BlockId::Alone(number) => (files.file_of(number) as u32, 0, 0),
            _ => unreachable!("no stretch has it"),
        };
        let tools = (&*maker.tokenizer, files, file);
        match self {
            Self::Chunk(stretch, name) => {
                let chunks = stretch.chunks().expect("it has come");
                let (among, head) = match chunks.binary_search_by_key(name, |it| it.head.name) {
                    Ok(at) => (at..at + 1, Some(&chunks[at].head)),
                    Err(_) if part == 0 => return Err(other_records()),
                    // It is a part that its slice lacks.
                    Err(_) => (0..0, None),
                };
                let (offsets, reader) = (0..u64::MAX, stretch.clone());
                let records = KeptRecords { offsets, chunks, among, reader };
                let head = head.map(|it| (it.continues, it.source_bytes));
                let (continues, source_bytes) = head.unwrap_or_default();
                Ok(Block { continues, source_bytes, ..replay(tools, &[records], None)? })
            }
            Self::Rows(runs) => {
                let all = Vec::from_iter(runs.iter().map(|(rows, stretch)| {
                    let (chunks, reader) =
                        (stretch.chunks().expect("it has come"), stretch.clone());
                    KeptRecords { offsets: rows.clone(), chunks, among: 0..chunks.len(), reader }
                }));
                Ok(Block { source_bytes: stored_bytes, ..replay(tools, &all, Some(part))? })
            }
            Self::Nowhere => unreachable!("it is read without the cache"),
        }
    }
}

fn other_records() -> Error {
    error!(System, "the cache has other records than their file: clear it, and report this")
}

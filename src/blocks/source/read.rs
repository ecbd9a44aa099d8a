//! Reading one block of a source.

use std::ops::{ControlFlow, Range};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::division::Division;
use super::{Locator, Source};
use crate::blocks::decoders::DecoderKey;
use crate::blocks::decoders::{ChunkId, ChunkRequest, SharedDecoder};
use crate::error::{Result, contain_panic};
use crate::format::{
    Chunk, ChunkPlaces, Decoder, Entry, Extent, Layout, Lookup, Records, Slicing, StoredTokens,
    names,
};
use crate::frozen::{BLOCK_BYTES, DOCUMENTS_A_BLOCK, USUAL_COMPRESSION};
use crate::order::v1::Run;
use crate::order::{BlockId, Permutation, Strand};
use crate::record::RecordError;
use crate::record::parser::Parser;
use crate::record::rules::Rules;
use crate::record::{DocumentId, Record};
use crate::storage::{Object, Prefetched};

/// The documents whose index entries are prefetched together. They are few enough for those pages
/// to stay in the processor's TLB.
const PREFETCHED_DOCUMENTS: usize = 64;

/// The buffers that a worker keeps from block to block.
#[derive(Default)]
pub struct ReadBuffers {
    chunk: Chunk,
    parser: Parser,
}

/// A block that is about to be read. Blocks of one run or strand must be requested in their order.
pub struct BlockRequest {
    block: BlockId,
    /// The claim on a decoder, for a block that cannot be read alone and may lie before its run's
    /// end.
    asked: Option<ChunkRequest>,
    /// A remote block that can be read alone, once it has been fetched.
    fetched: Option<Result<Chunk>>,
    /// For a remote block of stored documents: their loss masks.
    masks: Prefetched,
    /// Its file, if that is open already.
    layout: Option<Arc<Layout>>,
}

/// Which side of a hold-out is read.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Side {
    Own,
    Other,
}

impl BlockRequest {
    pub fn in_layout(self, layout: Arc<Layout>) -> Self {
        Self { layout: Some(layout), ..self }
    }

    /// Whether a further part follows a slice that has been approached.
    pub fn continues(&self) -> bool {
        self.decoded().is_some_and(|chunk| chunk.continues)
    }

    /// What a table's row has added to the size of a slice that has been approached.
    pub fn row_bytes(&self, row: u64) -> u32 {
        let sizes = self.decoded().map_or(&[][..], |chunk| &chunk.row_bytes);
        sizes.binary_search_by_key(&row, |size| size.0).map_or(0, |at| sizes[at].1)
    }

    fn decoded(&self) -> Option<&Chunk> {
        self.asked.as_ref()?.chunk().ok()
    }

    /// How to find the line of one of the block's records, once the block has been read.
    pub fn lookup(&self, locator: Locator) -> Lookup {
        self.decoded().map_or(Lookup::IfNear, |chunk| chunk.lookup(locator.offset))
    }

    /// The block's decoder. Holding it keeps it alive for the next block.
    pub fn decoder(&self) -> Option<Arc<SharedDecoder>> {
        self.asked.as_ref().map(|asked| asked.shared.clone())
    }
}

/// What is known of a block once it has been read.
#[derive(Default)]
pub struct BlockRead {
    /// About how many of the source's stored bytes the block stands for.
    pub stored_bytes: u64,
    /// Whether a further part follows this one.
    pub continues: bool,
    /// It is empty unless the job names lines.
    pub places: ChunkPlaces,
}

/// What a block holds.
pub enum Item<'a> {
    Record(Record<'a>),
    /// A document whose tokens stay in their file until they are needed.
    Stored {
        first_token: u64,
        len: u32,
        untrained: &'a [Range<u32>],
        /// It is there if the source names its documents.
        id: Option<DocumentId>,
        /// The index of the raw file that it was prepared from, if it has an id that tells.
        raw_file: Option<u32>,
    },
}

impl Source {
    pub fn request(&self, block: BlockId) -> BlockRequest {
        let asked = match block {
            BlockId::InRun { run, index } if index < self.run(run).known_end() => {
                Some(self.decoders.request(DecoderKey::Run(run), ChunkId { slice: index, part: 0 }))
            }
            BlockId::Slice { ref strand, order, slice, part } => Some(
                self.decoders
                    .request(DecoderKey::Strand(strand.clone(), order), ChunkId { slice, part }),
            ),
            _ => None,
        };
        BlockRequest { block, asked, fetched: None, masks: Prefetched::default(), layout: None }
    }

    /// Reads a block that can be read alone, on a thread that has the time to wait for it.
    pub fn fetch(&self, request: &mut BlockRequest) {
        let (number, order) = match &request.block {
            BlockId::Alone(number) => (*number, None),
            BlockId::Shuffled(number, order) => (*number, Some(order)),
            _ => return,
        };
        let (file, mut chunk) = (self.file_of(number), Chunk::default());
        let index = number - self.first_blocks[file];
        if self.layouts.stored_tokens(file).is_none() {
            let read = contain_panic(|| self.read_alone(file, index, &mut chunk));
            request.fetched = Some(read.map(|()| chunk));
        } else {
            let mask = |at: Locator| self.pair(at.file as usize).prefetch_untrained(at.offset);
            request.masks = self.stored_in_block(file, index, order).map(mask).collect();
            // It is the read that reports a failure.
            let _ = request.masks.wait(&|| true);
        }
    }

    /// Whether the block can be read now. If its decoder is far behind, this decodes a few
    /// chunks.
    pub fn approach(&self, request: &BlockRequest) -> bool {
        match (&request.block, &request.asked) {
            (&BlockId::InRun { run, index }, Some(asked)) => {
                let run = self.run(run);
                if index >= run.known_end() {
                    asked.leave_empty();
                }
                let layout =
                    self.layouts.known(run.file as usize).expect("version 1 opens every file");
                let open = |_| Ok((0, records(layout).open_run(run.row_group as usize)?));
                asked.decode_towards(open, |last| {
                    run.blocks.store(last.slice + 1, Ordering::Relaxed)
                })
            }
            (BlockId::Slice { strand, order, .. }, Some(asked)) => {
                let open = |first| self.open_slices(strand, *order, first, request.layout.clone());
                asked.decode_towards(open, drop)
            }
            _ => true,
        }
    }

    /// Calls `visit` with each item of a block that has been approached, or the reason it is bad.
    pub fn read_block(
        &self,
        request: &BlockRequest,
        side: Side,
        scratch: &mut ReadBuffers,
        visit: impl FnMut(Locator, Result<Item, RecordError>) -> ControlFlow<()>,
    ) -> Result<BlockRead> {
        let (number, order) = match (&request.block, &request.asked) {
            (BlockId::Alone(number), _) => (*number, None),
            (BlockId::Shuffled(number, order), _) => (*number, Some(order)),
            (_, None) => return Ok(BlockRead::default()),
            (&BlockId::InRun { run, .. }, Some(asked)) => {
                return Ok(self.visit_block(
                    (self.run(run).file, side),
                    asked.chunk()?,
                    scratch,
                    visit,
                ));
            }
            (BlockId::Slice { strand, slice, part, .. }, Some(asked)) => {
                let stored_bytes = strand.bytes_of(*slice, *part);
                let outcome = self.visit_block((strand.file, side), asked.chunk()?, scratch, visit);
                return Ok(BlockRead { stored_bytes, ..outcome });
            }
        };
        let at = self.file_of(number);
        let index = number - self.first_blocks[at];
        if self.layouts.stored_tokens(at).is_some() {
            let locators: Vec<_> = self.stored_in_block(at, index, order).collect();
            let stored_bytes = self.visit_stored(&locators, visit)?;
            return Ok(BlockRead { stored_bytes, ..BlockRead::default() });
        }
        if let Some(fetched) = &request.fetched {
            let chunk = fetched.as_ref().map_err(Clone::clone)?;
            return Ok(self.visit_block((at as u32, side), chunk, scratch, visit));
        }
        let mut chunk = std::mem::take(&mut scratch.chunk);
        self.read_alone(at, index, &mut chunk)?;
        let outcome = self.visit_block((at as u32, side), &chunk, scratch, visit);
        if !is_huge(&chunk) {
            scratch.chunk = chunk;
        }
        Ok(outcome)
    }

    /// The remote files that hold its stored documents, and their loss masks.
    pub fn stored_remotely(&self) -> impl Iterator<Item = &Object> {
        let stored = (0..self.file_count()).filter(|&at| self.layouts.stored_tokens(at).is_some());
        let files = stored.map(|at| &self.listing.files[at]);
        let objects = files.flat_map(|file| [Some(&*file.object), file.untrained.as_deref()]);
        objects.flatten().filter(|object| object.is_remote())
    }

    pub fn prefetch_stored(&self, file: u32, tokens: Range<u64>) -> Prefetched {
        self.pair(file as usize).prefetch_ids(tokens)
    }

    /// Appends some `tokens` of a Megatron file. They count only after [`Self::check_stored`].
    pub fn append_stored(&self, file: u32, tokens: Range<u64>, out: &mut Vec<u32>) -> Result<()> {
        self.pair(file as usize).append_ids(tokens, out)
    }

    /// Fails if a Megatron file has changed, so that what was read from it may be wrong.
    pub fn check_stored(&self, file: u32) -> Result<()> {
        self.pair(file as usize).check_ids_unchanged()
    }

    /// Fails if stored documents may have got their lengths or loss masks from a changed file. One
    /// check for a whole window is much cheaper than one for each block.
    pub fn check_indexes(&self) -> Result<()> {
        let files = 0..if self.has_stored_documents() { self.file_count() } else { 0 };
        let mut stored = files.filter_map(|file| self.layouts.stored_tokens(file));
        stored.try_for_each(|tokens| tokens.check_index_unchanged())?;
        self.stored_ids.check_reads()
    }

    /// About how many ordinary blocks this one is worth, in time and in memory.
    pub fn weight_of(&self, block: &BlockId) -> u64 {
        let &BlockId::Alone(number) = block else { return 1 };
        let at = self.file_of(number);
        let file = &self.listing.files[at];
        let bytes = match self.layouts.known(at) {
            Some(layout) => layout.records().map_or(0, |records| records.block_bytes()),
            None if names::uncompressed(&file.path) != file.path => file.size() * USUAL_COMPRESSION,
            None => BLOCK_BYTES,
        };
        bytes.div_ceil(BLOCK_BYTES).max(1)
    }

    pub fn rules(&self, file: usize) -> Rules<'_> {
        self.listing.files[file].rules(&self.layouts.reading)
    }

    fn pair(&self, file: usize) -> &dyn StoredTokens {
        self.layouts.stored_tokens(file).expect("only such files have stored documents")
    }

    fn run(&self, run: u32) -> &Run {
        let Division::Runs { runs, .. } = &self.division else { unreachable!("it gave this run") };
        &runs[run as usize]
    }

    fn read_alone(&self, file: usize, index: u64, chunk: &mut Chunk) -> Result<()> {
        let expected = self.first_blocks[file + 1] - self.first_blocks[file];
        *chunk = match self.layouts.get(file) {
            Ok(layout) if records(&layout).blocks() == expected => {
                chunk.continues = false;
                return records(&layout).read_block(index, chunk);
            }
            // The file cannot be read from the middle after all, so its first block delivers all of it.
            Ok(_) => Chunk { continues: index == 0, ..Chunk::default() },
            Err(cause) => self.refused(cause.into_cause()?, index).next_chunk()?,
        };
        Ok(())
    }

    fn open_slices(
        &self,
        strand: &Strand,
        order: Option<u64>,
        first: u64,
        layout: Option<Arc<Layout>>,
    ) -> Result<(u64, Box<dyn Decoder>)> {
        // A job that skips damage loses all that follows it in the file, so it must see that damage.
        let stops = self.stops_in(strand.file);
        let may_jump = stops && !self.names_lines;
        let (runs, slices, repeats_damage) = (strand.runs.clone(), strand.slices, stops);
        match layout.map_or_else(|| self.layouts.get(strand.file as usize), Ok) {
            Ok(layout) => records(&layout).open_slices(&Slicing {
                runs,
                slices,
                order,
                first,
                repeats_damage,
                may_jump,
            }),
            Err(cause) => Ok((first, Box::new(self.refused(cause.into_cause()?, first)))),
        }
    }

    fn refused(&self, cause: RecordError, next: u64) -> Refused {
        Refused { cause, next, is_in_every_block: self.stops_at_bad_records }
    }

    fn visit_block(
        &self,
        (file, side): (u32, Side),
        chunk: &Chunk,
        scratch: &mut ReadBuffers,
        mut visit: impl FnMut(Locator, Result<Item, RecordError>) -> ControlFlow<()>,
    ) -> BlockRead {
        let _ = self.visit_chunk((file, side), chunk, &mut scratch.parser, |locator, record| {
            visit(locator, record.map(Item::Record))
        });
        if is_huge(chunk) {
            scratch.parser = Parser::default();
        }
        let places = if self.names_lines { ChunkPlaces::of(chunk) } else { ChunkPlaces::default() };
        BlockRead { stored_bytes: chunk.stored_bytes, continues: chunk.continues, places }
    }

    pub(super) fn visit_chunk(
        &self,
        (file, side): (u32, Side),
        chunk: &Chunk,
        parser: &mut Parser,
        mut visit: impl FnMut(Locator, Result<Record, RecordError>) -> ControlFlow<()>,
    ) -> ControlFlow<()> {
        let mut rules = self.rules(file as usize);
        if side == Side::Other {
            rules.steps.holdout = self.listing.files[file as usize].recipe.other_side.as_ref();
        }
        chunk.entries.iter().try_for_each(|(offset, entry)| {
            visit(Locator { file, offset: *offset }, chunk.parse(entry, parser, rules))
        })
    }

    /// The documents that stand where a file's block does, in the order of all Megatron documents.
    fn stored_in_block(
        &self,
        file: usize,
        index: u64,
        order: Option<&Permutation>,
    ) -> impl Iterator<Item = Locator> {
        let start = self.first_documents[file] + index * DOCUMENTS_A_BLOCK;
        let end = self.first_documents[file + 1].min(start + DOCUMENTS_A_BLOCK);
        (start..end).map(move |turn| {
            let document = order.map_or(turn, |order| order.get(turn));
            let file = self.first_documents.partition_point(|&first| first <= document) - 1;
            Locator { file: file as u32, offset: document - self.first_documents[file] }
        })
    }

    fn visit_stored(
        &self,
        locators: &[Locator],
        mut visit: impl FnMut(Locator, Result<Item, RecordError>) -> ControlFlow<()>,
    ) -> Result<u64> {
        let (mut bytes, mut untrained) = (0, Vec::new());
        for (at, &locator) in locators.iter().enumerate() {
            if at % PREFETCHED_DOCUMENTS == 0 {
                let next = &locators[at..locators.len().min(at + PREFETCHED_DOCUMENTS)];
                for run in next.chunk_by(|a, b| a.file == b.file).filter(|run| run.len() > 1) {
                    self.pair(run[0].file as usize)
                        .prefetch(&mut run.iter().map(|at| at.offset))?;
                }
            }
            let pair = self.pair(locator.file as usize);
            let extent = pair.extent(locator.offset)?;
            untrained.clear();
            if let Ok(extent) = extent {
                bytes += u64::from(extent.len) * pair.token_bytes();
                pair.untrained_runs(extent, &mut untrained)?;
            }
            let id = self.names_documents.then(|| self.stored_ids.get(locator)).transpose()?;
            let item = |Extent { first_token, len }| Item::Stored {
                first_token,
                len,
                untrained: &untrained,
                id: id.map(|(id, _)| id),
                raw_file: id.and_then(|(_, entry)| Some(entry?.file)),
            };
            if visit(locator, extent.map(item)).is_break() {
                break;
            }
        }
        Ok(bytes)
    }
}

/// Stands in for a file that turned out not to be readable when it was reached. That is one bad
/// record, which a job that stops at bad records meets wherever it enters the file.
struct Refused {
    cause: RecordError,
    next: u64,
    is_in_every_block: bool,
}

impl Decoder for Refused {
    fn next_chunk(&mut self) -> Result<Chunk> {
        let is_bad = self.next == 0 || self.is_in_every_block;
        self.next += 1;
        let entries = Vec::from_iter(is_bad.then(|| (0, Entry::Bad(self.cause.clone()))));
        Ok(Chunk { entries, ..Chunk::default() })
    }
}

pub(super) fn records(layout: &Layout) -> &dyn Records {
    layout.records().expect("stored documents are read by the block alone")
}

/// One huge record must not cost every worker its size for the rest of the run.
fn is_huge(chunk: &Chunk) -> bool {
    chunk.bytes.len() as u64 > 32 * BLOCK_BYTES
}

//! Reading a source: by the block for the stream, and in file order for everyone else.

use std::ops::{ControlFlow, Range};

use super::tape::Ticket;
use super::{BlockId, Locator, Source};
use crate::error::Result;
use crate::format::chunk::{Chunk, Decoder};
use crate::format::layout::Layout;
use crate::format::megatron::{Extent, Indexed};
use crate::format::text::frames::Frames;
use crate::format::text::lines;
use crate::frozen::{BLOCK_BYTES, DOCUMENTS_A_BLOCK};
use crate::order::Permutation;
use crate::record::parser::{Parser, Rules};
use crate::record::{Content, Record, too_long};

/// `read_from` decodes this much at first, for those who want one record, and then doubles it.
const FIRST_SPAN_BYTES: u64 = 1 << 10;

/// Few enough that their pages of the index stay in the processor's table of pages.
const PREFETCHED_DOCUMENTS: usize = 64;

/// The buffers that a worker keeps from block to block.
#[derive(Default)]
pub struct Scratch {
    bytes: Vec<u8>,
    parser: Parser,
}

/// A block that is about to be read. Blocks of one run must be requested in their order.
pub struct Request {
    block: BlockId,
    /// For a block of a run, unless it is known to be past the end.
    ticket: Option<Ticket>,
}

/// What a block holds.
pub enum Item<'a> {
    Record(Record<'a>),
    /// A document whose tokens stay in their file until they are needed.
    Stored {
        first_token: u64,
        len: u32,
        untrained: &'a [Range<u32>],
    },
}

impl Source {
    pub fn request(&self, block: BlockId) -> Request {
        let ticket = match block {
            BlockId::InRun { run, index } if index < self.runs[run as usize].known_end() => {
                Some(self.tapes.request(run, index))
            }
            _ => None,
        };
        Request { block, ticket }
    }

    /// Whether the block can be read now. If it is far into a run, this goes a short way towards it.
    pub fn approach(&self, request: &Request) -> bool {
        let (&BlockId::InRun { run, .. }, Some(ticket)) = (&request.block, &request.ticket) else {
            return true;
        };
        let run = &self.runs[run as usize];
        ticket.wind(run, || self.decoder(run.file as usize, run.row_group as usize))
    }

    /// Calls `visit` with each item of a block that has been approached, or the reason it is bad.
    /// Returns about how many of the source's bytes the block stands for.
    pub fn read_block(
        &self,
        request: &Request,
        scratch: &mut Scratch,
        mut visit: impl FnMut(Locator, Result<Item, String>) -> ControlFlow<()>,
    ) -> Result<u64> {
        let (number, order) = match &request.block {
            &BlockId::InRun { run, .. } => {
                let Some(ticket) = &request.ticket else { return Ok(0) };
                let file = self.runs[run as usize].file;
                return Ok(self.visit_block(file, ticket.chunk()?, scratch, visit));
            }
            BlockId::Alone(number) => (*number, None),
            BlockId::Shuffled(number, order) => (*number, Some(order)),
        };
        let at = self.file_of(number);
        let (file, layout) = (&self.listing.files[at], &self.layouts[at]);
        let index = number - self.first_blocks[at];
        match *layout {
            Layout::Text(_, syntax) if layout.is_plain_lines() => {
                let (start, rules) = (index * BLOCK_BYTES, self.rules(at));
                let Scratch { bytes, parser } = scratch;
                lines::read(file, start..start + BLOCK_BYTES, bytes, |offset, line| {
                    let line = line.ok_or_else(|| too_long(syntax));
                    let record = line.and_then(|line| parser.parse(line, rules));
                    visit(Locator { file: at as u32, offset }, record.map(Item::Record))
                })?;
                scratch.release_if_over(scratch.bytes.len());
                Ok(BLOCK_BYTES.min(file.size - start))
            }
            Layout::Text(storage, syntax) => {
                let chunk = Frames::open(file, storage, syntax, 0)?.take_all()?;
                Ok(self.visit_block(at as u32, &chunk, scratch, visit))
            }
            _ => {
                let start = self.first_documents[at] + index * DOCUMENTS_A_BLOCK;
                let end = self.first_documents[at + 1].min(start + DOCUMENTS_A_BLOCK);
                self.visit_stored(start..end, order, visit)
            }
        }
    }

    /// Appends some `tokens` of a Megatron file. They count only after [`Self::check_stored`].
    pub fn append_stored(&self, file: u32, tokens: Range<u64>, out: &mut Vec<u32>) -> Result<()> {
        self.pair(file as usize).append_ids(tokens, out)
    }

    /// Fails if a Megatron file has changed, so that what was read from it may be wrong.
    pub fn check_stored(&self, file: u32) -> Result<()> {
        self.pair(file as usize).check_ids_unchanged()
    }

    /// About how many ordinary blocks this one is worth, in time and in memory.
    pub fn weight_of(&self, block: &BlockId) -> u64 {
        let &BlockId::Alone(number) = block else { return 1 };
        let at = self.file_of(number);
        self.layouts[at].block_bytes(&self.listing.files[at]).div_ceil(BLOCK_BYTES).max(1)
    }

    /// Calls `visit` with every record, or the reason it is bad, in file order.
    pub fn for_each_record(
        &self,
        mut visit: impl FnMut(Locator, Result<Record, String>) -> ControlFlow<()>,
    ) -> Result<()> {
        let mut flow = ControlFlow::Continue(());
        for file in 0..self.file_count() as u32 {
            if flow.is_continue() {
                self.read_from(Locator { file, offset: 0 }, |locator, record| {
                    flow = visit(locator, record);
                    flow
                })?;
            }
        }
        Ok(())
    }

    /// Whether `read_from` takes time in proportion to what it gives, wherever it starts.
    pub fn can_seek(&self) -> bool {
        self.layouts.iter().all(|layout| match layout {
            Layout::Text(storage, _) => storage.is_plain(),
            Layout::Parquet(_) => false,
            Layout::Megatron(_) => true,
        })
    }

    /// Calls `visit` with the record at `start` and those after it in its file, until it breaks.
    pub fn read_from(
        &self,
        start: Locator,
        mut visit: impl FnMut(Locator, Result<Record, String>) -> ControlFlow<()>,
    ) -> Result<()> {
        let (at, mut parser) = (start.file as usize, Parser::default());
        let mut goes_on = |chunk: &Chunk| {
            let from_start =
                |locator: Locator, record: Result<Record, String>| match locator < start {
                    true => ControlFlow::Continue(()),
                    false => visit(locator, record),
                };
            self.visit_chunk(start.file, chunk, &mut parser, from_start).is_continue()
        };
        match &self.layouts[at] {
            &Layout::Text(storage, syntax) => {
                let mut frames =
                    Frames::open(&self.listing.files[at], storage, syntax, start.offset)?;
                for doublings in 0.. {
                    let chunk =
                        frames.take((FIRST_SPAN_BYTES << doublings.min(16)).min(BLOCK_BYTES))?;
                    if !goes_on(&chunk) || chunk.is_last {
                        break;
                    }
                }
            }
            Layout::Parquet(table) => {
                let begun =
                    table.row_groups.partition_point(|group| group.first_row <= start.offset);
                for row_group in begun.saturating_sub(1)..table.row_groups.len() {
                    let (mut decoder, mut chunk) = (table.decoder(row_group), Chunk::default());
                    while !chunk.is_last {
                        chunk = decoder.next_chunk()?;
                        if !goes_on(&chunk) {
                            return Ok(());
                        }
                    }
                }
            }
            Layout::Megatron(_) => unreachable!("its documents are read by the block alone"),
        }
        Ok(())
    }

    /// The first record, if it is text: a job with no tokenizer can then be refused at its start.
    pub fn first_text(&self) -> Result<Option<Locator>> {
        let mut found = None;
        if !matches!(self.layouts[0], Layout::Megatron(_)) {
            self.read_from(Locator { file: 0, offset: 0 }, |locator, record| {
                match record.map(|record| record.content) {
                    Ok(Content::Blank) => return ControlFlow::Continue(()),
                    Ok(Content::Text(text)) if !text.is_empty() => found = Some(locator),
                    Ok(Content::Example(_)) => found = Some(locator),
                    _ => {}
                }
                ControlFlow::Break(())
            })?;
        }
        Ok(found)
    }

    pub(super) fn rules(&self, file: usize) -> Rules<'_> {
        let rules = self.layouts[file].rules(&self.listing.files[file], self.prefer_ids);
        Rules { text_only: self.text_only, ..rules }
    }

    fn pair(&self, file: usize) -> &Indexed {
        let Layout::Megatron(pair) = &self.layouts[file] else {
            unreachable!("only Megatron files have stored documents")
        };
        pair
    }

    fn decoder(&self, file: usize, row_group: usize) -> Result<Box<dyn Decoder>> {
        Ok(match &self.layouts[file] {
            &Layout::Text(storage, syntax) => {
                Box::new(Frames::open(&self.listing.files[file], storage, syntax, 0)?)
            }
            Layout::Parquet(table) => table.decoder(row_group),
            Layout::Megatron(_) => unreachable!("its blocks can be read alone"),
        })
    }

    fn visit_block(
        &self,
        file: u32,
        chunk: &Chunk,
        scratch: &mut Scratch,
        mut visit: impl FnMut(Locator, Result<Item, String>) -> ControlFlow<()>,
    ) -> u64 {
        let _ = self.visit_chunk(file, chunk, &mut scratch.parser, |locator, record| {
            visit(locator, record.map(Item::Record))
        });
        scratch.release_if_over(chunk.bytes.len());
        chunk.stored_bytes
    }

    fn visit_chunk(
        &self,
        file: u32,
        chunk: &Chunk,
        parser: &mut Parser,
        mut visit: impl FnMut(Locator, Result<Record, String>) -> ControlFlow<()>,
    ) -> ControlFlow<()> {
        let rules = self.rules(file as usize);
        chunk.entries.iter().try_for_each(|(offset, entry)| {
            visit(Locator { file, offset: *offset }, parser.parse_entry(chunk, entry, rules))
        })
    }

    /// Visits the documents that stand at `places` in the order of all Megatron documents.
    fn visit_stored(
        &self,
        places: Range<u64>,
        order: Option<&Permutation>,
        mut visit: impl FnMut(Locator, Result<Item, String>) -> ControlFlow<()>,
    ) -> Result<u64> {
        let locate = |place| {
            let document = order.map_or(place, |order| order.get(place));
            let file = self.first_documents.partition_point(|&first| first <= document) - 1;
            Locator { file: file as u32, offset: document - self.first_documents[file] }
        };
        let locators: Vec<_> = places.map(locate).collect();
        let (mut bytes, mut untrained) = (0, Vec::new());
        for (at, &locator) in locators.iter().enumerate() {
            if at % PREFETCHED_DOCUMENTS == 0 {
                let next = &locators[at..locators.len().min(at + PREFETCHED_DOCUMENTS)];
                for run in next.chunk_by(|a, b| a.file == b.file).filter(|run| run.len() > 1) {
                    self.pair(run[0].file as usize).prefetch(run.iter().map(|at| at.offset))?;
                }
            }
            let pair = self.pair(locator.file as usize);
            let extent = pair.extent(locator.offset)?;
            untrained.clear();
            if let Ok(extent) = extent {
                bytes += u64::from(extent.len) * pair.token_type().bytes();
                pair.untrained_runs(extent, |run| untrained.push(run))?;
            }
            let item = |Extent { first_token, len }| Item::Stored {
                first_token,
                len,
                untrained: &untrained,
            };
            if visit(locator, extent.map(item)).is_break() {
                break;
            }
        }
        Ok(bytes)
    }
}

impl Scratch {
    /// One huge record must not cost every worker its size for the rest of the run.
    fn release_if_over(&mut self, block_bytes: usize) {
        if block_bytes as u64 > 32 * BLOCK_BYTES {
            *self = Self::default();
        }
    }
}

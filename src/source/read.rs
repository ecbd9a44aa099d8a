//! Reading a source: by the block for the stream, and in file order for everyone else.

use std::ops::{ControlFlow, Range};

use super::tape::Ticket;
use super::{BlockId, Locator, Source};
use crate::error::Result;
use crate::format::{Chunk, Extent, Layout, Lookup, Records, StoredTokens};
use crate::frozen::{BLOCK_BYTES, DOCUMENTS_A_BLOCK};
use crate::order::Permutation;
use crate::record::parser::{Parser, Rules};
use crate::record::{Content, Record};

/// Few enough that their pages of the index stay in the processor's table of pages.
const PREFETCHED_DOCUMENTS: usize = 64;

/// The buffers that a worker keeps from block to block.
#[derive(Default)]
pub struct Scratch {
    chunk: Chunk,
    parser: Parser,
}

/// A block that is about to be read. Blocks of one run must be requested in their order.
pub struct Request {
    block: BlockId,
    /// For a block of a run, unless it is known to be past the end.
    ticket: Option<Ticket>,
}

impl Request {
    /// How to find the line of a record of its block, once that has been read.
    pub fn lookup(&self, locator: Locator) -> Lookup {
        let line = self.ticket.as_ref().and_then(|it| it.chunk().ok()?.line_of(locator.offset));
        line.map_or(Lookup::IfNear, Lookup::Known)
    }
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
        ticket.wind(run, || self.records(run.file as usize).open_run(run.row_group as usize))
    }

    /// Calls `visit` with each item of a block that has been approached, or the reason it is bad.
    /// Returns about how many of the source's bytes the block stands for.
    pub fn read_block(
        &self,
        request: &Request,
        scratch: &mut Scratch,
        visit: impl FnMut(Locator, Result<Item, String>) -> ControlFlow<()>,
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
        let index = number - self.first_blocks[at];
        match &self.layouts[at] {
            Layout::Records(records) => {
                let mut chunk = std::mem::take(&mut scratch.chunk);
                records.read_block(index, &mut chunk)?;
                let stored_bytes = self.visit_block(at as u32, &chunk, scratch, visit);
                if !is_huge(&chunk) {
                    scratch.chunk = chunk;
                }
                Ok(stored_bytes)
            }
            Layout::Tokens(_) => {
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
        let bytes = self.layouts[at].records().map_or(0, |records| records.block_bytes());
        bytes.div_ceil(BLOCK_BYTES).max(1)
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
        self.layouts.iter().all(|layout| layout.records().is_none_or(|it| it.can_seek()))
    }

    /// Calls `visit` with the record at `start` and those after it in its file, until it breaks.
    pub fn read_from(
        &self,
        start: Locator,
        mut visit: impl FnMut(Locator, Result<Record, String>) -> ControlFlow<()>,
    ) -> Result<()> {
        let mut parser = Parser::default();
        let mut from_start =
            |locator: Locator, record: Result<Record, String>| match locator < start {
                true => ControlFlow::Continue(()),
                false => visit(locator, record),
            };
        self.chunks_from(start, |chunk| {
            self.visit_chunk(start.file, chunk, &mut parser, &mut from_start)
        })
    }

    /// Calls `visit` with the chunks of a file from `start` or before it, until it breaks.
    pub(super) fn chunks_from(
        &self,
        start: Locator,
        mut visit: impl FnMut(&Chunk) -> ControlFlow<()>,
    ) -> Result<()> {
        let mut decoder = self.records(start.file as usize).open_at(start.offset)?;
        loop {
            let chunk = decoder.next_chunk()?;
            if visit(&chunk).is_break() || chunk.is_last {
                return Ok(());
            }
        }
    }

    /// The first record, if it is text: a job with no tokenizer can then be refused at its start.
    pub fn first_text(&self) -> Result<Option<Locator>> {
        let mut found = None;
        if self.layouts[0].records().is_some() {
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
        Rules { text_only: self.text_only, ..self.listing.files[file].rules(self.prefer_ids) }
    }

    fn pair(&self, file: usize) -> &dyn StoredTokens {
        self.layouts[file].tokens().expect("only such files have stored documents")
    }

    fn records(&self, file: usize) -> &dyn Records {
        self.layouts[file].records().expect("stored documents are read by the block alone")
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
        if is_huge(chunk) {
            scratch.parser = Parser::default();
        }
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
            visit(Locator { file, offset: *offset }, chunk.parse(entry, parser, rules))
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

/// One huge record must not cost every worker its size for the rest of the run.
fn is_huge(chunk: &Chunk) -> bool {
    chunk.bytes.len() as u64 > 32 * BLOCK_BYTES
}

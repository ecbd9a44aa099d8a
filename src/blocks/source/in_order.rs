//! Reading a source's records in file order, for those who want no blocks.

use std::ops::ControlFlow;

use super::{Locator, Side, Source};
use crate::error::Result;
use crate::format::{Chunk, Layout};
use crate::record::RecordError;
use crate::record::parser::Parser;
use crate::record::{Content, Record};

impl Source {
    /// Calls `visit` with every record, or the reason it is bad, in file order.
    pub fn for_each_record(
        &self,
        mut visit: impl FnMut(Locator, Result<Record, RecordError>) -> ControlFlow<()>,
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
        let can_seek = |layout: &Layout| layout.records().is_none_or(|it| it.can_seek());
        (0..self.file_count()).all(|at| self.layouts.get(at).is_ok_and(|it| can_seek(&it)))
    }

    /// Calls `visit` with the record at `start` and those after it in its file, until it breaks.
    pub fn read_from(
        &self,
        start: Locator,
        mut visit: impl FnMut(Locator, Result<Record, RecordError>) -> ControlFlow<()>,
    ) -> Result<()> {
        let mut parser = Parser::default();
        let mut from_start =
            |locator: Locator, record: Result<Record, RecordError>| match locator < start {
                true => ControlFlow::Continue(()),
                false => visit(locator, record),
            };
        self.chunks_from(start, |chunk| {
            self.visit_chunk((start.file, Side::Own), chunk, &mut parser, &mut from_start)
        })
    }

    /// Calls `visit` with the chunks of a file from `start` or before it, until it breaks.
    pub(super) fn chunks_from(
        &self,
        start: Locator,
        mut visit: impl FnMut(&Chunk) -> ControlFlow<()>,
    ) -> Result<()> {
        let file = start.file as usize;
        let layout = self.layouts.get(file).map_err(|it| it.at(&self.listing.files[file].path))?;
        let mut decoder = super::read::records(&layout).open_at(start.offset)?;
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
        if self.layouts.stored_tokens(0).is_none() {
            self.read_from(Locator { file: 0, offset: 0 }, |locator, record| {
                let is_filtered = record.as_ref().is_ok_and(|it| it.left_out.is_some());
                match record.map(|record| record.content) {
                    Ok(Content::Blank) if !is_filtered => return ControlFlow::Continue(()),
                    Ok(Content::Text(text)) if !text.is_empty() => found = Some(locator),
                    Ok(Content::Example(_)) => found = Some(locator),
                    _ => {}
                }
                ControlFlow::Break(())
            })?;
        }
        Ok(found)
    }
}

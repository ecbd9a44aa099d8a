//! What of a saved position an older release read otherwise, going by the rules that each record needed.
//!
//! States of 0.1 and 0.2 have no digest of their window, so only this can tell.

use std::ops::{ControlFlow, Range};

use super::plan::Plan;
use super::window::Window;
use crate::blocks::{Block, End, QueuedBlock, SourceReader};
use crate::error::Result;
use crate::record::Release;
use crate::state::WindowStart;
use crate::sync::Waiter;

pub struct OlderReading<'a> {
    pub plan: &'a Plan,
    pub release: Release,
    pub waiter: &'a dyn Waiter,
}

impl OlderReading<'_> {
    /// Makes each cursor count today's documents. Returns whether one had to go back, or to forget its
    /// backlog, so that documents come again.
    pub fn renumber(&self, start: &mut WindowStart) -> Result<bool> {
        let mut repeats = false;
        for source in 0..start.sources.len() {
            let document = start.sources[source].document;
            let mut found = Ok(document);
            if document > 0 {
                self.visit(source, start, |_, block| {
                    found = self.renumbered(block, document);
                    ControlFlow::Break(())
                })?;
            }
            start.sources[source].document = found.unwrap_or_else(|before| before);
            if found.is_err() || self.backlog_reaches_change(source, start)? {
                start.sources[source].backlog = self.plan.backlog(source, start).len();
                repeats = true;
            }
        }
        Ok(repeats)
    }

    /// Whether a record that was read otherwise lies between a window's start and its end.
    pub fn differs_in(&self, window: &Window, start: &WindowStart) -> Result<bool> {
        let reads_all = window.next.epoch != start.epoch && self.plan.end() == End::Pass;
        for (source, (&first, end)) in start.sources.iter().zip(&window.sources).enumerate() {
            let (mut from, mut is_found) = (first.document, false);
            if first == *end && !reads_all && window.next.carried == 0 {
                continue;
            }
            self.visit(source, start, |at, block| {
                let is_last = !reads_all && (at.pass, at.block_number) == (end.pass, end.block);
                // The last row of a `concat` window takes a part of the document at its end.
                let to = if is_last {
                    end.document + u64::from(window.next.carried > 0)
                } else {
                    u64::MAX
                };
                is_found = self.changes_any(block, std::mem::take(&mut from)..to);
                if is_found || is_last || at.pass > end.pass {
                    ControlFlow::Break(())
                } else {
                    ControlFlow::Continue(())
                }
            })?;
            if is_found {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Today's number of what was a block's document `then`. If that is not sure, the error is the
    /// last number that is sure not to lie after it.
    fn renumbered(&self, block: &Block, then: u64) -> Result<u64, u64> {
        // Each is the number of documents up to the end of the last record that changed.
        let (mut old, mut new) = (0, 0);
        for change in block.read_otherwise(self.release) {
            let document = u64::from(change.document);
            if old + (document - new) >= then {
                break;
            }
            old += document - new + u64::from(change.documents_then.ok_or(document)?);
            new = document + u64::from(change.documents_now);
        }
        then.checked_sub(old).map(|rest| new + rest).ok_or(0)
    }

    fn backlog_reaches_change(&self, source: usize, start: &WindowStart) -> Result<bool> {
        let cursor = start.sources[source];
        let mut left = self.plan.backlog(source, start).len().saturating_sub(cursor.backlog);
        let (mut from, mut is_found) = (cursor.document, false);
        let last_pass = self.plan.replan.starts[source].clear_pass.min(cursor.pass + left);
        if left > 0 {
            self.visit(source, start, |at, block| {
                is_found = self.changes_any(block, from..from + left);
                let documents =
                    (block.document_count() as u64).saturating_sub(std::mem::take(&mut from));
                left = left.saturating_sub(documents);
                if is_found || left == 0 || at.pass > last_pass {
                    ControlFlow::Break(())
                } else {
                    ControlFlow::Continue(())
                }
            })?;
        }
        Ok(is_found)
    }

    fn changes_any(&self, block: &Block, documents: Range<u64>) -> bool {
        block.read_otherwise(self.release).any(|change| documents.contains(&change.document.into()))
    }

    /// Calls `visit` with a source's blocks from its cursor's on, until it breaks.
    fn visit(
        &self,
        source: usize,
        start: &WindowStart,
        mut visit: impl FnMut(&QueuedBlock, &Block) -> ControlFlow<()>,
    ) -> Result<()> {
        let (order, first) = (self.plan.shuffle(source, start), start.sources[source].block);
        let mut reader =
            SourceReader::new(&self.plan.corpus, source, order, first, self.plan.end())?;
        loop {
            reader.fill(0.0);
            reader.wait(self.waiter)?;
            let Some(queued) = reader.current() else { return Ok(()) };
            let block = queued.block.get().expect("it was waited for");
            block.failure.clone().map_or(Ok(()), Err)?;
            if visit(queued, block).is_break() {
                return Ok(());
            }
            reader.pop();
            self.waiter.check()?;
        }
    }
}

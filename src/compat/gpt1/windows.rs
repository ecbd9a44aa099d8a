//! GPT-1's id files: lines of token ids, and windows of them.

use std::ops::{ControlFlow, Range};

use serde::Deserialize;
use serde_json::json;

use super::sampling::{Pass, Subset};
use crate::compat::chunks::Chunking;
use crate::compat::lazy::{ItemIndex, ItemIndexBuilder, Itemize, LazyFiles};
use crate::compat::reply::CompatReply;
use crate::error::{Result, fail};
use crate::order::Rng;
use crate::record::Content;
use crate::record::Ids;
use crate::record::error::{RecordError, bad};
use crate::sync::Waiter;

/// A weighted draw reads this many lines between two checks for cancellation.
const LINES_AT_ONCE: u64 = 1 << 14;

/// How a line becomes windows. A window of `size` takes `size + 1` ids.
#[derive(Deserialize)]
pub struct Windows {
    size: u32,
    vocab_size: i64,
    unk: i64,
    map_to_unk: bool,
    /// Whether a line gives windows that cover all of it, instead of one at a random offset.
    cover: bool,
    short_lines: ShortLines,
}

#[derive(Deserialize, PartialEq)]
#[serde(rename_all = "snake_case")]
enum ShortLines {
    Fail,
    Skip,
    Shrink,
}

impl Itemize for Windows {
    fn read_ids(&self, content: Content, ids: &mut Vec<u32>) -> Result<(), RecordError> {
        let Content::Ids(Ids { ids: found, .. }) = content else { return Ok(()) };
        match found.iter().find(|&&id| !self.knows(id)) {
            Some(id) if !self.map_to_unk => Err(bad!(
                "the id {id} is outside the vocabulary of {}: \
                 check vocab_size, or replace such ids with map_to_unk=True",
                self.vocab_size
            )),
            _ => {
                ids.extend(
                    found.iter().map(|&id| if self.knows(id) { id } else { self.unk } as u32),
                );
                Ok(())
            }
        }
    }

    fn count(&self, len: u32) -> u64 {
        let least = if self.short_lines == ShortLines::Shrink { 2 } else { self.size + 1 };
        match len {
            _ if len < least => 0,
            _ if self.cover => self.covering().count(len),
            _ => 1,
        }
    }
}

impl Windows {
    /// Checks every line, and indexes the windows.
    pub fn index(
        &self,
        files: &LazyFiles,
        waiter: &dyn Waiter,
    ) -> Result<(ItemIndexBuilder, LineCounts)> {
        if self.map_to_unk && !self.knows(self.unk) {
            fail!(Settings, "map_to_unk needs an unk below vocab_size, and unk is {}", self.unk);
        }
        let (mut index, mut counts, mut ids) =
            (ItemIndexBuilder::default(), LineCounts::default(), Vec::new());
        let mut outcome = Ok(());
        files.source.for_each_record(|locator, record| {
            let items = record.and_then(|record| self.enter(record.content, &mut ids, &mut counts));
            outcome = match items {
                Ok(items) => waiter.check().map(|()| index.push(locator, items)),
                Err(cause) => Err(files.source.error_at(locator, &cause)),
            };
            if outcome.is_ok() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        })?;
        outcome.map(|()| (index, counts))
    }

    /// Replies with `x`, `y` and `ignore`, each with its windows end to end, and the windows'
    /// sizes. `members` are the items of a subset, or empty for the whole dataset.
    pub fn read(
        &self,
        files: &LazyFiles,
        index: ItemIndex,
        pass: &Pass,
        members: &[i64],
        positions: &[i64],
    ) -> Result<CompatReply> {
        let items: Vec<_> = pass.items(positions).map(|at| member(members, at)).collect();
        let mut windows = vec![Vec::new(); items.len()];
        files.visit(self, index, &items, |at, line, nth| {
            let span = self.span(line.len() as u32, nth, pass.window_rng(items[at]));
            windows[at] = line[span.start as usize..span.end as usize].to_vec();
        })?;
        let shifted = |by: usize| -> Vec<i64> {
            let ids = windows.iter().flat_map(|window| &window[by..window.len() - 1 + by]);
            ids.map(|&id| id.into()).collect()
        };
        let (x, y) = (shifted(0), shifted(1));
        let ignore: Vec<f32> = x.iter().map(|&id| f32::from(id == self.unk)).collect();
        let sizes: Vec<_> = windows.iter().map(|window| window.len() as i64 - 1).collect();
        Ok(CompatReply::default().with(x).with(y).with(ignore).with(sizes))
    }

    /// Replies with a subset's items, drawn from `members`, or from all items if that is empty.
    pub fn subset(
        &self,
        files: &LazyFiles,
        index: ItemIndex,
        subset: &Subset,
        members: &[i64],
        waiter: &dyn Waiter,
    ) -> Result<CompatReply> {
        let items: Vec<_> = if !subset.by_length {
            subset.in_turn().map(|at| member(members, at) as i64).collect()
        } else if self.cover {
            fail!(Settings, "windows=\"cover\" already goes by length: leave by_length out");
        } else {
            let mut race = subset.race();
            for start in (0..subset.count).step_by(LINES_AT_ONCE as usize) {
                waiter.check()?;
                let some = start..subset.count.min(start + LINES_AT_ONCE);
                let items: Vec<_> = some.map(|at| member(members, at)).collect();
                files
                    .visit(self, index, &items, |at, line, _| race.offer(items[at], line.len()))?;
            }
            race.finish().into_iter().map(|item| item as i64).collect()
        };
        Ok(CompatReply::of(json!({"seed": subset.next_seed()})).with(items))
    }

    /// Adds a line to `counts`, and returns the number of its windows.
    fn enter(
        &self,
        line: Content,
        ids: &mut Vec<u32>,
        counts: &mut LineCounts,
    ) -> Result<u64, RecordError> {
        let Content::Ids(Ids { ids: found, .. }) = line else {
            counts.blank_lines += 1;
            return Ok(0);
        };
        ids.clear();
        self.read_ids(line, ids)?;
        let (len, items) = (found.len() as u64, self.count(found.len() as u32));
        if items == 0 && self.short_lines == ShortLines::Fail {
            let size = self.size;
            return Err(bad!(
                "the line has {len} ids, and a window of {size} needs {}: lower window_size, \
                 or set short_lines to \"skip\" or \"shrink\"",
                size + 1
            ));
        }
        counts.lines += 1;
        counts.tokens += len;
        if items == 0 {
            counts.skipped_lines += 1;
            counts.skipped_tokens += len;
        } else if !self.cover {
            counts.cropped_tokens += len.saturating_sub(u64::from(self.size) + 1);
        }
        if self.map_to_unk {
            counts.replaced_ids += found.iter().filter(|&&id| !self.knows(id)).count() as u64;
        }
        Ok(items)
    }

    fn knows(&self, id: i64) -> bool {
        (0..self.vocab_size).contains(&id)
    }

    /// The windows that cover a line. Neighbours share one id, so that every id but the line's
    /// first is a target once.
    fn covering(&self) -> Chunking {
        Chunking { size: self.size + 1, overlap: 1, drop_short: false }
    }

    /// The ids of a line's `nth` window.
    fn span(&self, len: u32, nth: u64, mut rng: Rng) -> Range<u32> {
        let width = len.min(self.size + 1);
        if !self.cover {
            let start = rng.below(u64::from(len - width) + 1) as u32;
            return start..start + width;
        }
        let piece = self.covering().nth(len, nth);
        let end = piece.start + piece.len;
        // Unless windows may shrink, the last one reaches back to keep its size.
        if self.short_lines == ShortLines::Shrink { piece.start..end } else { end - width..end }
    }
}

/// What an id file holds. `cropped_tokens` are those outside the windows of any one pass.
#[derive(Default, serde::Serialize)]
pub struct LineCounts {
    lines: u64,
    tokens: u64,
    blank_lines: u64,
    skipped_lines: u64,
    skipped_tokens: u64,
    cropped_tokens: u64,
    replaced_ids: u64,
}

fn member(members: &[i64], at: u64) -> u64 {
    if members.is_empty() { at } else { members[at as usize] as u64 }
}

//! The documents of a run's steps, for many ranks at once, with no batch built.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use serde::Serialize;

use super::cursor::{Cursor, RowRun};
use super::dealer::deal;
use super::steps::{batches_in, is_step, size_at};
use super::windows::{PromisedWindow, Stream};
use crate::blocks::Block;
use crate::error::Result;
use crate::job::ReaderSettings;
use crate::state::Position;

/// What one rank gets of one document in one step.
pub struct Appearance<'a> {
    pub epoch: u64,
    pub step: u64,
    pub rank: u32,
    pub block: &'a Block,
    pub index: usize,
    pub segments: Vec<PlacedSegment>,
}

#[derive(Serialize)]
pub struct PlacedSegment {
    micro_step: u32,
    /// Its row in that batch, and its first column there.
    row: u32,
    column: u32,
    /// Its first token in its document.
    start: u32,
    length: u32,
    /// Its document's tokens, which are fewer than its length if a transform has added some.
    #[serde(skip)]
    pub tokens: u32,
}

/// Calls `visit` for each step from that of `at` to the `last`. `window` is that of `at`, if it has
/// been built. Returns the first step that was not visited, as the epoch may end early.
pub fn trace_steps(
    stream: &Arc<Stream>,
    reader: &ReaderSettings,
    (mut at, window): (Position, Option<PromisedWindow>),
    last: u64,
    ranks: Range<u32>,
    mut visit: impl FnMut(Vec<Appearance>) -> Result<()>,
) -> Result<u64> {
    let mut cursor = Cursor::new(stream.clone(), at.window.clone(), at.row);
    cursor.current = window;
    while at.step <= last {
        let size = size_at(stream, reader, &at);
        let rows = cursor.take(size, &|| true)?;
        if !is_step(&rows, reader) {
            break;
        }
        let dealt = deal(&rows, reader, batches_in(&rows, size, reader), ranks.clone());
        let of_rank =
            |(rank, mine): (u32, Vec<usize>)| appearances(&rows, &mine, reader, at.step, rank);
        visit(ranks.clone().zip(dealt).flat_map(of_rank).collect())?;
        at.step += 1;
    }
    Ok(at.step)
}

/// The documents of a rank's rows, in the order in which each first comes.
fn appearances<'a>(
    rows: &'a RowRun,
    mine: &[usize],
    reader: &ReaderSettings,
    step: u64,
    rank: u32,
) -> Vec<Appearance<'a>> {
    let (mut found, mut known) = (Vec::new(), HashMap::new());
    for (number, &row) in (0..).zip(mine) {
        let Some((window, in_window)) = rows.locate(row) else { continue };
        let (micro_step, mut column) = (number / reader.micro_batch_size, 0);
        for (segment, (block, index)) in window.segments(in_window).zip(window.origins(in_window)) {
            let at = *known.entry((Arc::as_ptr(window), segment.document)).or_insert_with(|| {
                let (epoch, segments) = (rows.epoch, Vec::new());
                found.push(Appearance { epoch, step, rank, block, index, segments });
                found.len() - 1
            });
            let (row, start, length) =
                (number % reader.micro_batch_size, segment.start, segment.len);
            let tokens = length - window.pieces.of(&segment).map_or(0, |piece| piece.added());
            found[at].segments.push(PlacedSegment {
                micro_step,
                row,
                column,
                start,
                length,
                tokens,
            });
            column += length;
        }
    }
    found
}

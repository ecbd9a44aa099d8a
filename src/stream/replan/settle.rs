//! From a position in a stream to a start for each source.
//!
//! The position's window is drawn again, with a log of each source's documents. What the rows before
//! the position have not delivered of those is the source's backlog.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use crate::error::Result;
use crate::ledger::Repeats;
use crate::state::{SourceCursor, SourceStart, WindowStart};
use crate::stream::backlog::{Backlog, Owed};
use crate::stream::document::BlockOrigin;
use crate::stream::draw::Draw;
use crate::stream::plan::baseline;
use crate::stream::{Arrangement, Continuation, Document, Documents, Stream, WindowPieces};
use crate::sync::Waiter;

/// A stream at a position.
pub struct Settled {
    /// The position's window.
    pub window: WindowStart,
    /// The tokens that have been delivered, in the whole run and in this epoch.
    pub clock: u64,
    pub epoch_tokens: u64,
    pub starts: Vec<SourceStart>,
    /// What counts as not delivered, because the window had to start again.
    pub repeats: Option<Repeats>,
}

/// A draw that keeps a log.
struct Logged<'a> {
    draw: Draw<'a>,
    logs: Vec<DrawLog>,
}

struct DrawLog {
    /// Each document that was peeked at, with the source's cursor at it.
    documents: Vec<(SourceCursor, Document)>,
    /// The cursor after the last document that was taken.
    end: SourceCursor,
}

/// The delivered tokens of each document that has any, counted from the whole document's start.
type Delivered = HashMap<DocumentKey, Vec<Range<u32>>>;

#[derive(PartialEq, Eq, Hash)]
struct DocumentKey {
    block: u32,
    index: u32,
    start: u32,
}

pub fn settle(stream: &Arc<Stream>, found: Continuation, waiter: &dyn Waiter) -> Result<Settled> {
    let Continuation { position, window, repeats, .. } = found;
    let (mut start, mut row) = (position.window, position.row);
    let mut promise = window.unwrap_or_else(|| stream.window(&start));
    // After skipped steps the row may lie in a later window.
    loop {
        let window = promise.wait(waiter)?.clone()?;
        let (rows, is_last) = (window.rows.len() as u64, window.next.epoch != start.epoch);
        if row < rows || (is_last && !stream.corpus.job.joins_epochs()) {
            break;
        }
        (start, row, promise) = (window.next.clone(), row - rows, stream.window_after(&window));
    }
    let logs = start.sources.iter().map(|&end| DrawLog { documents: Vec::new(), end }).collect();
    let mut logged =
        Logged { draw: Draw::new(&stream.plan, &start, &Arc::default(), waiter)?, logs };
    let arrangement = Arrangement::make(&stream.corpus.job, &start, &mut logged)?;
    // The window has kept its blocks until now, so that they were not tokenized again.
    drop(promise);

    let delivered = delivered(&arrangement, start.carried, row);
    let starts: Vec<_> = logged
        .logs
        .iter()
        .enumerate()
        .map(|(source, log)| source_start(stream, &start, source, log, &delivered))
        .collect();
    let (base, epoch_tokens) = baseline(&stream.corpus.job, &stream.plan.replan, &start);
    let given =
        starts.iter().zip(&base.tokens).map(|(it, then)| it.cursor.tokens.saturating_sub(*then));
    let given: u64 = given.sum();
    Ok(Settled {
        window: start,
        clock: base.clock + given,
        epoch_tokens: epoch_tokens + given,
        starts,
        repeats,
    })
}

fn delivered(arrangement: &Arrangement, carried: u32, rows: u64) -> Delivered {
    let mut delivered = Delivered::new();
    if let Some(first) = arrangement.documents.first().filter(|_| carried > 0) {
        delivered.entry(first.into()).or_default().push(first.start..first.start + carried);
    }
    for segment in
        (0..arrangement.rows.len().min(rows as usize)).flat_map(|row| arrangement.rows.row(row))
    {
        let tokens = arrangement.pieces.covered_by(segment);
        delivered
            .entry((&arrangement.documents[segment.document as usize]).into())
            .or_default()
            .push(tokens);
    }
    delivered.values_mut().for_each(|runs| runs.sort_by_key(|run| run.start));
    delivered
}

fn source_start(
    stream: &Stream,
    start: &WindowStart,
    source: usize,
    log: &DrawLog,
    delivered: &Delivered,
) -> SourceStart {
    let before = &stream.plan.replan.starts[source];
    let earlier = stream.plan.backlog(source, start);
    let mut tokens = start.sources[source].tokens;
    // The cursor at the first document of which anything is owed, and how much of `earlier` is used.
    let (mut first_owed, mut used) = (None, log.end.backlog);
    let mut backlog = Vec::new();
    for (cursor, document) in &log.documents {
        let runs = delivered.get(&document.into()).map_or(&[][..], Vec::as_slice);
        tokens += runs.iter().map(|run| run.len() as u64).sum::<u64>();
        let gaps = gaps(document, document.kept(&stream.corpus.job), runs);
        match first_owed {
            None if gaps.is_empty() => continue,
            None => first_owed = Some(*cursor),
            Some(_) => backlog.extend((used..cursor.backlog).map(|at| earlier.get(at))),
        }
        used = (cursor.backlog + 1).min(earlier.len());
        append(&mut backlog, earlier.get(cursor.backlog), document, &gaps);
    }
    backlog.extend((used..earlier.len()).map(|at| earlier.get(at)));

    let shuffle = stream.plan.shuffle(source, start);
    let clear_pass = if start.follows_replan() { before.clear_pass } else { 0 };
    let last_pass = log.documents.last().map_or(log.end.pass, |(cursor, _)| cursor.pass);
    SourceStart {
        epoch: shuffle.epoch,
        is_short: shuffle.has_short_epochs,
        cursor: SourceCursor { tokens, backlog: 0, ..first_owed.unwrap_or(log.end) },
        clear_pass: clear_pass.max(last_pass + 1),
        backlog: Backlog::pack(&backlog),
        ..*before
    }
}

/// The runs of a document that are still owed. A truncated tail is owed only if nothing of the document
/// was delivered.
fn gaps(document: &Document, kept: u32, delivered: &[Range<u32>]) -> Vec<Range<u32>> {
    let (start, given) = (document.start, delivered.iter().map(Range::len).sum::<usize>());
    if given > 0 && given == kept as usize {
        return Vec::new();
    }
    let end = start + if given == 0 { document.len } else { kept };
    let starts = std::iter::once(start).chain(delivered.iter().map(|run| run.end));
    let ends = delivered.iter().map(|run| run.start).chain([end]);
    starts.zip(ends).map(|(start, end)| start..end).filter(|gap| !gap.is_empty()).collect()
}

/// Adds the entries for what is left of `entry`, which was drawn as `document`.
fn append(backlog: &mut Vec<Owed>, entry: Owed, document: &Document, gaps: &[Range<u32>]) {
    let drawn = document.start..document.start + document.len;
    if gaps == std::slice::from_ref(&drawn) {
        return backlog.push(entry);
    }
    let last_end = if let Owed::Part { end, .. } = entry { end } else { None };
    backlog.extend(gaps.iter().map(|gap| {
        let end = if gap.end == drawn.end { last_end } else { Some(gap.end) };
        Owed::Part { start: gap.start, end, is_last: false }
    }));
    match backlog.last_mut() {
        _ if entry.goes_on() => {}
        Some(Owed::Part { is_last: is_last @ false, .. }) => *is_last = true,
        _ => backlog.push(Owed::Nothing),
    }
}

impl From<&Document> for DocumentKey {
    fn from(&Document { block, index, start, .. }: &Document) -> Self {
        Self { block, index, start }
    }
}

impl Documents for Logged<'_> {
    fn peek(&mut self) -> Result<Option<Document>> {
        let document = self.draw.peek()?;
        if let Some(document) = document {
            let source = self.draw.due();
            self.logs[source].documents.push((self.draw.cursor(source), document));
        }
        Ok(document)
    }

    fn advance(&mut self, kept_tokens: u32) {
        let source = self.draw.due();
        self.draw.advance(kept_tokens);
        self.logs[source].end = self.draw.cursor(source);
    }

    fn ends_window(&self) -> bool {
        self.draw.ends_window()
    }

    fn origins(&self) -> &[BlockOrigin] {
        self.draw.origins()
    }

    fn transform(&self, documents: &[Document]) -> Result<WindowPieces> {
        self.draw.transform(documents)
    }
}

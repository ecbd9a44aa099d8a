//! The one place where a window's documents go through the job's transform, which the workers run.

use std::sync::{Arc, Mutex};
use std::time::Instant;

use super::document::{BlockOrigin, Document, WindowPieces};
use crate::blocks::{Block, Corpus, DrawnTokens};
use crate::error::{Result, contain_panic};
use crate::ledger::Stage;
use crate::storage::Prefetched;
use crate::sync::{Promise, Unpoisoned, Waiter};
use crate::transform::Piece;

/// A task has about this many tokens, which makes handing it over cheap.
const TOKENS_A_TASK: u32 = 1 << 17;

/// What the tasks of one window share. They hold it weakly, so they end when the window is given up.
struct WindowDocuments {
    corpus: Arc<Corpus>,
    blocks: Vec<Arc<Promise<Block>>>,
    origins: Vec<BlockOrigin>,
    documents: Vec<Document>,
}

pub fn transform(
    corpus: &Arc<Corpus>,
    (blocks, origins): (&[Arc<Promise<Block>>], &[BlockOrigin]),
    documents: &[Document],
    waiter: &dyn Waiter,
) -> Result<WindowPieces> {
    if corpus.transform.is_none() {
        return Ok(WindowPieces::default());
    }
    let (blocks, origins) = (blocks.to_vec(), origins.to_vec());
    let shared =
        WindowDocuments { corpus: corpus.clone(), blocks, origins, documents: documents.to_vec() };
    let (shared, mut tasks) = (Arc::new(shared), Vec::new());
    let waits_for_network = corpus.fetchers.as_ref().filter(|_| corpus.reads_tokens_late());
    let (mut start, mut tokens) = (0, 0u32);
    for (end, document) in (1..).zip(documents) {
        tokens = tokens.saturating_add(document.len);
        if tokens >= TOKENS_A_TASK || end == documents.len() {
            let (own, promise) = (start..end, Arc::new(Promise::default()));
            let (wanted, kept) = (Arc::downgrade(&shared), promise.clone());
            waits_for_network.unwrap_or(&corpus.pool).run(move |_| {
                if let Some(shared) = wanted.upgrade() {
                    kept.keep(
                        contain_panic(|| shared.pieces(&shared.documents[own])).map(Mutex::new),
                    );
                }
            });
            tasks.push(promise);
            (start, tokens) = (end, 0);
        }
    }
    let mut all = Vec::with_capacity(documents.len());
    for task in tasks {
        all.append(&mut task.wait(waiter)?.as_ref().map_err(Clone::clone)?.lock().unpoisoned());
    }
    Ok(WindowPieces(all))
}

impl WindowDocuments {
    fn pieces(&self, documents: &[Document]) -> Result<Vec<Vec<Piece>>> {
        let (corpus, started, mut ids) = (&*self.corpus, Instant::now(), Vec::new());
        let transform = corpus.transform.as_ref().expect("no task is made without one");
        let draw = |document: &Document| {
            let block = self.blocks[document.block as usize].get().expect("it was read");
            let BlockOrigin { source, epoch, pass } = self.origins[document.block as usize];
            let drawn = document.drawn(corpus, block, [epoch, pass]);
            Ok(transform.lot(&corpus.job, &corpus.sources[source], &drawn)?.map(|lot| (lot, drawn)))
        };
        let taken = documents.iter().map(draw).collect::<Result<Vec<_>>>()?;
        let fetch = |(_, it): &(_, DrawnTokens)| it.block.prefetch(it.index, it.tokens.clone());
        let _fetched: Prefetched = taken.iter().flatten().map(fetch).collect();
        let pieces = taken.iter().map(|taken| match taken {
            Some((lot, drawn)) => transform.pieces(*lot, drawn, &mut ids),
            None => Ok(Vec::new()),
        });
        let pieces = pieces.collect();
        corpus.effort.add(Stage::Tokenize, started.elapsed());
        pieces
    }
}

//! Whether a document comes in a pass, by `exclude` and `keep`. docs/internals/stream.md specifies
//! the draw.

use std::sync::Arc;

use super::document::{Document, Omitted};
use crate::blocks::{Block, Corpus, Scan};
use crate::error::Result;
use crate::order::{Purpose, Rng};
use crate::sync::Waiter;

/// A source gives nothing if its documents' chances add up to less than this.
const LEAST_DOCUMENTS_A_PASS: f64 = 1e-3;

/// Why a document of a block does not come in the `pass` of the `epoch` whose order its source is in.
pub fn omitted(block: &Block, index: usize, seed: u64, [epoch, pass]: [u64; 2]) -> Option<Omitted> {
    let id = block.document_id(index)?;
    if block.is_excluded(index) {
        return Some(Omitted::Excluded);
    }
    let chance = block.chance(index);
    let is_kept = || Rng::new(seed, Purpose::Keep, &[epoch, pass, id.value()]).wins(chance);
    (chance < 1.0 && !is_kept()).then_some(Omitted::Unkept)
}

/// Whether a source that has given nothing in a whole pass may well do so in a later one.
pub fn was_unlucky(corpus: &Arc<Corpus>, source: usize, waiter: &dyn Waiter) -> Result<bool> {
    if !corpus.sources[source].steering.has_keep() {
        return Ok(false);
    }
    let (mut scan, mut expected) = (Scan::of_source(corpus, source), 0.0);
    while expected < LEAST_DOCUMENTS_A_PASS {
        waiter.check()?;
        let Some(block) = scan.next(waiter)? else { return Ok(false) };
        let may_come = |&index: &usize| {
            let first_target = corpus.has_examples.then(|| block.first_target(index)).flatten();
            let whole = Document::whole(block.document_len(index), first_target);
            !block.is_excluded(index) && whole.kept(&corpus.job) > 0
        };
        let documents = (0..block.document_count()).filter(may_come);
        expected += documents.map(|index| block.chance(index)).sum::<f64>();
    }
    Ok(true)
}

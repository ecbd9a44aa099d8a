//! A block's documents through the job's transform.

use std::ops::Range;
use std::sync::Arc;

use super::block::Block;
use super::source::Source;
use crate::error::{Result, fail};
use crate::format::Lookup;
use crate::job::{Job, Overflow};
use crate::tokenize::Tokenizer;
use crate::transform::{Fim, Lot, Masking, Piece};

pub enum Transform {
    Fim(Fim),
    Masking(Masking),
}

/// Some tokens of a block's document, as one pass has drawn them.
pub struct DrawnTokens<'a> {
    pub block: &'a Block,
    pub index: usize,
    /// Whether the document has a loss mask.
    pub is_example: bool,
    /// Those that are kept.
    pub tokens: Range<u32>,
    /// Whether more were drawn than a row holds, and what is to happen then.
    pub is_too_long: bool,
    pub overflow: Overflow,
    /// The epoch whose order its source is in, and the pass there.
    pub epoch_and_pass: [u64; 2],
}

impl Transform {
    /// A replan's former stream has its settings in its sources' steering, so they are taken from there.
    pub fn of(
        job: &Job,
        sources: &[Arc<Source>],
        tokenizer: &Arc<Tokenizer>,
    ) -> Result<Option<Self>> {
        if let Some(rate) = job.masking() {
            return Masking::new(tokenizer, rate, job.seq_len).map(|it| Some(Self::Masking(it)));
        }
        let mut entries = sources.iter().flat_map(|source| &source.steering.entries);
        let fim = entries.find_map(|entry| entry.fim.as_ref());
        fim.map(|fim| Fim::new(tokenizer, fim, job.seq_len).map(Self::Fim)).transpose()
    }

    /// The document's lot, if the transform takes it in this pass.
    pub fn lot(&self, job: &Job, source: &Source, drawn: &DrawnTokens) -> Result<Option<Lot>> {
        let &DrawnTokens { block, index, epoch_and_pass, .. } = drawn;
        let locator = block.locator(index);
        let entry = source.listing.files[locator.file as usize].entry;
        let (chance, cure) = match (self, source.steering.fim(entry)) {
            (Self::Masking(_), _) => {
                (1.0, "objective \"masked\" needs plain text: make that with template")
            }
            (Self::Fim(_), Some(fim)) => {
                (fim.rate, "fim_rate needs plain text: give its entry of data a fim_rate of 0")
            }
            (Self::Fim(_), None) => return Ok(None),
        };
        if drawn.is_example {
            let record = source.describe(locator, Lookup::IfNear);
            fail!(Settings, "{record}: it is an example or has a loss mask, and {cure}");
        }
        let id = block.document_id(index).expect("a source with a transform names its documents");
        Ok(Some(Lot { seed: job.seed, epoch_and_pass, id }).filter(|lot| lot.wins(chance)))
    }

    /// The document's pieces, or none if it stays as it is after all. `ids` is a buffer.
    pub fn pieces(&self, lot: Lot, drawn: &DrawnTokens, ids: &mut Vec<u32>) -> Result<Vec<Piece>> {
        let DrawnTokens { block, index, tokens, is_too_long, overflow, .. } = drawn;
        ids.clear();
        block.append_ids(*index, tokens.clone(), ids)?;
        let mut pieces = match self {
            Self::Fim(fim) => fim.pieces(lot, tokens.start, ids, *is_too_long),
            Self::Masking(masking) => masking.pieces(lot, tokens.start, ids),
        };
        if matches!(overflow, Overflow::Truncate | Overflow::Drop) {
            pieces.truncate(1);
            for Piece { covers, lost, .. } in &mut pieces {
                (*lost, covers.end) = (tokens.end - covers.end, tokens.end);
            }
        }
        // Tokens that are not in memory would be read a second time.
        if !block.holds_ids() {
            pieces.iter_mut().try_for_each(|piece| piece.detach(tokens.start, ids))?;
        }
        Ok(pieces)
    }
}

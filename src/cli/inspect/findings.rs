//! One reading of a source, or of a sample of it.

use std::num::NonZeroU32;
use std::sync::Arc;

use crate::blocks::{BadRecord, Corpus, Scan};
use crate::cli::progress::Progress;
use crate::error::Result;
use crate::job::Job;
use crate::ledger::{Counts, RespellingCounts};
use crate::stream::Document;

/// Few are shown, because finding a bad record's line means reading its file up to it.
const BAD_RECORDS_SHOWN: usize = 5;

/// What one reading of the data, or of a sample, has found.
pub struct Findings {
    /// Each document's length, in the order of the first epoch.
    pub lengths: Vec<u32>,
    /// Each document's first target. The list is empty unless the data has examples.
    pub first_targets: Vec<Option<NonZeroU32>>,
    pub counts: Counts,
    pub respellings: RespellingCounts,
    /// A block tells only its first bad record. These are the earliest of those.
    pub bad: Vec<BadRecord>,
    pub share_read: f64,
}

impl Findings {
    /// The tokens that a job keeps of one pass.
    pub fn pass_tokens(&self, job: &Job) -> u64 {
        let kept = self.lengths.iter().enumerate().map(|(at, &len)| {
            let first_target = self.first_targets.get(at).copied().flatten();
            u64::from(Document { block: 0, index: 0, start: 0, len, first_target }.kept(job))
        });
        (kept.sum::<u64>() as f64 / self.share_read).round() as u64
    }
}

pub fn read(corpus: &Arc<Corpus>, source: usize, sample: f64) -> Result<Findings> {
    let all_bytes = corpus.sources[source].bytes();
    let enough = (all_bytes as f64 * sample).ceil() as u64;
    let (mut scan, mut progress, mut bytes) =
        (Scan::of_source(corpus, source), Progress::new(0, enough), 0);
    let (mut lengths, mut counts, mut bad) = (Vec::new(), Counts::default(), Vec::new());
    let (mut first_targets, mut respellings) = (Vec::new(), RespellingCounts::default());
    while let Some(block) = scan.next(&|| true)? {
        let before = lengths.len();
        lengths.extend((0..block.document_count()).map(|index| block.document_len(index)));
        if corpus.has_examples {
            first_targets
                .extend((0..block.document_count()).map(|index| block.first_target(index)));
        }
        counts += Counts {
            documents: block.document_count() as u64,
            tokens: lengths[before..].iter().map(|&len| u64::from(len)).sum(),
            ..Counts::of_records(&block.ledger)
        };
        respellings += block.respellings;
        bad.extend(block.first_bad.clone());
        bad.sort_by_key(|record| record.locator);
        bad.truncate(BAD_RECORDS_SHOWN);

        bytes += block.source_bytes;
        progress.set(bytes, counts.tokens);
        if (enough..all_bytes).contains(&bytes) && !lengths.is_empty() {
            return Ok(Findings {
                lengths,
                first_targets,
                counts,
                respellings,
                bad,
                share_read: bytes as f64 / all_bytes as f64,
            });
        }
    }
    Ok(Findings { lengths, first_targets, counts, respellings, bad, share_read: 1.0 })
}

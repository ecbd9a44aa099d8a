//! One reading of a source, or of a sample of it.

use std::collections::HashSet;
use std::num::NonZeroU32;
use std::sync::Arc;

use super::ranges::{Ranges, Sampled};
use crate::blocks::{BadRecord, Block, Corpus, Scan};
use crate::cli::progress::Progress;
use crate::error::Result;
use crate::job::Overflow;
use crate::ledger::{Counts, RespellingCounts};
use crate::record::DocumentId;
use crate::stream::{Document, LongExamples, Omitted, count_pair_targets, omitted};
use crate::transform::Piece;

/// Few are shown, because finding a bad record's line means reading its file up to it.
const BAD_RECORDS_SHOWN: usize = 5;

/// What one reading of the data, or of a sample, has found.
#[derive(Default)]
pub struct Findings {
    /// Each document's length, in the order of the first epoch.
    pub lengths: Vec<u32>,
    /// Each document's first target. The list is empty unless the data has examples.
    pub first_targets: Vec<Option<NonZeroU32>>,
    /// Whether the first pass leaves each out. The list is empty without `exclude` and `keep`.
    pub omitted: Vec<Option<Omitted>>,
    pub overflows: Vec<Overflow>,
    /// What the first pass makes of each, without the ids. The list is empty without a transform.
    pub pieces: Vec<Vec<Piece>>,
    pub long_examples: LongExamples,
    /// The tokens that are kept of each document, weighed by its chance.
    pub expected_tokens: f64,
    pub counts: Counts,
    pub respellings: RespellingCounts,
    /// A block tells only its first bad record. These are the earliest of those.
    pub bad: Vec<BadRecord>,
    /// The tokens that the job keeps and that get the loss, if no document is split.
    pub trained_tokens: u64,
    /// The tokens of the documents that lose the draw of `keep` in the first pass.
    pub unkept_tokens: u64,
    pub excluded_ids: HashSet<DocumentId>,
    pub share_read: f64,
    pub ranges: Option<Ranges>,
}

impl Findings {
    /// The tokens that the job keeps of a pass, on average.
    pub fn pass_tokens(&self) -> u64 {
        (self.expected_tokens / self.share_read).round() as u64
    }

    /// Returns the block's counts.
    fn add(&mut self, block: &Block, corpus: &Corpus) -> Result<Counts> {
        let (mut counts, job) = (Counts::of_records(&block.ledger), &corpus.job);
        let is_steered = corpus.sources[block.source].steering.is_set();
        for index in 0..block.document_count() {
            let (len, first_target) = (block.document_len(index), block.first_target(index));
            let first_target = first_target.filter(|_| corpus.has_examples);
            let omitted = omitted(block, index, job.seed, [0, 0]);
            let overflow = corpus.overflow(block, index);
            self.lengths.push(len);
            self.overflows.push(overflow);
            self.first_targets.extend(corpus.has_examples.then_some(first_target));
            self.omitted.extend(is_steered.then_some(omitted));
            let whole =
                Document { index: index as u32, overflow, ..Document::whole(len, first_target) };
            let pieces = first_pieces(corpus, block, &Document { omitted, ..whole })?;
            let transformed_targets = pieces.iter().map(|it| u64::from(it.count_targets()));
            let transformed_targets = transformed_targets.reduce(|a, b| a + b);
            self.pieces.extend(
                corpus
                    .transform
                    .is_some()
                    .then(|| pieces.into_iter().map(Piece::without_ids).collect()),
            );
            if block.is_excluded(index) {
                counts.excluded_documents += 1;
                self.excluded_ids.extend(block.document_id(index));
                continue;
            }
            counts += Counts { documents: 1, tokens: len.into(), ..Counts::default() };

            if omitted == Some(Omitted::Unkept) {
                self.unkept_tokens += u64::from(len);
            }

            if block.chance(index) > 0.0 {
                self.long_examples.add(corpus, block, index);
            }
            self.expected_tokens += f64::from(whole.kept(job)) * block.chance(index);
            let kept = Document { omitted, ..whole }.kept(job);
            let masked =
                block.untrained(index, 1).map(|run| (run.start.max(1)..run.end.min(kept)).len());
            let targets = ((1..kept).len() - masked.sum::<usize>()) as u64;
            let targets =
                if job.has_pairs() { count_pair_targets(block, index, kept) } else { targets };
            self.trained_tokens += transformed_targets.unwrap_or(targets);
        }
        self.counts += counts;
        self.respellings += block.respellings;
        self.bad.extend(block.first_bad.clone());
        self.bad.sort_by_key(|record| record.locator);
        self.bad.truncate(BAD_RECORDS_SHOWN);
        Ok(counts)
    }
}

fn first_pieces(corpus: &Corpus, block: &Block, document: &Document) -> Result<Vec<Piece>> {
    let transform = corpus.transform.as_ref().filter(|_| document.kept(&corpus.job) > 0);
    let Some(transform) = transform else { return Ok(Vec::new()) };
    let drawn = document.drawn(corpus, block, [0, 0]);
    let lot = transform.lot(&corpus.job, &corpus.sources[block.source], &drawn)?;
    lot.map_or(Ok(Vec::new()), |lot| transform.pieces(lot, &drawn, &mut Vec::new()))
}

pub fn read(corpus: &Arc<Corpus>, source: usize, sample: f64) -> Result<Findings> {
    let all_bytes = corpus.sources[source].bytes();
    let enough = (all_bytes as f64 * sample).ceil() as u64;
    let (mut scan, mut progress) = (Scan::of_source(corpus, source), Progress::new(0, enough));
    let (mut findings, mut sampled, mut bytes) = (Findings::default(), Vec::new(), 0);
    while let Some(block) = scan.next(&|| true)? {
        let (counts, source_bytes) = (findings.add(block, corpus)?, block.source_bytes);
        if sample < 1.0 {
            sampled.push(Sampled::new(scan.lane, source_bytes, &counts));
        }
        bytes += source_bytes;
        progress.set(bytes, findings.counts.tokens);
        // One block shows nothing of how the data varies.
        if (enough..all_bytes).contains(&bytes) && !findings.lengths.is_empty() && sampled.len() > 1
        {
            let share_read = bytes as f64 / all_bytes as f64;
            let ranges = Some(Ranges::of(sampled, share_read));
            return Ok(Findings { share_read, ranges, ..findings });
        }
    }
    Ok(Findings { share_read: 1.0, ..findings })
}

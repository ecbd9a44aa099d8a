//! What `inspect` reports. As JSON it is version 1, which docs/internals/stored-formats.md
//! describes.

use std::num::NonZeroU32;

use serde::Serialize;

use super::findings::Findings;
use super::forecast::Forecast;
use super::ranges::Ranges;
use super::warnings::{unmatched_ids, warnings};
use crate::blocks::{BadRecord, Corpus, FileSummary, Warning};
use crate::catalog::LeftOutBy;
use crate::error::Result;
use crate::job::{Job, Overflow, Packing, Ramp};
use crate::ledger::{Counts, Ledger, Respelled};
use crate::state::WindowStart;
use crate::stream::{Arrangement, Document, Documents, Omitted, WindowPieces};
use crate::transform::Piece;

const JSON_VERSION: u32 = 1;

/// Under a sample, counts are estimates for all of the data.
#[derive(Serialize)]
pub struct Report {
    version: u32,
    pub files: Vec<File>,
    pub files_passed_over: Vec<String>,
    /// The rule that leaves out each of those.
    pub passed_over_as: Vec<LeftOutBy>,
    pub share_read: f64,
    #[serde(flatten)]
    pub counts: Counts,
    pub trained_tokens: u64,
    pub unkept_tokens: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ranges: Option<Ranges>,
    pub spellings: Vec<Respelled>,
    pub lengths: Option<Lengths>,
    pub histogram: Vec<Bin>,
    pub seq_len: u32,
    pub global_batch_size: Ramp,
    pub packings: Vec<Packed>,
    #[serde(rename = "plan", skip_serializing_if = "Option::is_none")]
    pub forecast: Option<Forecast>,
    pub bad_record_messages: Vec<String>,
    pub warnings: Vec<Warning>,
}

#[derive(Serialize)]
pub struct File {
    pub path: String,
    pub bytes: u64,
    pub format: String,
}

#[derive(Serialize)]
pub struct Lengths {
    pub min: u32,
    pub median: u32,
    pub mean: f64,
    pub p90: u32,
    pub p99: u32,
    pub max: u32,
}

/// The documents with `min` to `max` tokens.
#[derive(Serialize)]
pub struct Bin {
    pub min: u32,
    pub max: u32,
    pub documents: u64,
    pub tokens: u64,
}

/// The first epoch under one packing.
#[derive(Serialize)]
pub struct Packed {
    pub packing: Packing,
    pub rows: u64,
    pub steps: u64,
    pub fill: f64,
    /// Split, truncated or cropped.
    pub cut_documents: u64,
    pub dropped_documents: u64,
    /// Truncated, cropped or dropped.
    pub lost_tokens: u64,
}

impl Report {
    pub fn new(
        job: &Job,
        corpus: &Corpus,
        mixture: Option<&Corpus>,
        files: Vec<FileSummary>,
        findings: Findings,
        forecast: Option<Forecast>,
        global_batch_size: Ramp,
    ) -> Result<Self> {
        let source = &corpus.sources[0];
        let Findings {
            mut lengths,
            first_targets,
            omitted,
            overflows,
            pieces,
            long_examples,
            mut counts,
            respellings,
            bad,
            trained_tokens,
            unkept_tokens,
            excluded_ids,
            share_read,
            ranges,
            ..
        } = findings;
        let scale = |count: u64| (count as f64 / share_read).round() as u64;
        let packings = [Packing::BestFit, Packing::Concat, Packing::Pad, Packing::Crop];
        let unplanned = Unplanned {
            lengths: &lengths,
            first_targets: &first_targets,
            omitted: &omitted,
            overflows: &overflows,
            pieces: &pieces,
        };
        let keeps_pieces = |it: &Packing| matches!(it, Packing::BestFit | Packing::Pad);
        let may_cut = corpus.transform.is_none() && !job.has_pairs();
        let packings = packings.into_iter().filter(|it| may_cut || keeps_pieces(it));
        let packings = Vec::from_iter(
            packings.map(|packing| pack(job, packing, unplanned, &global_batch_size, scale)),
        );
        counts.each_mut().into_iter().for_each(|count| *count = scale(*count));
        let spellings = respellings.met().map(|it| Respelled { records: scale(it.records), ..it });
        let mut omitted = omitted.into_iter();
        lengths.retain(|_| omitted.next().flatten() != Some(Omitted::Excluded));
        lengths.sort_unstable();
        let files = files.into_iter().map(|file| File {
            path: file.path.display().to_string(),
            bytes: file.bytes,
            format: file.format,
        });
        let passed_over = source.listing.passed_over.iter().map(|it| it.0.display().to_string());
        let mut warnings =
            warnings(job, corpus, mixture, &counts, long_examples, forecast.as_ref());
        warnings.extend(unmatched_ids(corpus, &excluded_ids).filter(|_| ranges.is_none()));
        let example = |bad: &BadRecord| source.error_at(bad.locator, &bad.cause).to_string();
        Ok(Self {
            version: JSON_VERSION,
            files: files.collect(),
            files_passed_over: passed_over.collect(),
            passed_over_as: source.listing.passed_over.iter().map(|it| it.1).collect(),
            share_read,
            counts,
            trained_tokens: scale(trained_tokens),
            unkept_tokens: scale(unkept_tokens),
            ranges,
            spellings: spellings.collect(),
            lengths: summarize(&lengths),
            histogram: histogram(&lengths, scale),
            seq_len: job.seq_len,
            global_batch_size,
            packings: packings.into_iter().collect::<Result<_>>()?,
            bad_record_messages: bad.iter().map(example).collect(),
            warnings,
            forecast,
        })
    }
}

fn sum(lengths: &[u32]) -> u64 {
    lengths.iter().map(|&len| u64::from(len)).sum()
}

fn summarize(sorted: &[u32]) -> Option<Lengths> {
    let percentile = |percent: usize| sorted[(sorted.len() * percent).div_ceil(100) - 1];
    Some(Lengths {
        min: *sorted.first()?,
        median: percentile(50),
        mean: sum(sorted) as f64 / sorted.len() as f64,
        p90: percentile(90),
        p99: percentile(99),
        max: percentile(100),
    })
}

/// Bins end at powers of two, as rows usually do.
fn histogram(mut sorted: &[u32], scale: impl Fn(u64) -> u64) -> Vec<Bin> {
    let mut bins: Vec<Bin> = Vec::new();
    while let Some(shortest) = sorted.first() {
        let max = bins.last().map_or(shortest.next_power_of_two(), |bin| 2 * bin.max);
        let inside;
        (inside, sorted) = sorted.split_at(sorted.partition_point(|&len| len <= max));
        let (documents, tokens) = (scale(inside.len() as u64), scale(sum(inside)));
        bins.push(Bin { min: max / 2 + 1, max, documents, tokens });
    }
    bins
}

/// Plans every window as the daemon does, so the figures are those of a run and not a model of one.
fn pack(
    job: &Job,
    packing: Packing,
    mut documents: Unplanned,
    global_batch_size: &Ramp,
    scale: impl Fn(u64) -> u64,
) -> Result<Packed> {
    let job = match packing {
        Packing::Crop => Job { packing, overlap: 0, ..job.clone() },
        _ => Job { packing, ..job.clone() },
    };
    let (mut start, mut rows, mut ledger) = (WindowStart::of_epoch(0, 0), 0, Ledger::default());
    loop {
        let arrangement = Arrangement::make(&job, &start, &mut documents)?;
        rows += arrangement.rows.len() as u64;
        ledger += arrangement.ledger;
        if arrangement.ends_epoch {
            break;
        }
        (start.index, start.carried) = (start.index + 1, arrangement.carried);
    }
    let lost = ledger.truncated_tokens + ledger.cropped_tokens + ledger.dropped_tokens;
    let cut = ledger.split_documents + ledger.truncated_documents + ledger.cropped_documents;
    let delivered = ledger.tokens + ledger.repeated_tokens + ledger.added_tokens
        - lost
        - ledger.excluded_tokens
        - ledger.unkept_tokens;
    Ok(Packed {
        packing,
        rows: scale(rows),
        steps: global_batch_size.steps_for(scale(rows)),
        fill: delivered as f64 / (rows * u64::from(job.seq_len)).max(1) as f64,
        cut_documents: scale(cut),
        dropped_documents: scale(ledger.dropped_documents),
        lost_tokens: scale(lost),
    })
}

/// The documents that are still to be planned.
#[derive(Clone, Copy)]
struct Unplanned<'a> {
    lengths: &'a [u32],
    first_targets: &'a [Option<NonZeroU32>],
    omitted: &'a [Option<Omitted>],
    overflows: &'a [Overflow],
    /// Those of all documents, planned or not. A document's index counts from their end.
    pieces: &'a [Vec<Piece>],
}

impl Documents for Unplanned<'_> {
    fn peek(&mut self) -> Result<Option<Document>> {
        let first_target = self.first_targets.first().copied().flatten();
        let omitted = self.omitted.first().copied().flatten();
        Ok(self.lengths.first().map(|&len| Document {
            index: self.lengths.len() as u32,
            omitted,
            overflow: self.overflows[0],
            ..Document::whole(len, first_target)
        }))
    }

    fn advance(&mut self, _: u32) {
        self.lengths.split_off_first();
        self.overflows.split_off_first();
        self.first_targets.split_off_first();
        self.omitted.split_off_first();
    }

    fn transform(&self, documents: &[Document]) -> Result<WindowPieces> {
        let own = |it: &Document| self.pieces.iter().nth_back(it.index as usize - 1).cloned();
        Ok(WindowPieces(documents.iter().map_while(own).collect()))
    }
}

//! What a record holds, once it has been parsed.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::error::RecordError;
use super::example::Example;
use super::id::DocumentId;
use super::revision::Revisions;
use super::values::MaybeValues;
use crate::ledger::{Ledger, Respellings};

pub struct Record<'a> {
    pub content: Content<'a>,
    /// Whether lone surrogates were replaced.
    pub repaired: bool,
    pub respellings: Respellings,
    pub revisions: Revisions,
    /// Why the record gives no document, whatever its content.
    pub left_out: Option<LeftOut>,
    /// It is there under `id_key`, `carry`, or an expression in `keep` or `loss_weight`,
    /// unless the record is left out.
    pub labels: Option<Box<RecordLabels>>,
}

pub struct RecordLabels {
    pub id: Option<DocumentId>,
    /// An error makes the record bad. It still gives its documents, which then never come, so that
    /// positions mean the same under another `keep`, `carry` or `loss_weight`.
    pub chance: Result<f64, RecordError>,
    pub values: MaybeValues,
}

/// Why a sound record is not trained on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum LeftOut {
    /// The record fails `where`, and its content is not read.
    Filtered,
    /// `holdout` puts the record in the other split.
    HeldOut,
    /// The record's own label calls its answer a bad one.
    Rejected,
}

#[derive(Clone, Copy)]
pub enum Content<'a> {
    Text(&'a str),
    Ids(Ids<'a>),
    Example(&'a Example),
    /// A blank line, which is no document and is not counted.
    Blank,
}

impl<'a> From<Content<'a>> for Record<'a> {
    fn from(content: Content<'a>) -> Self {
        let (respellings, revisions) = Default::default();
        Self { content, repaired: false, respellings, revisions, left_out: None, labels: None }
    }
}

impl Record<'_> {
    pub fn filtered() -> Self {
        Self { left_out: Some(LeftOut::Filtered), ..Content::Blank.into() }
    }
}

impl LeftOut {
    pub fn count_in(self, ledger: &mut Ledger) {
        match self {
            Self::Filtered => ledger.filtered_records += 1,
            Self::HeldOut => ledger.held_out_records += 1,
            Self::Rejected => ledger.rejected_records += 1,
        }
    }
}

/// Ids that are not yet checked against a vocabulary.
#[derive(Clone, Copy, Debug)]
pub struct Ids<'a> {
    pub ids: &'a [i64],
    /// The runs of ids that get no loss, in order.
    pub untrained: &'a [Range<u32>],
    /// The start of each document but the first, if the ids are several documents.
    pub cuts: &'a [u32],
    /// Whether a named `eos` ends each document.
    pub takes_eos: bool,
}

impl<'a> Ids<'a> {
    /// Each document's ids, and its runs that get no loss.
    pub fn documents(self) -> impl Iterator<Item = (&'a [i64], impl Iterator<Item = Range<u32>>)> {
        let starts = std::iter::once(0).chain(self.cuts.iter().copied());
        let ends = self.cuts.iter().copied().chain([self.ids.len() as u32]);
        starts.zip(ends).map(move |(start, end)| {
            let first = self.untrained.partition_point(|run| run.end <= start);
            let runs = self.untrained[first..].iter().take_while(move |run| run.start < end);
            let runs = runs.map(move |run| run.start.max(start) - start..run.end.min(end) - start);
            (&self.ids[start as usize..end as usize], runs)
        })
    }
}

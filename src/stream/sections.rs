//! A window in which a source starts again, cut so that its passes reach the trainer in order.
//!
//! Shuffled as a whole, such a window would repeat some of a small source's documents while others
//! were unseen. Each section is packed and delivered before the next. Sections cost some padding, so
//! they are no shorter than they need be.

use std::collections::BTreeMap;

use super::document::{BlockOrigin, Document};
use crate::frozen::{SECTION_ROWS, SECTIONS_A_PASS};
use crate::pack::{Rows, Segment, best_fit};

/// The documents with which the second and later sections start.
#[derive(Default)]
pub struct Sections(Vec<u32>);

impl Sections {
    /// Sorts each source's documents by pass, among the indices that they have, and cuts where a pass
    /// begins. `tokens` gives a document's length as it is delivered.
    pub fn cut(
        documents: &mut [Document],
        origins: &[BlockOrigin],
        tokens: impl Fn(&Document) -> u32,
        seq_len: u32,
    ) -> Self {
        let mut passes = BTreeMap::new();
        for &BlockOrigin { source, pass, .. } in origins {
            passes.entry(source).or_insert(pass..pass).end = pass;
        }
        passes.retain(|_, passes| !passes.is_empty());
        if passes.is_empty() {
            return Self::default();
        }
        let origin = |document: &Document| origins[document.block as usize];
        let mut indices: BTreeMap<_, Vec<usize>> =
            passes.keys().map(|&source| (source, Vec::new())).collect();
        for (at, document) in documents.iter().enumerate() {
            indices.entry(origin(document).source).and_modify(|indices| indices.push(at));
        }
        let all_tokens: u64 = documents.iter().map(|it| u64::from(tokens(it))).sum();
        // For each document that begins a pass, the tokens that a section needs before it may end.
        let mut beginnings = BTreeMap::new();
        for indices in indices.values() {
            let mut own: Vec<_> = indices.iter().map(|&at| documents[at]).collect();
            own.sort_by_key(|document| origin(document).pass);
            indices.iter().zip(&own).for_each(|(&at, &document)| documents[at] = document);
            let begins = |&at: &usize| origin(&own[at]).pass != origin(&own[at - 1]).pass;
            let begun: Vec<_> = (1..own.len()).filter(begins).map(|at| indices[at]).collect();
            let least = all_tokens / SECTIONS_A_PASS / begun.len().max(1) as u64;
            beginnings.extend(
                begun.into_iter().map(|at| (at, least.max(SECTION_ROWS * u64::from(seq_len)))),
            );
        }

        let (mut starts, mut held, mut needed) = (Vec::new(), 0, u64::MAX);
        let mut beginnings = beginnings.into_iter().peekable();
        for (at, document) in documents.iter().enumerate() {
            needed = beginnings
                .next_if(|&(begins, _)| begins == at)
                .map_or(needed, |(_, least)| least.min(needed));
            if held >= needed {
                starts.push(at as u32);
                (held, needed) = (0, u64::MAX);
            }
            held += u64::from(tokens(document));
        }
        Self(starts)
    }

    /// Packs each section apart. The pieces are in the order of their documents.
    pub fn best_fit(&self, mut pieces: &[Segment], seq_len: u32) -> Rows {
        let mut sections = self.0.iter().chain([&u32::MAX]).map(|&end| {
            let section;
            (section, pieces) =
                pieces.split_at(pieces.partition_point(|piece| piece.document < end));
            best_fit(section, seq_len)
        });
        let mut rows = sections.next().expect("there is a last section");
        sections.for_each(|section| rows.append(section));
        rows
    }

    /// A row goes with the section of its first segment, and keeps its order within that.
    pub fn put_in_order(&self, rows: &mut Rows) {
        if !self.0.is_empty() {
            rows.sort_by_first(|first| self.0.partition_point(|&start| start <= first.document));
        }
    }
}

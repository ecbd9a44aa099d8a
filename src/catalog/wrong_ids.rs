//! Ids in an `exclude` list that were rounded or mistyped, and so would leave out nothing.
//!
//! Hashes are spread so thinly that two are hardly ever alike by chance. Ids that come from `id_key`
//! may be neighbours or round numbers, so none of this holds for them.

use ahash::AHashMap;

use crate::record::DocumentId;

/// Only this many ids at a list's end are compared with the documents. People add to the end, and
/// with more ids a large corpus would have a document that resembles one by chance.
const COMPARED_IDS: usize = 1000;
/// One true id in 60 looks rounded, so this many in a row do not in any list that can be read.
const ROUNDED_RUN: usize = 7;
/// This many are enough if they are the whole list.
const ROUNDED_LIST: usize = 3;
/// One slip leaves either this many digits at an id's start intact, or those at its end.
const INTACT_DIGITS: u32 = 8;

/// An id with its line, or its place in the list.
pub type Listed = (DocumentId, usize);

/// The first id that is sure to have gone through a floating-point number.
pub fn first_rounded(ids: &[Listed]) -> Option<Listed> {
    // A smaller number fits a float as it is. A power of two is a placeholder, and was no hash.
    let large = |(id, _): &Listed| {
        Some(id.value()).filter(|&id| id >= 1 << f64::MANTISSA_DIGITS && !id.is_power_of_two())
    };
    let is_coarse = |listed: &&Listed| {
        large(listed)
            .is_some_and(|id| id.trailing_zeros() >= 36 || id.is_multiple_of(10u64.pow(11)))
    };
    // pandas gives the float's own value. JavaScript and spreadsheets fill up with zeros.
    let looks_rounded = |listed: &Listed| {
        large(listed).is_some_and(|id| id as f64 as u64 == id || id.is_multiple_of(100))
    };
    let mut runs = ids.windows(ids.len().clamp(ROUNDED_LIST, ROUNDED_RUN));
    let run = runs.find(|run| run.iter().all(looks_rounded));
    run.map(|run| &run[0]).or_else(|| ids.iter().find(is_coarse)).copied()
}

/// The last ids of a list, by their first digits and by their last.
#[derive(Default)]
pub struct Lookalikes(AHashMap<u64, Vec<Listed>>);

impl Lookalikes {
    pub fn of(ids: &[Listed]) -> Self {
        let mut by_end = AHashMap::<_, Vec<_>>::new();
        for &listed in ids.iter().rev().take(COMPARED_IDS) {
            ends(listed.0).into_iter().for_each(|end| by_end.entry(end).or_default().push(listed));
        }
        Self(by_end)
    }

    /// An id in the list that must have been meant for this document, whose own is not there.
    pub fn find(&self, document: DocumentId) -> Option<Listed> {
        let mut alike = ends(document).into_iter().filter_map(|end| self.0.get(&end)).flatten();
        alike.find(|(listed, _)| is_meant_for(listed.value(), document.value())).copied()
    }
}

fn ends(id: DocumentId) -> [u64; 2] {
    let id = id.value();
    [id / 10u64.pow(id.ilog10() + 1 - INTACT_DIGITS), id % 10u64.pow(INTACT_DIGITS)]
}

/// Whether `listed` is `id` rounded, cut short, or with one slip in its digits.
fn is_meant_for(listed: u64, id: u64) -> bool {
    let (written, digits) = (listed.to_string(), id.to_string());
    let zeros = written.len() - written.trim_end_matches('0').len();
    let step = 10u64.pow(zeros as u32).max(1 << listed.trailing_zeros());
    // JavaScript rounds twice: to a multiple of up to 1,024, and then to one of 100.
    listed.abs_diff(id) / 16 < step
        || digits.starts_with(&written)
        || strsim::osa_distance(&written, &digits) == 1
}

//! The documents of a flat token file that start within a range of its tokens.
//!
//! Every document starts in exactly one range, so ranges can be read in any order with no index.

use std::ops::Range;

use crate::error::Result;

/// The size of the first read past a range's end, which usually finishes its last document.
const OVERSHOOT_TOKENS: u64 = 4 << 10;

/// The token at which documents are cut.
#[derive(Clone, Copy, Debug)]
pub enum Separator {
    Ends(i64),
    Starts(i64),
    /// No token is known to end a document, so each block is one.
    None,
}

impl Separator {
    fn cuts(self, pair: &[i64]) -> bool {
        match self {
            Self::Ends(id) => pair[0] == id,
            Self::Starts(id) => pair[1] == id,
            Self::None => false,
        }
    }
}

/// The documents that start in `block`, each with the index of its first token. A document starts
/// at the start of the file, at each cut, and at the start of a full block that has no cut, so that
/// none is longer than three blocks. The file has `tokens` tokens, and `read` appends a range of
/// them.
pub fn documents(
    block: Range<u64>,
    tokens: u64,
    separator: Separator,
    read: &mut impl FnMut(Range<u64>, &mut Vec<i64>) -> Result<()>,
) -> Result<Vec<(u64, Vec<i64>)>> {
    // The token before the block tells whether a document starts at its first.
    let (origin, end) = (block.start.saturating_sub(1), block.end.min(tokens));
    let next_end = tokens.min(2 * block.end - block.start);
    let mut ids = Vec::new();
    read(origin..end, &mut ids)?;
    let cuts = (origin + 1..).zip(ids.windows(2)).filter(|(_, pair)| separator.cuts(pair));
    let mut starts: Vec<_> = cuts.map(|(token, _)| token).collect();
    if block.start == 0 || (starts.is_empty() && end == block.end) {
        starts.insert(0, block.start);
    }
    let (mut searched, mut last_end) = (end, end);
    if next_end < 2 * block.end - block.start {
        last_end = next_end;
    }
    while searched < next_end {
        let further = next_end.min(searched + (searched - end).max(OVERSHOOT_TOKENS));
        read(searched..further, &mut ids)?;
        let mut pairs = ids[(searched - 1 - origin) as usize..].windows(2);
        if let Some(at) = pairs.position(|pair| separator.cuts(pair)) {
            last_end = searched + at as u64;
            break;
        }
        searched = further;
    }
    starts.push(last_end);
    let ids_of =
        |span: &[u64]| ids[(span[0] - origin) as usize..(span[1] - origin) as usize].into();
    Ok(starts.windows(2).map(|span| (span[0], ids_of(span))).collect())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn every_token_comes_once_and_only_long_documents_are_cut(
            lengths in prop::collection::vec(1..12usize, 1..9),
            block in 1..20u64,
            starts: bool,
        ) {
            let document = |&len: &usize| {
                let mut ids = vec![7; len];
                ids[if starts { 0 } else { len - 1 }] = 0;
                ids
            };
            let expected: Vec<Vec<i64>> = lengths.iter().map(document).collect();
            let (file, mut found) = (expected.concat(), Vec::new());
            let mut read = |span: Range<u64>, out: &mut Vec<i64>| {
                out.extend(&file[span.start as usize..span.end as usize]);
                Ok(())
            };
            let separator = if starts { Separator::Starts(0) } else { Separator::Ends(0) };
            for start in (0..file.len() as u64).step_by(block as usize) {
                let inside = documents(start..start + block, file.len() as u64, separator, &mut read);
                found.extend(inside.unwrap().into_iter().map(|(_, ids)| ids));
            }
            prop_assert_eq!(found.concat(), &file[..]);
            prop_assert!(found.iter().all(|ids| (1..=3 * block).contains(&(ids.len() as u64))));
            if lengths.iter().all(|&len| len as u64 <= block) {
                prop_assert_eq!(found, expected);
            }
        }
    }
}

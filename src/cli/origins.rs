//! The files and lines of many documents. A plain file's lines are counted once for all of them.

use std::collections::BTreeMap;

use crate::blocks::{Block, Corpus, Locator, Origin};
use crate::error::Result;
use crate::format::RecordPlace;
use crate::record::DocumentId;

/// Lines are counted through this many bytes of local files in a few seconds.
const QUICK_BYTES: u64 = 2 << 30;
/// A remote byte takes about as long as this many local ones.
const REMOTE_COST: u64 = 16;

#[derive(Clone, Copy, PartialEq)]
pub enum LineCounting {
    All,
    /// The other records keep their first byte for a place.
    Quick,
}

pub struct Whereabouts {
    pub id: DocumentId,
    pub source: usize,
    pub origin: Origin,
    /// It is there until the lines before the record have been counted.
    uncounted: Option<Locator>,
}

impl Whereabouts {
    /// The job must name lines and documents.
    pub fn of(corpus: &Corpus, block: &Block, index: usize) -> Result<Self> {
        let is_uncounted = matches!(block.place(index), RecordPlace::Byte(_));
        Ok(Self {
            id: block.document_id(index).expect("the job names its documents"),
            source: block.source,
            origin: block.origin(index, &corpus.sources[block.source])?,
            uncounted: is_uncounted.then(|| block.locator(index)),
        })
    }
}

/// Returns whether all lines were counted.
pub fn count_lines<'a>(
    corpus: &Corpus,
    documents: impl IntoIterator<Item = &'a mut Whereabouts>,
    counting: LineCounting,
) -> Result<bool> {
    let mut by_file = BTreeMap::<_, Vec<_>>::new();
    for document in documents {
        if let Some(Locator { file, offset }) = document.uncounted.take() {
            by_file
                .entry((document.source, file))
                .or_default()
                .push((offset, &mut document.origin));
        }
    }
    let with_cost = |((source, file), mut records): ((usize, u32), Vec<(u64, _)>)| {
        records.sort_by_key(|&(offset, _)| offset);
        let (source, last) = (&corpus.sources[source], records[records.len() - 1].0);
        (if source.is_remote() { last * REMOTE_COST } else { last }, source, file, records)
    };
    let (mut files, mut spent) = (Vec::from_iter(by_file.into_iter().map(with_cost)), 0);
    files.sort_by_key(|&(cost, ..)| cost);
    for (cost, source, file, records) in files {
        spent += cost;
        if counting == LineCounting::Quick && spent > QUICK_BYTES {
            return Ok(false);
        }
        let places = source.places(file, &Vec::from_iter(records.iter().map(|it| it.0)))?;
        records.into_iter().zip(places).for_each(|((_, origin), place)| origin.place = place);
    }
    Ok(true)
}

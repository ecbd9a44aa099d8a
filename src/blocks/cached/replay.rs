//! Making a block of the findings in some chunks.

use std::ops::Range;
use std::sync::Arc;

use super::kept::{KeptChunk, KeptFinding};
use crate::blocks::block::{Block, BlockIds, IdRun, KeptReader};
use crate::blocks::builder::BlockBuilder;
use crate::blocks::encoder::FindingSink;
use crate::blocks::finding::Finding;
use crate::blocks::source::{Locator, Source};
use crate::error::{Result, fail};
use crate::format::Lookup;
use crate::frozen::PART_BYTES;
use crate::tokenize::Tokenizer;

/// The records of some chunks whose offsets lie in a range.
pub struct KeptRecords<'a> {
    pub offsets: Range<u64>,
    /// All that `reader` has, and the indices of those that are meant.
    pub chunks: &'a [KeptChunk],
    pub among: Range<usize>,
    pub reader: Arc<dyn KeptReader>,
}

/// The block of all these records of `file`; or, for a slice of a table, one `part` of them. A part ends
/// with the row that fills it, as it does when the table is decoded. A block that stops the job is left to
/// the reading without a cache, which can name the line.
pub fn replay(
    (tokenizer, source, file): (&Tokenizer, &Source, u32),
    all: &[KeptRecords],
    part: Option<u64>,
) -> Result<Block> {
    let (mut builder, mut runs) = (BlockBuilder::new(source), Vec::new());
    let (mut parts_before, mut room) = (part.unwrap_or(0), PART_BYTES as i64);
    let mut continues = false;
    'all: for (at, KeptRecords { offsets, chunks, among, reader }) in all.iter().enumerate() {
        let overlaps = |(_, it): &(usize, &KeptChunk)| {
            it.head.offsets.start < offsets.end && offsets.start < it.head.offsets.end
        };
        for (index, chunk) in among.clone().map(|it| (it, &chunks[it])).filter(overlaps) {
            let (mut token, mut has_run) = (0, false);
            builder.block.documents.reserve(chunk.head.documents as usize);
            for kept in chunk.findings() {
                let KeptFinding { offset, finding, sum, row_bytes } = kept?;
                let len = if let Finding::Document { len, .. } = finding { len } else { 0 };
                let first = token;
                token += u64::from(len);
                if offset >= offsets.end {
                    break;
                } else if offset < offsets.start {
                    continue;
                }
                if parts_before == 0 {
                    if len > 0 && !std::mem::replace(&mut has_run, true) {
                        let (start, reader) = (builder.tokens, reader.clone());
                        runs.push(IdRun { start, reader, chunk: index, first });
                    }
                    if builder.take(Locator { file, offset }, finding).is_break() {
                        fail!(Data, "{} has a record that stops the job", source.name());
                    }
                    if len > 0 {
                        builder.block.set_last_sum(sum);
                    }
                }
                room -= i64::from(row_bytes);
                if part.is_some() && room <= 0 {
                    if parts_before == 0 {
                        continues = offset + 1 < offsets.end || at + 1 < all.len();
                        break 'all;
                    }
                    (parts_before, room) = (parts_before - 1, PART_BYTES as i64);
                }
            }
        }
    }
    let block = builder.finish(tokenizer, |_| Lookup::IfNear);
    Ok(Block { ids: BlockIds::Cached(runs), continues, ..block })
}

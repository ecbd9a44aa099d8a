//! The bytes of a slot: a header, a payload, and now and then a note. See
//! docs/internals/protocol.md.

use std::mem::offset_of;
use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use serde::{Deserialize, Serialize};

use super::field::{BLOCK_TABLES, Dtype, Field, Form, MOST_CARRIED};
use crate::job::ReaderSettings;
use crate::ledger::Ledger;
use crate::state::{SourceCursor, WindowStart};

/// Where a slot's payload starts.
pub const HEADER_BYTES: usize = 192;
/// The side of FlexAttention's blocks, in tokens.
pub const BLOCK_TOKENS: u32 = 128;
const ARRAY_ALIGNMENT: usize = 64;

/// The sizes of a batch's arrays.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Shape {
    /// Rows, filler included.
    pub rows: u32,
    /// Tokens in each row.
    pub width: u32,
    /// Entries in `cu_seqlens`.
    pub boundaries: u32,
    /// Entries in `pairs`.
    pub pairs: u32,
    /// The tokens at which the targets' weight changes.
    pub weights: u32,
}

/// The start of every slot. The public counts are defined in docs/batches.md.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[allow(missing_docs)]
pub struct Header {
    /// 1 if the slot holds no batch and marks the end of an epoch.
    pub ends_epoch: u32,
    pub shape: Shape,
    pub epoch: u64,
    pub step: u64,
    pub step_targets: u64,
    pub micro_step: u32,
    pub ends_step: u32,
    pub max_seqlen: u32,
    pub num_rows: u32,
    pub num_tokens: u32,
    pub num_targets: u32,
    /// The position after this slot is this row, `next_step`, `next_micro_step` and the last note's
    /// window.
    pub next_row: u64,
    pub next_step: u64,
    pub next_micro_step: u32,
    pub note_bytes: u32,
    /// The note follows the payload.
    pub payload_bytes: u64,
    /// Over all ranks: tokens dealt and tokens passed over since the last slot, and those that are
    /// read and still to be dealt.
    pub delivered_tokens: u64,
    pub passed_tokens: u64,
    pub buffered_tokens: u64,
    /// The `Stage` that a reader who had to wait for this slot was waiting for.
    pub stage: u32,
    /// 1 if the step's `loss_mask` may hold other values than 0 and 1.
    pub is_weighted: u32,
    pub step_weight: f64,
    pub step_pairs: u64,
    /// 1 if a pair of the step has a margin that `ignore_fields` does not name.
    pub has_margin: u64,
    pub unused: [u64; 4],
}

const _: () = {
    assert!(size_of::<Header>() == HEADER_BYTES);
    assert!(offset_of!(Header, epoch) == 24 && offset_of!(Header, next_row) == 72);
};

/// What changes only from window to window, as JSON after the payload.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Note {
    pub window: WindowStart,
    /// The digest of that window, as a position has it.
    pub digest: Option<u64>,
    /// Counts since the last note.
    pub ledger: Ledger,
    /// Each source at the end of the last window entered.
    pub sources: Vec<SourceCursor>,
}

/// One dense, row-major array of a batch.
#[derive(Clone, Debug)]
pub struct Array {
    /// The field that the array is, or is a part of.
    pub field: Field,
    /// The array's index among the block mask's tables or the carried values, and 0 for any other field.
    pub table: usize,
    /// The type of its elements.
    pub dtype: Dtype,
    /// The sizes of the first `ndim` dimensions; the others are 1.
    pub dims: [u32; 4],
    /// The array's number of dimensions.
    pub ndim: usize,
    /// The array's bytes, counted from the start of the batch's first array.
    pub span: Range<usize>,
}

impl Shape {
    /// The shape that none of a reader's batches exceeds.
    pub(crate) fn largest(reader: &ReaderSettings, seq_len: u32) -> Self {
        let rows = reader.micro_batch_size;
        let segments = reader.max_segments.unwrap_or(rows * seq_len);
        let (boundaries, pairs, weights) = (segments + 1, segments / 2, rows * seq_len);
        Self { rows, width: seq_len, boundaries, pairs, weights }
    }
}

impl Array {
    /// The most arrays that a batch has.
    pub const MAX_COUNT: usize = Field::DenseMask as usize + 1;
}

const _: () = assert!(Array::MAX_COUNT == Field::ALL.len() + BLOCK_TABLES.len() - 1 + MOST_CARRIED);

impl Form {
    /// The public name of one of its arrays.
    pub fn name_of(&self, array: &Array) -> &str {
        match array.field {
            Field::BlockMask => BLOCK_TABLES[array.table],
            Field::Carried => &self.of_job.carry[array.table],
            field => field.name(),
        }
    }

    /// The arrays that have elements, each with its index. A batch of filler has no pairs, and an
    /// empty tensor has no address.
    pub(crate) fn filled_arrays(&self, shape: Shape) -> impl Iterator<Item = (usize, Array)> {
        self.arrays(shape).enumerate().filter(|(_, array)| !array.span.is_empty())
    }

    /// A batch's arrays, in the order of the `fields` setting and then of `carry`.
    pub(crate) fn arrays(&self, shape: Shape) -> impl Iterator<Item = Array> {
        let Shape { rows, width, boundaries, pairs, .. } = shape;
        let tables = |field| if field == Field::BlockMask { BLOCK_TABLES.len() } else { 1 };
        let parts = self.fields.iter().flat_map(move |&f| (0..tables(f)).map(move |t| (f, t)));
        let carried = (0..self.of_job.carry.len()).map(|at| (Field::Carried, at));
        parts.chain(carried).scan(0, move |next, (field, table)| {
            let blocks = width.div_ceil(BLOCK_TOKENS);
            let (dtype, ndim, dims) = match field {
                Field::CuSeqlens => (Dtype::Int32, 1, [boundaries, 1, 1, 1]),
                Field::DocumentIds => (Dtype::Int64, 1, [boundaries.saturating_sub(1), 1, 1, 1]),
                Field::Carried => (Dtype::Float64, 1, [boundaries.saturating_sub(1), 1, 1, 1]),
                Field::Pairs => (Dtype::Int32, 2, [pairs, 2, 1, 1]),
                Field::LossMask => (Dtype::Float32, 2, [rows, width, 1, 1]),
                Field::SegmentIds | Field::SourceIds => (Dtype::Int32, 2, [rows, width, 1, 1]),
                Field::DenseMask => (self.mask_dtype, 4, [rows, 1, width, width]),
                Field::BlockMask if table % 2 == 0 => (Dtype::Int32, 3, [rows, 1, blocks, 1]),
                Field::BlockMask => (Dtype::Int32, 4, [rows, 1, blocks, blocks]),
                _ => (Dtype::Int64, 2, [rows, width, 1, 1]),
            };
            let bytes = dims.iter().fold(dtype.bytes(), |bytes, &size| bytes * size as usize);
            let span = *next..*next + bytes;
            *next = span.end.next_multiple_of(ARRAY_ALIGNMENT);
            Some(Array { field, table, dtype, dims, ndim, span })
        })
    }

    /// The bytes from the first array's start to the last one's end.
    pub(crate) fn bytes(&self, shape: Shape) -> usize {
        self.arrays(shape).last().map_or(0, |array| array.span.end)
    }

    /// Says how large `count` batches are, and what would make them smaller.
    pub(crate) fn too_large(&self, shape: Shape, count: usize, limit: &str) -> String {
        let Shape { rows, width, .. } = shape;
        let mebibytes = |bytes: usize| bytes.div_ceil(1 << 20);
        let needed = mebibytes(self.bytes(shape)).saturating_mul(count);
        let cure = match self.arrays(shape).find(|array| array.field == Field::DenseMask) {
            Some(mask) => format!(
                "each dense_mask alone has {} MiB. Use \"block_mask\" with FlexAttention, or \
                 \"cu_seqlens\" with variable-length attention; or lower micro_batch_size or slots",
                mebibytes(mask.span.len())
            ),
            None => "lower micro_batch_size or slots, or ask for fewer fields".to_owned(),
        };
        format!("{count} batches of {rows} x {width} tokens need {needed} MiB, and {limit}: {cure}")
    }
}

/// The bytes of a slot for a payload of at most `payload_bytes`.
pub fn slot_bytes(payload_bytes: usize, sources: usize) -> usize {
    (HEADER_BYTES + payload_bytes + note_bytes(sources)).next_multiple_of(4096)
}

fn note_bytes(sources: usize) -> usize {
    // A note has two cursors a source, each of five numbers of at most 20 digits.
    2048 + sources * 2 * (5 * 21 + 3)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slot_has_room_for_the_largest_note() {
        let mut ledger = serde_json::json!(Ledger::default());
        ledger.as_object_mut().unwrap().values_mut().for_each(|count| *count = u64::MAX.into());
        for count in [1, 4096] {
            let sources = vec![SourceCursor::from([u64::MAX; 5]); count];
            let window = WindowStart {
                epoch: u64::MAX,
                index: u64::MAX,
                carried: u32::MAX,
                sources: sources.clone(),
            };
            let (digest, ledger) = (Some(u64::MAX), Ledger::deserialize(&ledger).unwrap());
            let note = Note { window, digest, ledger, sources };
            assert!(serde_json::to_vec(&note).unwrap().len() <= note_bytes(count));
        }
    }
}

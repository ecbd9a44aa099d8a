//! A compact batch to its fields, on the CPU.
//!
//! Each field is written in runs, by loops that the compiler vectorises. The output is only ever
//! written: it is shared with a reader, who could change it meanwhile.

use std::ops::Range;

use bytemuck::{Pod, cast_slice_mut};

use super::field::{Field, Form};
use super::{CompactBatch, masks};

/// Writes a batch's arrays to the start of `out`, which is aligned for them. Returns their bytes.
pub fn expand(batch: &CompactBatch, form: &Form, out: &mut [u8]) -> usize {
    #[cfg(target_arch = "x86_64")]
    if std::is_x86_feature_detected!("avx2") {
        // SAFETY: the processor has AVX2, which is all that the function asks for.
        return unsafe { expand_with_avx2(batch, form, out) };
    }
    expand_portable(batch, form, out)
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
fn expand_with_avx2(batch: &CompactBatch, form: &Form, out: &mut [u8]) -> usize {
    expand_portable(batch, form, out)
}

// Everything below is inlined, so that it is compiled again for each set of instructions.

#[inline(always)]
fn expand_portable(batch: &CompactBatch, form: &Form, out: &mut [u8]) -> usize {
    let (window, mut end) = (form.window() as usize, 0);
    for array in form.arrays(batch.shape()) {
        end = array.span.end;
        let out = &mut out[array.span];
        match array.field {
            Field::CuSeqlens => {
                let ends = batch.segments.iter().map(|segment| segment.tokens.end as i32);
                for (out, boundary) in
                    cast_slice_mut(out).iter_mut().zip([0].into_iter().chain(ends))
                {
                    *out = boundary;
                }
            }
            Field::Pairs => out.copy_from_slice(bytemuck::cast_slice(&batch.pairs)),
            Field::BlockMask => masks::block_table(batch, window, array.table, cast_slice_mut(out)),
            Field::DenseMask => {
                let words = array.dtype.mask_words();
                match array.dtype.bytes() {
                    1 => masks::dense(batch, window, words.map(|word| word as u8), out),
                    2 => masks::dense(
                        batch,
                        window,
                        words.map(|word| word as u16),
                        cast_slice_mut(out),
                    ),
                    _ => masks::dense(batch, window, words, cast_slice_mut(out)),
                }
            }
            Field::DocumentIds | Field::Carried => {
                let column = usize::from(array.field == Field::Carried) + array.table;
                for (out, segment) in cast_slice_mut(out).iter_mut().zip(&batch.segments) {
                    *out = batch.value_of(segment, column);
                }
            }
            field => per_token(batch, field, form.ignore_index.into(), out),
        }
    }
    end
}

#[inline(always)]
fn per_token(batch: &CompactBatch, field: Field, ignored: i64, out: &mut [u8]) {
    let part_bytes = out.len() / batch.share.len();
    for (part, out) in batch.share.iter().zip(out.chunks_exact_mut(part_bytes)) {
        let mut out = PartOutput { bytes: out, first: part.start };
        match field {
            Field::InputIds => widen(&batch.ids[part.clone()], out.at(part)),
            Field::Labels => labels(batch, part, 0, ignored, out),
            Field::ShiftLabels => labels(batch, part, batch.shift(), ignored, out),
            Field::LossMask => {
                out.at(part).fill(0f32);
                for run in batch.targets_in(part, batch.shift()) {
                    for (piece, weight) in batch.weights_in(run, batch.shift()) {
                        out.at(&piece).fill(weight);
                    }
                }
            }
            Field::PositionIds => {
                for (segment, run) in batch.segments_in(part) {
                    let first = (run.start - segment.tokens.start) as i64;
                    for (index, position) in out.at::<i64>(&run).iter_mut().enumerate() {
                        *position = first + index as i64;
                    }
                }
            }
            Field::AttentionMask => {
                for (segment, run) in batch.segments_in(part) {
                    out.at(&run).fill(i64::from(!segment.is_padding()));
                }
            }
            Field::SegmentIds => {
                for (segment, run) in batch.segments_in(part) {
                    out.at(&run).fill(segment.id as i32);
                }
            }
            Field::SourceIds => {
                for (segment, run) in batch.segments_in(part) {
                    out.at(&run).fill(segment.source);
                }
            }
            Field::CuSeqlens
            | Field::DocumentIds
            | Field::Carried
            | Field::Pairs
            | Field::BlockMask
            | Field::DenseMask => {
                unreachable!("it is not per token")
            }
        }
    }
}

/// The output for one part of the share, addressed by offsets in the whole batch.
struct PartOutput<'a> {
    bytes: &'a mut [u8],
    first: usize,
}

impl PartOutput<'_> {
    #[inline(always)]
    fn at<T: Pod>(&mut self, tokens: &Range<usize>) -> &mut [T] {
        &mut cast_slice_mut(self.bytes)[tokens.start - self.first..tokens.end - self.first]
    }
}

#[inline(always)]
fn labels(
    batch: &CompactBatch,
    part: &Range<usize>,
    shift: usize,
    ignored: i64,
    mut out: PartOutput,
) {
    if batch.is_masked {
        // Most runs have one token, so one fill of all is quicker than one between each two.
        out.at(part).fill(ignored);
        for run in batch.targets_in(part, 0) {
            widen(&batch.originals[run.clone()], out.at(&run));
        }
        return;
    }
    let mut done = part.start;
    for run in batch.targets_in(part, shift) {
        out.at(&(done..run.start)).fill(ignored);
        widen(&batch.ids[run.start + shift..run.end + shift], out.at(&run));
        done = run.end;
    }
    out.at(&(done..part.end)).fill(ignored);
}

#[inline(always)]
fn widen(ids: &[u32], out: &mut [i64]) {
    for (out, &id) in out.iter_mut().zip(ids) {
        *out = i64::from(id);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::batch::field::{Dtype, IGNORED_LABEL};

    const X: i64 = IGNORED_LABEL;

    /// The row `[11 12 13][14 15] P` of sources 4 and 0, then a filler row.
    fn example(cp_rank: u32, cp_size: u32) -> CompactBatch {
        let mut batch = CompactBatch::default();
        batch.begin(6, 9, false);
        for (source, segment) in [(4, &[11, 12, 13][..]), (0, &[14, 15])] {
            let append = |ids: &mut Vec<u32>| {
                ids.extend(segment);
                Ok::<_, ()>(())
            };
            batch
                .push_segment(
                    source,
                    u64::from(segment[0]) << 40,
                    Some(1..segment.len() as u32),
                    append,
                )
                .unwrap();
        }
        batch.end_row();
        batch.end_row();
        batch.finish(cp_rank, cp_size);
        batch
    }

    /// The field as the portable compilation writes it, over memory that is not zero.
    fn values(batch: &CompactBatch, field: Field) -> Vec<i64> {
        let form = Form::of(&[field]);
        let array = form.arrays(batch.shape()).next().unwrap();
        let mut memory = [0x5555_5555_5555_5555_u64; 16];
        let out = &mut cast_slice_mut(&mut memory)[..array.span.len()];
        expand_portable(batch, &form, out);
        match array.dtype {
            Dtype::Int64 => cast_slice_mut(out).to_vec(),
            Dtype::Int32 => cast_slice_mut::<_, i32>(out).iter().map(|&x| x.into()).collect(),
            _ => cast_slice_mut::<_, f32>(out).iter().map(|&x| x as i64).collect(),
        }
    }

    #[test]
    fn every_field_has_its_documented_values() {
        let batch = example(0, 1);
        assert_eq!(values(&batch, Field::InputIds), [11, 12, 13, 14, 15, 9, 9, 9, 9, 9, 9, 9]);
        assert_eq!(values(&batch, Field::Labels), [X, 12, 13, X, 15, X, X, X, X, X, X, X]);
        assert_eq!(values(&batch, Field::PositionIds), [0, 1, 2, 0, 1, 0, 0, 1, 2, 3, 4, 5]);
        assert_eq!(values(&batch, Field::CuSeqlens), [0, 3, 5, 6, 12]);
        assert_eq!(values(&batch, Field::ShiftLabels), [12, 13, X, 15, X, X, X, X, X, X, X, X]);
        assert_eq!(values(&batch, Field::LossMask), [1, 1, 0, 1, 0, 0, 0, 0, 0, 0, 0, 0]);
        assert_eq!(values(&batch, Field::AttentionMask), [1, 1, 1, 1, 1, 0, 0, 0, 0, 0, 0, 0]);
        assert_eq!(values(&batch, Field::SegmentIds), [0, 0, 0, 1, 1, 2, 0, 0, 0, 0, 0, 0]);
        assert_eq!(values(&batch, Field::SourceIds), [4, 4, 4, 0, 0, -1, -1, -1, -1, -1, -1, -1]);
        assert_eq!(values(&batch, Field::DocumentIds), [11 << 40, 14 << 40, 0, 0]);
        assert_eq!((batch.num_tokens(), batch.num_targets(), batch.max_seqlen()), (5, 3, 6));
    }

    #[cfg(target_arch = "x86_64")]
    #[test]
    fn the_avx2_compilation_writes_the_same_bytes() {
        if !std::is_x86_feature_detected!("avx2") {
            assert!(!std::env::var("CI").is_ok_and(|it| it == "true"), "CI needs AVX2");
            return eprintln!("skipped: this processor has no AVX2");
        }
        // Long segments reach the vector loops, and odd lengths reach the loops' remainders.
        let mut batch = CompactBatch::default();
        batch.begin(256, 9, false);
        for row in [&[131, 1, 67, 33][..], &[256], &[]] {
            for &len in row {
                let append = |ids: &mut Vec<u32>| {
                    ids.extend(1000 * len..1001 * len);
                    Ok::<_, ()>(())
                };
                batch
                    .push_segment(
                        len as usize,
                        len.into(),
                        (len > 1).then_some(len / 3..len),
                        append,
                    )
                    .unwrap();
            }
            batch.end_row();
        }
        batch.finish(0, 1);
        for field in Field::ALL {
            let form = Form::of(&[field]);
            let (mut avx2, mut portable) = (vec![u64::MAX; 1 << 17], vec![7u64; 1 << 17]);
            let (avx2, portable) = (cast_slice_mut(&mut avx2), cast_slice_mut(&mut portable));
            // SAFETY: the processor has AVX2.
            unsafe { expand_with_avx2(&batch, &form, avx2) };
            expand_portable(&batch, &form, portable);
            for array in form.arrays(batch.shape()) {
                assert!(avx2[array.span.clone()] == portable[array.span], "{field:?}");
            }
        }
    }

    #[test]
    fn a_context_parallel_share_keeps_labels_across_its_cuts() {
        let batch = example(1, 3);
        assert_eq!(values(&batch, Field::InputIds), [12, 15, 9, 9]);
        assert_eq!(values(&batch, Field::ShiftLabels), [13, X, X, X]);
        assert_eq!(values(&batch, Field::PositionIds), [1, 1, 1, 4]);
        assert_eq!(values(&batch, Field::SourceIds), [4, 0, -1, -1]);
        assert_eq!((batch.num_tokens(), batch.num_targets()), (2, 1));
    }
}

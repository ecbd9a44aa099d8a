//! The compact batch: token ids, segment boundaries and loss spans. Every field follows from it.

use std::ops::Range;

use super::Shape;

/// The value of `source_ids` on padding.
const NO_SOURCE: i32 = -1;

/// All offsets count tokens over the flattened rows.
#[derive(Default)]
pub struct CompactBatch {
    pub(super) width: usize,
    /// Whole rows, padding included.
    pub(super) ids: Vec<u32>,
    /// The segments tile the rows. Only those of `fill_segments` are empty, and they come last.
    pub(super) segments: Vec<BatchSegment>,
    /// The tokens to predict, in order. No two runs touch. Only in a masked batch does one include a
    /// segment's first token.
    pub(super) targets: Vec<Range<usize>>,
    pub(super) is_masked: bool,
    /// In a masked batch, one for each id. That of a target is what it was before it was masked.
    pub(super) originals: Vec<u32>,
    /// Each is a target's weight from that token on, in order. Before the first it is 1.
    pub(super) weights: Vec<(usize, f32)>,
    carried: Vec<f64>,
    /// The chosen and the rejected segment of each preference pair.
    pub(super) pairs: Vec<[i32; 2]>,
    /// The parts that this reader gets: everything, or its context-parallel chunks.
    pub(super) share: Vec<Range<usize>>,
    pad_id: u32,
    segments_in_row: u32,
}

pub(super) struct BatchSegment {
    pub tokens: Range<usize>,
    /// The segment's number within its row.
    pub id: u32,
    /// The index in the job of the source that its tokens come from, or [`NO_SOURCE`].
    pub source: i32,
    document_id: u64,
    /// Its part of the batch's carried values.
    carried: Range<u32>,
}

impl BatchSegment {
    fn new(tokens: Range<usize>, id: u32, source: i32, document_id: u64) -> Self {
        Self { tokens, id, source, document_id, carried: 0..0 }
    }

    pub fn is_padding(&self) -> bool {
        self.source == NO_SOURCE
    }
}

impl CompactBatch {
    /// Empties the batch for rows of `width` tokens, keeping its memory.
    pub fn begin(&mut self, width: u32, pad_id: u32, is_masked: bool) {
        (self.width, self.pad_id, self.segments_in_row) = (width as usize, pad_id, 0);
        self.is_masked = is_masked;
        self.ids.clear();
        self.originals.clear();
        self.segments.clear();
        self.targets.clear();
        self.weights.clear();
        self.carried.clear();
        self.pairs.clear();
        self.share.clear();
    }

    pub fn reserve(&mut self, rows: usize) {
        self.ids.reserve(rows * self.width);
        self.originals.reserve(if self.is_masked { rows * self.width } else { 0 });
    }

    /// Adds the segment whose ids `append` writes. `targets` are its runs of trained tokens, in
    /// order, counted from its start.
    pub fn push_segment<E>(
        &mut self,
        source: usize,
        document_id: u64,
        targets: impl IntoIterator<Item = Range<u32>>,
        append: impl FnOnce(&mut Vec<u32>) -> Result<(), E>,
    ) -> Result<(), E> {
        let start = self.ids.len();
        append(&mut self.ids)?;
        targets.into_iter().filter(|run| !run.is_empty()).for_each(|run| {
            let run = start + run.start as usize..start + run.end as usize;
            match self.targets.last_mut() {
                Some(last) if last.end == run.start => last.end = run.end,
                _ => self.targets.push(run),
            }
        });
        self.close_segment(start, source as i32, document_id);
        Ok(())
    }

    /// Says what the last segment's masked tokens were. Each place is counted from its start.
    pub fn add_originals(&mut self, originals: &[(u32, u32)]) {
        let start = self.segments.last().expect("a segment has been pushed").tokens.start;
        originals.iter().for_each(|&(at, id)| self.originals[start + at as usize] = id);
    }

    /// Gives the last segment its `carried` values, and the `weights` of its targets. Each holds from
    /// a token on, which is counted from the segment's start.
    pub fn add_values(&mut self, carried: &[f64], weights: impl IntoIterator<Item = (u32, f32)>) {
        let segment = self.segments.last_mut().expect("a segment has been pushed");
        let first = self.carried.len() as u32;
        self.carried.extend(carried);
        segment.carried = first..self.carried.len() as u32;
        for (from, weight) in weights {
            if self.weights.last().map_or(1.0, |last| last.1) != weight {
                self.weights.push((segment.tokens.start + from as usize, weight));
            }
        }
    }

    /// Makes a pair of each two segments that are not padding. With a `count`, there are that many
    /// entries, and those left over name no segment.
    pub fn pair_segments(&mut self, count: Option<u32>) {
        let real = (0..).zip(&self.segments).filter(|it| !it.1.is_padding());
        self.pairs.extend(real.step_by(2).map(|(chosen, _)| [chosen, chosen + 1]));
        self.pairs.resize(count.map_or(self.pairs.len(), |count| count as usize), [-1; 2]);
    }

    /// A segment's eight bytes in a column. Those of padding are zeros.
    pub(super) fn value_of(&self, segment: &BatchSegment, column: usize) -> u64 {
        let carried = &self.carried[segment.carried.start as usize..segment.carried.end as usize];
        match column.checked_sub(1) {
            None => segment.document_id,
            Some(at) => carried.get(at).map_or(0, |value| value.to_bits()),
        }
    }

    /// The pieces of a run of tokens, each with the weight of the targets `shift` to its right.
    pub(super) fn weights_in(
        &self,
        run: Range<usize>,
        shift: usize,
    ) -> impl Iterator<Item = (Range<usize>, f32)> {
        let (mut from, end) = (run.start, run.end);
        let later = self.weights.partition_point(|it| it.0 <= from + shift);
        let mut weight = later.checked_sub(1).map_or(1.0, |at| self.weights[at].1);
        let changes = self.weights[later..].iter().map(move |&(at, next)| (at - shift, next));
        changes.take_while(move |it| it.0 < end).chain([(end, 0.0)]).map(move |(at, next)| {
            (std::mem::replace(&mut from, at)..at, std::mem::replace(&mut weight, next))
        })
    }

    /// Pads the current row. With no segments, that makes a filler row.
    pub fn end_row(&mut self) {
        let start = self.ids.len();
        let end = if self.segments_in_row == 0 { start + 1 } else { start };
        self.ids.resize(end.next_multiple_of(self.width), self.pad_id);
        if self.ids.len() > start {
            self.close_segment(start, NO_SOURCE, 0);
        }
        self.segments_in_row = 0;
    }

    /// Adds empty segments after the last row until there are `count`. No token lies in one, so they
    /// show in `cu_seqlens` alone. If there are more already, the error is their number.
    pub fn fill_segments(&mut self, count: u32) -> Result<(), usize> {
        if self.segments.len() > count as usize {
            return Err(self.segments.len());
        }
        let end = self.ids.len();
        let empty = || BatchSegment::new(end..end, 0, NO_SOURCE, 0);
        self.segments.resize_with(count as usize, empty);
        Ok(())
    }

    /// Completes the batch. Context-parallel rank r of n gets chunks r and 2n-1-r of each row's 2n,
    /// which evens out the work of causal attention.
    pub fn finish(&mut self, cp_rank: u32, cp_size: u32) {
        if cp_size == 1 {
            return self.share.push(0..self.ids.len());
        }
        let chunk = self.width / (2 * cp_size as usize);
        for row in (0..self.ids.len()).step_by(self.width) {
            for index in [cp_rank, 2 * cp_size - 1 - cp_rank] {
                let start = row + index as usize * chunk;
                self.share.push(start..start + chunk);
            }
        }
    }

    pub fn shape(&self) -> Shape {
        let rows = self.ids.len() / self.width;
        let width = self.share.iter().map(Range::len).sum::<usize>() / rows;
        let (boundaries, weights) = (self.segments.len() as u32 + 1, self.weights.len() as u32);
        Shape {
            rows: rows as u32,
            width: width as u32,
            boundaries,
            weights,
            pairs: self.pairs.len() as u32,
        }
    }

    /// The longest segment. Padding counts, because attention kernels run over it too.
    pub fn max_seqlen(&self) -> u32 {
        self.segments.iter().map(|segment| segment.tokens.len()).max().unwrap_or(0) as u32
    }

    /// The share's tokens that are not padding.
    pub fn num_tokens(&self) -> u32 {
        let segments = self.share.iter().flat_map(|part| self.segments_in(part));
        segments.filter(|(segment, _)| !segment.is_padding()).map(|(_, at)| at.len() as u32).sum()
    }

    /// The share's tokens at which a target is predicted.
    pub fn num_targets(&self) -> u32 {
        let runs = self.share.iter().flat_map(|part| self.targets_in(part, self.shift()));
        runs.map(|at| at.len() as u32).sum()
    }

    /// How far to the right of a token the target lies that is predicted at it.
    pub(super) fn shift(&self) -> usize {
        usize::from(!self.is_masked)
    }

    /// The segments that touch `part`, each with its tokens inside it.
    pub(super) fn segments_in(
        &self,
        part: &Range<usize>,
    ) -> impl Iterator<Item = (&BatchSegment, Range<usize>)> {
        let first = self.segments.partition_point(|segment| segment.tokens.end <= part.start);
        let touching =
            self.segments[first..].iter().take_while(|segment| segment.tokens.start < part.end);
        touching.map(|segment| (segment, clip(&segment.tokens, part)))
    }

    /// The runs of tokens in `part` that have a target `shift` tokens to their right.
    pub(super) fn targets_in(
        &self,
        part: &Range<usize>,
        shift: usize,
    ) -> impl Iterator<Item = Range<usize>> {
        let first = self.targets.partition_point(|run| run.end - shift <= part.start);
        let shifted =
            self.targets[first..].iter().map(move |run| run.start - shift..run.end - shift);
        shifted.take_while(|run| run.start < part.end).map(|run| clip(&run, part))
    }

    fn close_segment(&mut self, start: usize, source: i32, document_id: u64) {
        let id = self.segments_in_row;
        self.segments.push(BatchSegment::new(start..self.ids.len(), id, source, document_id));
        self.segments_in_row += 1;
        if self.is_masked {
            self.originals.resize(self.ids.len(), 0);
        }
    }
}

fn clip(run: &Range<usize>, part: &Range<usize>) -> Range<usize> {
    run.start.max(part.start)..run.end.min(part.end)
}

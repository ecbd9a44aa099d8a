//! A compact batch as the kernels read it: four arrays of 32-bit words, end to end.

use super::field::{Field, Form};
use super::{CompactBatch, Shape};

/// The sizes of a flat batch. `struct Batch` in kernels/expand.cu says what its arrays hold.
#[derive(Clone, Copy, Debug)]
pub struct Flat {
    pub rows: u32,
    /// The width of whole rows, before a context-parallel share is cut from them.
    pub width: u32,
    pub segments: u32,
    pub runs: u32,
    /// Whether the originals of a masked batch follow the ids.
    is_masked: bool,
    /// The number of pairs, which follow the bounds.
    pairs: usize,
    /// Whether each segment's source follows the tags. Only `source_ids` needs that.
    has_sources: bool,
    /// The number of columns of the segments' values. They lie before the targets, the first last.
    columns: usize,
    /// The words that follow the targets.
    tail: usize,
}

impl Flat {
    /// `shape` is that of whole rows.
    fn new(form: &Form, shape: Shape, runs: u32) -> Self {
        let (Shape { rows, width, weights, .. }, segments) = (shape, shape.boundaries - 1);
        let tail = if form.has(Field::LossMask) { 1 + 2 * weights as usize } else { 0 };
        let (has_sources, columns) = (form.has(Field::SourceIds), form.columns());
        let is_masked = form.of_job.is_masked;
        Self {
            rows,
            width,
            segments,
            runs,
            is_masked,
            pairs: shape.pairs as usize,
            has_sources,
            columns,
            tail,
        }
    }

    /// Works out the sizes of a flat batch from its `bytes` and from the `shape` of one
    /// context-parallel share of it. Returns `None` if they do not fit together.
    pub fn of(form: &Form, shape: Shape, cp_size: u32, bytes: usize) -> Option<Self> {
        let width = shape.width.checked_mul(cp_size).filter(|_| shape.boundaries > 0)?;
        let flat = Self::new(form, Shape { width, ..shape }, 0);
        let runs = bytes.checked_sub(flat.bytes())? / 8;
        Some(Self { runs: runs.try_into().ok()?, ..flat })
    }

    /// The size that no batch of this shape exceeds. No two runs of targets touch, so there is at
    /// most one for two tokens.
    pub fn max_bytes(form: &Form, shape: Shape) -> usize {
        Self::new(form, shape, (shape.rows * shape.width).div_ceil(2)).bytes()
    }

    /// Where ids, bounds, tags and targets start, and where they end, in bytes.
    pub fn offsets(&self) -> [usize; 5] {
        let (tokens, segments) = (self.rows as usize * self.width as usize, self.segments as usize);
        let ids = tokens << u8::from(self.is_masked);
        let tags = ids + segments + 1 + 2 * self.pairs;
        let targets = tags + (1 + usize::from(self.has_sources) + 2 * self.columns) * segments;
        [0, ids, tags, targets, targets + 2 * self.runs as usize + self.tail].map(|at| 4 * at)
    }

    pub fn bytes(&self) -> usize {
        self.offsets()[4]
    }
}

impl CompactBatch {
    /// Writes the flat batch to the start of `out`, which is aligned for words.
    pub fn flatten(&self, form: &Form, out: &mut [u8]) -> Flat {
        let (segments, targets) = (&self.segments, &self.targets);
        let shape = Shape { width: self.width as u32, ..self.shape() };
        let flat = Flat::new(form, shape, targets.len() as u32);
        let words: &mut [u32] = bytemuck::cast_slice_mut(&mut out[..flat.bytes()]);
        let (ids, rest) = words.split_at_mut(self.ids.len());
        ids.copy_from_slice(&self.ids);
        let (originals, rest) = rest.split_at_mut(self.originals.len());
        originals.copy_from_slice(&self.originals);
        let bounds =
            [0].into_iter().chain(segments.iter().map(|segment| segment.tokens.end as u32));
        let bounds = bounds.chain(self.pairs.as_flattened().iter().map(|&it| it as u32));
        let tags = segments.iter().map(|segment| 2 * segment.id + u32::from(segment.is_padding()));
        let with_source = if flat.has_sources { &segments[..] } else { &[] };
        let sources = with_source.iter().map(|segment| segment.source as u32);
        let column = |column: usize| segments.iter().map(move |it| self.value_of(it, column));
        let values = (0..flat.columns).rev().flat_map(column);
        let values = values.flat_map(|value| [value as u32, (value >> 32) as u32]);
        let targets = targets.iter().flat_map(|run| [run.start as u32, run.end as u32]);
        let starts = self.weights.iter().map(|it| it.0 as u32);
        let weights = self.weights.iter().map(|it| it.1.to_bits());
        let tail = [shape.weights].into_iter().chain(starts).chain(weights);
        let words = bounds.chain(tags).chain(sources).chain(values).chain(targets).chain(tail);
        rest.iter_mut().zip(words).for_each(|(out, word)| *out = word);
        flat
    }
}

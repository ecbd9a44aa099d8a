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
    /// Whether each segment's source follows the tags. Only `source_ids` needs that.
    has_sources: bool,
}

impl Flat {
    /// Works out the sizes of a flat batch from its `bytes` and from the `shape` of one
    /// context-parallel share of it. Returns `None` if they do not fit together.
    pub fn of(form: &Form, shape: Shape, cp_size: u32, bytes: usize) -> Option<Self> {
        let (width, segments) =
            (shape.width.checked_mul(cp_size)?, shape.boundaries.checked_sub(1)?);
        let has_sources = form.has(Field::SourceIds);
        let flat = Self { rows: shape.rows, width, segments, runs: 0, has_sources };
        let runs = bytes.checked_sub(flat.bytes())? / 8;
        Some(Self { runs: runs.try_into().ok()?, ..flat })
    }

    /// The size that no batch of this shape exceeds. Each run of targets follows a token that
    /// is no target, so there is at most one run for two tokens.
    pub fn max_bytes(form: &Form, Shape { rows, width, boundaries }: Shape) -> usize {
        let has_sources = form.has(Field::SourceIds);
        Self { rows, width, segments: boundaries - 1, runs: rows * width / 2, has_sources }.bytes()
    }

    /// Where ids, bounds, tags and targets start, and where they end, in bytes.
    pub fn offsets(&self) -> [usize; 5] {
        let (tokens, segments) = (self.rows as usize * self.width as usize, self.segments as usize);
        let targets = tokens + (2 + usize::from(self.has_sources)) * segments + 1;
        [0, tokens, tokens + segments + 1, targets, targets + 2 * self.runs as usize]
            .map(|at| 4 * at)
    }

    pub fn bytes(&self) -> usize {
        self.offsets()[4]
    }
}

impl CompactBatch {
    /// Writes the flat batch to the start of `out`, which is aligned for words.
    pub fn flatten(&self, form: &Form, out: &mut [u8]) -> Flat {
        let (segments, targets) = (&self.segments, &self.targets);
        let flat = Flat {
            rows: (self.ids.len() / self.width) as u32,
            width: self.width as u32,
            segments: segments.len() as u32,
            runs: targets.len() as u32,
            has_sources: form.has(Field::SourceIds),
        };
        let words: &mut [u32] = bytemuck::cast_slice_mut(&mut out[..flat.bytes()]);
        let (ids, rest) = words.split_at_mut(self.ids.len());
        ids.copy_from_slice(&self.ids);
        let bounds =
            [0].into_iter().chain(segments.iter().map(|segment| segment.tokens.end as u32));
        let tags = segments.iter().map(|segment| 2 * segment.id + u32::from(segment.is_padding()));
        let with_source = if flat.has_sources { &segments[..] } else { &[] };
        let sources = with_source.iter().map(|segment| segment.source as u32);
        let targets = targets.iter().flat_map(|run| [run.start as u32, run.end as u32]);
        let words = bounds.chain(tags).chain(sources).chain(targets);
        rest.iter_mut().zip(words).for_each(|(out, word)| *out = word);
        flat
    }
}

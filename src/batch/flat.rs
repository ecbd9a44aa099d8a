//! A compact batch as the kernels read it: four arrays of 32-bit words, end to end.

use super::{CompactBatch, Shape};

/// The sizes of a flat batch. `struct Batch` in kernels/expand.cu says what its arrays hold.
#[derive(Clone, Copy, Debug)]
pub struct Flat {
    pub rows: u32,
    /// Of whole rows, before a context-parallel share is cut from them.
    pub width: u32,
    pub segments: u32,
    pub runs: u32,
}

impl Flat {
    /// The flat batch of `bytes` bytes behind a share of this shape, if there can be one.
    pub fn of(shape: Shape, cp_size: u32, bytes: usize) -> Option<Self> {
        let (width, segments) =
            (shape.width.checked_mul(cp_size)?, shape.boundaries.checked_sub(1)?);
        let flat = Self { rows: shape.rows, width, segments, runs: 0 };
        let runs = bytes.checked_sub(flat.bytes())? / 8;
        Some(Self { runs: runs.try_into().ok()?, ..flat })
    }

    /// The size that no batch of this shape exceeds. A run of targets follows a token that is none.
    pub fn max_bytes(Shape { rows, width, boundaries }: Shape) -> usize {
        Self { rows, width, segments: boundaries - 1, runs: rows * width / 2 }.bytes()
    }

    /// Where ids, bounds, tags and targets start, and where they end, in bytes.
    pub fn offsets(&self) -> [usize; 5] {
        let (tokens, segments) = (self.rows as usize * self.width as usize, self.segments as usize);
        let targets = tokens + 2 * segments + 1;
        [0, tokens, tokens + segments + 1, targets, targets + 2 * self.runs as usize]
            .map(|at| 4 * at)
    }

    pub fn bytes(&self) -> usize {
        self.offsets()[4]
    }
}

impl CompactBatch {
    /// Writes it to the start of `out`, which is aligned for words.
    pub fn flatten(&self, out: &mut [u8]) -> Flat {
        let (segments, targets) = (&self.segments, &self.targets);
        let flat = Flat {
            rows: (self.ids.len() / self.width) as u32,
            width: self.width as u32,
            segments: segments.len() as u32,
            runs: targets.len() as u32,
        };
        let words: &mut [u32] = bytemuck::cast_slice_mut(&mut out[..flat.bytes()]);
        let (ids, rest) = words.split_at_mut(self.ids.len());
        ids.copy_from_slice(&self.ids);
        let bounds = [0].into_iter().chain(segments.iter().map(|span| span.tokens.end as u32));
        let tags = segments.iter().map(|span| 2 * span.id + u32::from(span.is_padding));
        let targets = targets.iter().flat_map(|run| [run.start as u32, run.end as u32]);
        rest.iter_mut().zip(bounds.chain(tags).chain(targets)).for_each(|(out, word)| *out = word);
        flat
    }
}

//! Segments, and rows of them.

/// The part of a document that lies in one row.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Segment {
    pub document: u32,
    /// The offset of its first token in the document.
    pub start: u32,
    pub len: u32,
    /// Leading tokens that an earlier segment already delivered. Always below `len`.
    pub repeated: u32,
}

impl Segment {
    /// `len` tokens from `start`, none of them repeated.
    pub fn new(document: u32, start: u32, len: u32) -> Self {
        Self { document, start, len, repeated: 0 }
    }

    /// Counts the leading tokens that get no loss. They are the repeated ones, or else the first,
    /// which nothing predicts.
    pub fn untrained(&self) -> u32 {
        self.repeated.max(1)
    }

    pub fn targets(&self) -> u32 {
        self.len - self.untrained()
    }

    /// Cuts the segment into pieces of at most `seq_len` tokens. Each later piece begins with the
    /// last `overlap` tokens of the one before.
    pub fn split(self, seq_len: u32, overlap: u32) -> impl Iterator<Item = Self> {
        let end = self.start + self.len;
        let first = Self { len: self.len.min(seq_len), ..self };
        std::iter::successors(Some(first), move |last| {
            let done = last.start + last.len;
            (done < end).then(|| {
                let start = done - overlap;
                Self { start, len: (end - start).min(seq_len), repeated: overlap, ..self }
            })
        })
    }
}

/// Rows of segments.
#[derive(Debug, Default)]
pub struct Rows {
    pub(super) segments: Vec<Segment>,
    /// Each row's range of `segments`.
    pub(super) rows: Vec<std::ops::Range<usize>>,
}

impl Rows {
    /// One row for each segment.
    pub fn one_each(segments: Vec<Segment>) -> Self {
        Self { rows: (0..segments.len()).map(|index| index..index + 1).collect(), segments }
    }

    pub fn len(&self) -> usize {
        self.rows.len()
    }

    pub fn row(&self, index: usize) -> &[Segment] {
        &self.segments[self.rows[index].clone()]
    }

    /// Every row's segments, in no stated order.
    pub fn segments(&self) -> &[Segment] {
        &self.segments
    }

    pub fn append(&mut self, other: Self) {
        let before = self.segments.len();
        self.rows.extend(other.rows.into_iter().map(|row| before + row.start..before + row.end));
        self.segments.extend(other.segments);
    }

    /// Adds to each segment's start the offset of its document.
    pub fn shift(&mut self, offset: impl Fn(u32) -> u32) {
        self.segments.iter_mut().for_each(|segment| segment.start += offset(segment.document));
    }

    /// A stable sort, by a key of each row's first segment.
    pub fn sort_by_first(&mut self, key: impl Fn(&Segment) -> usize) {
        self.rows.sort_by_cached_key(|row| key(&self.segments[row.start]));
    }

    /// Lets `permute` put the rows in another order.
    pub fn reorder(&mut self, permute: impl FnOnce(&mut [std::ops::Range<usize>])) {
        permute(&mut self.rows);
    }
}

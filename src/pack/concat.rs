//! Documents end to end, cut wherever a row ends.

use super::{Rows, Segment};

pub struct Concat {
    seq_len: u32,
    overlap: u32,
    /// Free tokens in the last row.
    room: u32,
    packed: Rows,
}

impl Concat {
    pub fn new(seq_len: u32, overlap: u32) -> Self {
        Self { seq_len, overlap, room: 0, packed: Rows::default() }
    }

    /// Free tokens in the last row; 0 if it is full or there is none.
    pub fn room(&self) -> u32 {
        self.room
    }

    /// Appends the tokens `from..end` of a document. `from` is above 0 only at a row's start.
    pub fn push(&mut self, document: u32, mut from: u32, end: u32) {
        let Rows { segments, rows } = &mut self.packed;
        while from < end {
            if self.room == 0 {
                rows.push(segments.len()..segments.len());
                self.room = self.seq_len;
            }
            let repeated = self.overlap.min(from);
            let start = from - repeated;
            let len = (end - start).min(self.room);
            segments.push(Segment { document, start, len, repeated });
            rows.last_mut().expect("a row is open").end += 1;
            self.room -= len;
            from = start + len;
        }
    }

    pub fn finish(self) -> Rows {
        self.packed
    }
}

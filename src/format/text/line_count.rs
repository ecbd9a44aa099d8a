//! The line and the column of an offset in a text.

use std::io::BufRead;
use std::sync::Arc;

use memchr::{memchr_iter, memrchr};

use super::decode::Coding;
use crate::error::Result;
use crate::format::LineAndColumn;
use crate::storage::Object;

impl LineAndColumn {
    pub(super) const START: Self = Self { line: 1, column: 1 };

    /// Moves on over `text`.
    pub(super) fn pass(&mut self, text: &[u8]) {
        let Some(last) = memrchr(b'\n', text) else { return self.column += text.len() as u64 };
        self.line += 1 + memchr_iter(b'\n', &text[..last]).count() as u64;
        self.column = (text.len() - last) as u64;
    }
}

/// Finds the line and the column of each of some rising `offsets`, by reading the file's text up to
/// the last.
pub fn up_to(file: &Arc<Object>, coding: Coding, offsets: &[u64]) -> Result<Vec<LineAndColumn>> {
    let (mut text, mut done, mut found) = (coding.open(file, 0)?.0, 0, LineAndColumn::START);
    let find = |&offset: &u64| {
        while done < offset {
            let piece = match text.fill_buf() {
                Ok([]) => break,
                Ok(piece) => &piece[..(offset - done).min(piece.len() as u64) as usize],
                Err(cause) => {
                    coding.damage(file, &cause)?;
                    break;
                }
            };
            found.pass(piece);
            let count = piece.len();
            text.consume(count);
            done += count as u64;
        }
        Ok(found)
    };
    offsets.iter().map(find).collect()
}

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

/// Finds the line and the column of `offset` by reading the file's text up to it.
pub fn up_to(file: &Arc<Object>, coding: Coding, offset: u64) -> Result<LineAndColumn> {
    let (mut text, mut left, mut found) = (coding.open(file, 0)?.0, offset, LineAndColumn::START);
    while left > 0 {
        let piece = match text.fill_buf() {
            Ok([]) => break,
            Ok(piece) => &piece[..left.min(piece.len() as u64) as usize],
            Err(cause) => {
                coding.damage(file, &cause)?;
                break;
            }
        };
        found.pass(piece);
        let count = piece.len();
        text.consume(count);
        left -= count as u64;
    }
    Ok(found)
}

//! A few records from the starts of a few files, by which a job is judged before it runs.

use std::ops::ControlFlow;

use super::{Locator, Source};
use crate::error::Result;
use crate::format::{Entry, Layout};
use crate::record::Record;
use crate::record::RecordError;
use crate::record::parser::Parser;

const FILES: usize = 4;
const BYTES_A_FILE: usize = 2 << 20;

impl Source {
    /// Calls `visit` for about this many `records`, with each record or the reason that it is bad.
    pub fn sample(
        &self,
        records: usize,
        mut visit: impl FnMut(Locator, Result<Record, RecordError>),
    ) -> Result<()> {
        let has_records = |&at: &usize| self.layouts.known(at).and_then(Layout::records).is_some();
        let opened: Vec<_> = self.layouts.opened_to_train_on().filter(has_records).collect();
        let files: Vec<_> = opened.iter().step_by(opened.len().div_ceil(FILES).max(1)).collect();
        let mut parser = Parser::default();
        for &&file in &files {
            let (mut left, mut bytes) = (records.div_ceil(files.len()), 0);
            let start = Locator { file: file as u32, offset: 0 };
            self.chunks_from(start, |chunk| {
                for (offset, entry) in chunk.entries.iter().take(left) {
                    let record = chunk.parse(entry, &mut parser, self.rules(file));
                    visit(Locator { offset: *offset, ..start }, record);
                }
                (left, bytes) =
                    (left.saturating_sub(chunk.entries.len()), bytes + chunk.bytes.len());
                // The end of a record that is too long may be a terabyte away.
                let is_stuck = matches!(chunk.entries.last(), Some((_, Entry::TooLong)));
                match left == 0 || bytes >= BYTES_A_FILE || is_stuck {
                    true => ControlFlow::Break(()),
                    false => ControlFlow::Continue(()),
                }
            })?;
        }
        Ok(())
    }
}

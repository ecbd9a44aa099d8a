//! A few records from the starts of a few files, by which a job is judged before it runs.

use std::ops::ControlFlow;

use super::{Locator, Source};
use crate::error::Result;
use crate::format::{Chunk, Entry, Layout};
use crate::record::Record;
use crate::record::RecordError;
use crate::record::parser::Parser;
use crate::record::recipe::FieldsSeen;

const FILES: usize = 4;
const BYTES_A_FILE: usize = 2 << 20;
/// A field that the samples lack is looked for in this much of all of a job's sources.
const SEARCHED_FILES: usize = 128;
const SEARCHED_BYTES: usize = 32 << 20;

/// A look at a file's first records ends with this many that take a template to its limit.
const COSTLY_RECORDS: usize = 3;

/// Ends a look at a file's first records where it would keep the job's start waiting.
#[derive(Default)]
pub struct Patience {
    costly: usize,
}

impl Patience {
    pub fn ends_at<T>(&mut self, record: &Result<T, RecordError>) -> bool {
        self.costly += usize::from(record.as_ref().is_err_and(|it| it.is_costly));
        self.costly >= COSTLY_RECORDS
    }
}

impl Source {
    /// Calls `visit` for about this many `records`, with each record or the reason that it is bad.
    /// Returns what they have of the fields that recipes name.
    pub fn sample(
        &self,
        records: usize,
        mut visit: impl FnMut(Locator, Result<Record, RecordError>),
    ) -> Result<FieldsSeen> {
        let files = self.files_with_records(FILES);
        let (mut parser, mut seen) = (Parser::default(), FieldsSeen::default());
        for &file in &files {
            let (mut left, mut bytes) = (records.div_ceil(files.len()), 0);
            let start = Locator::start_of(file);
            let (rules, mut patience) = (self.rules(file), Patience::default());
            self.chunks_from(start, |chunk| {
                for (offset, entry) in chunk.entries.iter().take(left) {
                    let record = chunk.parse(entry, &mut parser, rules).and_then(|mut record| {
                        record.labels.take().map(|it| it.chance).transpose().map(|_| record)
                    });
                    let is_last = patience.ends_at(&record);
                    visit(Locator { offset: *offset, ..start }, record);
                    if is_last {
                        return ControlFlow::Break(());
                    } else if rules.steps.fields().next().is_some() {
                        chunk.show_fields(entry, rules.steps, &mut seen);
                    }
                }
                (left, bytes) =
                    (left.saturating_sub(chunk.entries.len()), bytes + chunk.bytes.len());
                go_on_unless(left == 0 || bytes >= BYTES_A_FILE, chunk)
            })?;
        }
        Ok(seen)
    }

    /// Reads on, in more files than a sample does, while a field has not been `seen`. The job has this many
    /// `sources`.
    pub fn look_for_absent_fields(&self, sources: usize, seen: &mut FieldsSeen) -> Result<()> {
        let files = self.files_with_records(if self.is_remote() {
            FILES
        } else {
            FILES.max(SEARCHED_FILES / sources)
        });
        let has_all = |seen: &FieldsSeen| seen.absent().next().is_none();
        for &file in &files {
            if has_all(seen) {
                break;
            }
            let (steps, mut bytes) = (self.rules(file).steps, 0);
            self.chunks_from(Locator::start_of(file), |chunk| {
                chunk.entries.iter().for_each(|(_, entry)| chunk.show_fields(entry, steps, seen));
                bytes += chunk.bytes.len()
                    + chunk.entries.iter().map(|it| it.1.bytes_of_ids()).sum::<usize>();
                go_on_unless(
                    has_all(seen) || bytes >= SEARCHED_BYTES / sources / files.len(),
                    chunk,
                )
            })?;
        }
        Ok(())
    }

    /// At most this many of the opened files.
    pub(super) fn files_with_records(&self, most: usize) -> Vec<usize> {
        let has_records = |&at: &usize| self.layouts.known(at).and_then(Layout::records).is_some();
        let opened: Vec<_> = self.layouts.opened_to_train_on().filter(has_records).collect();
        opened.iter().copied().step_by(opened.len().div_ceil(most).max(1)).collect()
    }
}

fn go_on_unless(is_done: bool, chunk: &Chunk) -> ControlFlow<()> {
    // The end of a record that is too long may be a terabyte away.
    let is_stuck = matches!(chunk.entries.last(), Some((_, Entry::TooLong)));
    if is_done || is_stuck { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
}

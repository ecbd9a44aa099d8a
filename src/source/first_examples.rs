//! Whether a source holds conversations or completions, as the start of each file shows.
//!
//! It must be known before the stream starts: only then does a chat template belong to the
//! fingerprint, and only then is one read and tried.

use std::ops::ControlFlow;

use super::{Locator, Source};
use crate::error::Result;
use crate::format::layout::{Layout, open_each};
use crate::frozen::RECORDS_SEARCHED;
use crate::record::Content;
use crate::record::example::Example;
use crate::record::parser::Syntax;

impl Source {
    /// An example with which one of the files starts, and a conversation if any does.
    pub fn first_example(&self) -> Result<Option<Example>> {
        let may_have_one = |&file: &usize| match &self.layouts[file] {
            Layout::Text(_, Syntax::JsonLines | Syntax::JsonArray | Syntax::JsonValues) => {
                self.rules(file).may_hold_examples()
            }
            Layout::Parquet(table) => table.has_examples(),
            _ => false,
        };
        let files: Vec<_> = (0..self.file_count()).filter(may_have_one).collect();
        let kinds = open_each(&files, |&file| {
            Ok(self.example_at_start(file)?.map(|it| matches!(it, Example::Conversation(_))))
        })?;
        let first = |kind| kinds.iter().position(|&found| found == Some(kind));
        first(true).or(first(false)).map_or(Ok(None), |at| self.example_at_start(files[at]))
    }

    fn example_at_start(&self, file: usize) -> Result<Option<Example>> {
        let (mut found, mut searched) = (None, 0);
        self.read_from(Locator { file: file as u32, offset: 0 }, |_, record| {
            searched += 1;
            match record.map(|record| record.content) {
                Ok(Content::Example(example)) if example.has_answer() => {
                    found = Some(example.clone());
                    return ControlFlow::Break(());
                }
                Ok(Content::Example(example)) => found = Some(example.clone()),
                Ok(Content::Text(_) | Content::Ids { .. }) => return ControlFlow::Break(()),
                // Its end may be a terabyte away.
                Err(cause) if cause.contains(crate::record::TOO_LONG) => {
                    return ControlFlow::Break(());
                }
                Ok(Content::Blank) | Err(_) => {}
            }
            if searched < RECORDS_SEARCHED {
                ControlFlow::Continue(())
            } else {
                ControlFlow::Break(())
            }
        })?;
        Ok(found)
    }
}

//! What a fingerprint of stream version 1 says about examples.
//!
//! It has the chat template only if release 0.1 found an example at the start of a file. The rules
//! that each record notes tell what that release saw.

use super::Source;
use crate::error::Result;
use crate::format::Entry;
use crate::record::error::RecordError;
use crate::record::{Content, Record, Release, Revision};
use crate::storage::open_each;

impl Source {
    pub fn had_examples_in_version_1(&self) -> Result<bool> {
        let verdicts = open_each(&self.files_for_examples(), self.is_remote(), |&file| {
            self.search_start(file, |rules| self.first_verdict(file, rules, was_example))
        })?;
        Ok(verdicts.contains(&Some(true)))
    }
}

/// `None` for a record that told that release nothing.
fn was_example(entry: &Entry, record: Result<Record, RecordError>) -> Option<bool> {
    match record {
        Ok(record) if record.revisions.gave_nothing_in(Release::V0_1) => None,
        Ok(record) if matches!(record.content, Content::Blank) => None,
        Ok(record) => Some(matches!(record.content, Content::Example(_))),
        Err(error) if error.revisions.gave_nothing_in(Release::V0_1) => None,
        Err(error) if error.revisions.has(Revision::DoubtfulExample) => Some(true),
        Err(error) if error.revisions.has(Revision::FaultyList) => Some(false),
        Err(_) => matches!(entry, Entry::TooLong).then_some(false),
    }
}

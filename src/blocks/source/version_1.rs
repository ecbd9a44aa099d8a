//! What a fingerprint of stream version 1 says about examples.
//!
//! It has the chat template only if release 0.1 found an example at the start of a file. The rules
//! that each record notes tell what that release saw.

use std::ops::ControlFlow;

use super::{Locator, Source};
use crate::error::Result;
use crate::format::Entry;
use crate::frozen::RECORDS_SEARCHED;
use crate::record::parser::Parser;
use crate::record::recipe::Steps;
use crate::record::rules::Rules;
use crate::record::{Content, Release, Revision};
use crate::storage::open_each;

impl Source {
    pub fn had_examples_in_version_1(&self) -> Result<bool> {
        let verdicts = open_each(&self.files_for_examples(), self.is_remote(), |&file| {
            let ignored = &self.rules(file).ignored.everything();
            let rules = Rules { ignored, ..self.rules(file) };
            let unfiltered = Rules { steps: Steps { filter: None, ..rules.steps }, ..rules };
            match self.began_with_example(file, rules)? {
                None if rules.steps.filter.is_some() => self.began_with_example(file, unfiltered),
                verdict => Ok(verdict),
            }
        })?;
        Ok(verdicts.contains(&Some(true)))
    }

    /// `None` if none of the first records was sound.
    fn began_with_example(&self, file: usize, rules: Rules) -> Result<Option<bool>> {
        let (mut verdict, mut searched, mut parser) = (None, 0, Parser::default());
        self.chunks_from(Locator { file: file as u32, offset: 0 }, |chunk| {
            for (_, entry) in &chunk.entries {
                searched += 1;
                verdict = match chunk.parse(entry, &mut parser, rules) {
                    Ok(record) if record.revisions.gave_nothing_in(Release::V0_1) => None,
                    Ok(record) if matches!(record.content, Content::Blank) => None,
                    Ok(record) => Some(matches!(record.content, Content::Example(_))),
                    Err(error) if error.revisions.gave_nothing_in(Release::V0_1) => None,
                    Err(error) if error.revisions.has(Revision::DoubtfulExample) => Some(true),
                    Err(error) if error.revisions.has(Revision::FaultyList) => Some(false),
                    Err(_) => matches!(entry, Entry::TooLong).then_some(false),
                };
                if verdict.is_some() || searched == RECORDS_SEARCHED {
                    return ControlFlow::Break(());
                }
            }
            ControlFlow::Continue(())
        })?;
        Ok(verdict)
    }
}

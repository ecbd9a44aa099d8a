//! Whether a source holds conversations or completions, as the starts of its files show.
//!
//! That must be known before the stream starts: only with examples is a chat template read, tried
//! and made part of the fingerprint.

use std::ops::ControlFlow;

use super::sample::Patience;
use super::{Locator, Source};
use crate::error::Result;
use crate::format::{Entry, Layout};
use crate::frozen::RECORDS_SEARCHED;
use crate::job::BY_CONTENT;
use crate::record::error::{RecordError, bad};
use crate::record::example::Example;
use crate::record::parser::Parser;
use crate::record::recipe::Steps;
use crate::record::rules::Rules;
use crate::record::{Content, Record};
use crate::storage::open_each;

impl Source {
    /// The first example of one of the files that were opened at the start. A conversation is
    /// preferred to a completion.
    pub fn first_example(&self) -> Result<Option<Example>> {
        let files = self.files_for_examples();
        let kinds = open_each(&files, self.is_remote(), |&file| {
            Ok(self.example_at_start(file)?.map(|it| it.conversation().is_some()))
        })?;
        let first = |kind| kinds.iter().position(|&found| found == Some(kind));
        let Some(file) = first(true).or(first(false)).map(|at| files[at]) else { return Ok(None) };
        let mut example = self.example_at_start(file)?;
        if let Some(Example::Conversation(conversation)) = &mut example {
            conversation.ignored = self.rules(file).ignored.clone();
        }
        Ok(example)
    }

    /// Whether `holdout` puts records on other sides than it did in release 0.2, which always hashed
    /// the whole content. That is so for templates and for examples.
    pub(super) fn find_new_holdout(&self) -> Result<bool> {
        let steps = |file: usize| self.listing.files[file].recipe.steps(None);
        let has_default = |file: &usize| steps(*file).holdout.is_some_and(|it| it.is_default());
        if (0..self.file_count()).filter(has_default).any(|it| steps(it).template.is_some()) {
            return Ok(true);
        }
        let files = Vec::from_iter(self.files_for_examples().into_iter().filter(has_default));
        let has_example = |&file: &usize| Ok(self.example_at_start(file)?.is_some());
        Ok(open_each(&files, self.is_remote(), has_example)?.contains(&true))
    }

    /// Refuses an example that the starts of the files did not foretell, if the default of
    /// `holdout_by` has chosen its side. The digest is then that of a run which chose otherwise.
    pub fn refuse_late_example(&self, locator: Locator) -> Result<(), RecordError> {
        let holdout = self.rules(locator.file as usize).steps.holdout;
        if self.has_new_holdout || !holdout.is_some_and(|it| it.is_default()) {
            return Ok(());
        }
        let cause = bad!(
            "it is a conversation or a completion among files that begin with text, so holdout may \
             put it on another side than a saved run did: put such records in files of their own, or \
             set holdout_by. A saved state resumes with holdout_by=\"{BY_CONTENT}\""
        );
        Err(cause.never_skipped())
    }

    /// The files that were opened at the start, and whose format and settings allow examples.
    pub(super) fn files_for_examples(&self) -> Vec<usize> {
        let may_have_one = |&file: &usize| {
            let (rules, records) =
                (self.rules(file), self.layouts.known(file).and_then(Layout::records));
            rules.steps.template.is_some()
                || (rules.may_hold_examples() && records.is_some_and(|it| it.may_hold_examples()))
        };
        self.layouts.opened.iter().copied().filter(may_have_one).collect()
    }

    fn example_at_start(&self, file: usize) -> Result<Option<Example>> {
        self.search_start(file, |rules| {
            let (mut found, mut patience) = (None, Patience::default());
            let verdict = self.first_verdict(file, rules, |entry, record| {
                let is_last = patience.ends_at(&record);
                let is_decided = match record.map(|record| record.content) {
                    Ok(Content::Example(example)) => found.insert(example.clone()).has_answer(),
                    Ok(Content::Text(_) | Content::Ids(_)) => true,
                    Ok(Content::Blank) => false,
                    // The end of a record that is too long may be a terabyte away.
                    Err(_) => is_last || matches!(entry, Entry::TooLong),
                };
                is_decided.then_some(())
            })?;
            Ok((verdict.is_some() || found.is_some()).then_some(found))
        })
        .map(Option::flatten)
    }

    /// Runs a `search` that gives `None` if a file's first records tell nothing. Those that `where`
    /// filters out then stand for the rest. An example that would lose something counts too.
    pub(super) fn search_start<T>(
        &self,
        file: usize,
        search: impl Fn(Rules) -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        let ignored = &self.rules(file).ignored.everything();
        let rules = Rules { ignored, ..self.rules(file) };
        match search(rules)? {
            None if rules.steps.filter.is_some() => {
                search(Rules { steps: Steps { filter: None, ..rules.steps }, ..rules })
            }
            found => Ok(found),
        }
    }

    /// The first that `judge` gives for any of a file's first records.
    pub(super) fn first_verdict<T>(
        &self,
        file: usize,
        rules: Rules,
        mut judge: impl FnMut(&Entry, Result<Record, RecordError>) -> Option<T>,
    ) -> Result<Option<T>> {
        let (mut verdict, mut searched, mut parser) = (None, 0, Parser::default());
        self.chunks_from(Locator::start_of(file), |chunk| {
            for (_, entry) in &chunk.entries {
                searched += 1;
                verdict = judge(entry, chunk.parse(entry, &mut parser, rules));
                if verdict.is_some() || searched == RECORDS_SEARCHED {
                    return ControlFlow::Break(());
                }
            }
            ControlFlow::Continue(())
        })?;
        Ok(verdict)
    }
}

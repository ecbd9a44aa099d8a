//! A tokenizer's part of a fingerprint, and the others under which a state may know it.

use super::special::Specials;
use crate::job::Job;
use crate::record::Release;
use crate::text::digest;

pub struct Digests {
    /// A digest of everything that decides the ids.
    pub(super) today: String,
    /// The digest without `split_special_tokens`, which a run may be given when its data asks for it.
    unsplit: String,
    /// The digest that releases up to 0.2 gave the same job.
    former: String,
    /// Release 0.1 read some records as completions that are conversations today, so its states may
    /// need a template added.
    without_template: Option<String>,
}

impl Digests {
    /// `files` is a digest of the tokenizer's files.
    pub(super) fn of(files: &str, specials: &Specials, job: &Job) -> Self {
        let today = of_choices(files, specials, job.split_special_tokens);
        let unsplit = of_choices(files, specials, None);
        Self { former: today.clone(), today, unsplit, without_template: None }
    }

    /// Adds what releases up to 0.2 made of the files, if they took the job.
    pub(super) fn or_formerly(self, files: &str, specials: Option<&Specials>, job: &Job) -> Self {
        let former = specials.map(|it| of_choices(files, it, job.split_special_tokens));
        Self { former: former.unwrap_or(self.former), ..self }
    }

    /// Adds the digest of the job's `chat`, if fingerprints say that the job has examples.
    pub(super) fn add_examples(&mut self, chat: Option<&String>, without_template: &str) {
        self.without_template = Some(digest([&self.former, without_template]));
        if let Some(chat) = chat {
            for own in [&mut self.today, &mut self.unsplit, &mut self.former] {
                *own = digest([&*own, chat]);
            }
        }
    }

    /// Whether a state that `release` saved with the digest `saved` has this tokenizer.
    pub fn include(&self, saved: &str, release: Release) -> bool {
        match release {
            Release::V0_1 if self.without_template.as_deref() == Some(saved) => true,
            Release::V0_1 | Release::V0_2 => saved == self.former,
            _ => saved == self.today || saved == self.unsplit,
        }
    }
}

/// This goes into fingerprints, so its form never changes.
fn of_choices(files: &str, specials: &Specials, split_special: Option<bool>) -> String {
    digest([files, &format!("{} {}", specials.describe(), split_special == Some(true))])
}

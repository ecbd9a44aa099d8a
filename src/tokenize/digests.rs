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
    /// Release 0.1 read some records as completions that are conversations today, so its states may
    /// need a template added.
    without_template: Option<String>,
}

impl Digests {
    /// `files` is a digest of the tokenizer's files. The form of all this never changes.
    pub(super) fn of(files: &str, specials: &Specials, job: &Job) -> Self {
        let with = |splits: bool| digest([files, &format!("{} {splits}", specials.describe())]);
        let today = with(job.split_special_tokens == Some(true));
        Self { today, unsplit: with(false), without_template: None }
    }

    /// Adds the digest of the job's `chat`, if fingerprints say that the job has examples.
    pub(super) fn add_examples(&mut self, chat: Option<&String>, without_template: &str) {
        self.without_template = Some(digest([&self.today, without_template]));
        if let Some(chat) = chat {
            for own in [&mut self.today, &mut self.unsplit] {
                *own = digest([&*own, chat]);
            }
        }
    }

    /// Whether a state that `release` saved with the digest `saved` has this tokenizer.
    pub fn include(&self, saved: &str, release: Release) -> bool {
        let other = match release {
            Release::V0_1 => self.without_template.as_ref(),
            Release::V0_2 => None,
            _ => Some(&self.unsplit),
        };
        saved == self.today || other.is_some_and(|it| it == saved)
    }
}

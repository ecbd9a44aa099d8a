//! What releases up to 0.2 made of a tokenizer's files, so that their states still load.
//!
//! They read no added tokens from config files, took the ids of special tokens from the file and not
//! from Python's numbering, put nothing around the documents of a vocabulary pair, and let no
//! class change the stages.

use aho_corasick::AhoCorasick;

use super::class::END_OF_TEXT;
use super::config::Mention;
use super::definition::{Definition, Loaded};
use super::special::{Frame, Specials};
use crate::job::Job;

/// The texts to which those releases gave other ids for one of these reasons.
#[derive(Default)]
pub struct FormerIds {
    all_differ: bool,
    changed_tokens: Option<AhoCorasick>,
}

/// The special tokens that those releases chose, unless they refused the job.
pub fn specials(definition: &Definition, loaded: &Loaded, job: &Job) -> Option<Specials> {
    let id_of = |mention: &Mention| match *mention {
        Mention::Token(token) => loaded.engine.id_in_file(token),
        Mention::Id(_) => mention.id(&loaded.engine),
    };
    let frame = if definition.is_pair() { Frame::default() } else { loaded.frame.clone() };
    let (Definition { name, config, .. }, usual_eos) =
        (definition, definition.is_pair().then_some(END_OF_TEXT));
    Specials::choose(job, name, &loaded.engine, config, frame, usual_eos, id_of).ok()
}

impl FormerIds {
    pub fn of(
        definition: &Definition,
        loaded: &Loaded,
        then: Option<&Specials>,
        today: &Specials,
    ) -> Self {
        let changed = loaded.changed.iter().filter_map(|entry| entry["content"].as_str());
        let dropped = definition.is_pair() && !loaded.engine.is_added(END_OF_TEXT);
        let tokens =
            changed.chain(loaded.engine.renumbered()).chain(dropped.then_some(END_OF_TEXT));
        let tokens = Vec::from_iter(tokens);
        let finder = || AhoCorasick::builder().ascii_case_insensitive(true).build(&tokens).ok();
        let around = |it: &Specials| (it.prefix.clone(), it.suffix.clone(), it.eos);
        Self {
            all_differ: loaded.restaged.is_some()
                || then.is_some_and(|then| around(then) != around(today)),
            changed_tokens: (!tokens.is_empty()).then(finder).flatten(),
        }
    }

    /// Whether they differ for the text that `parts` make together.
    #[inline]
    pub fn differ_for(&self, parts: &[&str]) -> bool {
        let has_any = |tokens: &AhoCorasick| match parts {
            [whole] => tokens.is_match(whole),
            _ => tokens.is_match(&parts.concat()),
        };
        self.all_differ || self.changed_tokens.as_ref().is_some_and(has_any)
    }
}

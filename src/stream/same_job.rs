//! Whether a state belongs to a stream's job, and what differs if it does not.

use std::collections::BTreeSet;

use super::identity::{self, SPLITTING_FACT};
use super::replan::pairing;
use super::windows::Stream;
use crate::error::{Result, damaged_state, fail};
use crate::job::{BY_CONTENT, Overflow};
use crate::record::floats::as_parsed_before;
use crate::state::{DataChange, Fingerprint, Overflows, SavedBy, State};

const CHANGES_NAMED: usize = 6;

impl Stream {
    /// Fails unless this stream's job is the one that saved the state.
    pub fn check_state(&self, state: &State) -> Result<()> {
        self.check_holdout(state)?;
        let is_comparable = state.fingerprint.stream_version == self.fingerprint.stream_version;
        let mut change = is_comparable.then(|| self.change_of_data(state)).flatten();
        let sources = self.corpus.sources.iter();
        let of_files = sources.flat_map(|it| it.listing.former_meaning()).map(str::to_owned);
        // A share was parsed twice, by the client and by the daemon.
        let shares = self.corpus.job.data.iter().filter_map(|entry| entry.holdout);
        let shares = shares.map(|share| (share, as_parsed_before(as_parsed_before(share))));
        let shares = shares.filter(|(is, was)| is != was).map(|(_, was)| format!("holdout={was}"));
        let settings = BTreeSet::from_iter(of_files.chain(shares));
        if let Some(change) = change.as_mut().filter(|_| !settings.is_empty())
            && !matches!(state.saved_by, SavedBy::Later(_))
        {
            change.sentence += &format!(
                ". The release that saved the state chose the data otherwise: to read it as it did, \
                 set {}",
                Vec::from_iter(settings).join(" and ")
            );
        }
        let mut saved = state.fingerprint.clone();
        self.allow_for_splitting(state, &mut saved)?;
        if self.has_tokenizer(&state.saved_by, &saved.tokenizer) {
            saved.tokenizer.clone_from(&self.fingerprint.tokenizer);
        }
        if self.sets_overflow(state)? {
            saved.settings["overflow"] = self.fingerprint.settings["overflow"].clone();
        }
        self.fingerprint.check_state(&saved, change)?;
        let mut sources = state.sources.iter().zip(&self.saved_sources);
        match sources.find(|(was, is)| was.differs_in_content(is)) {
            Some((_, source)) => Err(pairing::rewritten(source)),
            None if state.position.window.sources.len() == self.saved_sources.len() => Ok(()),
            None => Err(damaged_state(&"its position is impossible")),
        }
    }

    /// A run stops at data that needs `split_special_tokens`, so its state goes on once that is set.
    /// A value that was set must stay. An older state has no digest of its window, so it goes on
    /// only if its entries are read as its job's setting said.
    fn allow_for_splitting(&self, state: &State, saved: &mut Fingerprint) -> Result<()> {
        let fact = self.fingerprint.data.facts.get(SPLITTING_FACT);
        if fact.is_some() && !matches!(state.saved_by, SavedBy::Later(_)) {
            fail!(
                State,
                "the release that saved the state had one split_special_tokens for all entries of \
                 data: give them the value that the job had, which was false by default"
            );
        }
        for was in &state.sources {
            let Some(is) = self.saved_sources.iter().find(|is| is.name == was.name) else {
                continue;
            };
            let is = is.split_special_tokens.iter().copied().chain(std::iter::repeat(None));
            let mut values = was.split_special_tokens.iter().zip(is);
            if let Some(value) = values.find_map(|(was, is)| was.filter(|_| *was != is)) {
                fail!(
                    State,
                    "the state belongs to another stream: split_special_tokens was {value} for {:?}. \
                     Restore that, or start without the state",
                    was.name
                );
            }
        }
        saved.data.facts.remove(SPLITTING_FACT);
        saved.data.facts.extend(fact.map(|it| (SPLITTING_FACT.to_owned(), it.clone())));
        Ok(())
    }

    /// Whether the job sets an `overflow` that the state's left at `"auto"`, under which a long example
    /// may have stopped the run.
    pub(super) fn sets_overflow(&self, state: &State) -> Result<bool> {
        let both = [&self.fingerprint, &state.fingerprint].map(|it| Overflows::read(&it.settings));
        let [Some(is), Some(was)] = both else { return Ok(false) };
        Ok(match self.corpus.has_examples {
            true => is.only_set(&was, Overflow::Auto),
            false => is.only_set(&was, Overflow::Split) && self.corpus.has_ids()?,
        })
    }

    /// Fails if the state's run held out other records of a source than the same settings do now.
    pub(super) fn check_holdout(&self, state: &State) -> Result<()> {
        let (job, replan) = (&self.corpus.job, state.history.replan.iter());
        let removed = replan.flat_map(|it| &it.removed).map(|it| &it.source);
        let known = Vec::from_iter(state.sources.iter().chain(removed));
        for source in self.corpus.sources.iter().filter(|it| it.has_new_holdout) {
            let files = identity::files_digest_by_content(job, source);
            if files == state.fingerprint.data.digest || known.iter().any(|it| it.files == files) {
                fail!(
                    State,
                    "the state's run held out other records of {}, which this job would train on: \
                     it divided them by their whole content, as release 0.2 did. To go on with that \
                     split, set holdout_by=\"{BY_CONTENT}\", for validation too",
                    source.name()
                );
            }
        }
        Ok(())
    }

    fn change_of_data(&self, state: &State) -> Option<DataChange> {
        let (was, is_mixture) = (&state.fingerprint.data, self.corpus.job.is_mixture());
        let has_same_digest = was.digest == self.fingerprint.data.digest;
        let of_files = |is_of_plan| {
            (!has_same_digest)
                .then(|| DataChange { sentence: self.change_of_files(was), is_of_plan })
        };
        let (known, present) = (&state.sources, &self.saved_sources);
        if known.is_empty() {
            return of_files(is_mixture || state.position.window.sources.len() > 1);
        }
        let Ok(pairs) = pairing::pair(&Vec::from_iter(known), present) else {
            return of_files(false);
        };
        // Equal digests let data be moved and renamed, but sources of equal sizes must not change places.
        let stays = |(index, pair): (usize, &Option<usize>)| pair.is_none_or(|at| at == index);
        let is_same_kind = known[0].weight.is_some() == is_mixture;
        if has_same_digest && is_same_kind && pairs.iter().enumerate().all(stays) {
            return None;
        }
        let mut changes = pairing::changes(known, present, &pairs);
        let more = changes.split_off(changes.len().min(CHANGES_NAMED)).len();
        changes.extend((more > 0).then(|| format!("and {more} more changes")));
        let sentence = format!("Of the sources, {}", changes.join("; "));
        Some(DataChange { sentence, is_of_plan: true })
    }
}

//! From a state to the point at which each source of another job starts.

use std::sync::Arc;

use super::earlier_epochs::{self, had_no_length};
use super::former::Former;
use super::pairing;
use super::settle::Settled;
use crate::blocks::tokenizer;
use crate::catalog::Inputs;
use crate::error::{Result, fail};
use crate::job::{DataEntry, Limits, Weight};
use crate::ledger::Repeats;
use crate::state::{
    FormerRun, History, LeftAt, Position, RemovedSource, SavedBy, SavedSource, SourceStart, State,
    WindowStart,
};
use crate::stream::plan::{baseline, no_replan};
use crate::stream::{Continuation, Stream, saved_steering};
use crate::sync::Waiter;

impl Stream {
    /// Where a state goes on under this stream's job, or `None` if that is the job that saved it.
    pub fn replan(
        self: &Arc<Self>,
        inputs: &Inputs,
        state: &State,
        waiter: &dyn Waiter,
    ) -> Result<Option<Continuation>> {
        let present = &self.saved_sources;
        let keeps_names = || {
            let pairs = pairing::pair(&Vec::from_iter(&state.sources), present);
            pairs.is_ok_and(|pairs| pairs.into_iter().eq((0..state.sources.len()).map(Some)))
        };
        let is_same_job = self.check_state(state).is_ok() && !self.sets_overflow(state)?;
        if is_same_job && (state.sources.is_empty() || keeps_names()) {
            return Ok(None);
        }
        self.check_holdout(state)?;
        self.check_replannable(state)?;
        let mut known = self.sources_of(state)?;
        saved_steering::share_ids(&mut known);
        let mut history = state.history.clone();
        let earlier = history.replan.as_mut().map(|it| std::mem::take(&mut it.removed));
        let earlier = earlier.unwrap_or_default();
        let run = FormerRun {
            settings: state.fingerprint.settings.clone(),
            tokenizer: state.fingerprint.tokenizer.clone(),
            position: state.position.clone(),
            history,
        };

        let everyone: Vec<_> = known.iter().chain(earlier.iter().map(|it| &it.source)).collect();
        let pairs = pairing::pair(&everyone, present)?;
        let index_now = |at: usize| pairs.iter().position(|&pair| pair == Some(at));
        let sources: Vec<_> =
            known.iter().enumerate().map(|(at, it)| (it, index_now(at))).collect();
        let (settled, mut left) =
            self.settle_run(inputs, &state.saved_by, run.clone(), &sources, waiter)?;
        let count = |start: &mut SourceStart, at: usize| {
            earlier_epochs::count(start, &run, at, &known[at], settled.window.epoch)
        };
        for (at, left) in left.iter_mut().enumerate() {
            if let Some(RemovedSource { left_at: LeftAt::Start(start), .. }) = left {
                count(start, at);
            }
        }

        let mut replan = no_replan(&self.corpus.job, settled.window.epoch);
        replan.step = state.position.step;
        replan.window =
            settled.window.index % WindowStart::AFTER_REPLAN + WindowStart::AFTER_REPLAN + 1;
        (replan.clock, replan.epoch_tokens) = (settled.clock, settled.epoch_tokens);
        let mut repeats = settled.repeats;
        for (at, left) in left.into_iter().chain(earlier.iter().cloned().map(Some)).enumerate() {
            match (left, index_now(at)) {
                (None, None) => {}
                (None, Some(index)) => count(&mut replan.starts[index], at),
                (Some(left), None) => replan.removed.push(left),
                (Some(left), Some(index)) => {
                    let (start, repeated) = self.start_of(inputs, left, index, waiter)?;
                    replan.starts[index] = start;
                    repeats = repeats.into_iter().chain(repeated).reduce(|a, b| a + b);
                }
            }
        }
        replan.starts.iter().zip(present).try_for_each(earlier_epochs::check_limits)?;
        for added in (0..present.len()).filter(|&index| pairs[index].is_none()) {
            replan.removed.iter().try_for_each(|gone| self.check_is_new(added, &gone.source))?;
        }

        let has_begun = (replan.clock, replan.epoch, replan.step) != (0, 0, 0);
        let replan = has_begun.then_some(replan);
        let position =
            replan.as_ref().map_or(Position::of_epoch(0, present.len()), |it| it.position());
        // A replan straight from a state of 0.2 gives the rows that it gave there.
        let draws_at_once = has_begun && !matches!(state.saved_by, SavedBy::Later(_));
        let history = History { replan, draws_at_once };
        let staying = sources.iter().filter_map(|&(source, index)| Some((source, index?)));
        let warning = saved_steering::warn_of_returns(staying, inputs)?;
        Ok(Some(Continuation { repeats, warning, ..Continuation::at(history, position) }))
    }

    fn check_replannable(&self, state: &State) -> Result<()> {
        let changes = self.fingerprint.changes_of_order(&state.fingerprint);
        if !changes.is_empty() {
            fail!(
                State,
                "the state cannot be replanned, as its positions lie in another order of the documents: \
                 {}. Restore that, or start without the state",
                changes.join("; ")
            );
        }
        if state.position.micro_step > 0 {
            fail!(
                State,
                "the state was saved inside a step, whose ranks may have had different rows: replan \
                 from one that was saved when batch.ends_step was true"
            );
        }
        Ok(())
    }

    /// A state of 0.1 does not name its sources. It has one digest for all their files and weights,
    /// which tells them only if they are all as in this job, or if there was just one.
    fn sources_of(&self, state: &State) -> Result<Vec<SavedSource>> {
        let (cursors, digest) = (&state.position.window.sources, &state.fingerprint.data.digest);
        let present = &self.saved_sources;
        match (&cursors[..], present.iter().find(|source| source.files == *digest)) {
            _ if !state.sources.is_empty() => Ok(state.sources.clone()),
            ([only], Some(source)) => {
                // One source has the same digest with a weight and without. Only with one does it
                // make passes in an epoch of no set length.
                let had_weight = (self.corpus.job.is_mixture() && present.len() == 1)
                    || (only.pass > 0 && had_no_length(&state.fingerprint.settings));
                Ok(vec![SavedSource {
                    weight: had_weight.then_some(Weight::Constant(1.0)),
                    limits: Limits::default(),
                    steering: None,
                    ..source.clone()
                }])
            }
            _ if *digest == self.fingerprint.data.digest && cursors.len() == present.len() => {
                let as_in_0_1 = |it: &SavedSource| SavedSource {
                    limits: Limits::default(),
                    steering: None,
                    ..it.clone()
                };
                Ok(present.iter().map(as_in_0_1).collect())
            }
            _ => fail!(
                State,
                "a state of 0.1 does not name its sources or their weights. Load it under the job that \
                 saved it, save it again, and replan from that state, which names them"
            ),
        }
    }

    /// Also gives where each source has got to, unless it has delivered nothing.
    fn settle_run(
        &self,
        inputs: &Inputs,
        saved_by: &SavedBy,
        mut run: FormerRun,
        sources: &[Former],
        waiter: &dyn Waiter,
    ) -> Result<(Settled, Vec<Option<RemovedSource>>)> {
        if let [(source @ SavedSource { weight: None, .. }, None)] = *sources {
            let (settled, left_at) =
                (self.estimate(inputs, saved_by, &run)?, LeftAt::Run(Box::new(run)));
            let left =
                RemovedSource { source: source.clone(), saved_by: saved_by.clone(), left_at };
            return Ok((settled, vec![Some(left)]));
        }
        let replan =
            run.history.replan.clone().map_or_else(|| self.first_starts(&run, sources), Ok)?;
        let is_unread = |(source, index): &Former| index.is_none() && source.is_idle();
        let read: Vec<_> = sources.iter().copied().filter(|it| !is_unread(it)).collect();
        run.history.replan = Some(replan.clone());
        let run = run.without(&Vec::from_iter(sources.iter().map(is_unread)));
        let mut settled = self.settle_former(inputs, saved_by, &run, &read, waiter)?;

        let mut starts = std::mem::take(&mut settled.starts).into_iter();
        let left = sources.iter().zip(replan.starts).map(|(former, unmoved)| {
            let (start, saved_by) = match is_unread(former) {
                true => (settled.window.follows_replan().then_some(unmoved)?, saved_by.clone()),
                false => (starts.next()?, SavedBy::this_release()),
            };
            let left_at = start.has_begun().then_some(LeftAt::Start(start))?;
            Some(RemovedSource { source: former.0.clone(), saved_by, left_at })
        });
        let left = left.collect();
        Ok((settled, left))
    }

    /// The start of a source that is this job's with that `index`, and what it repeats.
    fn start_of(
        &self,
        inputs: &Inputs,
        RemovedSource { mut source, saved_by, left_at }: RemovedSource,
        index: usize,
        waiter: &dyn Waiter,
    ) -> Result<(SourceStart, Option<Repeats>)> {
        let run = match (left_at, &saved_by) {
            (LeftAt::Run(run), _) => *run,
            // Its documents were counted under an older reading, so it is resumed by itself first.
            (LeftAt::Start(start), SavedBy::Release01 | SavedBy::Release02) => {
                source.weight = Some(Weight::Constant(1.0));
                self.run_from(start)
            }
            (LeftAt::Start(start), _) => return Ok((start, None)),
        };
        let mut settled =
            self.settle_former(inputs, &saved_by, &run, &[(&source, Some(index))], waiter)?;
        let mut start = settled.starts.remove(0);
        earlier_epochs::count(&mut start, &run, 0, &source, settled.window.epoch);
        Ok((start, settled.repeats))
    }

    /// An endless run of one source, which has just been replanned to `start`.
    fn run_from(&self, start: SourceStart) -> FormerRun {
        let mut replan = no_replan(&self.corpus.job, start.epoch);
        (replan.window, replan.starts) = (WindowStart::AFTER_REPLAN, vec![start]);
        let mut settings = self.fingerprint.settings.clone();
        settings.extend([("repeat".into(), true.into()), ("epoch_tokens".into(), ().into())]);
        let (position, tokenizer) = (replan.position(), self.fingerprint.tokenizer.clone());
        let history = History { replan: Some(replan), draws_at_once: true };
        FormerRun { settings, tokenizer, position, history }
    }

    /// Where a run stood whose only source is gone. Its rows in the last window count as full.
    fn estimate(&self, inputs: &Inputs, saved_by: &SavedBy, run: &FormerRun) -> Result<Settled> {
        let present = &self.corpus.job;
        let for_text = || tokenizer::for_sources(inputs.tokenizer.as_ref(), present, &[]);
        self.check_tokenizer(saved_by, &run.tokenizer, || for_text().map(Arc::new))?;
        let (weight, limits) = Default::default();
        let job =
            self.former_job(run, &[DataEntry { weight, limits, ..present.data[0].clone() }])?;
        let (window, none) = (run.position.window.clone(), no_replan(&job, 0));
        let (base, epoch_tokens) =
            baseline(&job, run.history.replan.as_ref().unwrap_or(&none), &window);
        let in_window =
            run.position.row.saturating_mul(job.seq_len.into()).min(Position::MAX_COUNT / 2);
        let given = window.sources[0].tokens.saturating_sub(base.tokens[0]) + in_window;
        let (clock, epoch_tokens) = (base.clock + given, epoch_tokens + given);
        Ok(Settled { window, clock, epoch_tokens, starts: Vec::new(), repeats: None })
    }
}

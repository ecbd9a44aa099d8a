//! All that decides a stream's rows: the job with its data, and what a replan has changed.

use std::sync::Arc;

use super::backlog::Backlog;
use crate::blocks::{Corpus, End};
use crate::catalog::{Inputs, is_held_out};
use crate::error::{Result, fail};
use crate::frozen::GOLDEN_GAMMA;
use crate::job::{Job, Limits};
use crate::order::{Baseline, Phases, Purpose, Rng, Schedule, Shuffle, widths};
use crate::state::{History, Position, Replan, SourceCursor, SourceStart, WindowStart};

pub struct Plan {
    pub corpus: Arc<Corpus>,
    pub phases: Phases,
    /// The run's last replan, or what stands in for one.
    pub replan: Replan,
    /// Each source's backlog from that replan.
    backlogs: Vec<Backlog>,
    draws_at_once: bool,
    /// Whether the job is for validation or tests, to which a small source may have nothing to give.
    pub is_held_out: bool,
}

impl Plan {
    pub fn open(job: Job, inputs: &Inputs, history: History) -> Result<Self> {
        let replan = history.replan.unwrap_or_else(|| no_replan(&job, 0));
        let backlogs = Backlog::unpack_all(replan.starts.iter().map(|start| &*start.backlog))?;
        let widths = Vec::from_iter(replan.starts.iter().map(|start| start.width));
        let phases = Phases::new(job.phase_weights());
        let (is_held_out, draws_at_once) = (is_held_out(&job), history.draws_at_once);
        let corpus = Corpus::with_widths(job, inputs, &widths)?;
        Ok(Self { corpus, phases, replan, backlogs, draws_at_once, is_held_out })
    }

    /// A source starts again when it ends, unless that is what ends the epoch.
    pub fn end(&self) -> End {
        if self.corpus.job.cycles_sources() { End::Never } else { End::Pass }
    }

    /// What each source may give in the epoch of the window at `start`.
    pub fn limits(&self, start: &WindowStart) -> impl Iterator<Item = Limits> {
        self.corpus.job.limits().zip(&self.replan.starts).map(|(limits, from)| {
            let made = if start.follows_replan() { from.earlier_passes } else { 0 };
            Limits { max_passes: limits.max_passes.map(|most| most.saturating_sub(made)), ..limits }
        })
    }

    /// Whose turn it is in the window at `start`, with the sources at these cursors.
    pub fn schedule(&self, start: &WindowStart, cursors: &[SourceCursor]) -> Schedule<'_> {
        let (baseline, _) = baseline(&self.corpus.job, &self.replan, start);
        let limits = self.limits(start).zip(cursors);
        let is_empty = |at: &SourceCursor| self.is_held_out && at.pass > 0 && at.tokens == 0;
        let has_stopped =
            limits.map(|(limits, at)| limits.are_reached(at.pass, at.tokens) || is_empty(at));
        let tokens = cursors.iter().map(|cursor| cursor.tokens).collect();
        Schedule::new(&self.phases, baseline, tokens, has_stopped.collect())
    }

    /// Whether nothing follows an epoch whose last window had this `start`, and left these `cursors`.
    /// That is so under limits, unless `epoch_tokens` came first.
    pub fn ends_stream(&self, start: &WindowStart, cursors: &[SourceCursor]) -> bool {
        let job = &self.corpus.job;
        job.has_limits()
            && (job.epoch_tokens.is_none() || self.schedule(start, cursors).has_ended())
    }

    /// Fails if the window's epoch would take sources past their limits.
    pub fn check_epoch(&self, start: &WindowStart) -> Result<()> {
        let job = &self.corpus.job;
        if job.has_limits()
            && job.epoch_tokens.is_some()
            && start.epoch > 0
            && !start.follows_replan()
        {
            fail!(
                Settings,
                "under epoch_tokens, epoch {} would start every source afresh, and so take it past \
                 max_passes or max_tokens. Set repeat to true, so that the limits hold for the whole \
                 run; or, to read the same batches again, call reset()",
                start.epoch
            );
        }
        Ok(())
    }

    /// The backlog that a source has in the window at `start`.
    pub fn backlog(&self, source: usize, start: &WindowStart) -> &Backlog {
        if start.follows_replan() { &self.backlogs[source] } else { Backlog::NONE }
    }

    /// What a source's order comes from, in the pass in which a window starts.
    pub fn shuffle(&self, source: usize, start: &WindowStart) -> Shuffle {
        let (job, from) = (&self.corpus.job, &self.replan.starts[source]);
        let (epoch, has_short_epochs) = match start.follows_replan() {
            true => (from.epoch, from.is_short),
            false => (start.epoch, job.epoch_tokens.is_some()),
        };
        let pass = start.sources[source].pass;
        Shuffle { seed: job.seed, epoch, source: from.number, pass, has_short_epochs }
    }

    /// The part of a long document that must be due before it is drawn, out of 2^64; or `None` if
    /// documents need not wait.
    ///
    /// Shares are counted anew at each epoch and replan, so a source that went first with a long
    /// document would gain on its weight every time. An evenly spread part evens that out, and needs
    /// nothing from the epochs before.
    pub fn part_to_wait_for(&self, source: usize, start: &WindowStart) -> Option<u64> {
        let job = &self.corpus.job;
        let restarts = match start.follows_replan() {
            // Windows are numbered anew in each epoch.
            true => self.replan.window.wrapping_add(self.replan.epoch),
            false => job.epoch_tokens.map(|_| start.epoch)?,
        };
        let first = Rng::new(job.seed, Purpose::Waits, &[self.replan.starts[source].number]).next();
        let part = first.wrapping_add(restarts.wrapping_mul(GOLDEN_GAMMA));
        (start.sources.len() > 1 && !self.draws_at_once).then_some(part)
    }
}

/// What stands in for a replan in a run that has had none: each source is at the start of `epoch`.
pub fn no_replan(job: &Job, epoch: u64) -> Replan {
    let start = |(number, width)| SourceStart {
        number,
        width,
        epoch,
        is_short: job.epoch_tokens.is_some(),
        cursor: SourceCursor::default(),
        clear_pass: 0,
        earlier_passes: 0,
        had_short_epochs: false,
        backlog: String::new(),
    };
    let starts = (0..).zip(widths(job)).map(start).collect();
    Replan { epoch, step: 0, window: 0, clock: 0, epoch_tokens: 0, starts, removed: Vec::new() }
}

/// The point from which a window's shares are counted, and the tokens of its epoch before that.
pub fn baseline(job: &Job, replan: &Replan, start: &WindowStart) -> (Baseline, u64) {
    if start.follows_replan() {
        let tokens = replan.starts.iter().map(|start| start.cursor.tokens).collect();
        return (Baseline { clock: replan.clock, tokens }, replan.epoch_tokens);
    }
    let each = job.epoch_tokens.unwrap_or(0);
    let clock = match start.epoch.checked_sub(replan.epoch + 1) {
        Some(between) => (replan.clock + each.saturating_sub(replan.epoch_tokens))
            .saturating_add(between.saturating_mul(each)),
        None => start.epoch.saturating_mul(each),
    };
    (Baseline { clock: clock.min(Position::MAX_COUNT), tokens: vec![0; start.sources.len()] }, 0)
}

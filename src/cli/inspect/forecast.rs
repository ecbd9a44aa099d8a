//! What a run of some number of tokens takes from each source, by its weights and limits.

use serde::Serialize;

use crate::blocks::Warning;
use crate::catalog::is_held_out;
use crate::job::{Job, Limits};
use crate::order::{Phases, Stretch};

/// Repeated data is known to train about as well as new data for up to this many passes.
const MANY_PASSES: f64 = 4.0;

#[derive(Serialize)]
pub struct Forecast {
    pub tokens: u64,
    /// The phases that the run reaches, each divided where a source stops.
    pub phases: Vec<PhaseShares>,
    pub sources: Vec<SourceUse>,
}

#[derive(Serialize)]
pub struct PhaseShares {
    pub start: u64,
    pub end: u64,
    /// One for each source.
    pub shares: Vec<f64>,
    #[serde(skip)]
    phase: usize,
}

#[derive(Serialize)]
pub struct SourceUse {
    pub name: String,
    /// What one pass gives, and what the run takes.
    pub pass_tokens: u64,
    pub tokens: u64,
    /// `None` for a source that has no tokens.
    pub passes: Option<f64>,
    /// The run's tokens by which the source has given one pass, if it then has to give more.
    pub runs_out_at: Option<u64>,
}

impl Forecast {
    /// `pass_tokens` has what one pass over each source gives.
    pub fn new(job: &Job, pass_tokens: &[u64], tokens: u64) -> Self {
        let gives =
            |weights: Vec<f64>| weights.iter().zip(pass_tokens).any(|(&w, &n)| w > 0.0 && n > 0);
        let skips_empty = is_held_out(job) && job.phase_weights().any(|phase| gives(phase.1));
        let most = job.limits().zip(pass_tokens).map(|(limits, &pass)| match pass {
            0 if skips_empty => Some(0),
            _ => most_tokens(job, limits, pass),
        });
        let (most, all_phases) = (Vec::from_iter(most), Phases::new(job.phase_weights()));
        let reached =
            all_phases.stretches(0, most.clone()).take_while(|it| it.clock.start < tokens);
        let phases: Vec<_> = reached
            .map(|Stretch { phase, clock, weights, .. }| {
                let all = weights.iter().sum::<u64>() as f64;
                let shares = weights.iter().map(|&weight| weight as f64 / all).collect();
                PhaseShares { start: clock.start, end: clock.end.min(tokens), shares, phase }
            })
            .collect();
        let sources = job.source_names().into_iter().zip(pass_tokens).enumerate();
        let sources = sources.map(|(source, (name, &pass_tokens))| {
            let tokens = phases.iter().map(|phase| phase.tokens_of(source)).sum::<u64>();
            let tokens = tokens.min(most[source].unwrap_or(u64::MAX));
            let passes = (pass_tokens > 0).then(|| tokens as f64 / pass_tokens as f64);
            let runs_out_at =
                runs_out_at(&phases, source, pass_tokens).filter(|_| tokens > pass_tokens);
            SourceUse { name, pass_tokens, tokens, passes, runs_out_at }
        });
        Self { tokens, sources: sources.collect(), phases }
    }

    pub fn warnings(&self, job: &Job) -> Vec<Warning> {
        let of_source = |SourceUse { name, tokens, passes, .. }: &SourceUse| match *passes {
            None if *tokens > 0 => Some(Warning::new(
                "empty-source",
                format!(
                    "{name:?} gives no tokens, so the run fails when its turn comes: remove it"
                ),
            )),
            Some(passes) if passes > MANY_PASSES => Some(Warning::new(
                "many-repeats",
                format!(
                    "the run makes {passes:.1} passes over {name:?}. Beyond about {MANY_PASSES}, a \
                     model gains less and memorises more: add data, or take less from that source"
                ),
            )),
            _ => None,
        };
        let mut warnings: Vec<_> = self.sources.iter().filter_map(of_source).collect();
        let last = self.phases.last().expect("a run has a token");
        if last.end < self.tokens {
            let message = format!(
                "max_passes or max_tokens end the run at {} tokens, short of {}",
                last.end, self.tokens
            );
            warnings.push(Warning::new("ends-early", message));
        } else if let Some(phase) = Phases::new(job.phase_weights()).get(last.phase + 1) {
            let message = format!(
                "the weights change at {} tokens, which a run of {} does not reach",
                phase.start, self.tokens
            );
            warnings.push(Warning::new("unreached-phase", message));
        }
        warnings
    }
}

/// The tokens of a run whose length is not given: up to the end that the job sets, or else all.
pub fn usual_run(job: &Job, pass_tokens: &[u64]) -> u64 {
    const ENDLESS: u64 = 1 << 60;
    let longest = Forecast::new(job, pass_tokens, job.epoch_tokens.unwrap_or(ENDLESS));
    let end = longest.phases.last().map(|phase| phase.end).filter(|&end| end < ENDLESS);
    end.unwrap_or(pass_tokens.iter().sum()).max(1)
}

impl PhaseShares {
    pub fn tokens_of(&self, source: usize) -> u64 {
        ((self.end - self.start) as f64 * self.shares[source]).round() as u64
    }
}

fn runs_out_at(phases: &[PhaseShares], source: usize, pass_tokens: u64) -> Option<u64> {
    let mut left = pass_tokens;
    for phase in phases {
        match left.checked_sub(phase.tokens_of(source)) {
            Some(rest) => left = rest,
            None => return Some(phase.start + (left as f64 / phase.shares[source]).round() as u64),
        }
    }
    None
}

/// The tokens after which a source stops. An empty one fails the run instead.
fn most_tokens(job: &Job, limits: Limits, pass_tokens: u64) -> Option<u64> {
    let passes = if job.cycles_sources() { limits.max_passes } else { Some(1) };
    let by_passes = passes.map(|passes| passes.saturating_mul(pass_tokens));
    by_passes
        .into_iter()
        .chain(limits.max_tokens)
        .min()
        .filter(|_| limits.is_set() && pass_tokens > 0)
}

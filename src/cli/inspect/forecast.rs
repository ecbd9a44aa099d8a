//! What a run of some number of tokens takes from each source, by its weights alone.

use serde::Serialize;

use crate::blocks::Warning;
use crate::job::Job;
use crate::order::Phases;

/// Repeated data is known to train about as well as new data for up to this many passes.
const MANY_PASSES: f64 = 4.0;

#[derive(Serialize)]
pub struct Forecast {
    pub tokens: u64,
    /// The phases that the run reaches.
    pub phases: Vec<PhaseShares>,
    pub sources: Vec<SourceUse>,
}

#[derive(Serialize)]
pub struct PhaseShares {
    pub start: u64,
    pub end: u64,
    /// One for each source.
    pub shares: Vec<f64>,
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
        let all_phases = Phases::new(job.phase_weights());
        let reached = all_phases.iter().enumerate().filter(|(_, phase)| phase.start < tokens);
        let phases: Vec<_> = reached
            .map(|(at, phase)| PhaseShares {
                start: phase.start,
                end: all_phases.end_of(at).min(tokens),
                shares: (0..pass_tokens.len()).map(|source| phase.share(source)).collect(),
            })
            .collect();
        let sources = job.source_names().into_iter().zip(pass_tokens).enumerate();
        let sources = sources.map(|(source, (name, &pass_tokens))| {
            let tokens = phases.iter().map(|phase| phase.tokens_of(source)).sum();
            let passes = (pass_tokens > 0).then(|| tokens as f64 / pass_tokens as f64);
            let runs_out_at = runs_out_at(&phases, source, pass_tokens);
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
        if let Some(phase) = Phases::new(job.phase_weights()).get(self.phases.len()) {
            let message = format!(
                "the weights change at {} tokens, which a run of {} does not reach",
                phase.start, self.tokens
            );
            warnings.push(Warning::new("unreached-phase", message));
        }
        warnings
    }
}

impl PhaseShares {
    fn tokens_of(&self, source: usize) -> u64 {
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

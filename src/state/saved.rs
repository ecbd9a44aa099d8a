//! A saved state, whatever format it was stored in.

use serde::{Deserialize, Serialize};

use super::fingerprint::Fingerprint;
use super::position::Position;
use super::replan::History;
use super::source::{SavedBy, SavedSource};
use crate::error::{Result, damaged_state, fail};
use crate::job::{Job, ReaderSettings, StepSize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct State {
    pub saved_by: SavedBy,
    pub fingerprint: Fingerprint,
    /// A state of 0.1 has none.
    pub sources: Vec<SavedSource>,
    pub history: History,
    pub position: Position,
    pub deal: SavedDeal,
    /// In a later epoch, how many steps of its ramp the run has made. Without a ramp it is 0.
    pub ramp_steps: u64,
}

/// How a step that has begun was dealt: `micro_batch_size`, `global_batch_size`,
/// `global_batch_tokens`, `world_size` and whether it was balanced. Between steps all are 0.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct SavedDeal([u32; 5]);

impl SavedDeal {
    pub fn at(position: &Position, stream: &Fingerprint, reader: &ReaderSettings) -> Self {
        let (rows, tokens) = match reader.step_sizes.at(position.ramp_step(stream.repeats())) {
            _ if position.micro_step == 0 => return Self::default(),
            StepSize::Rows(rows) => (rows, 0),
            StepSize::Tokens(tokens) => (0, tokens),
        };
        let balanced = reader.balance && reader.world_size > 1;
        Self([reader.micro_batch_size, rows, tokens, reader.world_size, balanced.into()])
    }
}

impl State {
    /// The history of the stream in which it goes on under `job`, without a replan. Whatever has no
    /// bearing on the job is left out, so that the stream can be one that is open already.
    pub fn history_under(&self, job: &Job) -> History {
        let sources = job.source_entries().len();
        let replan = self.history.replan.clone().filter(|replan| replan.starts.len() == sources);
        let may_wait = sources > 1 && (job.epoch_tokens.is_some() || replan.is_some());
        History { replan, draws_at_once: self.history.draws_at_once && may_wait }
    }

    /// Whether it resumes a run, and is not just what a new loader of this release saves.
    pub fn is_of_a_run(&self) -> bool {
        !matches!(self.saved_by, SavedBy::Later(_))
            || self.position.is_inside_epoch()
            || self.position.window.epoch > 0
    }

    /// Fails if the state is inside a step that this reader would deal otherwise.
    pub fn check_deal(&self, reader: &ReaderSettings) -> Result<()> {
        let deal = SavedDeal::at(&self.position, &self.fingerprint, reader);
        if self.position.micro_step > 0 && self.deal != deal {
            let [micro, rows, tokens, world, balanced] = self.deal.0;
            let (unit, size) = if tokens > 0 { ("tokens", tokens) } else { ("size", rows) };
            fail!(
                State,
                "the state was saved inside a step, so it resumes only with micro_batch_size {micro}, \
                 global_batch_{unit} {size}, world_size {world} and balance {}. \
                 A state saved when batch.ends_step is true resumes with any",
                balanced != 0 || world == 1
            );
        }
        Ok(())
    }

    /// Fails unless its parts fit together, so that nothing later need doubt its numbers.
    pub fn check_plausible(&self) -> Result<()> {
        if !self.history.is_plausible_at(&self.position) {
            return Err(damaged_state(&"its position is impossible"));
        }
        let counts = [0, self.position.window.sources.len()];
        if !counts.contains(&self.sources.len())
            || !self.sources.iter().all(SavedSource::is_plausible)
        {
            return Err(damaged_state(&"its list of sources is impossible"));
        }
        Ok(())
    }
}

//! How far a run has come in its ramp. A position alone cannot tell, as each epoch of a job without
//! `repeat` counts its steps from 0.

use crate::error::{Result, fail};
use crate::job::ReaderSettings;
use crate::state::{Fingerprint, Position};

#[derive(Clone, Copy)]
pub struct RampProgress {
    /// The steps that were made before the present position.
    steps: u64,
    /// The step from which the last size holds.
    last_start: u64,
    repeats: bool,
}

impl RampProgress {
    /// For a run that has made `steps`.
    pub fn new(steps: u64, reader: &ReaderSettings, stream: &Fingerprint) -> Self {
        Self { steps, last_start: reader.step_sizes.last_start(), repeats: stream.repeats() }
    }

    /// The steps that a run at `position` has made, up to the start of the last size.
    pub fn at(&self, position: &Position) -> u64 {
        let here = if position.counts_for_ramp(self.repeats) { position.step } else { 0 };
        self.steps.max(here).min(self.last_start)
    }

    /// Keeps the steps of a position that the reader is about to leave.
    pub fn leave(&mut self, position: &Position) {
        self.steps = self.at(position);
    }

    /// Later epochs have a ramp's last size, however they are reached, so the run must have come to it.
    pub fn check(&self, position: &Position) -> Result<()> {
        let (Self { steps, last_start, repeats }, epoch) = (*self, position.window.epoch);
        if steps < last_start && !position.counts_for_ramp(repeats) {
            fail!(
                Settings,
                "global_batch_size changes at step {last_start}, but the run made {steps} steps of \
                 that schedule in epoch 0, and epoch {epoch} counts its own from 0. Set repeat to \
                 true, under which steps count on; or end the schedule within epoch 0; or give one size"
            );
        }
        Ok(())
    }
}

//! The state after a batch, made only when it is asked for.
//!
//! The batches of one window differ in three numbers of their states. So each carries those, and all
//! share one bookmark. It is plain text, which outlives the reader and can go to another process.

use serde_json::{Value, json};

use super::ramp_progress::RampProgress;
use crate::error::{Result, damaged_state};
use crate::job::ReaderSettings;
use crate::state::{self, SavedDeal, State};

/// A bookmark for the batches from `state` on, until the reader moves or enters another window.
pub(super) fn make(state: State, reader: &ReaderSettings) -> String {
    format!("{}\n{}", json!(reader), state::save(state))
}

/// The state after a batch that has this bookmark, and that `next_row`, `next_step` and
/// `next_micro_step` in its header.
pub fn state_after(bookmark: &str, [row, step, micro_step]: [u64; 3]) -> Result<Value> {
    let (reader, state) = bookmark.split_once('\n').unwrap_or_default();
    let reader = serde_json::from_str(reader).map_err(|cause| damaged_state(&cause))?;
    let (reader, mut state) = (ReaderSettings::parse(&reader)?, state::parse(state)?);
    let position = &mut state.position;
    (position.row, position.step, position.micro_step) = (row, step, micro_step as u32);
    state.deal = SavedDeal::at(position, &state.fingerprint, &reader);
    if position.window.epoch > 0 {
        let ramp = RampProgress::new(state.ramp_steps, &reader, &state.fingerprint);
        state.ramp_steps = ramp.at(position);
    }
    Ok(state::save(state))
}

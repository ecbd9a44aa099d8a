//! The saved state, version 1; docs/resume.md describes it.
//!
//! Its keys are always the same and its lists are flat, because torch.distributed.checkpoint loads
//! a checkpoint into the keys of a fresh state.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::error::{Error, Result, error, fail};
use crate::job::{Fingerprint, ReaderSettings, StepSize};
use crate::order::{Position, WindowStart};

const STATE_VERSION: u64 = 1;

#[derive(Serialize, Deserialize)]
pub struct State {
    version: u64,
    pub fingerprint: Fingerprint,
    epoch: u64,
    step: u64,
    micro_step: u32,
    window: u64,
    row: u64,
    carried: u32,
    /// Four numbers for each source.
    sources: Vec<u64>,
    /// Inside a step, how it was dealt. Zeros at a boundary, where any deal will do.
    deal: [u32; 5],
}

fn deal(reader: &ReaderSettings) -> [u32; 5] {
    let (rows, tokens) = match reader.step_size {
        StepSize::Rows(rows) => (rows, 0),
        StepSize::Tokens(tokens) => (0, tokens),
    };
    let balanced = reader.balance && reader.world_size > 1;
    [reader.micro_batch_size, rows, tokens, reader.world_size, balanced.into()]
}

pub fn save(fingerprint: &Fingerprint, reader: &ReaderSettings, position: &Position) -> Value {
    let Position { window, row, step, micro_step } = position.clone();
    let state = State {
        version: STATE_VERSION,
        fingerprint: fingerprint.clone(),
        epoch: window.epoch,
        step,
        micro_step,
        window: window.index,
        row,
        carried: window.carried,
        sources: window.sources.into_iter().flat_map(<[u64; 4]>::from).collect(),
        deal: if micro_step > 0 { deal(reader) } else { [0; 5] },
    };
    serde_json::to_value(state).expect("a state is plain data")
}

fn damaged(cause: &dyn std::fmt::Display) -> Error {
    error!(State, "this is not a state that batchring saved, or it is damaged: {cause}")
}

pub fn parse(saved: &str) -> Result<State> {
    let saved: Value = serde_json::from_str(saved).map_err(|cause| damaged(&cause))?;
    match saved["version"].as_u64() {
        Some(STATE_VERSION) => {}
        Some(version) if version > STATE_VERSION => fail!(
            State,
            "the state has version {version}, and this batchring reads up to {STATE_VERSION}: \
             upgrade batchring"
        ),
        _ => return Err(damaged(&"it has no version")),
    }
    serde_json::from_value(saved).map_err(|cause| damaged(&cause))
}

/// Where a state goes on in the stream that it belongs to, which has this many `sources`.
pub fn position(state: &State, sources: usize, reader: &ReaderSettings) -> Result<Position> {
    if state.micro_step > 0 && state.deal != deal(reader) {
        let [micro, rows, tokens, world, balanced] = state.deal;
        let (unit, size) = if tokens > 0 { ("tokens", tokens) } else { ("size", rows) };
        fail!(
            State,
            "the state was saved inside a step, so it resumes only with micro_batch_size {micro}, \
             global_batch_{unit} {size}, world_size {world} and balance {}. \
             A state saved when batch.ends_step is true resumes with any",
            balanced != 0 || world == 1
        );
    }
    let (cursors, rest) = state.sources.as_chunks::<4>();
    let cursors = cursors.iter().map(|&numbers| numbers.into()).collect();
    let window = WindowStart {
        epoch: state.epoch,
        index: state.window,
        carried: state.carried,
        sources: cursors,
    };
    let position =
        Position { window, row: state.row, step: state.step, micro_step: state.micro_step };
    if !rest.is_empty() || !position.is_plausible(sources, reader.max_micro_steps()) {
        return Err(damaged(&"its position is impossible"));
    }
    Ok(position)
}

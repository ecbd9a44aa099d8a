//! The saved state, version 1; docs/resume.md describes it.
//!
//! Its keys are always the same and its lists are flat, because torch.distributed.checkpoint loads
//! a checkpoint into the keys of a fresh state.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::fingerprint::Fingerprint;
use super::position::{Position, WindowStart};
use super::saved::Saved;
use crate::error::{Error, Result, damaged_state, fail};
use crate::job::{ReaderSettings, StepSize};

const STATE_VERSION: u64 = 1;

pub struct State {
    pub saved: Saved,
    deal: [u32; 5],
}

#[derive(Serialize, Deserialize)]
struct Stored {
    version: u64,
    /// The fingerprint, whose `data` may have two more lines: the roster, and the last replan.
    fingerprint: Fingerprint,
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

/// The state of a reader with these settings.
pub fn save(saved: Saved, reader: &ReaderSettings) -> Value {
    let Saved { mut fingerprint, roster, replan, position } = saved;
    let Position { window, row, step, micro_step } = position;
    fingerprint.data =
        Vec::from_iter([Some(fingerprint.data), roster, replan].into_iter().map_while(|it| it))
            .join("\n");
    let state = Stored {
        version: STATE_VERSION,
        fingerprint,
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

pub fn parse(text: &str) -> Result<State> {
    let value: Value = serde_json::from_str(text).map_err(|cause| damaged_state(&cause))?;
    match value["version"].as_u64() {
        Some(STATE_VERSION) => {}
        Some(version) if version > STATE_VERSION => fail!(
            State,
            "the state has version {version}, and this batchring reads up to {STATE_VERSION}: \
             upgrade batchring"
        ),
        _ => return Err(damaged_state(&"it has no version")),
    }
    let Stored {
        mut fingerprint,
        epoch,
        step,
        micro_step,
        window,
        row,
        carried,
        sources,
        deal,
        ..
    } = serde_json::from_value(value).map_err(|cause| damaged_state(&cause))?;
    let (cursors, []) = sources.as_chunks::<4>() else { return Err(impossible()) };
    let sources = cursors.iter().map(|&numbers| numbers.into()).collect();
    let window = WindowStart { epoch, index: window, carried, sources };
    let mut lines = fingerprint.data.splitn(3, '\n').map(str::to_owned);
    let (data, roster, replan) = (lines.next().unwrap_or_default(), lines.next(), lines.next());
    fingerprint.data = data;
    let position = Position { window, row, step, micro_step };
    Ok(State { saved: Saved { fingerprint, roster, replan, position }, deal })
}

impl State {
    /// Fails unless this reader can go on from `position`, where the state lies in a stream of this
    /// many `sources`.
    pub fn check(
        &self,
        position: &Position,
        sources: usize,
        reader: &ReaderSettings,
    ) -> Result<()> {
        if position.micro_step > 0 && self.deal != deal(reader) {
            let [micro, rows, tokens, world, balanced] = self.deal;
            let (unit, size) = if tokens > 0 { ("tokens", tokens) } else { ("size", rows) };
            fail!(
                State,
                "the state was saved inside a step, so it resumes only with micro_batch_size {micro}, \
                 global_batch_{unit} {size}, world_size {world} and balance {}. \
                 A state saved when batch.ends_step is true resumes with any",
                balanced != 0 || world == 1
            );
        }
        position
            .is_plausible(sources, reader.max_micro_steps())
            .then_some(())
            .ok_or_else(impossible)
    }
}

fn impossible() -> Error {
    damaged_state(&"its position is impossible")
}

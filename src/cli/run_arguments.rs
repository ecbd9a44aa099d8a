//! A step of a run, from flags: a saved state or an epoch, and the reader's settings.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde_json::Value;

use crate::catalog::Inputs;
use crate::error::{Error, Result, error, fail};
use crate::job::{Job, ReaderSettings, Settings};
use crate::state::{MAX_STATE_BYTES, Position, parse as parse_state};
use crate::storage::Storage;
use crate::stream::{Continuation, PromisedWindow, Stream, skip_steps};
use crate::text::without_bom;

#[derive(clap::Args)]
#[command(next_help_heading = "The run to look at")]
pub struct RunArguments {
    /// The step's epoch, unless the job repeats (default: 0)
    #[arg(long, value_name = "N", conflicts_with = "state", requires = "step")]
    epoch: Option<u64>,
    /// A saved state as JSON: show its next step, or reach a later one from there
    #[arg(long, value_name = "FILE")]
    pub state: Option<PathBuf>,
    /// This and the following are the run's reader settings
    #[arg(long, value_name = "N")]
    micro_batch_size: Option<u64>,
    /// A number, or a schedule such as '[[0, 256], [1000, 512]]'
    #[arg(long, value_name = "N", value_parser = |text: &str| serde_json::from_str::<Value>(text))]
    global_batch_size: Option<Value>,
    #[arg(long, value_name = "N")]
    global_batch_tokens: Option<u64>,
    #[arg(long, value_name = "N")]
    pub rank: Option<u64>,
    #[arg(long, value_name = "N")]
    world_size: Option<u64>,
    #[arg(long, value_name = "BOOL")]
    balance: Option<bool>,
}

pub struct OpenedRun {
    pub stream: Arc<Stream>,
    pub reader: ReaderSettings,
    /// The position of `step`, or of its epoch's end.
    pub start: Position,
    pub step: u64,
    /// The window of `start`, if it has been built.
    pub window: Option<PromisedWindow>,
}

impl RunArguments {
    /// Opens the job as the run had it. `rows` stands in for a missing `micro_batch_size`.
    pub fn open(&self, job: Job, rows: Option<u64>, step: Option<u64>) -> Result<OpenedRun> {
        let mut job = Job { names_lines: true, ..job };
        let state =
            self.state.as_deref().map(|file| parse_state(&read_state(file)?)).transpose()?;
        job.stream_version = Some(match &state {
            Some(state) => state.fingerprint.version_under(&job),
            None => job.version().check_starts_runs().map(|()| job.version())?,
        });
        let reader = self.reader(rows)?;
        let inputs = Inputs::find(&job, &Storage::default())?;
        let history = state.as_ref().map(|state| state.history_under(&job)).unwrap_or_default();
        let mut stream = Stream::open(job.clone(), &inputs, history)?;
        let Some(state) = state else { return self.go_to(step, stream, reader, None) };
        state.check_deal(&reader)?;
        let mut resumed = stream.resume(&state, &|| true)?;
        if stream.is_better_replanned(&state, &resumed)?
            && let Some(replanned) = stream.replan(&inputs, &state, &|| true)?
        {
            stream = Stream::open(job, &inputs, replanned.history.clone())?;
            resumed = replanned;
            stream.enter(&mut resumed, &|| true)?;
        }
        if let Some(repeats) = resumed.repeats {
            eprintln!("batchring: warning: {repeats}");
        }
        self.go_to(step, stream, reader, Some(resumed))
    }

    fn reader(&self, rows: Option<u64>) -> Result<ReaderSettings> {
        let settings: [(&str, Value); 6] = [
            ("micro_batch_size", self.micro_batch_size.or(rows).into()),
            ("global_batch_size", self.global_batch_size.clone().into()),
            ("global_batch_tokens", self.global_batch_tokens.into()),
            ("rank", self.rank.into()),
            ("world_size", self.world_size.into()),
            ("balance", self.balance.into()),
        ];
        ReaderSettings::parse(&Settings::from_iter(
            settings.map(|(name, value)| (name.into(), value)),
        ))
    }

    fn go_to(
        &self,
        step: Option<u64>,
        stream: Arc<Stream>,
        reader: ReaderSettings,
        resumed: Option<Continuation>,
    ) -> Result<OpenedRun> {
        let sources = stream.corpus.sources.len();
        if self.epoch.is_some() && stream.corpus.job.repeat {
            fail!(Settings, "under repeat, steps count on across epochs: leave --epoch out");
        }
        let (start, built) = match resumed {
            Some(resumed) => (resumed.position, resumed.window),
            None => (Position::of_epoch(self.epoch.unwrap_or(0), sources), None),
        };
        let step = step.unwrap_or(start.step);
        let Some(ahead) = step.checked_sub(start.step) else {
            fail!(
                Settings,
                "the state is at step {}, past step {step}: give an earlier one",
                start.step
            );
        };
        let epoch = start.window.epoch;
        let is_near = start.is_plausible(sources, u32::MAX) && step < Position::MAX_COUNT;
        let found = is_near.then(|| skip_steps(&stream, &reader, start, ahead, &|| true));
        match found.transpose()? {
            Some((start, window)) if start.is_plausible(sources, 1) => {
                Ok(OpenedRun { stream, reader, start, step, window: window.or(built) })
            }
            _ => fail!(Settings, "no run reaches step {step} of epoch {epoch}"),
        }
    }
}

pub fn past_the_epoch(epoch: u64, step: u64) -> Error {
    error!(Settings, "epoch {epoch} ends before step {step}; steps start from 0 in each --epoch")
}

fn read_state(file: &Path) -> Result<String> {
    let failed = |cause: &dyn std::fmt::Display| {
        error!(State, "{}: {cause}; save json.dumps(loader.state_dict()) there", file.display())
    };
    if file.metadata().is_ok_and(|file| file.len() > MAX_STATE_BYTES as u64) {
        return Err(failed(&"it is too large to be a loader's state"));
    }
    let text = std::fs::read_to_string(file).map_err(|cause| failed(&cause))?;
    Ok(without_bom(&text).to_owned())
}

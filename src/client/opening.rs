//! A new reader, which its caller polls for until the daemon answers.

use serde_json::Value;

use std::path::{Path, PathBuf};

use super::attaching::Attaching;
use super::call::Stopwatch;
use super::launch::{Target, read_job_file};
use super::options::{ReaderOptions, WhenFull};
use super::reader::Reader;
use crate::error::{Result, fail};
use crate::job::{self, Job, Place, ReaderSettings, Settings};
use crate::protocol::{Access, Address, Wait, Want};
use crate::state;
use crate::text::excerpt;

/// What the calling program knows better than the environment does.
#[derive(Default)]
pub struct Host {
    /// The daemon to start, in place of the installed one.
    pub executable: Option<PathBuf>,
    /// The process's place by torch.distributed, in place of the launcher's variables.
    pub place: Option<Place>,
    /// What the caller wants when it holds every slot.
    pub when_full: WhenFull,
}

/// A reader that the daemon has not yet answered, as it may be loading its tokenizer.
pub struct Opening {
    attaching: Attaching,
    stopwatch: Stopwatch,
    /// The `ramp_steps` of the state that it opens at, if there is one.
    resumed: Option<u64>,
}

impl Opening {
    /// Joins the job's daemon, or starts it.
    pub fn of_job(mut settings: Settings, host: Host) -> Result<Self> {
        let want = take_start(&mut settings)?;
        let (job, mut reader) = job::split(with_job_file(settings)?)?;
        let job = Job::parse(&job, &job::working_folder())?;
        if let Some(Value::Array(fields)) = reader.get_mut("fields") {
            // The carried values come whether `fields` names them or not.
            fields.retain(|field| !job.carry.iter().any(|name| field == name));
        }
        let mut reader = ReaderSettings::parse_in_trainer(reader, host.place)?;
        reader.form.fit(&job.fields())?;
        reader.check_against(job.seq_len)?;
        Self::begin(
            Target::Job {
                access: Access::of(&job),
                job: Box::new(job),
                executable: host.executable,
                sharing: None,
            },
            reader,
            host.when_full,
            want,
        )
    }

    /// Joins a daemon started with `batchring serve`.
    pub fn at_socket(socket: &str, mut settings: Settings, host: Host) -> Result<Self> {
        let want = take_start(&mut settings)?;
        let reader = ReaderSettings::parse_in_trainer(settings, host.place)?;
        Self::begin(Target::Socket(Address::parse(socket)?), reader, host.when_full, want)
    }

    fn begin(
        target: Target,
        settings: ReaderSettings,
        when_full: WhenFull,
        want: Want,
    ) -> Result<Self> {
        let resumed = match &want {
            Want::Resume { state, .. } => Some(state.ramp_steps),
            _ => None,
        };
        let stopwatch = Stopwatch::new(settings.timeout());
        let attaching =
            Attaching::begin(ReaderOptions::new(target, settings, when_full)?, None, want)?;
        Ok(Self { attaching, stopwatch, resumed })
    }

    /// The reader, unless `wait` ends first.
    pub fn poll(&mut self, wait: Wait) -> Result<Option<Reader>> {
        let attachment = self.stopwatch.time(wait, |wait| self.attaching.poll(wait))?;
        Ok(attachment.map(|attachment| Reader::new(attachment, self.resumed)))
    }

    /// The reader, however long it takes within `timeout_s`.
    pub fn finish(mut self) -> Result<Reader> {
        loop {
            if let Some(reader) = self.poll(Wait::FOREVER)? {
                return Ok(reader);
            }
        }
    }
}

/// The settings over those of the job file that they name, if any.
fn with_job_file(mut settings: Settings) -> Result<Settings> {
    match settings.remove("job_file").unwrap_or_default() {
        Value::Null => Ok(settings),
        Value::String(path) => {
            job::put_over(read_job_file(Path::new(&path))?, settings, &job::working_folder())
        }
        other => fail!(Settings, "job_file must be a path, not {}", excerpt(&other.to_string())),
    }
}

/// Takes `state` and `replan` out of the settings, and gives where they say to start.
fn take_start(settings: &mut Settings) -> Result<Want> {
    let may_replan = match settings.remove("replan").unwrap_or_default() {
        Value::Null => false,
        Value::Bool(flag) => flag,
        other => {
            fail!(Settings, "replan must be true or false, not {}", excerpt(&other.to_string()))
        }
    };
    let state = match settings.remove("state").unwrap_or_default() {
        Value::Null => return Ok(Want::Batches { from: None }),
        Value::String(text) => state::parse(&text)?,
        object => state::parse(&object.to_string())?,
    };
    Ok(Want::Resume { state: Box::new(state), may_replan })
}

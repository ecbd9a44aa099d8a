//! Requests that a caller polls until the daemon answers: a new reader, and a count of steps.

use std::path::PathBuf;

use super::attaching::{Attaching, ReaderOptions};
use super::call::{DaemonCall, Stopwatch};
use super::launch::Target;
use super::reader::{Reader, WhenFull};
use crate::error::Result;
use crate::job::{self, Job, Place, ReaderSettings, Settings};
use crate::protocol::{Access, Address, Wait};
use crate::state::EpochLength;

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
}

/// A count of steps that the daemon is making.
pub struct Counting(pub(super) DaemonCall);

impl Opening {
    /// Joins the job's daemon, or starts it.
    pub fn of_job(settings: Settings, host: Host) -> Result<Self> {
        let (job, reader) = job::split(settings)?;
        let job = Job::parse(&job, &job::working_folder())?;
        let reader = ReaderSettings::parse_in_trainer(reader, host.place)?;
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
        )
    }

    /// Joins a daemon started with `batchring serve`.
    pub fn at_socket(socket: &str, settings: Settings, host: Host) -> Result<Self> {
        let reader = ReaderSettings::parse_in_trainer(settings, host.place)?;
        Self::begin(Target::Socket(Address::parse(socket)?), reader, host.when_full)
    }

    fn begin(target: Target, settings: ReaderSettings, when_full: WhenFull) -> Result<Self> {
        let stopwatch = Stopwatch::new(settings.timeout());
        let attaching =
            Attaching::begin(ReaderOptions::new(target, settings, when_full)?, None, None)?;
        Ok(Self { attaching, stopwatch })
    }

    /// The reader, unless `wait` ends first.
    pub fn poll(&mut self, wait: Wait) -> Result<Option<Reader>> {
        let attachment = self.stopwatch.time(wait, |wait| self.attaching.poll(wait))?;
        Ok(attachment.map(Reader::new))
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

impl Counting {
    /// The steps and this rank's batches, unless `wait` ends first.
    pub fn poll(&mut self, wait: Wait) -> Result<Option<EpochLength>> {
        self.0.step_count(wait)
    }
}

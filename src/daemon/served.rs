//! One stream of the daemon's job, and its readers' hold on it.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use crate::batch::Field;
use crate::catalog::Inputs;
use crate::error::Result;
use crate::job::{Job, ReaderSettings, StreamVersion};
use crate::protocol::{About, Identity};
use crate::state::History;
use crate::storage::Version;
use crate::stream::Stream;
use crate::sync::{Promise, Unpoisoned, Waiter, spawn};
use crate::tokenize::Portrait;

/// How long a daemon stays after its last reader, so that a loader made anew finds the tokenizer
/// loaded.
pub const LINGER: Duration = Duration::from_secs(2);

/// What sets a stream apart from the others of one job over the same files.
#[derive(Clone, PartialEq)]
pub struct StreamKey {
    pub version: StreamVersion,
    pub history: History,
    /// Ids cost time, so they are computed only for the readers that ask for them.
    pub names_documents: bool,
}

impl StreamKey {
    /// The key of a new run.
    pub fn of(job: &Job) -> Self {
        Self { version: job.version(), history: History::default(), names_documents: false }
    }

    /// The key of the stream with the same rows that has what `reader` asks for.
    pub fn for_reader(self, reader: &ReaderSettings) -> Self {
        Self { names_documents: reader.form.has(Field::DocumentIds), ..self }
    }
}

pub struct ServedStream {
    pub inputs: Arc<Inputs>,
    pub key: StreamKey,
    opened: Arc<Promise<Result<OpenedStream>>>,
    /// For each number of ranks, a token that lives while a run of that many reads the stream.
    runs: Mutex<HashMap<u64, Weak<()>>>,
    is_retired: AtomicBool,
}

#[derive(Clone)]
pub struct OpenedStream {
    pub stream: Arc<Stream>,
    pub about: Arc<About>,
}

/// A session's hold on a stream.
pub struct StreamHold {
    pub stream: Arc<Stream>,
    pub about: Arc<About>,
    pub served: Arc<ServedStream>,
    _run: Arc<()>,
}

impl ServedStream {
    /// Opens the stream in the background.
    pub fn open(job: &Job, key: StreamKey, inputs: Arc<Inputs>) -> Arc<Self> {
        let StreamKey { version, history, names_documents } = key.clone();
        let job = Job { stream_version: Some(version), names_documents, ..job.clone() };
        let listed = inputs.clone();
        let opened = Promise::spawn("opening", move || OpenedStream::new(job, &listed, history));
        Arc::new(Self { inputs, key, opened, runs: Mutex::default(), is_retired: false.into() })
    }

    pub fn wait(&self, waiter: &dyn Waiter) -> Result<&OpenedStream> {
        self.opened.wait(waiter)?.as_ref().map_err(Clone::clone)
    }

    /// The stream's identity, or `None` while the stream is being opened and if that has failed.
    pub fn identity(&self) -> Option<&Identity> {
        Some(&self.opened.get()?.as_ref().ok()?.about.identity)
    }

    pub fn takes_new_readers(&self) -> bool {
        !self.is_retired.load(Relaxed) && self.opened.get().is_none_or(Result::is_ok)
    }

    /// Keeps the stream for the readers that it has, and gives it to no others.
    pub fn retire(&self) {
        self.is_retired.store(true, Relaxed);
    }

    /// Whether other ranks of a run like this reader's are reading the stream.
    pub fn has_peers_of(&self, reader: &ReaderSettings) -> bool {
        let runs = self.runs.lock().unpoisoned();
        reader.ranks() > 1 && runs.get(&reader.ranks()).is_some_and(|run| run.strong_count() > 0)
    }

    /// Waits until the stream is open. The reader counts as a peer from the start of that wait.
    pub fn hold(
        self: Arc<Self>,
        reader: &ReaderSettings,
        waiter: &dyn Waiter,
    ) -> Result<StreamHold> {
        let mut runs = self.runs.lock().unpoisoned();
        runs.retain(|_, run| run.strong_count() > 0);
        let run = runs.get(&reader.ranks()).and_then(Weak::upgrade).unwrap_or_default();
        runs.insert(reader.ranks(), Arc::downgrade(&run));
        drop(runs);
        let OpenedStream { stream, about } = self.wait(waiter)?.clone();

        Ok(StreamHold { stream, about, served: self, _run: run })
    }
}

/// A reader that seeks may leave before its next request has been read. So a stream that nothing
/// else holds stays for a moment.
impl Drop for StreamHold {
    fn drop(&mut self) {
        if Arc::strong_count(&self.served) == 1 {
            let served = self.served.clone();
            let _ = spawn("linger", move || {
                std::thread::sleep(LINGER);
                drop(served);
            });
        }
    }
}

impl OpenedStream {
    fn new(job: Job, inputs: &Inputs, history: History) -> Result<Self> {
        let (files, tokenizer) = (inputs.file_count(), job.tokenizer.as_deref().unwrap_or("none"));
        tracing::info!(files, ?tokenizer, "opening the job");

        let stream = Stream::open(job, inputs, history.clone())?;
        let warnings: Vec<_> = stream.corpus.warnings().into_iter().map(|it| it.message).collect();
        warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
        tracing::info!(
            workers = stream.corpus.workers(),
            fingerprint = stream.fingerprint.id(),
            "ready"
        );
        let (fingerprint, sources) = (stream.fingerprint.clone(), || stream.corpus.sources.iter());
        let about = About {
            daemon_pid: std::process::id(),
            log: super::log::path(),
            workers: stream.corpus.workers(),
            identity: Identity {
                fingerprint,
                files: Version::stamp(inputs.versions()),
                commits: inputs.storage().commits(),
                history,
            },
            seq_len: stream.corpus.job.seq_len,
            is_endless: stream.corpus.job.is_endless(),
            fields: stream.corpus.job.fields(),
            vocab_size: stream.corpus.tokenizer.vocab_size(),
            pad_id: stream.corpus.tokenizer.pad_id(),
            tokenizer: serde_json::json!(Portrait::of(&stream.corpus.tokenizer)),
            paths: sources().map(|source| source.name().to_owned()).collect(),

            saved_sources: stream.saved_sources.clone(),
            exclude_files: stream.corpus.job.exclude_files(),
            files,
            files_passed_over: sources().map(|source| source.passed_over()).sum(),
            warnings,
        };
        Ok(Self { stream, about: Arc::new(about) })
    }
}

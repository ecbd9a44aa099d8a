//! Which stream a request gets.

use std::path::Path;
use std::sync::{Arc, Mutex, Weak};

use crate::error::{Result, fail};
use crate::job::{Job, ReaderSettings};
use crate::order::WindowStart;
use crate::ring::{Identity, Request};
use crate::storage::Version;
use crate::stream::{Inputs, Promise, Stream, Window};
use crate::sync::Unpoisoned;

pub struct Streams {
    /// `serve` keeps the files that it started with. A daemon started on demand is invisible to
    /// its user, so a new loader must see the files as they are now.
    follows_the_files: bool,
    /// The last is the current one. Earlier ones stay for the seeks of those who read them.
    all: Mutex<Vec<Served>>,
}

struct Served {
    stream: Arc<Stream>,
    identity: Identity,
    /// Alive while the stream has a reader.
    readers: Weak<()>,
    /// The first window, built ahead of the first reader.
    head_start: Option<Arc<Promise<Result<Arc<Window>>>>>,
}

/// A session's hold on a stream.
pub struct Grant {
    pub stream: Arc<Stream>,
    pub identity: Identity,
    /// To be dropped once the session's own cursor holds a window.
    pub head_start: Option<Arc<Promise<Result<Arc<Window>>>>>,
    _reading: Arc<()>,
}

impl Streams {
    pub fn fixed(stream: Arc<Stream>) -> Self {
        let head_start = Some(stream.window(&WindowStart::of_epoch(0, stream.sources.len())));
        let served = Served { head_start, ..Served::new(stream) };
        Self { follows_the_files: false, all: Mutex::new(vec![served]) }
    }

    pub fn on_demand() -> Self {
        Self { follows_the_files: true, all: Mutex::default() }
    }

    pub fn has_stream(&self) -> bool {
        !self.all.lock().unpoisoned().is_empty()
    }

    /// Requests wait for each other here, so ranks that start together open the job once.
    pub fn grant(&self, request: &Request, reader: &ReaderSettings) -> Result<Grant> {
        let job = request.job.as_ref().map(|job| Job::parse(job, Path::new("/"))).transpose()?;
        let mut all = self.all.lock().unpoisoned();
        if let Some(job) = &job {
            reader.check_against(job.seq_len)?;
            if all.last().is_some_and(|current| current.stream.job != *job) {
                fail!(Settings, "this daemon serves another job");
            }
        }
        let before = request.reading.as_ref();
        if let Some(served) = all.iter_mut().find(|served| before == Some(&served.identity)) {
            return Ok(served.grant());
        }
        if let Some(job) = job.filter(|_| self.follows_the_files) {
            let inputs = Inputs::find(&job)?;
            if !all.last().is_some_and(|current| current.still_serves(&inputs, reader)) {
                let served = Served::new(open(job, inputs)?);
                all.retain(|earlier| earlier.readers.strong_count() > 0);
                all.push(served);
            }
        }
        let Some(current) = all.last_mut() else { fail!(Settings, "this daemon has no job yet") };
        let Some(before) = before else { return Ok(current.grant()) };
        let mut changes = current.identity.fingerprint.changes_since(&before.fingerprint);
        if changes.is_empty() {
            changes.extend(current.identity.files.change_since(&before.files).map(String::from));
        }
        if changes.is_empty() {
            return Ok(current.grant());
        }
        let changes = changes.join("; ");
        fail!(Data, "the stream has changed since this loader was made: {changes}")
    }
}

/// Opens a stream, and says so in the log.
pub fn open(job: Job, inputs: Inputs) -> Result<Arc<Stream>> {
    let files: usize = inputs.listings.iter().map(|listing| listing.files.len()).sum();
    tracing::info!(files, tokenizer = ?job.tokenizer.as_deref().unwrap_or("none"), "opening the job");
    let stream = Stream::open(job, inputs)?;
    tracing::info!(workers = stream.workers(), fingerprint = stream.fingerprint.id(), "ready");
    Ok(stream)
}

impl Served {
    fn new(stream: Arc<Stream>) -> Self {
        let files = stream.sources.iter().flat_map(|source| source.listing.versions());
        let identity =
            Identity { fingerprint: stream.fingerprint.clone(), files: Version::stamp(files) };
        Self { stream, identity, readers: Weak::new(), head_start: None }
    }

    fn grant(&mut self) -> Grant {
        let reading = self.readers.upgrade().unwrap_or_default();
        self.readers = Arc::downgrade(&reading);
        let (stream, identity) = (self.stream.clone(), self.identity.clone());
        Grant { stream, identity, head_start: self.head_start.take(), _reading: reading }
    }

    /// A rank that joins a running job must get its file list, even if files have been added.
    fn still_serves(&self, inputs: &Inputs, reader: &ReaderSettings) -> bool {
        let joins_a_run =
            reader.world_size.max(reader.cp_size) > 1 && self.readers.strong_count() > 0;
        self.stream.is_unchanged_in(inputs, joins_a_run)
    }
}

//! Which stream a request gets.
//!
//! The table's lock is held only to compare lists in memory. Listing and opening have threads of
//! their own, so a slow disk holds up no reader that already has a stream, and any wait can be
//! given up.

use std::path::Path;
use std::sync::{Arc, Mutex, OnceLock, Weak};

use super::listings::Listings;
use super::served::{ServedStream, StreamHold, StreamKey};
use crate::catalog::{Inputs, read_templates};
use crate::error::{Result, fail};
use crate::job::{Job, ReaderSettings};
use crate::protocol::{Identity, Reply, Request, Want, own_view};
use crate::state::{History, State};
use crate::storage::Storage;
use crate::stream::Continuation;
use crate::sync::{Registry, Unpoisoned, Waiter};

#[derive(Default)]
pub struct Streams {
    job: OnceLock<Arc<Job>>,
    /// `serve` keeps the data that it started with. A daemon started on demand is invisible to
    /// its user, so a new loader must see the files as they are now.
    fixed: Option<Arc<Inputs>>,
    listings: Arc<Listings>,
    table: Mutex<OpenStreams>,
    /// The replans under way, by their stream and state, so that a machine's ranks share the work.
    replans: Registry<(usize, String), Result<Option<Continuation>>>,
}

#[derive(Default)]
struct OpenStreams {
    /// The newest stream stays even without readers, so that a loader made anew finds the tokenizer
    /// loaded.
    newest: Option<Arc<ServedStream>>,
    all: Vec<Weak<ServedStream>>,
}

pub enum Answer {
    Stream(StreamHold),
    /// What to tell a client that may see other files.
    Doubted(Reply),
}

impl Streams {
    pub fn new(storage: Storage) -> Self {
        Self { listings: Listings::new(storage).into(), ..Self::default() }
    }

    /// The streams of `serve`, which keeps its `inputs`. Also returns the first stream, which is
    /// being opened.
    pub fn fixed(job: Job, inputs: Arc<Inputs>) -> (Self, Arc<ServedStream>) {
        let (job, fixed) = (Arc::new(job), Some(inputs.clone()));
        let streams =
            Self { job: job.clone().into(), fixed, ..Self::new(inputs.storage().clone()) };
        let served = streams.table.lock().unpoisoned().open(&job, StreamKey::of(&job), inputs);
        (streams, served)
    }

    pub fn has_stream(&self) -> bool {
        self.table.lock().unpoisoned().live().any(|served| served.identity().is_some())
    }

    pub fn answer(
        &self,
        request: &Request,
        reader: &ReaderSettings,
        waiter: &dyn Waiter,
    ) -> Result<Answer> {
        let (job, before) = (self.job_of(request, reader)?, request.reading.as_ref());
        let is_known = |served: &Arc<ServedStream>| {
            let has_all = || served.key == served.key.clone().for_reader(reader);
            before.is_some() && served.identity() == before && has_all()
        };
        let known = self.table.lock().unpoisoned().live().find(is_known);
        // Only a replan takes edited lists to a reader that is under way.
        let may_replan = matches!(request.want, Want::Resume { may_replan: true, .. });
        if let Some(served) = known {
            let edited = if may_replan { served.inputs.with_edited_lists(job)? } else { None };
            let hold = match edited {
                Some(inputs) => self.hold(job, served.key.clone(), inputs, reader, waiter),
                None => served.hold(reader, waiter),
            };
            return hold.map(Answer::Stream);
        }
        let current = |fixed: &Arc<Inputs>| {
            fixed.with_edited_lists(job).map(|edited| edited.unwrap_or_else(|| fixed.clone()))
        };
        // A run stays on its commits, even if a branch has moved since its daemon died.
        before.inspect(|before| self.listings.storage.pin(&before.commits));
        let has_other_view = request.view.as_ref().is_some_and(|view| *view != own_view());
        let inputs = match (has_other_view, &request.inputs, &self.fixed) {
            (true, None, _) => return Ok(Answer::Doubted(Reply::ShowInputs)),
            (true, Some(theirs), _) => match self.listings.find(job, waiter) {
                Ok(ours) if ours.digest(job) == *theirs => {
                    self.fixed.as_ref().map_or(Ok(ours), current)?
                }
                _ => return Ok(Answer::Doubted(Reply::OtherInputs)),
            },
            (false, _, Some(fixed)) => current(fixed)?,
            (false, _, None) => self.listings.find(job, waiter)?,
        };
        let key = match (before, &request.want) {
            (Some(before), _) => StreamKey {
                version: before.fingerprint.version_under(job),
                history: before.history.clone(),
                ..StreamKey::of(job)
            },
            (None, Want::Resume { state, may_replan }) => first_key(job, state, *may_replan),
            (None, _) => StreamKey::of(job),
        };
        let inputs =
            self.table.lock().unpoisoned().inputs_of_run(&inputs, reader).unwrap_or(inputs);
        let hold = self.hold(job, key.for_reader(reader), inputs, reader, waiter)?;
        before
            .map_or(Ok(()), |before| check_unchanged(&hold.about.identity, before, may_replan))?;
        Ok(Answer::Stream(hold))
    }

    /// The stream over the same files as `hold` in which a state goes on, and where.
    pub fn resume(
        &self,
        hold: StreamHold,
        state: &State,
        may_replan: bool,
        reader: &ReaderSettings,
        waiter: &dyn Waiter,
    ) -> Result<(StreamHold, Continuation)> {
        let job = self.job.get().expect("a stream has been opened");
        let (first, inputs) = (first_key(job, state, may_replan), hold.served.inputs.clone());
        let version = first.version;
        let change =
            |hold: StreamHold, history| match (StreamKey { version, history, ..hold.served.key }) {
                key if key == hold.served.key => Ok(hold),
                key => self.hold(job, key, inputs.clone(), reader, waiter),
            };
        // Any stream of the right version can tell whether the state fits the job.
        let hold =
            if version == hold.served.key.version { hold } else { change(hold, first.history)? };
        if may_replan && let Some(mut found) = self.replan(&hold, state.clone(), waiter)? {
            let hold = change(hold, found.history.clone())?;
            return hold.stream.enter(&mut found, waiter).map(|()| (hold, found));
        }
        hold.stream.check_state(state)?;
        state.check_deal(reader)?;
        let hold = change(hold, state.history_under(job))?;
        let found = hold.stream.resume(state, waiter)?;
        if hold.stream.is_better_replanned(state, &found)? {
            return self.resume(hold, state, true, reader, waiter);
        }
        Ok((hold, found))
    }

    fn replan(
        &self,
        hold: &StreamHold,
        state: State,
        waiter: &dyn Waiter,
    ) -> Result<Option<Continuation>> {
        let key = (Arc::as_ptr(&hold.served).addr(), serde_json::json!(state).to_string());
        let (stream, inputs) = (hold.stream.clone(), hold.served.inputs.clone());
        let promise = self
            .replans
            .get_or_spawn(key, "replan", move |waiter| stream.replan(&inputs, &state, waiter));
        promise.wait(waiter)?.clone()
    }

    fn job_of(&self, request: &Request, reader: &ReaderSettings) -> Result<&Arc<Job>> {
        if let Some(asked) = &request.job {
            let asked = Arc::new(Job::parse(asked, Path::new("/"))?);
            reader.check_against(asked.seq_len)?;
            if *self.job.get_or_init(|| asked.clone()) != asked {
                fail!(Settings, "this daemon serves another job");
            }
        }
        let Some(job) = self.job.get() else { fail!(Settings, "this daemon has no job yet") };
        Ok(job)
    }

    fn hold(
        &self,
        job: &Job,
        key: StreamKey,
        inputs: Arc<Inputs>,
        reader: &ReaderSettings,
        waiter: &dyn Waiter,
    ) -> Result<StreamHold> {
        loop {
            let mut table = self.table.lock().unpoisoned();
            let Some(served) = table.serving(&key, &inputs) else {
                let served = table.open(job, key, inputs);
                drop(table);
                return served.hold(reader, waiter);
            };
            drop(table);
            let hold = served.hold(reader, waiter)?;
            // Only the open stream knows whether the job reads a chat template.
            let templates = || read_templates(job, &self.listings.storage);
            if self.fixed.is_some() || hold.stream.corpus.tokenizer.has_current_templates(templates)
            {
                return Ok(hold);
            }
            hold.served.retire();
        }
    }
}

impl OpenStreams {
    /// The newest first.
    fn live(&self) -> impl Iterator<Item = Arc<ServedStream>> {
        self.all.iter().rev().filter_map(Weak::upgrade)
    }

    /// A rank that joins a running job gets that job's list of files, even if some have been added.
    fn inputs_of_run(&self, now: &Inputs, reader: &ReaderSettings) -> Option<Arc<Inputs>> {
        let mut runs = self.live().filter(|served| served.has_peers_of(reader));
        runs.find(|served| served.inputs.is_readable_in(now)).map(|served| served.inputs.clone())
    }

    fn serving(&self, key: &StreamKey, inputs: &Inputs) -> Option<Arc<ServedStream>> {
        let mut usable = self.live().filter(|it| it.key == *key && it.takes_new_readers());
        usable.find(|served| served.inputs.is_unchanged_in(inputs))
    }

    fn open(&mut self, job: &Job, key: StreamKey, inputs: Arc<Inputs>) -> Arc<ServedStream> {
        let served = ServedStream::open(job, key, inputs);
        self.all.retain(|earlier| earlier.strong_count() > 0);
        self.all.push(Arc::downgrade(&served));
        self.newest.insert(served).clone()
    }
}

/// The stream to open first for a state. Unless the state is replanned, it is the one to go on in.
fn first_key(job: &Job, state: &State, may_replan: bool) -> StreamKey {
    let history = if may_replan { History::default() } else { state.history_under(job) };
    StreamKey { version: state.fingerprint.version_under(job), history, ..StreamKey::of(job) }
}

fn check_unchanged(now: &Identity, before: &Identity, may_replan: bool) -> Result<()> {
    let [mut is, mut was] = [now, before].map(|it| it.fingerprint.clone());
    let has_other_lists = is.data.facts.remove("exclude") != was.data.facts.remove("exclude");
    let mut changes = is.changes_since(&was);
    if changes.is_empty() {
        changes.extend(now.files.change_since(&before.files).map(String::from));
    }
    if !changes.is_empty() {
        fail!(Data, "the stream has changed since this loader was made: {}", changes.join("; "));
    }
    if has_other_lists && !may_replan {
        fail!(
            Data,
            "a list of exclude has changed since this loader was made, and the daemon must read it \
             again: to go on under the new list, load a state with replan=True on every rank"
        );
    }
    Ok(())
}

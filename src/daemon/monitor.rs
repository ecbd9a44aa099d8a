//! What `batchring status` is told. It has a socket and a thread of its own, so that looking neither
//! keeps a daemon alive nor waits for one that is busy.

use std::cell::Cell;
use std::hash::{BuildHasher, RandomState};
use std::os::unix::net::UnixListener;
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use super::{listener, log};
use crate::error::Result;
use crate::job::ReaderSettings;
use crate::ledger::{Stage, Tally, Waits};
use crate::protocol::Address;
use crate::ring::Memory;
use crate::storage::Storage;
use crate::stream::{Batches, Delivery, Stream};
use crate::sync::{Unpoisoned, Waiter, spawn};

/// A batch that takes longer than this to gather was waiting for something.
const SLOW: Duration = Duration::from_millis(1);

pub struct Monitor {
    address: Address,
    started: Instant,
    pub storage: Storage,
    watched: Mutex<Watched>,
}

#[derive(Default)]
struct Watched {
    stream: Weak<Stream>,
    readers: Vec<Weak<WatchedReader>>,
    readers_ever: u64,
}

struct WatchedReader {
    /// What never changes.
    facts: Value,
    /// Each source's path, and its name.
    paths: Vec<String>,
    names: Vec<String>,
    ring: Arc<Memory>,
    attached: Instant,
    progress: Mutex<ReaderProgress>,
}

/// A reader's counts, and the epoch and the step of its last batch.
#[derive(Default)]
struct ReaderProgress {
    tally: Tally,
    epoch: u64,
    step: u64,
}

/// A reader's batches, counted as they are made.
pub struct Monitored<'a> {
    batches: Batches,
    stream: &'a Stream,
    storage: Storage,
    reader: Arc<WatchedReader>,
    /// Whether tokens are read only when a batch needs them.
    reads_late: bool,
    has_begun: bool,
}

impl Monitor {
    /// Answers in the background. A daemon that cannot be looked at still serves.
    pub fn start(address: &Address, storage: Storage) -> Arc<Self> {
        let (address, watched) = (address.clone(), Mutex::default());
        let monitor = Arc::new(Self { address, started: Instant::now(), storage, watched });
        let own = Address::of_monitor(RandomState::new().hash_one(()));
        if let Ok(listener) = own.to_socket_addr().and_then(|own| UnixListener::bind_addr(&own)) {
            let monitor = monitor.clone();
            let _ = spawn("monitor", move || monitor.answer_forever(&listener));
        }
        monitor
    }

    pub fn watch_stream(&self, stream: &Arc<Stream>) {
        self.watched.lock().unpoisoned().stream = Arc::downgrade(stream);
    }

    pub fn watch_reader<'a>(
        &self,
        batches: Batches,
        stream: &'a Stream,
        settings: &ReaderSettings,
        pid: Option<i32>,
        ring: Arc<Memory>,
    ) -> Monitored<'a> {
        let mut watched = self.watched.lock().unpoisoned();
        watched.readers_ever += 1;
        let facts = json!({
            "id": watched.readers_ever,
            "pid": pid,
            "rank": settings.rank,
            "world_size": settings.world_size,
            "expand_on": settings.placement.expand_on,
            "slots": ring.spec.slots,
        });
        let paths = stream.corpus.sources.iter().map(|source| source.name().to_owned()).collect();
        let names = stream.corpus.job.source_names();
        let (attached, progress) = (Instant::now(), Mutex::default());
        let reader = Arc::new(WatchedReader { facts, paths, names, ring, attached, progress });
        watched.readers.retain(|reader| reader.strong_count() > 0);
        watched.readers.push(Arc::downgrade(&reader));
        let reads_late = stream.corpus.reads_tokens_late();
        Monitored {
            batches,
            stream,
            storage: self.storage.clone(),
            reader,
            reads_late,
            has_begun: false,
        }
    }

    fn answer_forever(&self, listener: &UnixListener) {
        for socket in listener.incoming() {
            let Ok(socket) = socket else {
                std::thread::sleep(Duration::from_millis(100));
                continue;
            };
            let _ = socket.set_write_timeout(Some(Duration::from_secs(1)));
            let _ = listener::admit(socket).map(|channel| channel.send(&self.report(), &[]));
        }
    }

    fn report(&self) -> Value {
        let watched = self.watched.lock().unpoisoned();
        let readers: Vec<_> = watched.readers.iter().filter_map(Weak::upgrade).collect();
        let stream = watched.stream.upgrade();
        drop(watched);
        let mut report = json!({
            "pid": std::process::id(),
            "batchring": env!("CARGO_PKG_VERSION"),
            "socket": self.address.to_string(),
            "log": log::path(),
            "uptime_s": self.started.elapsed().as_secs_f64(),
            "memory_bytes": crate::machine::kibibytes("/proc/self/status", "VmRSS:").map(|size| size << 10),
            "network": self.storage.traffic().report(),
            "cache": self.storage.cache().map(|it| it.counters.counts()).unwrap_or_default(),
            "readers": readers.iter().map(|reader| reader.report()).collect::<Value>(),
        });
        if let Some(stream) = stream {
            report["data"] = stream.corpus.sources.iter().map(|source| source.name()).collect();
            report["fingerprint"] = stream.fingerprint.id().into();
            report["workers"] = stream.corpus.workers().into();
            report["work_s_by_stage"] =
                stream.corpus.effort.seconds().map(|(it, s)| (it.name(), s)).collect();
        }
        report
    }
}

impl WatchedReader {
    fn report(&self) -> Value {
        let (control, progress) = (self.ring.control(), self.progress.lock().unpoisoned());
        let ReaderProgress { tally, epoch, step } = &*progress;
        let seconds = self.attached.elapsed().as_secs_f64();
        let mut report = self.facts.clone();
        let counts = tally.report(&self.paths, &self.names, Waits(control.waits()), seconds);
        counts.into_iter().for_each(|(name, value)| report[name] = value);
        (report["epoch"], report["step"]) = ((*epoch).into(), (*step).into());
        report["ready"] = control.ready().into();
        report
    }
}

impl Monitored<'_> {
    /// As [`Batches::next`], with the stage that the batch would be late for.
    pub fn next(&mut self, waiter: &dyn Waiter) -> Result<Delivery<'_>> {
        let (started, noting) = (Instant::now(), Noting { waiter, has_waited: Cell::new(false) });
        let mut delivery = self.batches.next(&noting)?;
        let stage = match (started.elapsed() > SLOW, noting.has_waited.get()) {
            _ if !std::mem::replace(&mut self.has_begun, true) => Stage::Start,
            (true, true) => self.stream.corpus.effort.slowest(self.stream.corpus.workers()),
            (true, false) if self.reads_late => Stage::Read,
            _ => Stage::Expand,
        };
        delivery.header.stage = stage as u32;
        self.reader.ring.control().show_traffic(bytemuck::cast(self.storage.traffic()));
        if let Some(cache) = self.storage.cache() {
            self.reader.ring.control().show_cache(bytemuck::cast(cache.counters.counts()));
        }

        let (header, mut progress) = (&delivery.header, self.reader.progress.lock().unpoisoned());
        progress.tally.add(header, delivery.note.as_ref());
        if delivery.batch.is_some() {
            (progress.epoch, progress.step) = (header.epoch, header.step);
        }
        if let Some(note) = &delivery.note {
            let (epoch, window, skipped) =
                (note.window.epoch, note.window.index, note.ledger.bad_records);
            tracing::debug!(reader = %self.reader.facts["id"], epoch, window, "reached a window");
            if skipped > 0 {
                tracing::warn!(
                    epoch,
                    window,
                    skipped,
                    "skipped bad records; see `batchring inspect`"
                );
            }
        }
        Ok(delivery)
    }
}

/// Passes each call on to `waiter`, and notes whether the workers were waited for.
struct Noting<'a> {
    waiter: &'a dyn Waiter,
    has_waited: Cell<bool>,
}

impl Waiter for Noting<'_> {
    fn is_wanted(&self) -> bool {
        self.waiter.is_wanted()
    }

    fn before_wait(&self) -> Result<()> {
        self.has_waited.set(true);
        self.waiter.before_wait()
    }

    fn before_read(&self) -> Result<()> {
        self.waiter.before_read()
    }
}

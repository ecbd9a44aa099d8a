//! The threads and connections that fetch remote data. They start with the first remote path.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, OnceLock};
use std::time::{Duration, Instant};

use nix::sys::resource::{Resource, getrlimit};
use tokio::runtime::{Builder, Runtime};
use tokio::sync::Semaphore;

use super::{Client, Fault, env};
use crate::ledger::Traffic;
use crate::sync::Unpoisoned;

const PATIENCE_VARIABLE: &str = "BATCHRING_NETWORK_PATIENCE_S";
/// The hub counts requests over five minutes, and one such period is waited out.
pub(super) const USUAL_PATIENCE: Duration = Duration::from_secs(360);
const LONGEST_SILENCE: Duration = Duration::from_secs(30);
/// At 100 ms a request, this stays under the 5,500 requests a second that S3 allows a prefix.
const MOST_REQUESTS: u64 = 512;
const MOST_THREADS: usize = 4;

pub struct Network {
    pub runtime: Runtime,
    pub client: Client,
    pub metadata_client: Client,
    /// How long a request is tried again.
    pub(super) patience: Duration,
    /// One permit for each request that may be under way.
    pub(super) permits: Semaphore,
    pid: u32,
}

pub(super) struct Counters {
    pub bytes: AtomicU64,
    pub requests: AtomicU64,
    pub retries: AtomicU64,
    waits: Mutex<Waits>,
}

/// Waits that overlap count once.
struct Waits {
    threads: usize,
    since: Option<Instant>,
    ended: Duration,
}

pub(super) static COUNTERS: Counters = Counters {
    bytes: AtomicU64::new(0),
    requests: AtomicU64::new(0),
    retries: AtomicU64::new(0),
    waits: Mutex::new(Waits { threads: 0, since: None, ended: Duration::ZERO }),
};

impl Network {
    pub fn get() -> Result<&'static Self, Fault> {
        static NETWORK: OnceLock<Result<Network, String>> = OnceLock::new();
        match NETWORK.get_or_init(Self::start) {
            Ok(network) if network.pid == std::process::id() => Ok(network),
            Ok(_) => Err(Fault::Lasting(
                "this process was forked from one that reads remote data, and lacks its threads: \
                 start processes with \"spawn\""
                    .into(),
            )),
            Err(cause) => Err(Fault::Lasting(cause.clone())),
        }
    }

    /// Runs `work` for a thread that is not the runtime's.
    pub fn block_on<T>(work: impl Future<Output = Result<T, Fault>>) -> Result<T, Fault> {
        let runtime = &Self::get()?.runtime;
        waiting(|| runtime.block_on(work))
    }

    fn start() -> Result<Self, String> {
        let patience = env(PATIENCE_VARIABLE).map_or(Ok(USUAL_PATIENCE), |text| {
            let seconds = text.parse().ok().filter(|&seconds| seconds > 0.0);
            seconds.and_then(|it| Duration::try_from_secs_f64(it).ok()).ok_or_else(|| {
                format!("{PATIENCE_VARIABLE} is {text:?}: give a positive number of seconds")
            })
        })?;
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let runtime = Builder::new_multi_thread()
            .worker_threads(cores.div_ceil(4).min(MOST_THREADS))
            .thread_name("network")
            .enable_all()
            .build()
            .map_err(|cause| format!("cannot start the network's threads: {cause}"))?;
        let descriptors = getrlimit(Resource::RLIMIT_NOFILE).map_or(0, |(soft, _)| soft);
        Ok(Self {
            runtime,
            client: Client::new(LONGEST_SILENCE.min(patience / 4))?,
            metadata_client: Client::for_metadata()?,
            patience,
            permits: Semaphore::new((descriptors / 4).clamp(1, MOST_REQUESTS) as usize),
            pid: std::process::id(),
        })
    }
}

/// Counts the time that `wait` takes as time spent waiting for the network.
pub fn waiting<T>(wait: impl FnOnce() -> T) -> T {
    let mut waits = COUNTERS.waits.lock().unpoisoned();
    waits.threads += 1;
    waits.since.get_or_insert_with(Instant::now);
    drop(waits);
    let outcome = wait();
    let mut waits = COUNTERS.waits.lock().unpoisoned();
    waits.threads -= 1;
    if waits.threads == 0
        && let Some(since) = waits.since.take()
    {
        waits.ended += since.elapsed();
    }
    outcome
}

/// This process's use of the network so far.
pub fn traffic() -> Traffic {
    let waits = COUNTERS.waits.lock().unpoisoned();
    let waited = waits.ended + waits.since.map_or(Duration::ZERO, |since| since.elapsed());
    Traffic {
        bytes: COUNTERS.bytes.load(Relaxed),
        requests: COUNTERS.requests.load(Relaxed),
        retries: COUNTERS.retries.load(Relaxed),
        wait_ns: waited.as_nanos() as u64,
    }
}

//! The threads and connections that make requests. They start with the first request.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use nix::sys::resource::{Resource, getrlimit};
use tokio::runtime::{Builder, Handle, Runtime};
use tokio::sync::Semaphore;
use tokio::task::AbortHandle;

use super::client::Client;
use super::fault::RequestFault;
use super::retry::{Retries, Tries};
use super::traffic::TrafficCounters;
use crate::storage::cache::Cache;
use crate::storage::environment::env;

const PATIENCE_VARIABLE: &str = "BATCHRING_NETWORK_PATIENCE_S";
/// The hub counts requests over five minutes, and may ask for a pause as long.
const USUAL_PATIENCE: Duration = Duration::from_secs(360);
/// At 100 ms a request, this stays under the 5,500 requests a second that S3 allows a prefix.
const MOST_REQUESTS: u64 = 512;
const MOST_THREADS: usize = 4;
/// A look-up of a host's name cannot be cancelled, and is not waited for longer than this.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Network {
    pub counters: Arc<TrafficCounters>,
    /// Where answers are kept, if the job has a cache.
    pub cache: OnceLock<Arc<Cache>>,
    started: OnceLock<Result<StartedNetwork, RequestFault>>,
}

struct StartedNetwork {
    runtime: Runtime,
    client: Client,
    metadata_client: Client,
    /// How long a request is tried again.
    patience: Duration,
    /// One permit for each request that may be under way.
    permits: Semaphore,
}

impl Network {
    pub fn client(&self) -> Result<Client, RequestFault> {
        Ok(self.started()?.client.clone())
    }

    /// The client for the service that gives a cloud's machine its credentials.
    pub fn metadata_client(&self) -> Result<Client, RequestFault> {
        Ok(self.started()?.metadata_client.clone())
    }

    /// Runs `work` for a thread that is not the runtime's.
    pub fn block_on<T>(
        &self,
        work: impl Future<Output = Result<T, RequestFault>>,
    ) -> Result<T, RequestFault> {
        let runtime = &self.started()?.runtime;
        self.counters.waiting(|| runtime.block_on(work))
    }

    /// Runs `work` in the background.
    pub fn spawn(
        &self,
        work: impl Future<Output = ()> + Send + 'static,
    ) -> Result<AbortHandle, RequestFault> {
        Ok(self.started()?.runtime.spawn(work).abort_handle())
    }

    /// Makes a request until it succeeds, fails for good, or has used up its `tries` or the patience.
    /// `has_answered` remembers whether its server was ever reached.
    pub async fn retrying<T, F: Future<Output = Result<T, RequestFault>>>(
        &self,
        tries: Tries,
        has_answered: &AtomicBool,
        request: impl Fn() -> F,
    ) -> Result<T, RequestFault> {
        let StartedNetwork { patience, permits, .. } = self.started()?;
        let mut retries = None;
        loop {
            let permit = permits.acquire().await;
            let outcome = request().await;
            drop(permit);
            if !matches!(outcome, Err(RequestFault::Unreached(_))) {
                has_answered.store(true, Relaxed);
            }
            let fault = match outcome {
                Err(fault) if fault.may_pass() => fault,
                outcome => return outcome,
            };
            let retries = retries.get_or_insert_with(|| Retries::new(tries, *patience));
            let pause = retries.next_pause(fault, has_answered.load(Relaxed))?;
            self.counters.retries.fetch_add(1, Relaxed);
            tokio::time::sleep(pause).await;
        }
    }

    fn started(&self) -> Result<&StartedNetwork, RequestFault> {
        self.started.get_or_init(|| self.start()).as_ref().map_err(Clone::clone)
    }

    fn start(&self) -> Result<StartedNetwork, RequestFault> {
        let patience = env(PATIENCE_VARIABLE).map_or(Ok(USUAL_PATIENCE), |text| {
            let seconds = text.parse().ok().filter(|&seconds| seconds > 0.0);
            seconds.and_then(|it| Duration::try_from_secs_f64(it).ok()).ok_or_else(|| {
                let cure = "give a positive number of seconds";
                RequestFault::Lasting(format!("{PATIENCE_VARIABLE} is {text:?}: {cure}"))
            })
        })?;
        let (client, metadata_client) =
            (Client::new(&self.counters)?, Client::for_metadata(&self.counters)?);
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let runtime = Builder::new_multi_thread()
            .worker_threads(cores.div_ceil(4).min(MOST_THREADS))
            .thread_name("network")
            .enable_all()
            .build()
            .map_err(|cause| {
                RequestFault::Lasting(format!("cannot start the network's threads: {cause}"))
            })?;
        let descriptors = getrlimit(Resource::RLIMIT_NOFILE).map_or(0, |(soft, _)| soft);
        let permits = Semaphore::new((descriptors / 4).clamp(1, MOST_REQUESTS) as usize);
        Ok(StartedNetwork { runtime, client, metadata_client, patience, permits })
    }
}

/// The threads are waited for, so that a trainer which has downloaded a tokenizer may then fork.
impl Drop for Network {
    fn drop(&mut self) {
        let Some(Ok(StartedNetwork { runtime, .. })) = self.started.take() else { return };
        // The last holder may be a request, whose thread cannot wait for itself.
        match Handle::try_current() {
            Ok(_) => runtime.shutdown_background(),
            Err(_) => runtime.shutdown_timeout(SHUTDOWN_TIMEOUT),
        }
    }
}

//! The daemon: it listens, and gives each reader a thread and a ring.

mod allocator;
mod delivery;
mod detach;
mod gpu_delivery;
mod listener;
mod listings;
mod log;
mod monitor;
mod served;
mod session;
mod slot;
mod streams;

use std::io::ErrorKind;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::{Arc, Condvar, Mutex};
use std::time::Duration;

use crate::catalog::Inputs;
use crate::error::{Result, error, fail};
use crate::job::Job;
use crate::protocol::{Address, Channel, Reply};
use crate::storage::Storage;
use crate::stream::Stream;
use crate::sync::{Unpoisoned, spawn};
use listener::Listener;
use monitor::Monitor;
use served::LINGER;
use streams::Streams;

/// How long a daemon started on demand waits for the client that started it.
const FIRST_READER_WAIT: Duration = Duration::from_secs(10);

struct Daemon {
    streams: Streams,
    monitor: Arc<Monitor>,
    connections: Mutex<Connections>,
    changed: Condvar,
}

#[derive(Clone, Copy, Default, PartialEq)]
struct Connections {
    open: usize,
    ever: u64,
}

/// Serves `job` until SIGINT or SIGTERM. `on_ready` is called once the job has been opened.
pub fn serve(job: Job, address: &Address, on_ready: impl FnOnce(&Stream)) -> Result<()> {
    let Some(listener) = Listener::bind(address)? else {
        fail!(Settings, "a daemon already listens on {address}: attach to it, or give --socket");
    };
    let monitor = begin(&listener, address, log::Stderr::Watched)?;
    let inputs = Arc::new(Inputs::find(&job, &monitor.storage)?);
    let (streams, served) = Streams::fixed(job, inputs);
    let stream = &served.wait(&|| true)?.stream;

    monitor.watch_stream(stream);
    let daemon = Daemon::new(streams, monitor);
    on_ready(stream);
    daemon.accept_forever(&listener)
}

/// Starts a daemon in the background, unless one listens already. Its first reader brings the job.
///
/// # Safety
/// It forks and closes descriptors, so the process must have one thread and no files in use.
pub unsafe fn start_on_demand(address: &Address) -> Result<()> {
    // SAFETY: passed on from the caller.
    unsafe { detach::close_inherited_descriptors() };
    // Binding is the election: of many clients that start a daemon at once, one wins.
    let Some(listener) = Listener::bind(address)? else { return Ok(()) };
    // SAFETY: passed on from the caller.
    unsafe { detach::go_to_background()? };
    let monitor = begin(&listener, address, log::Stderr::Unwatched)?;
    let daemon = Daemon::new(Streams::new(monitor.storage.clone()), monitor);
    let watched = daemon.clone();
    spawn("linger", move || watched.exit_when_unused())?;
    daemon.accept_forever(&listener)
}

/// Lists a job's inputs for the client on standard input, and sends back their digest. The client
/// started this process, so both see the same files.
///
/// # Safety
/// As for [`start_on_demand`].
pub unsafe fn list_inputs() -> Result<()> {
    // SAFETY: passed on from the caller.
    unsafe { detach::close_inherited_descriptors() };
    let socket = std::io::stdin().as_fd().try_clone_to_owned();
    let socket = socket.map_err(|cause| error!(System, "cannot take the socket: {cause}"))?;
    // SAFETY: passed on from the caller.
    unsafe { detach::go_to_background()? };
    let mut channel = Channel::new(socket.into());
    let settings = session::read_request(&mut channel)?.job.unwrap_or_default();
    let job = Job::parse(&settings, Path::new("/"))?;
    channel.send(&Reply::Inputs(Inputs::find(&job, &Storage::default())?.digest(&job)), &[])
}

/// What every daemon does before it starts any other thread.
fn begin(listener: &Listener, address: &Address, stderr: log::Stderr) -> Result<Arc<Monitor>> {
    detach::raise_descriptor_limit();
    allocator::map_large_allocations();
    log::start(stderr);
    tracing::info!(pid = std::process::id(), "batchring {} started", env!("CARGO_PKG_VERSION"));
    listener.exit_on_signals()?;
    Ok(Monitor::start(address, Storage::default()))
}

impl Daemon {
    fn new(streams: Streams, monitor: Arc<Monitor>) -> Arc<Self> {
        Arc::new(Self { streams, monitor, connections: Mutex::default(), changed: Condvar::new() })
    }

    fn accept_forever(self: &Arc<Self>, listener: &Listener) -> Result<()> {
        loop {
            match listener.accept() {
                Ok(socket) => self.start_session(socket),
                Err(cause) if cause.kind() == ErrorKind::ConnectionAborted => {}
                Err(cause) => fail!(System, "cannot accept a reader: {cause}"),
            }
        }
    }

    fn start_session(self: &Arc<Self>, socket: UnixStream) {
        let Some(channel) = listener::admit(socket) else { return };
        self.count(|connections| {
            connections.open += 1;
            connections.ever += 1;
        });
        let daemon = self.clone();
        let run = move || {
            session::run(channel, &daemon.streams, &daemon.monitor);
            daemon.count(|connections| connections.open -= 1);
        };
        if let Err(error) = spawn("reader", run) {
            tracing::error!("cannot take a reader: {error}; raise ulimit -u or the memory cap");
            self.count(|connections| connections.open -= 1);
        }
    }

    fn count(&self, change: impl FnOnce(&mut Connections)) {
        change(&mut self.connections.lock().unpoisoned());
        self.changed.notify_all();
    }

    /// A client that connects just as the daemon exits sees the socket close, and starts another.
    fn exit_when_unused(&self) {
        let mut now = self.connections.lock().unpoisoned();
        loop {
            now = self.changed.wait_while(now, |now| now.open > 0).unwrap();
            let before = *now;
            let stay = match before.ever {
                0 => FIRST_READER_WAIT,
                _ if self.streams.has_stream() => LINGER,
                // No job could be opened. The user may mend the environment, so the next try needs
                // a new daemon.
                _ => Duration::ZERO,
            };
            now = self.changed.wait_timeout_while(now, stay, |now| *now == before).unwrap().0;
            if *now == before {
                std::process::exit(0);
            }
        }
    }
}

//! One request to a daemon, from connecting to the reply.

use std::time::{Duration, Instant};

use super::daemon_log::{DaemonLog, MAX_DEATHS};
use super::launch::Target;
use crate::error::{Error, Result, error, fail};
use crate::protocol::{Channel, Event, Reply, Request, Wait};
use crate::state::EpochLength;

/// A daemon whose queue of connections is full is tried again this often.
const CONNECT_INTERVAL: Duration = Duration::from_millis(10);

/// A named ring is left behind if both ends are killed before the client has opened it. So a client
/// that has asked for one waits this long for it, whatever its caller's patience.
const NAMED_RING_WAIT: Duration = Duration::from_secs(1);

pub struct DaemonCall {
    /// Where the request goes. It remembers which of a job's daemons took the request.
    pub target: Target,
    request: Request,
    /// `None` once the channel has been handed over with a reply. Polling after a failure sends the
    /// request again.
    channel: Option<Channel>,
    /// Whether the channel leads to the process that lists the inputs, and not to the daemon.
    is_listing: bool,
    /// The process id and the log of the daemon that last took the request.
    pub daemon_log: DaemonLog,
    deaths: u32,
}

/// Adds up waits, which may come in many slices, and holds them to `timeout_s`.
pub struct Stopwatch {
    limit: Option<Duration>,
    since_progress: Duration,
    /// The waits that no stage has been blamed for yet.
    pub unblamed: Duration,
}

impl Stopwatch {
    pub fn new(limit: Option<Duration>) -> Self {
        Self { limit, since_progress: Duration::ZERO, unblamed: Duration::ZERO }
    }

    /// Runs a wait that gives `None` if nothing came.
    pub fn time<T>(
        &mut self,
        wait: Wait,
        work: impl FnOnce(Wait) -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        let left = self.limit.map(|limit| limit.saturating_sub(self.since_progress));
        let started = Instant::now();
        let outcome = work(left.map_or(wait, |left| wait.capped(left)))?;
        let waited = started.elapsed();
        self.since_progress += waited;
        self.unblamed += waited;
        if let Some(limit) = self.limit.filter(|&l| outcome.is_none() && self.since_progress >= l) {
            self.restart();
            fail!(
                Timeout,
                "the daemon sent nothing for {limit:?}: it is stopped or slower than timeout_s"
            );
        }
        Ok(outcome)
    }

    pub fn restart(&mut self) {
        self.since_progress = Duration::ZERO;
    }
}

impl DaemonCall {
    /// Connects, starting the daemon if need be, and sends the request.
    pub fn begin(target: &Target, request: Request) -> Result<Self> {
        let (target, daemon_log) = (target.clone(), DaemonLog::default());
        let mut call =
            Self { target, request, channel: None, is_listing: false, daemon_log, deaths: 0 };
        call.channel = call.send()?;
        Ok(call)
    }

    /// The reply, and the channel that it came by, unless `wait` ends first.
    pub fn reply(&mut self, mut wait: Wait) -> Result<Option<(Reply, Channel)>> {
        loop {
            let Some(mut channel) =
                self.channel.take().map_or_else(|| self.send(), |it| Ok(Some(it)))?
            else {
                if wait.is_over() {
                    return Ok(None);
                }
                std::thread::sleep(CONNECT_INTERVAL);
                continue;
            };
            self.channel = match channel.receive(wait)? {
                Event::Nothing => {
                    self.channel = Some(channel);
                    return Ok(None);
                }
                Event::Bell => Some(channel),
                event if self.is_listing => {
                    self.note_inputs(event);
                    None
                }
                Event::Closed => self.note_death().map(|()| None)?,
                Event::Message(bytes) => match parse(&bytes)? {
                    Reply::Log { pid } => {
                        self.daemon_log = DaemonLog::new(pid, channel.take_descriptors().pop());
                        Some(channel)
                    }
                    Reply::ShowInputs => Some(self.list_inputs()?),
                    Reply::OtherInputs => {
                        self.target.move_to_own_view();
                        None
                    }
                    Reply::RingWhenReady => {
                        channel.bell().ring();
                        wait = wait.at_least(NAMED_RING_WAIT);
                        Some(channel)
                    }
                    reply => return Ok(Some((reply, channel))),
                },
            };
        }
    }

    fn send(&mut self) -> Result<Option<Channel>> {
        self.is_listing = false;
        let Some(channel) = self.target.connect()? else { return Ok(None) };
        self.request.view = self.target.view();
        channel.send_at_once(&self.request)?;
        self.request.inputs = None;
        Ok(Some(channel))
    }

    fn list_inputs(&mut self) -> Result<Channel> {
        let channel = self.target.list_inputs()?;
        channel.send_at_once(&self.request)?;
        self.is_listing = true;
        Ok(channel)
    }

    /// If the listing failed, a daemon with this view will meet the same fault and explain it.
    fn note_inputs(&mut self, event: Event) {
        match if let Event::Message(bytes) = event { parse(&bytes).ok() } else { None } {
            Some(Reply::Inputs(digest)) => self.request.inputs = Some(digest),
            _ => self.target.move_to_own_view(),
        }
    }

    /// A closed socket is worth another try: a daemon that was started on demand may be leaving
    /// just as a client connects.
    fn note_death(&mut self) -> Result<()> {
        self.daemon_log.clear_up();
        self.deaths += 1;
        if self.request.job.is_none() {
            let last_words = self.daemon_log.last_words();
            fail!(DaemonLost, "the daemon went away before it answered. {last_words}");
        }
        if self.deaths >= MAX_DEATHS { Err(self.daemon_log.keeps_dying()) } else { Ok(()) }
    }
}

/// A count of steps that the daemon is making.
pub struct Counting(pub(super) DaemonCall);

impl Counting {
    /// The steps and this rank's batches, unless `wait` ends first.
    pub fn poll(&mut self, wait: Wait) -> Result<Option<EpochLength>> {
        match self.0.reply(wait)? {
            Some((Reply::StepCount(counts), _)) => Ok(Some(counts)),
            Some(_) => Err(out_of_turn()),
            None => Ok(None),
        }
    }
}

/// A reply, or the failure that it reports.
pub fn parse(bytes: &[u8]) -> Result<Reply> {
    match serde_json::from_slice(bytes) {
        Ok(Reply::Failed(error)) => Err(error),
        Ok(reply) => Ok(reply),
        Err(cause) => fail!(DaemonLost, "the daemon's reply is malformed: {cause}"),
    }
}

pub fn out_of_turn() -> Error {
    error!(DaemonLost, "the daemon sent a message out of turn")
}

//! One request to a daemon, from connecting to the reply.

use std::time::{Duration, Instant};

use super::launch::Target;
use super::remains::{MAX_DEATHS, Remains};
use crate::error::{Error, Result, error, fail};
use crate::ring::{Channel, Event, Reply, Request, Wait};

pub struct Call {
    target: Target,
    request: Request,
    timeout: Option<Duration>,
    /// `None` once a reply has taken it; to poll after a failure is to ask again.
    channel: Option<Channel>,
    /// Of the daemon that last took the request.
    pub remains: Remains,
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

impl Call {
    /// Connects, starting the daemon if need be, and sends the request.
    pub fn begin(target: &Target, request: Request, timeout: Option<Duration>) -> Result<Self> {
        let (target, remains) = (target.clone(), Remains::default());
        let mut call = Self { target, request, timeout, channel: None, remains, deaths: 0 };
        call.channel = Some(call.send()?);
        Ok(call)
    }

    /// The reply to a request for a count.
    pub fn step_count(&mut self, wait: Wait) -> Result<Option<[u64; 2]>> {
        match self.reply(wait)? {
            Some((Reply::StepCount(counts), _)) => Ok(Some(counts)),
            Some(_) => Err(out_of_turn()),
            None => Ok(None),
        }
    }

    fn send(&self) -> Result<Channel> {
        let channel = self.target.connect()?;
        channel.limit_sending(self.timeout);
        channel.send(&self.request, &[])?;
        Ok(channel)
    }

    /// The reply, and the channel that it came by, unless `wait` ends first.
    pub fn reply(&mut self, wait: Wait) -> Result<Option<(Reply, Channel)>> {
        let mut channel = self.channel.take().map_or_else(|| self.send(), Ok)?;
        loop {
            match channel.receive(wait)? {
                Event::Nothing => {
                    self.channel = Some(channel);
                    return Ok(None);
                }
                Event::Bell => {}
                Event::Message(bytes) => match parse(&bytes)? {
                    Reply::Log { pid } => {
                        self.remains = Remains::new(pid, channel.take_descriptors().pop());
                    }
                    reply => return Ok(Some((reply, channel))),
                },
                // Besides dying, a daemon started on demand may be leaving just as a client connects.
                Event::Closed => {
                    self.remains.clear_up();
                    self.deaths += 1;
                    if self.request.job.is_none() {
                        let last_words = self.remains.last_words();
                        fail!(DaemonLost, "the daemon went away before it answered. {last_words}");
                    }
                    if self.deaths >= MAX_DEATHS {
                        return Err(self.remains.keeps_dying());
                    }
                    channel = self.send()?;
                }
            }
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

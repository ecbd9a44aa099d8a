//! One connection, on its own thread, so that no reader can hold up another.

use std::os::fd::AsFd;
use std::time::Duration;

use serde::Deserialize;

use super::delivery::deliver;
use super::log;
use super::monitor::Monitor;
use super::streams::{Answer, Streams};
use crate::error::{Result, contain_panic, error, fail};
use crate::job::ReaderSettings;
use crate::protocol::{Channel, Event, PROTOCOL_VERSION, Reply, Request, Wait, Want};
use crate::state::Position;
use crate::stream::{Continuation, count_steps, skip_steps};

/// A connection that says nothing must not keep a daemon alive.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(30);

/// Answers the connection's request, until that fails or the client leaves.
pub fn run(mut channel: Channel, streams: &Streams, monitor: &Monitor) {
    let (pid, outcome) =
        (channel.peer_pid(), contain_panic(|| answer(&mut channel, streams, monitor)));
    match outcome {
        Err(error) if channel.is_open() => {
            tracing::warn!(pid, "a reader failed: {error}");
            let _ = channel.send(&Reply::Failed(error), &[]);
        }
        _ => tracing::info!(pid, "a reader left"),
    }
}

fn answer(channel: &mut Channel, streams: &Streams, monitor: &Monitor) -> Result<()> {
    let request = read_request(channel)?;
    if let Some(log) = log::file() {
        channel.send(&Reply::Log { pid: std::process::id() }, &[log.as_fd()])?;
    }
    let mut reader = ReaderSettings::parse(&request.reader)?;
    let hold = match streams.answer(&request, &reader, &|| channel.is_open())? {
        Answer::Stream(hold) => hold,
        Answer::Doubted(reply) => return channel.send(&reply, &[]),
    };
    reader.form.fit(&hold.about.fields)?;
    let is_open = || channel.is_open();
    let (hold, from) = match request.want.clone() {
        Want::StepCount { epoch, follows_replan } => {
            monitor.watch_stream(&hold.stream);
            let counts =
                count_steps(hold.stream.clone(), &reader, epoch, follows_replan, &is_open)?;
            return channel.send(&Reply::StepCount(counts), &[]);
        }
        Want::Resume { state, may_replan } => {
            state.check_plausible()?;
            streams.resume(hold, &state, may_replan, &reader, &is_open)?
        }
        Want::Batches { from } => {
            let position = from.unwrap_or_else(|| Position::of_epoch(0, hold.about.paths.len()));
            let history = hold.about.identity.history.clone();
            (hold, Continuation::at(history, position))
        }
        Want::Skip { from, steps } => {
            monitor.watch_stream(&hold.stream);
            let (position, window) = skip_steps(&hold.stream, &reader, from, steps, &is_open)?;
            let history = hold.about.identity.history.clone();
            (hold, Continuation { window, ..Continuation::at(history, position) })
        }
    };
    monitor.watch_stream(&hold.stream);
    let (pid, rank, Position { window, step, .. }) =
        (channel.peer_pid(), reader.rank, &from.position);
    tracing::info!(pid, rank, epoch = window.epoch, step, "a reader attached");
    deliver(channel, &hold, from, &reader, &request, monitor)
}

pub fn read_request(channel: &mut Channel) -> Result<Request> {
    /// The one field that every version of the protocol has.
    #[derive(Deserialize)]
    struct Versioned {
        protocol: u32,
    }
    let Event::Message(bytes) = channel.receive(Wait::at_most(REQUEST_TIMEOUT))? else {
        fail!(System, "the client sent no request");
    };
    let malformed = |cause| error!(System, "the request is malformed: {cause}");
    let Versioned { protocol } = serde_json::from_slice(&bytes).map_err(malformed)?;
    if protocol != PROTOCOL_VERSION {
        fail!(
            DaemonLost,
            "the daemon (batchring {}) speaks protocol {PROTOCOL_VERSION} and the client {protocol}: \
             run both from one installation",
            env!("CARGO_PKG_VERSION")
        );
    }
    serde_json::from_slice(&bytes).map_err(malformed)
}

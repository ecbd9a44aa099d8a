//! `batchring status`

mod prometheus;
mod table;
mod values;

use std::io::{self, IsTerminal, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use nix::sys::socket::{AddressFamily, SockFlag, SockType, UnixAddr, connect, socket};
use serde_json::{Value, json};

use crate::error::{Result, fail};
use crate::protocol::{Address, Channel, Event, Wait};
use values::{list, number};

const JSON_VERSION: u32 = 1;
const ANSWER_WAIT: Duration = Duration::from_secs(2);
const WATCH_INTERVAL: Duration = Duration::from_secs(1);

/// List your daemons on this machine, and how their readers are doing
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  batchring status --watch
  batchring status 4711 --json
  batchring status --prometheus > metrics/batchring.prom")]
pub struct StatusArguments {
    /// Only the daemon with this process id
    pid: Option<u32>,
    /// Show it again every second, with the rates of that second
    #[arg(long)]
    watch: bool,
    /// Print one JSON object, with every count
    #[arg(long)]
    json: bool,
    /// Print metrics in Prometheus's text format
    #[arg(long, conflicts_with_all = ["json", "watch"])]
    prometheus: bool,
}

pub fn run(arguments: StatusArguments) -> Result<()> {
    let mut before = Vec::new();
    loop {
        let mut daemons = ask_all(arguments.pid)?;
        set_recent_rates(&mut daemons, &before);
        let text = if arguments.json {
            format!("{}\n", json!({"version": JSON_VERSION, "daemons": daemons}))
        } else if arguments.prometheus {
            prometheus::render(&daemons)
        } else {
            let redraws = arguments.watch && io::stdout().is_terminal();
            format!("{}{}", if redraws { "\x1b[H\x1b[2J" } else { "" }, table::render(&daemons))
        };
        if !arguments.watch {
            return super::output::print(&text);
        }
        if io::stdout().write_all(text.as_bytes()).is_err() {
            return Ok(());
        }
        before = daemons;
        std::thread::sleep(WATCH_INTERVAL);
    }
}

fn ask_all(only: Option<u32>) -> Result<Vec<Value>> {
    let reach = |address: Address| {
        let socket = connect_at_once(&address).ok()?;
        let channel = Channel::is_own_user(&socket).then(|| Channel::new(socket))?;
        let pid = channel.peer_pid()? as u32;
        only.is_none_or(|only| only == pid).then_some((pid, channel))
    };
    // All are connected first, so that stopped daemons cost one wait together.
    let mut channels: Vec<_> = Address::of_monitors()?.into_iter().filter_map(reach).collect();
    channels.sort_by_key(|(pid, _)| *pid);
    if let (Some(pid), true) = (only, channels.is_empty()) {
        fail!(DaemonLost, "you have no daemon with pid {pid}: `batchring status` lists them");
    }
    let wait = Wait::at_most(ANSWER_WAIT);
    let answer = |(pid, mut channel): (u32, Channel)| match channel.receive(wait).ok()? {
        Event::Message(bytes) => serde_json::from_slice(&bytes).ok().filter(Value::is_object),
        Event::Nothing => Some(json!({"pid": pid, "answers": false, "readers": []})),
        _ => None,
    };
    Ok(channels.into_iter().filter_map(answer).collect())
}

/// Connects without waiting. A stopped daemon accepts nobody, so earlier runs of this command fill
/// its queue, and an ordinary connect would then hang.
fn connect_at_once(address: &Address) -> nix::Result<UnixStream> {
    let name = UnixAddr::new_abstract(&address.to_string().as_bytes()[1..])?;
    let flags = SockFlag::SOCK_NONBLOCK | SockFlag::SOCK_CLOEXEC;
    let fd = socket(AddressFamily::Unix, SockType::Stream, flags, None)?;
    connect(fd.as_raw_fd(), &name).map(|()| fd.into())
}

/// Replaces each reader's rate since it attached by its rate since `before`.
fn set_recent_rates(daemons: &mut [Value], before: &[Value]) {
    for daemon in daemons {
        let Some(was) = before.iter().find(|was| was["pid"] == daemon["pid"]) else { continue };
        let seconds = number(&daemon["uptime_s"]) - number(&was["uptime_s"]);
        for reader in daemon["readers"].as_array_mut().into_iter().flatten() {
            if let Some(was) = list(&was["readers"]).iter().find(|was| was["id"] == reader["id"]) {
                let tokens = number(&reader["tokens"]) - number(&was["tokens"]);
                reader["tokens_per_s"] = (tokens / seconds).into();
            }
        }
    }
}

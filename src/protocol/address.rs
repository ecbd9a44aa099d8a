//! Where a daemon listens.

use std::collections::BTreeSet;
use std::fmt;
use std::io;
use std::os::fd::AsRawFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixStream};
use std::path::Path;

use nix::sys::socket::{self, AddressFamily, SockFlag, SockType, UnixAddr};

use super::access::Access;
use super::message::PROTOCOL_VERSION;
use crate::error::{Result, error, fail};
use crate::job::Job;
use crate::text::digest;

/// `sun_path` has 108 bytes, one of them a zero.
const MAX_BYTES: usize = 107;

/// A socket's path, or `@name` in the abstract namespace, where nothing is left behind.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Address(String);

impl Address {
    pub fn parse(text: &str) -> Result<Self> {
        if text.is_empty() || text.len() > MAX_BYTES {
            fail!(
                Settings,
                "the socket {text:?} must have 1 to {MAX_BYTES} bytes: \
                 give a shorter path, or a name such as @my-job"
            );
        }
        Ok(Self(text.to_owned()))
    }

    /// Where this user's daemon for `job` is found. Abstract names have no owner, so a client that
    /// meets another user there moves on to the next `alternative`. A `view` gives the address of a
    /// second daemon, for clients that see other files than the job's first daemon does.
    pub fn of_job(job: &Job, access: &Access, view: Option<&str>, alternative: u32) -> Self {
        let settings = serde_json::Value::Object(job.to_settings()).to_string();
        let access = access.digest();
        let build = format!("{} {PROTOCOL_VERSION}", env!("CARGO_PKG_VERSION"));
        let job = digest(
            [&*build, &settings, &alternative.to_string()]
                .into_iter()
                .chain(view)
                .chain(access.as_deref()),
        );
        Self(format!("@batchring-{}-{job}", nix::unistd::geteuid()))
    }

    /// Where this process answers `batchring status`.
    pub fn of_monitor(unique: u64) -> Self {
        Self(format!("{}{unique:016x}", monitor_prefix()))
    }

    /// The addresses at which this user's daemons may answer `batchring status`. Anybody can take
    /// such a name.
    pub fn of_monitors() -> Result<Vec<Self>> {
        let sockets = std::fs::read("/proc/net/unix").map_err(|cause| {
            error!(System, "cannot list the sockets in /proc/net/unix: {cause}")
        })?;
        let (sockets, prefix) = (String::from_utf8_lossy(&sockets), monitor_prefix());
        let names = sockets.split_whitespace().filter(|name| name.starts_with(&prefix));
        Ok(names.collect::<BTreeSet<_>>().into_iter().map(|name| Self(name.to_owned())).collect())
    }

    /// The socket's file, unless it is abstract.
    pub fn path(&self) -> Option<&Path> {
        (!self.0.starts_with('@')).then(|| Path::new(&self.0))
    }

    /// Fails with `WouldBlock` where a blocking call would wait for the daemon to accept.
    pub fn connect(&self) -> io::Result<UnixStream> {
        let address = match self.path() {
            Some(path) => UnixAddr::new(path),
            None => UnixAddr::new_abstract(&self.0.as_bytes()[1..]),
        };
        let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
        let socket = socket::socket(AddressFamily::Unix, SockType::Stream, flags, None)?;
        socket::connect(socket.as_raw_fd(), &address?)?;
        let socket = UnixStream::from(socket);
        socket.set_nonblocking(false).map(|()| socket)
    }

    pub fn to_socket_addr(&self) -> io::Result<SocketAddr> {
        match self.path() {
            Some(path) => SocketAddr::from_pathname(path),
            None => SocketAddr::from_abstract_name(&self.0[1..]),
        }
    }
}

fn monitor_prefix() -> String {
    format!("@batchring-status-{}-", nix::unistd::geteuid())
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

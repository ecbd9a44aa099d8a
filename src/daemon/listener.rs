//! The listening socket, and the removal of its file.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};

use nix::libc::{EMFILE, ENFILE};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::stat::{Mode, umask};

use crate::error::{Result, error, fail};
use crate::protocol::{Address, Channel, Reply};
use crate::sync::spawn;

pub struct Listener {
    socket: UnixListener,
    file: Option<PathBuf>,
    /// A descriptor that is given up when they run out, so that a waiting client can be told
    /// instead of left to hang.
    spare: std::cell::Cell<Option<File>>,
}

impl Listener {
    /// `None` if something listens there already. Call it before starting any thread.
    pub fn bind(address: &Address) -> Result<Option<Self>> {
        if let Some(path) = address.path() {
            remove_if_stale(path)?;
        }
        let usual_mask = umask(Mode::from_bits_truncate(0o177));
        let bound = address.to_socket_addr().and_then(|address| UnixListener::bind_addr(&address));
        umask(usual_mask);
        match bound {
            Ok(socket) => Ok(Some(Self {
                socket,
                file: address.path().map(Path::to_owned),
                spare: File::open("/dev/null").ok().into(),
            })),
            Err(cause) if cause.kind() == ErrorKind::AddrInUse => Ok(None),
            Err(cause) => fail!(Settings, "cannot listen on {address}: {cause}"),
        }
    }

    /// Makes SIGINT and SIGTERM a clean exit. Call it before starting any thread.
    pub fn exit_on_signals(&self) -> Result<()> {
        let signals = Signal::SIGINT | Signal::SIGTERM;
        SigSet::thread_set_mask(&signals)
            .map_err(|e| error!(System, "cannot block signals: {e}"))?;
        let file = self.file.clone();
        spawn("signals", move || {
            let signal = signals.wait().map_or("a signal", Signal::as_str);
            tracing::info!("leaving on {signal}");
            remove(file.as_deref());
            std::process::exit(0);
        })
    }

    pub fn accept(&self) -> io::Result<UnixStream> {
        loop {
            match self.socket.accept() {
                Err(cause) if matches!(cause.raw_os_error(), Some(EMFILE | ENFILE)) => {
                    drop(self.spare.take());
                    if let Some(socket) = self.refuse_if_still_short(&cause) {
                        return Ok(socket);
                    }
                }
                accepted => return accepted.map(|(socket, _)| socket),
            }
        }
    }

    /// Accepts a client in the room that the spare descriptor has left. The client is refused,
    /// unless descriptors have come free since.
    fn refuse_if_still_short(&self, cause: &io::Error) -> Option<UnixStream> {
        let Ok((socket, _)) = self.socket.accept() else {
            std::thread::sleep(std::time::Duration::from_millis(100));
            return None;
        };
        if let Ok(spare) = File::open("/dev/null") {
            self.spare.set(Some(spare));
            return Some(socket);
        }
        let refusal = error!(System, "the daemon cannot take a reader: {cause}; raise ulimit -n");
        let _ = Channel::new(socket).send(&Reply::Failed(refusal), &[]);
        self.spare.set(File::open("/dev/null").ok());
        None
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        remove(self.file.as_deref());
    }
}

fn remove(file: Option<&Path>) {
    if let Some(file) = file {
        let _ = fs::remove_file(file);
    }
}

/// Removes the socket of a daemon that was killed, and never any other kind of file.
fn remove_if_stale(path: &Path) -> Result<()> {
    let Ok(found) = fs::symlink_metadata(path) else { return Ok(()) };
    if !found.file_type().is_socket() {
        fail!(Settings, "{} exists and is not a socket: give another --socket", path.display());
    }
    if UnixStream::connect(path).is_err_and(|cause| cause.kind() == ErrorKind::ConnectionRefused) {
        remove(Some(path));
    }
    Ok(())
}

/// The channel, if the peer is the user who owns the daemon. Not even root is excepted.
pub fn admit(socket: UnixStream) -> Option<Channel> {
    let is_owner = Channel::is_own_user(&socket);
    let mut channel = Channel::new(socket);
    if !is_owner {
        tracing::warn!(pid = channel.peer_pid(), "refused another user");
        let refusal = error!(DaemonLost, "the daemon belongs to another user: start your own");
        let _ = channel.send(&Reply::Failed(refusal), &[]);
        return None;
    }
    channel.watch_peer();
    Some(channel)
}

//! The socket between a client and the daemon: messages, bells, descriptors, and news of death.
//!
//! A frame is a 32-bit little-endian length and that much JSON. An empty frame is a bell.

use std::io::{IoSlice, IoSliceMut};
use std::net::Shutdown;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::libc;
use nix::poll::{PollFd, PollFlags, ppoll};
use nix::sys::socket::{self, ControlMessage, ControlMessageOwned, MsgFlags, sockopt};
use serde::Serialize;

use super::process::Process;
use crate::error::{Result, error, fail};

/// Room for a job that lists several hundred thousand paths.
const MAX_MESSAGE_BYTES: usize = 64 << 20;

/// How long a call may block.
#[derive(Clone, Copy, Debug)]
pub struct Wait {
    deadline: Option<Instant>,
    ends_at_signal: bool,
}

impl Wait {
    /// Waits until there is something to report.
    pub const FOREVER: Self = Self { deadline: None, ends_at_signal: false };

    /// Waits for at most `duration` from now.
    pub fn at_most(duration: Duration) -> Self {
        Self::FOREVER.capped(duration)
    }

    /// This wait, but a signal handler that runs on this thread also ends it.
    pub fn or_until_signal(self) -> Self {
        Self { ends_at_signal: true, ..self }
    }

    pub(crate) fn is_over(self) -> bool {
        self.deadline.is_some_and(|deadline| Instant::now() >= deadline)
    }

    /// This wait, but no signal ends it, and it lasts for `duration` from now or longer.
    pub(crate) fn at_least(self, duration: Duration) -> Self {
        let deadline = self.deadline.map(|deadline| deadline.max(Instant::now() + duration));
        Self { deadline, ends_at_signal: false }
    }

    pub(crate) fn capped(self, duration: Duration) -> Self {
        let deadline = self.deadline.into_iter().chain(Instant::now().checked_add(duration)).min();
        Self { deadline, ..self }
    }
}

pub enum Event {
    Message(Vec<u8>),
    Bell,
    /// The wait ended first.
    Nothing,
    Closed,
}

/// What has ended a poll.
#[derive(PartialEq)]
enum Polled {
    Nothing,
    /// The socket has the events that were asked for, or has hung up.
    Socket,
    PeerExited,
}

pub struct Channel {
    socket: Arc<UnixStream>,
    process: Process,
    /// Readable once the peer has exited, even if a child that it forked keeps the socket open.
    peer_exit: Option<OwnedFd>,
    received: Vec<u8>,
    descriptors: Vec<OwnedFd>,
}

/// Wakes the other side, from any thread, for as long as the channel lives.
pub struct Bell {
    socket: Weak<UnixStream>,
    process: Process,
}

impl Channel {
    /// Whether the other end has this process's user.
    pub fn is_own_user(socket: &UnixStream) -> bool {
        let peer = socket::getsockopt(socket, sockopt::PeerCredentials);
        peer.is_ok_and(|peer| peer.uid() == nix::unistd::geteuid().as_raw())
    }

    pub fn peer_pid(&self) -> Option<i32> {
        socket::getsockopt(&self.socket, sockopt::PeerCredentials).ok().map(|peer| peer.pid())
    }

    pub fn new(socket: UnixStream) -> Self {
        let (socket, process) = (Arc::new(socket), Process::current());
        Self { socket, process, peer_exit: None, received: Vec::new(), descriptors: Vec::new() }
    }

    /// Makes the channel close when the process that connected exits, where the kernel can report
    /// that (Linux 5.3, and a peer in our pid namespace).
    pub fn watch_peer(&mut self) {
        let Some(pid) = self.peer_pid() else { return };
        // SAFETY: the call takes two integers.
        let fd = unsafe { libc::syscall(libc::SYS_pidfd_open, pid, 0) };
        // SAFETY: it returned a new descriptor, which nothing else owns.
        self.peer_exit = (fd >= 0).then(|| unsafe { OwnedFd::from_raw_fd(fd as RawFd) });
    }

    pub fn bell(&self) -> Bell {
        Bell { socket: Arc::downgrade(&self.socket), process: self.process }
    }

    /// A peer that has gone is not an error here; the next `receive` reports it.
    pub fn send(&self, message: &impl Serialize, descriptors: &[BorrowedFd]) -> Result<()> {
        write(&self.socket, &frame(message)?, descriptors, MsgFlags::empty()).map(drop)
    }

    /// Never blocks, so that all of a client's waiting is in `receive`. What the socket has no room
    /// for is sent by a thread, which ends with the channel.
    pub fn send_at_once(&self, message: &impl Serialize) -> Result<()> {
        let frame = frame(message)?;
        let sent = write(&self.socket, &frame, &[], MsgFlags::MSG_DONTWAIT)?;
        if sent < frame.len() {
            let socket = self.socket.clone();
            let send_rest = move || {
                if write(&socket, &frame[sent..], &[], MsgFlags::empty()).is_err() {
                    let _ = socket.shutdown(Shutdown::Both);
                }
            };
            let started = std::thread::Builder::new().name("request".into()).spawn(send_rest);
            started.map_err(|cause| error!(System, "cannot start a thread: {cause}"))?;
        }
        Ok(())
    }

    pub fn receive(&mut self, wait: Wait) -> Result<Event> {
        loop {
            if let Some(event) = self.next_frame()? {
                return Ok(event);
            }
            match self.poll(PollFlags::POLLIN, wait) {
                Ok(Polled::Nothing) => return Ok(Event::Nothing),
                Ok(Polled::Socket) if self.read()? => {}
                Ok(Polled::Socket | Polled::PeerExited) => return Ok(Event::Closed),
                Err(Errno::EINTR) if wait.ends_at_signal => return Ok(Event::Nothing),
                Err(Errno::EINTR) => {}
                Err(cause) => fail!(System, "cannot wait on the socket: {cause}"),
            }
        }
    }

    /// The descriptors that last came with a message.
    pub fn take_descriptors(&mut self) -> Vec<OwnedFd> {
        std::mem::take(&mut self.descriptors)
    }

    /// Whether the peer is still there. It neither blocks nor reads.
    pub fn is_open(&self) -> bool {
        let hung_up = self.poll(PollFlags::empty(), Wait::at_most(Duration::ZERO));
        !hung_up.is_ok_and(|polled| polled != Polled::Nothing)
    }

    fn poll(&self, events: PollFlags, wait: Wait) -> nix::Result<Polled> {
        let mut watched = vec![PollFd::new(self.socket.as_fd(), events)];
        watched.extend(self.peer_exit.iter().map(|fd| PollFd::new(fd.as_fd(), PollFlags::POLLIN)));
        let left = wait.deadline.map(|end| end.saturating_duration_since(Instant::now()).into());
        ppoll(&mut watched, left, None)?;
        let is_ready = |fd: &PollFd| fd.any() != Some(false);
        Ok(match &watched[..] {
            [_, peer_exit] if is_ready(peer_exit) => Polled::PeerExited,
            [socket, ..] if is_ready(socket) => Polled::Socket,
            _ => Polled::Nothing,
        })
    }

    /// Reads what has arrived. Returns false at the end of the stream.
    fn read(&mut self) -> Result<bool> {
        let (mut bytes, mut space) = ([0; 8192], nix::cmsg_space!([RawFd; 2]));
        let mut slices = [IoSliceMut::new(&mut bytes)];
        let (fd, flags) =
            (self.socket.as_raw_fd(), MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_CMSG_CLOEXEC);
        let message = match socket::recvmsg::<()>(fd, &mut slices, Some(&mut space), flags) {
            Ok(message) => message,
            Err(Errno::EINTR | Errno::EAGAIN) => return Ok(true),
            Err(Errno::ECONNRESET) => return Ok(false),
            Err(cause) => fail!(System, "cannot read from the socket: {cause}"),
        };
        for control in message.cmsgs().into_iter().flatten() {
            if let ControlMessageOwned::ScmRights(descriptors) = control {
                // SAFETY: the kernel has just made these descriptors for us.
                let own = |fd| unsafe { OwnedFd::from_raw_fd(fd) };
                self.descriptors = descriptors.into_iter().map(own).collect();
            }
        }
        let count = message.bytes;
        self.received.extend_from_slice(&bytes[..count]);
        Ok(count > 0)
    }

    fn next_frame(&mut self) -> Result<Option<Event>> {
        let Some(&length) = self.received.first_chunk() else { return Ok(None) };
        let length = u32::from_le_bytes(length) as usize;
        if length > MAX_MESSAGE_BYTES {
            return Err(error!(DaemonLost, "the other end does not speak batchring's protocol"));
        }
        if self.received.len() < 4 + length {
            return Ok(None);
        }
        let message: Vec<u8> = self.received.drain(..4 + length).skip(4).collect();
        Ok(Some(if message.is_empty() { Event::Bell } else { Event::Message(message) }))
    }
}

fn frame(message: &impl Serialize) -> Result<Vec<u8>> {
    let json = serde_json::to_vec(message).expect("messages are plain data");
    if json.len() > MAX_MESSAGE_BYTES {
        fail!(
            Settings,
            "the job's settings are longer than {} MiB: give folders or globs, not every file",
            MAX_MESSAGE_BYTES >> 20
        );
    }
    Ok([&(json.len() as u32).to_le_bytes()[..], &json].concat())
}

/// Returns how many of `bytes` were sent, which is fewer than all only if the socket would block.
/// If the peer has gone, all count as sent.
fn write(
    socket: &UnixStream,
    bytes: &[u8],
    descriptors: &[BorrowedFd],
    flags: MsgFlags,
) -> Result<usize> {
    let descriptors: Vec<_> = descriptors.iter().map(AsRawFd::as_raw_fd).collect();
    let mut rights = (!descriptors.is_empty()).then(|| ControlMessage::ScmRights(&descriptors));
    let (fd, flags, mut done) = (socket.as_raw_fd(), flags | MsgFlags::MSG_NOSIGNAL, 0);
    while done < bytes.len() {
        let rest = [IoSlice::new(&bytes[done..])];
        match socket::sendmsg::<()>(fd, &rest, rights.as_slice(), flags, None) {
            Ok(sent) => (done, rights) = (done + sent, None),
            Err(Errno::EINTR) => {}
            Err(Errno::EPIPE | Errno::ECONNRESET) => return Ok(bytes.len()),
            Err(Errno::EAGAIN) => break,
            // Where descriptors cannot be passed, the message goes alone, and the client asks for a
            // named ring.
            Err(_) if rights.is_some() => rights = None,
            Err(cause) => fail!(System, "cannot write to the socket: {cause}"),
        }
    }
    Ok(done)
}

impl Drop for Channel {
    fn drop(&mut self) {
        // Closing alone would say nothing while a forked child still has the socket.
        if !self.process.has_forked() {
            let _ = self.socket.shutdown(Shutdown::Both);
        }
    }
}

impl Bell {
    /// Never blocks: a full socket already holds a bell, and a closed one needs none.
    pub fn ring(&self) {
        if let Some(socket) = self.socket.upgrade() {
            let flags = MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_NOSIGNAL;
            let _ = socket::send(socket.as_raw_fd(), &[0; 4], flags);
        }
    }

    /// Whether this is a forked child's copy.
    pub fn is_inherited(&self) -> bool {
        self.process.has_forked()
    }
}

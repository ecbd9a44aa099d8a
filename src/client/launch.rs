//! Reaching a daemon, and starting one when the job has none.

use std::ffi::{CStr, OsStr};
use std::io::{self, ErrorKind, Read};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use nix::libc::{self, SIGKILL, SIGTERM};

use crate::error::{Result, error, fail};
use crate::job::{Job, Settings};
use crate::protocol::{Access, Address, Channel, own_view};

/// How long a client waits for a socket to appear, so that `batchring serve &` can be followed at
/// once by the trainer.
const SERVE_START_WAIT: Duration = Duration::from_secs(2);
const MAX_TRIES: u32 = 8;

/// The daemon that a reader belongs to.
#[derive(Clone)]
pub enum Target {
    /// The job's own daemon. If none runs, it is started from `executable`, or else from the
    /// installed one.
    Job {
        job: Box<Job>,
        access: Access,
        executable: Option<PathBuf>,
        /// `None` until a daemon has been reached.
        sharing: Option<Sharing>,
    },
    Socket(Address),
}

/// Which clients share one of a job's daemons.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Sharing {
    /// All who see the same files as the daemon does, in whatever container.
    SameFiles,
    /// The clients with this process's view, who see other files than the job's first daemon.
    OwnView,
}

impl Target {
    /// A channel to a daemon of this user's, or `None` if its queue of connections is full just
    /// now.
    pub fn connect(&mut self) -> Result<Option<Channel>> {
        let (job, access, executable, sharing) = match self {
            Self::Job { job, access, executable, sharing } => {
                (job, access, executable.as_deref(), sharing)
            }
            Self::Socket(address) => return connect_to_served(address),
        };
        let view = own_view();
        // This container's own daemon is tried first, because the shared one may have exited.
        if sharing.is_none()
            && let Ok(Some(channel)) = connect(&Address::of_job(job, access, Some(&view), 0))
        {
            *sharing = Some(Sharing::OwnView);
            return Ok(Some(channel));
        }
        let is_apart = *sharing.get_or_insert(Sharing::SameFiles) == Sharing::OwnView;
        connect_or_start(job, access, is_apart.then_some(&view), executable)
    }

    /// This process's view of the file system, unless the daemon is known to have the same.
    pub fn view(&self) -> Option<String> {
        matches!(self, Self::Job { sharing: Some(Sharing::SameFiles), .. }).then(own_view)
    }

    pub fn move_to_own_view(&mut self) {
        if let Self::Job { sharing, .. } = self {
            *sharing = Some(Sharing::OwnView);
        }
    }

    /// Starts a process that lists a job's inputs as this one sees them, and returns a channel to
    /// it. The client library has no code for listing.
    pub fn list_inputs(&self) -> Result<Channel> {
        let Self::Job { executable, access, .. } = self else {
            fail!(
                DaemonLost,
                "the daemon asked for the inputs of a job that this reader does not have"
            );
        };
        let (ours, theirs) =
            UnixStream::pair().map_err(|cause| error!(System, "cannot make a socket: {cause}"))?;
        start(executable.as_deref(), access, &["list-inputs"], OwnedFd::from(theirs).into())?;
        Ok(Channel::new(ours))
    }
}

/// Connects, or gives `None` if another user listens there. Nothing has then been sent to them.
fn connect(address: &Address) -> io::Result<Option<Channel>> {
    let socket = address.connect()?;
    Ok(Channel::is_own_user(&socket).then(|| Channel::new(socket)))
}

fn nobody_listens(cause: &io::Error) -> bool {
    matches!(cause.kind(), ErrorKind::ConnectionRefused | ErrorKind::NotFound)
}

fn connect_to_served(address: &Address) -> Result<Option<Channel>> {
    let started = Instant::now();
    loop {
        match connect(address) {
            Ok(Some(channel)) => return Ok(Some(channel)),
            Ok(None) => {
                fail!(DaemonLost, "{address} belongs to another user: start your own daemon")
            }
            Err(cause) if cause.kind() == ErrorKind::WouldBlock => return Ok(None),
            Err(cause) if !nobody_listens(&cause) => {
                fail!(DaemonLost, "cannot connect to {address}: {cause}")
            }
            Err(_) if started.elapsed() > SERVE_START_WAIT => {
                fail!(
                    DaemonLost,
                    "no daemon listens on {address}: start one with `batchring serve`"
                )
            }
            Err(_) => std::thread::sleep(Duration::from_millis(10)),
        }
    }
}

fn connect_or_start(
    job: &Job,
    access: &Access,
    view: Option<&str>,
    executable: Option<&Path>,
) -> Result<Option<Channel>> {
    let mut alternative = 0;
    for attempt in 0..MAX_TRIES {
        let address = Address::of_job(job, access, view, alternative);
        match connect(&address) {
            Ok(Some(channel)) => return Ok(Some(channel)),
            Ok(None) => alternative += 1,
            Err(cause) if cause.kind() == ErrorKind::WouldBlock => return Ok(None),
            Err(cause) if nobody_listens(&cause) => {
                // A rival's daemon may have bound the name and not yet be listening.
                std::thread::sleep(Duration::from_millis(u64::from(attempt).pow(3)));
                // It returns once a daemon has bound the address, be it this one or a rival's.
                start(executable, access, &["on-demand", &address.to_string()], Stdio::null())?;
            }
            Err(cause) => fail!(DaemonLost, "cannot connect to the daemon: {cause}"),
        }
    }
    fail!(DaemonLost, "no daemon came up in {MAX_TRIES} tries: run `batchring serve` to see why")
}

/// Runs a command that goes to the background.
fn start(
    executable: Option<&Path>,
    access: &Access,
    arguments: &[&str],
    stdin: Stdio,
) -> Result<()> {
    let executable = &executable.map_or_else(installed_executable, Path::to_owned);
    let cannot = |cause: &dyn std::fmt::Display| {
        error!(
            DaemonLost,
            "cannot start the daemon {}: {cause}; install batchring, or set BATCHRING_DAEMON to \
             the executable",
            executable.display()
        )
    };
    let mut command = Command::new(executable);
    command.args(arguments).stdin(stdin).stdout(Stdio::null()).stderr(Stdio::piped());
    // The daemon serves all ranks, and would otherwise see only the GPUs of the one that came
    // first.
    command.env_remove("CUDA_VISIBLE_DEVICES");
    access.lend_to(&mut command);
    let mut child = command.spawn().map_err(|cause| cannot(&cause))?;
    // `wait` fails in a process that ignores SIGCHLD, and a child that was killed is worth another
    // try. In both cases the next attempt to connect tells how it went.
    let was_killed = |status: &ExitStatus| matches!(status.signal(), Some(SIGKILL | SIGTERM));
    if let Some(status) = child.wait().ok().filter(|it| !it.success() && !was_killed(it)) {
        let mut said = [0; 1024];
        let count = child.stderr.and_then(|mut pipe| pipe.read(&mut said).ok()).unwrap_or(0);
        let said = String::from_utf8_lossy(&said[..count]);
        return Err(cannot(&format_args!("{status} {}", said.trim())));
    }
    Ok(())
}

/// A job file's settings. The executable reads it, as a TOML parser would be much of this library.
pub fn read_job_file(path: &Path) -> Result<Settings> {
    let executable = installed_executable();
    let cannot = |cause: &dyn std::fmt::Display| {
        error!(
            DaemonLost,
            "cannot run {}: {cause}; install batchring, or set BATCHRING_DAEMON to the executable",
            executable.display()
        )
    };
    let mut command = Command::new(&executable);
    command.args(["job-file", "--"]).arg(path).stdin(Stdio::null()).stdout(Stdio::piped());
    let mut child = command.spawn().map_err(|cause| cannot(&cause))?;
    let answer =
        serde_json::from_reader(std::io::BufReader::new(child.stdout.take().expect("it is piped")));
    // `wait` fails in a process that ignores SIGCHLD, and the answer says how it went.
    let _ = child.wait();
    answer.map_err(|cause| cannot(&cause))?
}

/// The executable that was installed with this library, or else the one on `PATH`.
fn installed_executable() -> PathBuf {
    if let Some(named) = std::env::var_os("BATCHRING_DAEMON").filter(|path| !path.is_empty()) {
        return named.into();
    }
    let beside_library = || {
        let library = own_library()?.canonicalize().ok()?;
        let owner = library.metadata().ok()?.uid();
        // From a build folder, from PREFIX/lib, and from PREFIX/lib/python3.x/site-packages/batchring.
        let relative = ["batchring", "../bin/batchring", "../../../../bin/batchring"];
        let mut candidates = relative.iter().map(|path| library.with_file_name(path));
        candidates.find(|path| path.metadata().is_ok_and(|it| it.is_file() && it.uid() == owner))
    };
    beside_library().unwrap_or_else(|| "batchring".into())
}

fn own_library() -> Option<PathBuf> {
    let mut info = std::mem::MaybeUninit::<libc::Dl_info>::zeroed();
    // SAFETY: `dladdr` fills in `info`, whose name then lives as long as this code is loaded.
    let name = unsafe {
        let found = libc::dladdr(own_library as *const libc::c_void, info.as_mut_ptr()) != 0;
        let name = info.assume_init().dli_fname;
        (found && !name.is_null()).then(|| CStr::from_ptr(name))
    };
    Some(OsStr::from_bytes(name?.to_bytes()).into())
}

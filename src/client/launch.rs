//! Reaching a daemon, and starting one when the job has none.

use std::ffi::{CStr, OsStr};
use std::io::{self, ErrorKind, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use nix::libc::{self, SIGKILL, SIGTERM};

use crate::error::{Result, error, fail};
use crate::job::Job;
use crate::ring::{Address, Channel};

/// So that `batchring serve &` followed at once by the trainer works.
const SERVE_START_WAIT: Duration = Duration::from_secs(2);
const MAX_TRIES: u32 = 8;

/// The daemon that a reader belongs to.
#[derive(Clone)]
pub enum Target {
    /// The job's own, started from `executable` or the installed one if it does not run.
    Job {
        job: Box<Job>,
        executable: Option<PathBuf>,
    },
    Socket(Address),
}

impl Target {
    /// A channel to a daemon of this user's.
    pub fn connect(&self) -> Result<Channel> {
        match self {
            Self::Job { job, executable } => connect_or_start(job, executable.as_deref()),
            Self::Socket(address) => connect_to_served(address),
        }
    }
}

/// `None` if another user listens there. Nothing has been sent to them.
fn connect(address: &Address) -> io::Result<Option<Channel>> {
    let socket = UnixStream::connect_addr(&address.to_socket_addr()?)?;
    Ok(Channel::is_own_user(&socket).then(|| Channel::new(socket)))
}

fn nobody_listens(cause: &io::Error) -> bool {
    matches!(cause.kind(), ErrorKind::ConnectionRefused | ErrorKind::NotFound)
}

fn connect_to_served(address: &Address) -> Result<Channel> {
    let started = Instant::now();
    loop {
        match connect(address) {
            Ok(Some(channel)) => return Ok(channel),
            Ok(None) => {
                fail!(DaemonLost, "{address} belongs to another user: start your own daemon")
            }
            Err(cause) if cause.kind() == ErrorKind::Interrupted => {}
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

fn connect_or_start(job: &Job, executable: Option<&Path>) -> Result<Channel> {
    let mut alternative = 0;
    for attempt in 0..MAX_TRIES {
        let address = Address::of_job(job, alternative);
        match connect(&address) {
            Ok(Some(channel)) => return Ok(channel),
            Ok(None) => alternative += 1,
            Err(cause) if cause.kind() == ErrorKind::Interrupted => {}
            Err(cause) if nobody_listens(&cause) => {
                // A rival's daemon may have bound the name and not yet be listening.
                std::thread::sleep(Duration::from_millis(u64::from(attempt).pow(3)));
                start(&executable.map_or_else(installed_executable, Path::to_owned), &address)?;
            }
            Err(cause) => fail!(DaemonLost, "cannot connect to the daemon: {cause}"),
        }
    }
    fail!(DaemonLost, "no daemon came up in {MAX_TRIES} tries: run `batchring serve` to see why")
}

/// Returns once a daemon has bound `address`, be it the one started here or a rival's.
fn start(executable: &Path, address: &Address) -> Result<()> {
    let cannot = |cause: &dyn std::fmt::Display| {
        error!(
            DaemonLost,
            "cannot start the daemon {}: {cause}; install batchring, or set BATCHRING_DAEMON to \
             the executable",
            executable.display()
        )
    };
    let mut command = Command::new(executable);
    command.arg("on-demand").arg(address.to_string());
    command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::piped());
    // That would be the view of whichever rank came first.
    command.env_remove("CUDA_VISIBLE_DEVICES");
    let mut child = command.spawn().map_err(|cause| cannot(&cause))?;
    // `wait` fails in a process that ignores SIGCHLD; connecting then tells how it went. So it does
    // if the child was killed, which is worth another try.
    let was_killed = |status: &ExitStatus| matches!(status.signal(), Some(SIGKILL | SIGTERM));
    if let Some(status) = child.wait().ok().filter(|it| !it.success() && !was_killed(it)) {
        let mut said = [0; 1024];
        let count = child.stderr.and_then(|mut pipe| pipe.read(&mut said).ok()).unwrap_or(0);
        let said = String::from_utf8_lossy(&said[..count]);
        return Err(cannot(&format_args!("{status} {}", said.trim())));
    }
    Ok(())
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
        let places = ["batchring", "../bin/batchring", "../../../../bin/batchring"];
        let mut candidates = places.iter().map(|place| library.with_file_name(place));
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

//! Sheds what a daemon inherits from the trainer that happened to start it.

use std::fs::{self, File};
use std::io;

use nix::sched::{CpuSet, sched_setaffinity};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::unistd::{self, ForkResult, Pid};

use crate::error::{Result, error};

/// A pipe or lock of the trainer's that stayed open here would keep its launcher waiting. The
/// descriptors are listed because `close_range` needs Linux 5.9, and RHEL 8 has 4.18.
///
/// # Safety
/// Nothing in the process may own a descriptor above 2.
pub unsafe fn close_inherited_descriptors() {
    let names = fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
    let open: Vec<i32> =
        names.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect();
    for fd in open.into_iter().filter(|&fd| fd > 2) {
        // SAFETY: the caller promises that it has no owner. The listing's own is closed already.
        unsafe { nix::libc::close(fd) };
    }
}

/// Forks, and returns only in the child, which has its own session. The client waits for the
/// parent, whose exit says that the socket is ready and leaves the client no zombie.
///
/// # Safety
/// The process must have one thread.
pub unsafe fn go_to_background() -> Result<()> {
    let detach = || -> io::Result<()> {
        let null = File::options().read(true).write(true).open("/dev/null")?;
        // Before the fork, so that no signal to the trainer's group can find the child in it.
        let _ = unistd::setsid();
        // SAFETY: the caller promises that there is one thread.
        if let ForkResult::Parent { .. } = unsafe { unistd::fork() }? {
            std::process::exit(0);
        }
        unistd::dup2_stdin(&null)?;
        unistd::dup2_stdout(&null)?;
        Ok(unistd::dup2_stderr(&null)?)
    };
    detach().map_err(|cause| error!(System, "cannot start the daemon: {cause}"))?;
    use_every_core();
    Ok(())
}

/// Launchers pin a rank to a few cores, and the daemon works for all ranks. The kernel still holds
/// it to the cores of its container or Slurm allocation.
fn use_every_core() {
    let mut all = CpuSet::new();
    (0..CpuSet::count()).for_each(|core| all.set(core).expect("it is below the count"));
    let _ = sched_setaffinity(Pid::from_raw(0), &all);
}

/// Each reader takes two or three descriptors, and the usual soft limit is 1024.
pub fn raise_descriptor_limit() {
    if let Ok((_, hard)) = getrlimit(Resource::RLIMIT_NOFILE) {
        let _ = setrlimit(Resource::RLIMIT_NOFILE, hard, hard);
    }
}

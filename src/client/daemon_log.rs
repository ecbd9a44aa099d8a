//! What a client keeps of a daemon, to explain its death and to clear up after it.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;

use crate::error::{Error, error};
use crate::ring::Memory;

/// A daemon that dies this often with no batch delivered in between is not started again.
pub const MAX_DEATHS: u32 = 5;

const TAIL_BYTES: u64 = 2048;
const TAIL_LINES: usize = 4;

#[derive(Default)]
pub struct DaemonLog {
    pid: Option<u32>,
    /// A file without a name, which outlives the daemon for as long as a client holds it.
    log: Option<File>,
}

impl DaemonLog {
    pub fn new(pid: u32, log: Option<OwnedFd>) -> Self {
        Self { pid: Some(pid), log: log.map(File::from) }
    }

    /// Removes a named ring that the daemon made and no client had opened yet.
    pub fn clear_up(&self) {
        self.pid.into_iter().for_each(Memory::remove_named_of);
    }

    /// The error for a daemon that keeps dying.
    pub fn keeps_dying(&self) -> Error {
        error!(
            DaemonLost,
            "the daemon died {MAX_DEATHS} times with no batch in between. If its log gives no cause, \
             it was killed, most often for want of memory: lower shuffle_tokens or workers. {}",
            self.last_words()
        )
    }

    pub fn last_words(&self) -> String {
        let read = |log: &File| {
            let size = log.metadata().ok()?.len();
            let mut tail = vec![0; size.min(TAIL_BYTES) as usize];
            log.read_exact_at(&mut tail, size.saturating_sub(TAIL_BYTES)).ok().map(|()| tail)
        };
        let tail = self.log.as_ref().and_then(read).unwrap_or_default();
        let tail = String::from_utf8_lossy(&tail);
        let lines: Vec<_> = tail.lines().map(str::trim).filter(|line| !line.is_empty()).collect();
        match &lines[lines.len().saturating_sub(TAIL_LINES)..] {
            [] => "It left no log".to_owned(),
            last => format!("Its log ends: {}", last.join(" | ")),
        }
    }
}

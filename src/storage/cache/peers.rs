//! The other daemons that use a cache, and whose turn it is to make an entry.
//!
//! A daemon that is at work keeps renaming a file of its own, so one listing shows them all. None of
//! this decides what an entry holds: to misjudge a peer only makes a wait, or work that is done twice.

use std::collections::HashMap;
use std::fs;
use std::hash::{BuildHasher, RandomState};
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant, SystemTime};

use super::folder::{ABANDONED, CacheFolder};
use crate::order::scramble;
use crate::sync::Unpoisoned;

pub const BEAT: Duration = Duration::from_millis(500);
/// A peer that is waited for is given up if it shows no sign of life for this long.
const SILENT: Duration = Duration::from_secs(2);
/// One that is alive is given up after this, and is then passed over for `PASSED_OVER`.
const SLOW: Duration = Duration::from_secs(10);
const PASSED_OVER: Duration = Duration::from_secs(120);
/// A file that is this old when it is first seen counts only once it is renamed.
const STALE: Duration = Duration::from_secs(5);

pub struct Peers {
    pub own_id: u64,
    /// Daemons with the same job need the same entries at about the same time.
    job: u64,
    folder: Arc<CacheFolder>,
    own_file: Mutex<PathBuf>,
    known: Mutex<HashMap<u64, Peer>>,
}

struct Peer {
    job: Option<u64>,
    /// The time in its file's name, by its own clock, and when that was first seen here.
    beat_ms: u64,
    heard: Instant,
    is_silent: bool,
    was_slow: Option<Instant>,
}

/// The wait for one entry.
#[derive(Default)]
pub struct CacheWait {
    /// Until a reader is held up, nobody is given up.
    pub is_needed: bool,
    waits_for: Option<(u64, Instant)>,
    pub(super) peers_given_up: u32,
}

impl CacheWait {
    pub fn of_needed() -> Self {
        Self { is_needed: true, ..Self::default() }
    }
}

impl Peer {
    fn new() -> Self {
        Self { job: None, beat_ms: 0, heard: Instant::now(), is_silent: false, was_slow: None }
    }

    fn counts(&self) -> bool {
        !self.is_silent && self.was_slow.is_none_or(|at| at.elapsed() > PASSED_OVER)
    }
}

impl Peers {
    pub fn new(folder: Arc<CacheFolder>, job: u64) -> Self {
        let (own_file, known) = Default::default();
        Self { own_id: RandomState::new().hash_one(()), job, folder, own_file, known }
    }

    /// Shows that this daemon is at work, and looks at the others.
    pub fn beat(&self) {
        let (mut own_file, machines) = (self.own_file.lock().unpoisoned(), self.folder.machines());
        let now_ms = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64;
        let next = machines.join(format!("{:x}-{:x}-{now_ms:x}", self.own_id, self.job));
        if fs::rename(&*own_file, &next).is_err() {
            let _ = self.folder.create(&next);
        }
        *own_file = next;
        for file in fs::read_dir(machines).into_iter().flatten().flatten() {
            let name = file.file_name().into_string().unwrap_or_default();
            let numbers = name.split('-').map(|it| u64::from_str_radix(it, 16).ok());
            let [Some(id), job, Some(beat_ms)] = Vec::from_iter(numbers)[..] else { continue };
            let age = Duration::from_millis(now_ms.saturating_sub(beat_ms));
            if id != self.own_id && self.hear(id, job, beat_ms, age) > ABANDONED {
                let _ = fs::remove_file(file.path());
                self.known.lock().unpoisoned().remove(&id);
            }
        }
    }

    /// Returns for how long the peer has been silent. Clocks may differ, so its own time counts only
    /// when it is first seen.
    fn hear(&self, id: u64, job: Option<u64>, beat_ms: u64, age: Duration) -> Duration {
        let mut known = self.known.lock().unpoisoned();
        let peer = known.entry(id).or_insert_with(Peer::new);
        let is_first = std::mem::replace(&mut peer.job, job).is_none();
        if std::mem::replace(&mut peer.beat_ms, beat_ms) != beat_ms {
            (peer.heard, peer.is_silent) = (Instant::now(), is_first && age > STALE);
        }
        if is_first { age } else { peer.heard.elapsed() }
    }

    /// The number of daemons that share this one's work, itself included.
    pub fn count(&self) -> usize {
        let known = self.known.lock().unpoisoned();
        1 + known.values().filter(|peer| self.shares_with(peer)).count()
    }

    fn shares_with(&self, peer: &Peer) -> bool {
        peer.job == Some(self.job) && peer.counts()
    }

    /// The peer that is to make the entries of `share`, unless this daemon is. Each draws a lot, so one
    /// that comes or goes moves no share but its own.
    pub fn owner(&self, share: u64) -> Option<u64> {
        let known = self.known.lock().unpoisoned();
        let others = known.iter().filter(|(_, peer)| self.shares_with(peer)).map(|(&id, _)| id);
        let owner = others.chain([self.own_id]).max_by_key(|id| scramble(id ^ share));
        owner.filter(|&id| id != self.own_id)
    }

    /// Whether to wait on for a peer.
    pub fn is_worth_waiting_for(&self, id: u64, wait: &mut CacheWait) -> bool {
        let mut known = self.known.lock().unpoisoned();
        let peer = known.entry(id).or_insert_with(Peer::new);
        if !peer.counts() || !wait.is_needed {
            return peer.counts();
        }
        wait.waits_for.take_if(|(other, _)| *other != id);
        let waited = wait.waits_for.get_or_insert((id, Instant::now())).1.elapsed();
        if waited > SILENT && peer.heard.elapsed() > SILENT && id != self.own_id {
            // Machines mostly die together, and one wait does for them all.
            known.values_mut().for_each(|peer| peer.is_silent |= peer.heard.elapsed() > SILENT);
        } else if waited > SLOW {
            peer.was_slow = Some(Instant::now());
        } else {
            return true;
        }
        tracing::info!(
            waited_s = waited.as_secs(),
            "took over another machine's part of the cache"
        );
        wait.peers_given_up += 1;
        false
    }
}

impl Drop for Peers {
    fn drop(&mut self) {
        let _ = fs::remove_file(&*self.own_file.lock().unpoisoned());
    }
}

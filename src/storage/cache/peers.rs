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
/// A peer has this long to claim an entry of its share, and to show a sign of life while it holds one.
const SILENT: Duration = Duration::from_secs(2);
/// One that is alive may hold up a reader for this long.
const SLOW: Duration = Duration::from_secs(10);
/// A peer that is alive and has been given up gets no share for this long.
const PASSED_OVER: Duration = Duration::from_secs(120);
/// A file that is this old when it is first seen counts only once it is renamed.
const STALE: Duration = Duration::from_secs(5);
/// Where an entry cannot be stored, each machine would otherwise wait for all the others in turn.
const MOST_CLAIMS_AWAITED: u32 = 2;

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
    standing: Standing,
}

#[derive(Clone, Copy, PartialEq)]
enum Standing {
    Sound,
    /// It counts again once it renames its file.
    Silent,
    /// It has not claimed an entry of its share. It may be elsewhere in the stream, or unable to write.
    Absent(Instant),
    /// It has held a claim for too long, so its others are taken from it too.
    Slow(Instant),
}

/// What to do for an entry that is missing.
#[derive(Debug, PartialEq)]
pub enum WaitVerdict {
    Wait,
    Make,
    /// Its claim is to be removed first.
    TakeOver,
}

/// The wait for one entry.
///
/// Entries are asked for long before they are needed. Time counts from then, so that the waits for many
/// peers overlap.
#[derive(Default)]
pub struct CacheWait {
    /// Until a reader is held up, nobody is given up.
    pub is_needed: bool,
    /// The claim that was last seen on it, if any, and the number of those so far.
    holder: Option<u64>,
    claims: u32,
    /// When the wait for that claim or for the first one began, and when it first held up a reader.
    since: Option<Instant>,
    needed_since: Option<Instant>,
}

impl CacheWait {
    pub fn of_needed() -> Self {
        Self { is_needed: true, ..Self::default() }
    }

    /// Whether the entry has been looked for in vain, and is needed now.
    pub(super) fn holds_up_reader(&self) -> bool {
        self.is_needed && self.since.is_some()
    }
}

impl Peer {
    fn new(heard: Instant) -> Self {
        Self { job: None, beat_ms: 0, heard, standing: Standing::Sound }
    }

    fn give_up(&mut self, standing: Standing) {
        tracing::info!("took over another machine's part of the cache");
        self.standing = standing;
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
            if id != self.own_id && self.hear(id, job, (beat_ms, age), Instant::now()) > ABANDONED {
                let _ = fs::remove_file(file.path());
                self.known.lock().unpoisoned().remove(&id);
            }
        }
    }

    /// Returns for how long the peer has been silent. Clocks may differ, so its own time counts only
    /// when it is first seen.
    fn hear(
        &self,
        id: u64,
        job: Option<u64>,
        (beat_ms, age): (u64, Duration),
        now: Instant,
    ) -> Duration {
        let mut known = self.known.lock().unpoisoned();
        let peer = known.entry(id).or_insert(Peer::new(now));
        let is_first = std::mem::replace(&mut peer.job, job).is_none();
        if std::mem::replace(&mut peer.beat_ms, beat_ms) != beat_ms {
            peer.heard = now;
            peer.standing = match peer.standing {
                _ if is_first && age > STALE => Standing::Silent,
                Standing::Absent(at) | Standing::Slow(at) if now - at < PASSED_OVER => {
                    peer.standing
                }
                _ => Standing::Sound,
            };
        }
        if is_first { age } else { now - peer.heard }
    }

    /// The number of daemons that share this one's work, itself included.
    pub fn count(&self) -> usize {
        let known = self.known.lock().unpoisoned();
        1 + known.values().filter(|peer| self.shares_with(peer)).count()
    }

    fn shares_with(&self, peer: &Peer) -> bool {
        peer.job == Some(self.job) && peer.standing == Standing::Sound
    }

    /// The verdict on an entry of `share` that nobody has claimed. Each peer draws a lot for the share, so
    /// one that comes or goes moves no share but its own.
    pub fn judge_share(&self, share: u64, wait: &mut CacheWait, now: Instant) -> WaitVerdict {
        let (mut known, lot) = (self.known.lock().unpoisoned(), |id| scramble(id ^ share));
        let others = known.iter_mut().filter(|(_, peer)| self.shares_with(peer));
        let owner = others.max_by_key(|(id, _)| lot(**id));
        // A claim that has ended without an entry was most likely the owner's.
        let Some((_, owner)) = owner.filter(|it| lot(*it.0) > lot(self.own_id) && wait.claims == 0)
        else {
            return WaitVerdict::Make;
        };
        if now - *wait.since.get_or_insert(now) < SILENT || !wait.is_needed {
            return WaitVerdict::Wait;
        }
        owner.give_up(Standing::Absent(now));
        WaitVerdict::Make
    }

    /// The verdict on an entry that `holder` has claimed.
    pub fn judge_claim(&self, holder: u64, wait: &mut CacheWait, now: Instant) -> WaitVerdict {
        if wait.holder.replace(holder) != Some(holder) {
            (wait.claims, wait.since, wait.needed_since) = (wait.claims + 1, None, None);
        }
        let waited = now - *wait.since.get_or_insert(now);
        let mut known = self.known.lock().unpoisoned();
        let is_slow =
            |it: &Peer| matches!(it.standing, Standing::Slow(at) if now - at < PASSED_OVER);
        let has_slow_peer = known.values().any(is_slow);
        let peer = known.entry(holder).or_insert(Peer::new(now));
        if peer.standing == Standing::Silent || is_slow(peer) {
            return WaitVerdict::TakeOver;
        }
        peer.standing = Standing::Sound;
        if wait.claims > MOST_CLAIMS_AWAITED {
            return WaitVerdict::Make;
        } else if !wait.is_needed {
            return WaitVerdict::Wait;
        }
        // What holds up one machine often holds up many, and one whole wait does for them all.
        let needed = now - *wait.needed_since.get_or_insert(now);
        if waited.min(now - peer.heard) > SILENT && holder != self.own_id {
            peer.give_up(Standing::Silent);
        } else if needed > SLOW || (waited > SLOW && has_slow_peer) {
            peer.give_up(Standing::Slow(now));
        } else {
            return WaitVerdict::Wait;
        }
        WaitVerdict::TakeOver
    }
}

impl Drop for Peers {
    fn drop(&mut self) {
        let _ = fs::remove_file(&*self.own_file.lock().unpoisoned());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PEERS: u64 = 64;

    /// The seconds until all of 1,000 entries are given up, which were asked for together and are needed
    /// in turn. `judge` also gets the entry's number and the seconds so far.
    fn seconds_lost(
        are_alive: bool,
        judge: impl Fn(&Peers, (u64, u64), &mut CacheWait, Instant) -> WaitVerdict,
    ) -> u64 {
        let folder = tempfile::tempdir().unwrap();
        let peers = Peers::new(CacheFolder::new(folder.path(), None).into(), 7);
        let (start, mut waits) = (Instant::now(), Vec::from_iter((0..1000).map(|it| (it, None))));
        for second in 0.. {
            let now = start + Duration::from_secs(second);
            for id in (0..PEERS).filter(|_| are_alive || second == 0) {
                peers.hear(id, Some(7), (1 + second, Duration::ZERO), now);
            }
            let mut is_first = true;
            waits.retain_mut(|(entry, wait)| {
                let wait = wait.get_or_insert_with(CacheWait::default);
                wait.is_needed = is_first;
                let waits_on = judge(&peers, (*entry, second), wait, now) == WaitVerdict::Wait;
                is_first &= !waits_on;
                waits_on
            });
            if waits.is_empty() {
                return second;
            }
        }
        unreachable!()
    }

    #[test]
    fn many_peers_that_bring_nothing_cost_one_wait() {
        let unclaimed = |peers: &Peers, (entry, _), wait: &mut _, now| {
            peers.judge_share(scramble(entry), wait, now)
        };
        let claimed = |peers: &Peers, (entry, _): (u64, u64), wait: &mut _, now| {
            peers.judge_claim(entry % PEERS, wait, now)
        };
        let claimed_in_turn = |peers: &Peers, (_, second): (u64, u64), wait: &mut _, now| {
            peers.judge_claim(second % PEERS, wait, now)
        };
        assert_eq!([true, false].map(|are_alive| seconds_lost(are_alive, unclaimed)), [2, 2]);
        assert_eq!([true, false].map(|are_alive| seconds_lost(are_alive, claimed)), [11, 3]);
        assert_eq!(seconds_lost(true, claimed_in_turn), 2);
    }

    #[test]
    fn a_peer_that_was_late_gets_its_share_back_with_its_first_claim() {
        let (folder, start) = (tempfile::tempdir().unwrap(), Instant::now());
        let peers = Peers::new(CacheFolder::new(folder.path(), None).into(), 7);
        peers.hear(1, Some(7), (1, Duration::ZERO), start);
        for share in 0..64 {
            let mut wait = CacheWait::of_needed();
            for now in [start, start + SILENT] {
                peers.judge_share(scramble(share), &mut wait, now);
            }
        }
        assert_eq!(peers.count(), 1);
        let verdict = peers.judge_claim(1, &mut CacheWait::default(), start + SILENT);
        assert_eq!((verdict, peers.count()), (WaitVerdict::Wait, 2));
    }
}

//! A cache as one daemon uses it: finding an entry, or getting the turn to make it.

use std::fs::{self, File, OpenOptions};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Once};
use std::time::{Duration, Instant};

use nix::sys::stat::futimens;
use nix::sys::time::TimeSpec;
use xxhash_rust::xxh3::Xxh3;

use super::entry::{CacheEntry, CacheKey, EntryHeader};
use super::folder::CacheFolder;
use super::peers::{BEAT, CacheWait, Peers, WaitVerdict};
use crate::error::{Result, error};
use crate::job::{Job, url};
use crate::ledger::CacheCounters;
use crate::sync::spawn;
use crate::text::digest;

/// An entry that is found counts as new again, unless it is younger than this.
const FRESH: Duration = Duration::from_secs(60);

pub struct Cache {
    folder: Arc<CacheFolder>,
    peers: Peers,
    /// A digest of this executable, as another may read records otherwise.
    build: u128,
    pub counters: Arc<CacheCounters>,
    /// Whether it has been used since the last beat, and how many claims it holds.
    was_used: AtomicBool,
    claims: AtomicU64,
    /// The number of jobs that are being opened.
    openings: AtomicU64,
    complaint: Once,
}

/// The turn to make an entry. Its file keeps other machines from that, and becomes the entry.
pub struct Claim {
    cache: Arc<Cache>,
    key: CacheKey,
    has_file: bool,
}

/// While it lives, all that is read of remote files is kept. Every machine reads the same at its start.
pub struct KeptStart(Arc<Cache>);

impl Cache {
    /// The job's cache, if it has one. A folder that cannot be used is no error.
    pub fn of(job: &Job) -> Result<Option<Arc<Self>>> {
        let Some(given) = &job.cache else { return Ok(None) };
        let folder = Arc::new(CacheFolder::new(Path::new(given), job.cache_bytes));
        let build = own_digest().map_err(|cause| {
            error!(System, "cache needs to read /proc/self/exe: {cause}; or leave cache out")
        })?;
        // The job's digest is in a file's name, where a weak password could be guessed from it.
        let mut shared = Job { workers: None, cache: None, cache_bytes: None, ..job.clone() };
        for path in shared.data.iter_mut().flat_map(|entry| &mut entry.path) {
            *path = url::without_secrets(path).into_owned();
        }
        let shared = key_of(build, &serde_json::json!(shared).to_string());
        let peers = Peers::new(folder.clone(), shared.number());
        peers.beat();
        let (counters, was_used, claims, openings) = Default::default();
        let complaint = Once::new();
        let cache = Arc::new(Self {
            folder,
            peers,
            build,
            counters,
            was_used,
            claims,
            openings,
            complaint,
        });
        let weak = Arc::downgrade(&cache);
        let beat = move || {
            while let Some(()) = weak.upgrade().map(|cache| cache.beat_if_at_work()) {
                std::thread::sleep(BEAT);
            }
        };
        spawn("cache-beat", beat).map(|()| Some(cache))
    }

    fn beat_if_at_work(&self) {
        let is_held = self.claims.load(Relaxed) + self.openings.load(Relaxed) > 0;
        if self.was_used.swap(false, Relaxed) || is_held {
            self.peers.beat();
        }
    }

    pub fn keep_start(self: &Arc<Self>) -> KeptStart {
        self.openings.fetch_add(1, Relaxed);
        KeptStart(self.clone())
    }

    pub fn is_starting(&self) -> bool {
        self.openings.load(Relaxed) > 0
    }

    /// The number of daemons that share this one's work, itself included.
    pub fn machines(&self) -> usize {
        self.peers.count()
    }

    /// The most that can stay in it together. One that cannot be written has room for what it holds.
    pub fn room(&self) -> u64 {
        self.folder.room()
    }

    /// Why nothing can be read from it or written to it, if that is so.
    pub fn obstacle(&self) -> Option<io::Error> {
        self.folder.obstacle()
    }

    /// `name` must say all that decides the entry's content.
    pub fn key(&self, name: &str) -> CacheKey {
        key_of(self.build, name)
    }

    pub fn find(&self, key: CacheKey) -> Option<CacheEntry> {
        self.was_used.store(true, Relaxed);
        let file = open_to_read(&self.folder.entry(key)).ok()?;
        let age = file.metadata().and_then(|it| it.modified()).ok()?.elapsed();
        if age.is_ok_and(|age| age > FRESH) {
            let _ = futimens(&file, &TimeSpec::UTIME_NOW, &TimeSpec::UTIME_NOW);
        }
        let entry = CacheEntry::open(file, key, self.counters.clone());
        if entry.is_none() {
            self.discard(key);
        }
        entry
    }

    /// What `read` makes of an entry, which gives `None` for a damaged one. It counts as a hit.
    pub fn read<T>(&self, key: CacheKey, read: impl FnOnce(CacheEntry) -> Option<T>) -> Option<T> {
        self.count_hit(key, read(self.find(key)?))
    }

    fn count_hit<T>(&self, key: CacheKey, read: Option<T>) -> Option<T> {
        match read {
            Some(_) => drop(self.counters.hits.fetch_add(1, Relaxed)),
            None => self.discard(key),
        }
        read
    }

    /// Removes an entry that could not be read, so that it is made again.
    pub fn discard(&self, key: CacheKey) {
        self.counters.damaged.fetch_add(1, Relaxed);
        let _ = fs::remove_file(self.folder.entry(key));
    }

    /// What `read` makes of an entry, or else the turn to make it. `None` is a reason to wait. One
    /// machine makes all entries of a `share`, if it is in time.
    pub fn read_or_claim<T>(
        self: &Arc<Self>,
        key: CacheKey,
        share: Option<u64>,
        wait: &mut CacheWait,
        read: impl FnOnce(CacheEntry) -> Option<T>,
    ) -> Option<Result<T, Claim>> {
        if wait.holds_up_reader() {
            self.folder.refresh(key);
        }
        let found = match self.find(key) {
            Some(entry) => Ok(entry),
            None => {
                let claim = self.claim_in_turn(key, share, wait)?;
                // Its maker may have finished since the first look.
                self.find(key).ok_or(claim)
            }
        };
        let found =
            found.and_then(|it| self.count_hit(key, read(it)).ok_or_else(|| self.claim(key)));
        self.counters.misses.fetch_add(found.is_err().into(), Relaxed);
        Some(found)
    }

    /// `None` while another machine is to make the entry.
    fn claim_in_turn(
        self: &Arc<Self>,
        key: CacheKey,
        share: Option<u64>,
        wait: &mut CacheWait,
    ) -> Option<Claim> {
        let (holder, now) = (self.holder(key), Instant::now());
        let verdict = match (holder, share) {
            (Some(holder), _) => self.peers.judge_claim(holder, wait, now),
            (None, Some(share)) => self.peers.judge_share(share, wait, now),
            (None, None) => WaitVerdict::Make,
        };
        match verdict {
            WaitVerdict::Wait => return None,
            WaitVerdict::TakeOver => drop(fs::remove_file(self.folder.claim(key))),
            WaitVerdict::Make => {}
        }
        let claim = self.claim(key);
        let has_lost = !claim.has_file && self.holder(key).is_some_and(|it| Some(it) != holder);
        (!has_lost).then_some(claim)
    }

    /// A claim that is to be had without waiting. It may be unable to store anything.
    pub fn claim(self: &Arc<Self>, key: CacheKey) -> Claim {
        self.claims.fetch_add(1, Relaxed);
        let file = self.folder.create(&self.folder.claim(key));
        let claim = Claim { cache: self.clone(), key, has_file: file.is_ok() };
        let header = EntryHeader::new(self.peers.own_id, key, 0);
        match file.and_then(|mut file| file.write_all(bytemuck::bytes_of(&header))) {
            Err(cause) if cause.kind() != ErrorKind::AlreadyExists => self.complain(&cause),
            _ => {}
        }
        claim
    }

    /// Who has claimed an entry. That is 0 for a claim which does not say.
    fn holder(&self, key: CacheKey) -> Option<u64> {
        open_to_read(&self.folder.claim(key)).ok().map(|file| maker_of(&file))
    }

    fn complain(&self, cause: &io::Error) {
        self.complaint.call_once(|| tracing::warn!("cannot write to the cache: {cause}"));
    }
}

impl Claim {
    /// Stores the entry whose content is all of `parts`, and returns whether that could be done.
    pub fn publish(mut self, parts: &[&[u8]]) -> bool {
        let written = self.write(parts).inspect_err(|cause| self.cache.complain(cause));
        self.has_file &= !matches!(written, Ok(true));
        written.unwrap_or(false)
    }

    /// Nothing is flushed. An entry that a crash has torn fails its checks.
    fn write(&self, parts: &[&[u8]]) -> io::Result<bool> {
        let Cache { folder, peers, counters, .. } = &*self.cache;
        if !self.is_own() {
            return Ok(false);
        }
        let bytes = parts.iter().map(|part| part.len() as u64).sum();
        let (header, path) =
            (EntryHeader::new(peers.own_id, self.key, bytes), folder.claim(self.key));
        let file = OpenOptions::new().write(true).open(&path)?;
        // From here on, the sweeps of all machines count it.
        file.set_len(header.file_bytes())?;
        if !folder.make_room(self.key, header.file_bytes()) {
            return Ok(false);
        }
        header.write(parts, &file)?;
        // On NFS, other machines are sure to see a file's bytes only once it has been closed.
        drop(file);
        if !self.is_own() {
            return Ok(false);
        }
        fs::rename(path, folder.entry(self.key))?;
        counters.written_bytes.fetch_add(header.file_bytes(), Relaxed);
        Ok(true)
    }

    /// Whether no other machine has taken it over.
    fn is_own(&self) -> bool {
        let is_own = |holder| [0, self.cache.peers.own_id].contains(&holder);
        self.has_file && self.cache.holder(self.key).is_some_and(is_own)
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        if self.is_own() {
            let _ = fs::remove_file(self.cache.folder.claim(self.key));
        }
        self.cache.claims.fetch_sub(1, Relaxed);
    }
}

impl Drop for KeptStart {
    /// The machines that have started meanwhile get their shares of the very first entries.
    fn drop(&mut self) {
        self.0.openings.fetch_sub(1, Relaxed);
        self.0.peers.beat();
    }
}

fn key_of(build: u128, name: &str) -> CacheKey {
    let text = digest([&build.to_le_bytes(), name.as_bytes()]);
    CacheKey(bytemuck::cast(u128::from_str_radix(&text, 16).expect("a digest is hexadecimal")))
}

/// To open a pipe would otherwise wait for its writer.
fn open_to_read(path: &Path) -> io::Result<File> {
    OpenOptions::new().read(true).custom_flags(nix::libc::O_NONBLOCK).open(path)
}

fn maker_of(mut file: &File) -> u64 {
    let mut header: EntryHeader = bytemuck::Zeroable::zeroed();
    file.read_exact(bytemuck::bytes_of_mut(&mut header)).map_or(0, |()| header.maker)
}

fn own_digest() -> io::Result<u128> {
    let (mut file, mut hash) = (File::open("/proc/self/exe")?, Xxh3::new());
    let mut buffer = vec![0; 128 << 10];
    loop {
        match file.read(&mut buffer)? {
            0 => return Ok(hash.digest128()),
            count => hash.update(&buffer[..count]),
        }
    }
}

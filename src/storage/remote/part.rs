//! Ranges of a remote file that have come or are on their way.

use std::collections::BTreeMap;
use std::ops::Range;
use std::panic::AssertUnwindSafe;
use std::sync::{Arc, Mutex, Weak};

use bytes::Bytes;
use futures_util::FutureExt;
use tokio::task::AbortHandle;

use super::kept::fetch_once;
use super::open_store::OpenStore;
use super::store::tag_of;
use crate::error::{Result, error};
use crate::job::url::Location;
use crate::storage::failure::unreadable;
use crate::storage::network::{Network, RequestFault};
use crate::storage::version::Version;
use crate::sync::{Promise, Unpoisoned, Waiter};

/// Object stores advise ranges of about this size.
pub const LARGEST_PART_BYTES: u64 = 8 << 20;

/// A file in its store, as it was listed.
pub struct RemoteKey {
    store: Arc<OpenStore>,
    url: String,
    /// The key is the URL from here on.
    key_start: usize,
    pub version: Version,
}

impl RemoteKey {
    pub fn new(
        store: Arc<OpenStore>,
        Location { root, key, .. }: Location,
        version: Version,
    ) -> Self {
        Self { store, url: format!("{root}/{key}"), key_start: root.len() + 1, version }
    }

    pub fn network(&self) -> &Arc<Network> {
        &self.store.network
    }

    /// As [`Object::lasting_version`](crate::storage::Object::lasting_version).
    pub fn lasting_version(&self) -> Option<String> {
        let query = self.store.query_of(&self.url[self.key_start..]);
        let name = || format!("{:?} {}", (&self.url, query), self.version.of_content());
        (self.version.tag() != tag_of("")).then(name)
    }

    pub async fn read(&self, range: Range<u64>) -> Result<Bytes> {
        let cache = self.network().cache.get().filter(|cache| cache.is_starting());
        match cache.and_then(|cache| Some((cache, self.lasting_version()?))) {
            Some((cache, name)) => {
                fetch_once(cache, &format!("{name} {range:?}"), self.fetch(range)).await
            }
            None => self.fetch(range).await,
        }
    }

    pub async fn fetch(&self, range: Range<u64>) -> Result<Bytes> {
        let read = self.store.read(&self.url[self.key_start..], &self.version, range);
        match AssertUnwindSafe(read).catch_unwind().await {
            Ok(outcome) => outcome.map_err(|fault| unreadable(self.url.as_ref(), fault.into())),
            Err(_) => {
                Err(error!(System, "internal error in reading {}; please report it", self.url))
            }
        }
    }
}

/// The parts of one file, by their start and end.
pub type FileParts = Mutex<BTreeMap<(u64, u64), Weak<FilePart>>>;

/// One request for a range. Dropping it ends the request.
pub struct FilePart {
    pub range: Range<u64>,
    bytes: Arc<Promise<Result<Bytes>>>,
    request: AbortHandle,
    network: Arc<Network>,
    siblings: Weak<FileParts>,
}

impl FilePart {
    pub fn request(
        key: &Arc<RemoteKey>,
        range: Range<u64>,
        siblings: &Arc<FileParts>,
    ) -> Result<Arc<Self>, RequestFault> {
        let (network, bytes) = (key.network().clone(), Arc::new(Promise::default()));
        let (key, wanted, outcome) = (key.clone(), range.clone(), bytes.clone());
        let request = network.spawn(async move { outcome.keep(key.read(wanted).await) })?;
        let place = (range.start, range.end);
        let part =
            Arc::new(Self { range, bytes, request, network, siblings: Arc::downgrade(siblings) });
        siblings.lock().unpoisoned().insert(place, Arc::downgrade(&part));
        Ok(part)
    }

    pub fn wait(&self, waiter: &dyn Waiter) -> Result<&Bytes> {
        let bytes = match self.bytes.get() {
            Some(bytes) => bytes,
            None => self.network.counters.waiting(|| self.bytes.wait(waiter))?,
        };
        bytes.as_ref().map_err(Clone::clone)
    }

    pub fn len(&self) -> u64 {
        self.range.end - self.range.start
    }

    pub fn has_failed(&self) -> bool {
        self.bytes.get().is_some_and(Result::is_err)
    }
}

impl Drop for FilePart {
    fn drop(&mut self) {
        self.request.abort();
        let Some(siblings) = self.siblings.upgrade() else { return };
        let (mut siblings, place) =
            (siblings.lock().unpoisoned(), (self.range.start, self.range.end));
        // A newer part may have taken its place.
        if siblings.get(&place).is_some_and(|part| part.strong_count() == 0) {
            siblings.remove(&place);
        }
    }
}

/// Bytes that are on their way. Reads find them for as long as this is held.
#[derive(Default)]
pub struct Prefetched(pub(super) Vec<Arc<FilePart>>);

impl Prefetched {
    /// Waits until the bytes have come. Unlike a read, this wait can be given up, so a thread that
    /// serves a reader calls it before it reads.
    pub fn wait(&self, waiter: &dyn Waiter) -> Result<()> {
        // A part that failed before it was needed is requested again by the read.
        let parts: Vec<_> = self.0.iter().filter(|part| !part.has_failed()).collect();
        parts.into_iter().try_for_each(|part| part.wait(waiter).map(drop))
    }
}

impl FromIterator<Self> for Prefetched {
    fn from_iter<I: IntoIterator<Item = Self>>(all: I) -> Self {
        Self(all.into_iter().flat_map(|it| it.0).collect())
    }
}

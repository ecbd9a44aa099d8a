//! A store with its retries, and with what is known of its keys.

use std::collections::HashMap;
use std::ops::Range;
use std::path::Path;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};

use bytes::Bytes;

use super::kept::fetch_once;
use super::keys::{KnownKeys, parent};
use super::store::{KeyKind, ListingPage, Store};
use crate::storage::network::{Network, RequestFault, Tries};
use crate::storage::path::{Reach, is_glob};
use crate::storage::version::Version;
use crate::sync::Unpoisoned;

/// A run that is under way has much to lose, so only the patience limits its tries.
pub const TRIES: Tries = Tries { most: u32::MAX, to_reach: 3 };

pub struct OpenStore {
    pub network: Arc<Network>,
    store: Box<dyn Store>,
    has_answered: AtomicBool,
    keys: Mutex<KnownKeys>,
    /// A lock on listing each folder, so that callers who want the same one share the requests.
    listing: Mutex<HashMap<String, Arc<tokio::sync::Mutex<()>>>>,
}

impl OpenStore {
    pub fn new(network: Arc<Network>, store: Box<dyn Store>, has_answered: AtomicBool) -> Self {
        Self { network, store, has_answered, keys: Mutex::default(), listing: Default::default() }
    }

    /// Makes the next listing ask the store again, if its keys can have changed.
    pub fn forget_keys(&self) {
        if !self.store.is_frozen() {
            *self.keys.lock().unpoisoned() = KnownKeys::default();
        }
    }

    pub fn query_of(&self, key: &str) -> Option<String> {
        self.store.query_of(key)
    }

    pub async fn look_up(&self, key: &str) -> Result<Option<KeyKind>, RequestFault> {
        let known = || self.keys.lock().unpoisoned().get(key);
        // A listing that holds for ever is the cheapest way to all of a folder's files.
        if self.store.is_frozen() && !key.is_empty() && known().is_none() {
            // What looks like a folder is about to be searched, and its own listing shows that it is one.
            if Path::new(key).extension().is_none() && !is_glob(key.as_ref()) {
                self.learn(key, Reach::Tree, |_| ()).await?;
            }
            // A wildcard among the folders is for a glob, which will list all below it.
            match Path::new(parent(key)).ancestors().find(|it| !is_glob(it.as_os_str())) {
                _ if known().is_some() => {}
                Some(start) if start != parent(key) => {
                    self.learn(&start.to_string_lossy(), Reach::Tree, |_| ()).await?;
                }
                _ => self.learn(parent(key), Reach::Entries, |_| ()).await?,
            }
        }
        if let Some(known) = known() {
            return Ok(known);
        }
        let entry =
            self.network.retrying(TRIES, &self.has_answered, || self.store.look_up(key)).await?;
        self.keys.lock().unpoisoned().note(key, entry);
        Ok(entry)
    }

    pub async fn list(
        &self,
        folder: &str,
        reach: Reach,
    ) -> Result<Vec<(String, KeyKind)>, RequestFault> {
        self.learn(folder, reach, |keys| keys.within(folder, reach)).await
    }

    /// Lists `folder` unless that has been done, and then asks what is known.
    async fn learn<T>(
        &self,
        folder: &str,
        reach: Reach,
        ask: impl FnOnce(&KnownKeys) -> T,
    ) -> Result<T, RequestFault> {
        let turn = self.listing.lock().unpoisoned().entry(folder.into()).or_default().clone();
        let _turn = turn.lock().await;
        if let keys = self.keys.lock().unpoisoned()
            && keys.has_listed(folder, reach)
        {
            return Ok(ask(&keys));
        }
        let (mut entries, mut next) = (Vec::new(), None);
        loop {
            let page = self.page(folder, reach, next.as_deref()).await?;
            entries.extend(page.entries);
            next = page.next;
            if next.is_none() {
                break;
            }
        }
        let mut keys = self.keys.lock().unpoisoned();
        keys.note_listing(folder, reach, entries);
        Ok(ask(&keys))
    }

    /// With a cache, one machine asks for each page of a listing that holds for ever.
    async fn page(
        &self,
        folder: &str,
        reach: Reach,
        page: Option<&str>,
    ) -> Result<ListingPage, RequestFault> {
        let list = || self.store.list(folder, reach, page);
        let fetch = self.network.retrying(TRIES, &self.has_answered, list);
        let (Some(cache), Some(store)) = (self.network.cache.get(), self.store.lasting_name())
        else {
            return fetch.await;
        };
        let name = format!("{:?}", (store, folder, reach == Reach::Tree, page));
        let to_bytes = |page| postcard::to_stdvec(&page).expect("it is plain values").into();
        let bytes = fetch_once(cache, &name, async { fetch.await.map(to_bytes) }).await?;
        Ok(postcard::from_bytes(&bytes).expect("this executable has written it"))
    }

    /// Exactly these bytes of the file that was listed as `version`.
    pub async fn read(
        &self,
        key: &str,
        version: &Version,
        range: Range<u64>,
    ) -> Result<Bytes, RequestFault> {
        let changed = |how: &str| {
            RequestFault::Lasting(format!(
                "it was {how} after the job started: keep data unchanged while it is read, and \
                 start again"
            ))
        };
        let read = || async {
            let answer = self.store.read(key, range.clone()).await;
            let answer = answer.map_err(|fault| match fault.status() {
                Some(404) => changed("deleted"),
                Some(416) => changed("modified"),
                _ => fault,
            })?;
            if answer.size != version.size || answer.tag.is_some_and(|tag| tag != version.tag()) {
                return Err(changed("modified"));
            }
            match answer.bytes.len() as u64 == range.end - range.start {
                true => Ok(answer.bytes),
                false => Err(RequestFault::Broken("the answer was cut short".into())),
            }
        };
        self.network.retrying(TRIES, &self.has_answered, read).await
    }
}

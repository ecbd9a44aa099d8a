//! The remote stores that one [`Storage`](crate::storage::Storage) has opened.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use futures_util::{StreamExt, TryStreamExt, stream};
use tokio::sync::OnceCell;

use super::bucket::CloudBucket;
use super::cloud::Cloud;
use super::file::RemoteFile;
use super::memory::FetchMemory;
use super::odd_keys;
use super::open_store::{OpenStore, TRIES};
use super::store::{FileFacts, KeyKind, Store};
use super::web::{GivenUrls, WebServer};
use crate::error::Result;
use crate::job::url::{Location, Scheme};
use crate::storage::failure::unreadable;
use crate::storage::hub::{Hub, HubDataSet};
use crate::storage::network::{Network, RequestFault};
use crate::storage::path::{FolderEntry, PathKind, Reach, is_hidden, location_of};
use crate::storage::version::Version;
use crate::sync::Unpoisoned;

const LOOK_UPS_AT_ONCE: usize = 128;

pub struct RemoteStores {
    pub network: Arc<Network>,
    pub hub: Arc<Hub>,
    pub memory: Arc<FetchMemory>,
    by_root: Mutex<BTreeMap<String, Arc<OnceCell<Arc<OpenStore>>>>>,
    given_urls: Arc<GivenUrls>,
}

impl Default for RemoteStores {
    fn default() -> Self {
        let (network, memory, by_root, given_urls) = Default::default();
        Self { hub: Arc::new(Hub::new(Arc::clone(&network))), network, memory, by_root, given_urls }
    }
}

impl RemoteStores {
    pub fn begin_listing<'a>(&self, patterns: impl Iterator<Item = &'a str>) -> Result<()> {
        let urls = patterns.filter(|pattern| Location::of(pattern).is_some());
        let paths: Vec<_> = urls.map(|url| self.given_urls.remember(url)).collect();
        let Some(first) = paths.first() else { return Ok(()) };
        for store in self.by_root.lock().unpoisoned().values().filter_map(|store| store.get()) {
            store.forget_keys();
        }
        let look_up = async |path: &PathBuf| {
            let location = location_of(path).expect("only URLs are here");
            let found = async { self.store_of(location).await?.look_up(location.key).await };
            found.await.map(drop).map_err(|fault| unreadable(path, fault.into()))
        };
        let all = stream::iter(&paths).map(look_up).buffered(LOOK_UPS_AT_ONCE).try_collect();
        let outcome = self.network.block_on(async { Ok(all.await) });
        outcome.map_err(|fault| unreadable(first, fault.into()))?
    }

    pub fn look_up(&self, path: &Path, location: Location) -> io::Result<Option<PathKind>> {
        let found = async { self.store_of(location).await?.look_up(location.key).await };
        Ok(self.network.block_on(found)?.map(|kind| match kind {
            KeyKind::File(FileFacts { size, tag, written }) => {
                PathKind::File(Version::of_remote(path, size, tag, written))
            }
            KeyKind::Folder => PathKind::Folder,
        }))
    }

    pub fn list(
        &self,
        folder: &Path,
        location @ Location { root, key, .. }: Location,
        reach: Reach,
        with_hidden: bool,
    ) -> io::Result<Vec<FolderEntry>> {
        let found = async { self.store_of(location).await?.list(key, reach).await };
        let is_shown = |(below, _): &(String, KeyKind)| {
            with_hidden || !Path::new(&below[key.len()..]).iter().any(is_hidden)
        };
        let shown = self.network.block_on(found)?.into_iter().filter(is_shown);
        let entries = shown.map(|(key, kind)| match kind {
            KeyKind::File(_) => FolderEntry::File(format!("{root}/{key}").into()),
            KeyKind::Folder => FolderEntry::Folder(format!("{root}/{key}").into()),
        });
        let itself = (reach == Reach::Tree).then(|| FolderEntry::Folder(folder.to_owned()));
        Ok(itself.into_iter().chain(entries).collect())
    }

    /// Makes no request, if the file has been looked up.
    pub fn open(&self, location: Location, version: Version) -> io::Result<RemoteFile> {
        if odd_keys::is_marked(location.key) {
            return Err(odd_keys::refusal(location.key).into());
        }
        let store = self.network.block_on(self.store_of(location))?;
        Ok(RemoteFile::open(store, location, version, self.memory.clone()))
    }

    async fn store_of(&self, location: Location<'_>) -> Result<Arc<OpenStore>, RequestFault> {
        let store =
            self.by_root.lock().unpoisoned().entry(location.root.into()).or_default().clone();
        store.get_or_try_init(|| self.connect(location)).await.cloned()
    }

    async fn connect(
        &self,
        Location { scheme, root, name, .. }: Location<'_>,
    ) -> Result<Arc<OpenStore>, RequestFault> {
        let (network, has_answered) = (&self.network, false.into());
        let store: Box<dyn Store> = match scheme {
            Scheme::S3 => Box::new(CloudBucket::open(network, Cloud::S3, name).await?),
            Scheme::Google => Box::new(CloudBucket::open(network, Cloud::Google, name).await?),
            Scheme::Azure => Box::new(CloudBucket::open(network, Cloud::Azure, name).await?),
            Scheme::Web => Box::new(WebServer {
                client: network.client()?,
                root: root.to_owned(),
                given_urls: self.given_urls.clone(),
            }),
            Scheme::Hub => {
                let open = || HubDataSet::open(&self.hub, name);
                Box::new(network.retrying(TRIES, &has_answered, open).await?)
            }
        };
        Ok(Arc::new(OpenStore::new(network.clone(), store, has_answered)))
    }
}

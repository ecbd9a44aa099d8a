//! The way to every store, as a value.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::cache::Cache;
use super::failure::{unlistable, unreadable};
use super::hub::HubModel;
use super::local;
use super::object::Object;
use super::path::{FolderEntry, PathKind, Reach, location_of};
use super::remote::RemoteStores;
use crate::error::{Result, fail};
use crate::job::Job;
use crate::ledger::Traffic;

/// Finds files, and holds all that remote ones share: connections, credentials, the hub's commits,
/// the memory for reading ahead, and the count of traffic. Clones share all of that.
///
/// It starts no thread until a request is made, and its threads end with its last clone or file.
#[derive(Clone, Default)]
pub struct Storage {
    remote: Arc<RemoteStores>,
}

impl Storage {
    /// Opens the job's cache, if it has one. A storage serves one job.
    pub fn use_cache_of(&self, job: &Job) -> Result<()> {
        if self.cache().is_none()
            && let Some(cache) = Cache::of(job)?
        {
            let _ = self.remote.network.cache.set(cache);
        }
        Ok(())
    }

    pub fn cache(&self) -> Option<&Arc<Cache>> {
        self.remote.network.cache.get()
    }

    /// Begins a listing of `patterns`. What earlier listings learnt about buckets and web servers is
    /// forgotten, and the URLs are looked up together, since each takes a round trip.
    pub fn begin_listing<'a>(&self, patterns: impl Iterator<Item = &'a str>) -> Result<()> {
        self.remote.begin_listing(patterns)
    }

    /// What is at `path`, through any links, or `None` if nothing is.
    pub fn look_up(&self, path: &Path) -> Result<Option<PathKind>> {
        self.try_look_up(path).map_err(|cause| unreadable(path, cause))
    }

    pub(super) fn try_look_up(&self, path: &Path) -> io::Result<Option<PathKind>> {
        match location_of(path) {
            Some(location) => self.remote.look_up(path, location),
            None => local::look_up(path),
        }
    }

    /// A path that cannot be reached is an error, since other machines may well find it.
    pub fn exists(&self, path: &Path) -> Result<bool> {
        Ok(self.look_up(path)?.is_some())
    }

    /// What is in `folder`. Hidden names are left out unless `with_hidden`.
    pub fn list(&self, folder: &Path, reach: Reach, with_hidden: bool) -> Result<Vec<FolderEntry>> {
        let entries = match location_of(folder) {
            Some(location) => self.remote.list(folder, location, reach, with_hidden),
            None => local::list(folder, reach, with_hidden),
        };
        entries.map_err(|cause| unlistable(folder, cause))
    }

    /// The file at `path` as it is now, or `None` if nothing is there.
    pub fn find(&self, path: PathBuf) -> Result<Option<Object>> {
        self.look_up(&path)?.map(|kind| self.object(path, kind)).transpose()
    }

    /// The file that was just looked up.
    pub fn object(&self, path: PathBuf, kind: PathKind) -> Result<Object> {
        let PathKind::File(version) = kind else {
            fail!(Data, "{} is a pipe or a device; save its data to a file", path.display());
        };
        let remote = location_of(&path).map(|location| self.remote.open(location, version));
        let remote = remote.transpose().map_err(|cause| unreadable(&path, cause))?;
        Ok(Object::new(path, version, remote))
    }

    /// The files of `owner/model`, with an optional `@branch`, `@tag` or `@commit`.
    pub fn hub_model(&self, name: &str) -> Result<HubModel> {
        HubModel::named(self.remote.hub.clone(), name)
    }

    /// The commit at which each data set on the hub is read.
    pub fn commits(&self) -> BTreeMap<String, String> {
        self.remote.hub.commits()
    }

    /// Takes over the commits of an earlier daemon of the run, for data sets that are not yet open.
    pub fn pin(&self, earlier: &BTreeMap<String, String>) {
        earlier.iter().for_each(|(name, commit)| drop(self.remote.hub.pin(name, commit)));
    }

    /// Lowers what all prefetchers may hold together.
    pub fn limit_prefetching(&self, bytes: u64) {
        self.remote.memory.limit_prefetchers(bytes);
    }

    /// The use of the network so far.
    pub fn traffic(&self) -> Traffic {
        self.remote.network.counters.traffic()
    }
}

//! Object stores, web servers and the hub, behind the synchronous face of a [`Store`].
//!
//! A service is one file that implements [`Service`], and one line in [`Site::connect`].

mod aws;
mod bucket;
mod catalog;
mod file;
mod hub;
mod kept;
mod site;
mod web;

use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};

pub use file::Part;
pub use hub::{commits, pin};
use site::Site;

use super::{Handle, Kind, Listed, Reach, Store, Version, is_hidden, unreadable};
use crate::error::Result;
use crate::job::url::{Location, without_secrets};
use crate::network::{Fault, Network};

const LOOK_UPS_AT_ONCE: usize = 64;

/// One bucket, web server or data set. Each call is one try: the [`Site`] makes it again.
#[async_trait]
trait Service: Send + Sync {
    /// What is at `key`, without listing its folder.
    async fn look_up(&self, key: &str) -> Result<Option<Entry>, Fault>;

    /// A page of what is in `folder`: the first, or the one that an earlier page named.
    async fn list(&self, folder: &str, reach: Reach, page: Option<&str>) -> Result<Page, Fault>;

    async fn read(&self, key: &str, range: Range<u64>) -> Result<Piece, Fault>;

    /// Whether nothing in it ever changes.
    fn is_frozen(&self) -> bool {
        false
    }
}

#[derive(Clone, Copy)]
enum Entry {
    File(Facts),
    Folder,
}

/// What a service says of a file.
#[derive(Clone, Copy)]
pub struct Facts {
    pub size: u64,
    /// A hash of its ETag, or of whatever else changes with its content.
    pub tag: i64,
    /// In seconds since 1970, or 0.
    pub written: i64,
}

struct Page {
    entries: Vec<(String, Entry)>,
    next: Option<String>,
}

/// Bytes of a file, with what it was when they were read.
struct Piece {
    bytes: Bytes,
    size: u64,
    /// `None` where the address itself names the content.
    tag: Option<i64>,
}

impl Facts {
    fn new(size: u64, etag: &str, written: i64) -> Self {
        Self { size, tag: tag_of(etag), written }
    }
}

/// Services quote an ETag in one answer and not in another.
fn tag_of(etag: &str) -> i64 {
    let digest = crate::text::digest([etag.trim_start_matches("W/").trim_matches('"')]);
    i64::from_str_radix(&digest[..15], 16).expect("a digest is hexadecimal")
}

pub struct Remote;

impl Store for Remote {
    fn look_up(&self, path: &Path) -> io::Result<Option<Kind>> {
        let location = locate(path)?;
        let entry =
            Network::block_on(async { Site::of(location).await?.look_up(location.key).await })?;
        Ok(entry.map(|entry| match entry {
            Entry::File(facts) => Kind::File(Version::of_remote(path, facts)),
            Entry::Folder => Kind::Folder,
        }))
    }

    fn list(&self, folder: &Path, reach: Reach, with_hidden: bool) -> io::Result<Vec<Listed>> {
        let location @ Location { root, key, .. } = locate(folder)?;
        let entries =
            Network::block_on(async { Site::of(location).await?.list(key, reach).await })?;
        let is_shown = |(below, _): &(String, Entry)| {
            with_hidden || !Path::new(&below[key.len()..]).iter().any(is_hidden)
        };
        let listed = entries.into_iter().filter(is_shown).map(|(key, entry)| match entry {
            Entry::File(_) => Listed::File(format!("{root}/{key}").into()),
            Entry::Folder => Listed::Folder(format!("{root}/{key}").into()),
        });
        let itself = (reach == Reach::Tree).then(|| Listed::Folder(folder.to_owned()));
        Ok(itself.into_iter().chain(listed).collect())
    }

    fn open(&self, path: &Path, version: &Version) -> io::Result<Arc<dyn Handle>> {
        let location = locate(path)?;
        let site = Network::block_on(Site::of(location))?;
        Ok(Arc::new(file::RemoteFile::open(site, location.key, *version)))
    }

    fn resolve(&self, path: &Path) -> io::Result<PathBuf> {
        Ok(path.to_owned())
    }
}

pub fn location_of(path: &Path) -> Option<Location<'_>> {
    Location::of(path.to_str()?)
}

fn locate(path: &Path) -> io::Result<Location<'_>> {
    location_of(path).ok_or_else(|| io::ErrorKind::InvalidFilename.into())
}

/// Starts a new look at the URLs among `patterns`. What earlier listings learnt is forgotten, and
/// the URLs are looked up together, since each takes a round trip.
pub fn survey<'a>(patterns: impl Iterator<Item = &'a str>) -> Result<()> {
    let urls = patterns.filter(|pattern| Location::of(pattern).is_some());
    let paths: Vec<_> = urls.map(|url| PathBuf::from(&*web::remember(url))).collect();
    let Some(first) = paths.first() else { return Ok(()) };
    Site::forget_listings();
    let look_up = async |path: &PathBuf| {
        let location = location_of(path).expect("only URLs are here");
        let found = async { Site::of(location).await?.look_up(location.key).await };
        found.await.map(drop).map_err(|fault| unreadable(path, fault.into()))
    };
    let all = stream::iter(&paths).map(look_up).buffered(LOOK_UPS_AT_ONCE).try_collect();
    Network::block_on(async { Ok(all.await) }).map_err(|fault| unreadable(first, fault.into()))?
}

/// The path by which the rest of the program knows a pattern of `data`.
pub fn path_of(pattern: &str) -> PathBuf {
    PathBuf::from(&*without_secrets(pattern))
}

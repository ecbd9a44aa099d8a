//! A service with its retries, and with what is known of its keys.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};

use bytes::Bytes;
use tokio::sync::OnceCell;

use super::bucket::Bucket;
use super::catalog::{Catalog, parent};
use super::hub::DataSet;
use super::web::Server;
use super::{Entry, Reach, Service, Version};
use crate::job::url::{Location, Scheme};
use crate::network::{Fault, patiently};
use crate::sync::Unpoisoned;

/// The open sites, by root. They last as long as the process, as its credentials do.
static SITES: Mutex<BTreeMap<String, Arc<OnceCell<Arc<Site>>>>> = Mutex::new(BTreeMap::new());

pub struct Site {
    service: Box<dyn Service>,
    has_answered: AtomicBool,
    catalog: Mutex<Catalog>,
    /// The lock on listing a folder, so that those who want the same one share the requests.
    listing: tokio::sync::Mutex<()>,
}

impl Site {
    pub async fn of(location: Location<'_>) -> Result<Arc<Self>, Fault> {
        let site = SITES.lock().unpoisoned().entry(location.root.into()).or_default().clone();
        site.get_or_try_init(|| Self::connect(location)).await.cloned()
    }

    async fn connect(
        Location { scheme, root, name, .. }: Location<'_>,
    ) -> Result<Arc<Self>, Fault> {
        let has_answered = AtomicBool::new(false);
        let service: Box<dyn Service> = match scheme {
            Scheme::S3 => Box::new(Bucket::on_s3(name).await?),
            Scheme::Google => Box::new(Bucket::on_google(name).await?),
            Scheme::Azure => Box::new(Bucket::on_azure(name).await?),
            Scheme::Web => Box::new(Server { root: root.to_owned() }),
            Scheme::Hub => Box::new(patiently(&has_answered, || DataSet::open(name)).await?),
        };
        let (catalog, listing) = Default::default();
        Ok(Arc::new(Self { service, has_answered, catalog, listing }))
    }

    pub fn forget_listings() {
        let sites = SITES.lock().unpoisoned();
        for site in sites.values().filter_map(|site| site.get()) {
            if !site.service.is_frozen() {
                *site.catalog.lock().unpoisoned() = Catalog::default();
            }
        }
    }

    pub async fn look_up(&self, key: &str) -> Result<Option<Entry>, Fault> {
        // A listing that holds for ever is the cheapest way to all of a folder's files.
        if self.service.is_frozen() && !key.is_empty() {
            self.learn(parent(key), Reach::Entries, |_| ()).await?;
        }
        if let Some(known) = self.catalog.lock().unpoisoned().get(key) {
            return Ok(known);
        }
        let entry = patiently(&self.has_answered, || self.service.look_up(key)).await?;
        self.catalog.lock().unpoisoned().note(key, entry);
        Ok(entry)
    }

    pub async fn list(&self, folder: &str, reach: Reach) -> Result<Vec<(String, Entry)>, Fault> {
        self.learn(folder, reach, |catalog| catalog.within(folder, reach)).await
    }

    /// Lists `folder` unless that has been done, and then asks the catalog.
    async fn learn<T>(
        &self,
        folder: &str,
        reach: Reach,
        ask: impl FnOnce(&Catalog) -> T,
    ) -> Result<T, Fault> {
        let _turn = self.listing.lock().await;
        if let catalog = self.catalog.lock().unpoisoned()
            && catalog.has_listed(folder, reach)
        {
            return Ok(ask(&catalog));
        }
        let (mut entries, mut next) = (Vec::new(), None);
        loop {
            let list = || self.service.list(folder, reach, next.as_deref());
            let page = patiently(&self.has_answered, list).await?;
            entries.extend(page.entries);
            if page.next.is_none() {
                break;
            }
            next = page.next;
        }
        let mut catalog = self.catalog.lock().unpoisoned();
        catalog.note_listing(folder, reach, entries);
        Ok(ask(&catalog))
    }

    /// Exactly these bytes of the file that was listed as `version`.
    pub async fn read(
        &self,
        key: &str,
        version: &Version,
        range: Range<u64>,
    ) -> Result<Bytes, Fault> {
        let changed = |how: &str| {
            Fault::Lasting(format!(
                "it was {how} after the job started: keep data unchanged while it is read, and \
                 start again"
            ))
        };
        let read = || async {
            let piece = self.service.read(key, range.clone()).await;
            let piece = piece.map_err(|fault| match fault.status() {
                Some(404) => changed("deleted"),
                Some(416) => changed("modified"),
                _ => fault,
            })?;
            if piece.size != version.size || piece.tag.is_some_and(|tag| tag != version.tag()) {
                return Err(changed("modified"));
            }
            match piece.bytes.len() as u64 == range.end - range.start {
                true => Ok(piece.bytes),
                false => Err(Fault::Broken("the answer was cut short".into())),
            }
        };
        patiently(&self.has_answered, read).await
    }
}

//! A bucket on S3, Google Cloud Storage or Azure.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use async_trait::async_trait;
use object_store::list::PaginatedListOptions;
use object_store::path::Path;
use object_store::{GetOptions, ObjectMeta, ObjectStoreExt};
use tokio::sync::Mutex;

use super::cloud::{Cloud, CloudClient, ListableStore};
use super::keys::prefix_of;
use super::lack::Lack;
use super::odd_keys;
use super::open_store::TRIES;
use super::store::{FileFacts, KeyKind, ListingPage, RangeAnswer, Store};
use super::transport::fault_of;
use crate::storage::network::{Network, RequestFault, header};
use crate::storage::path::{Reach, is_glob};

/// A machine's own service that fails is asked this often, and then the bucket is tried unsigned.
const TRIES_OF_MACHINE: u32 = 3;
/// S3 answers 400 to a session that has expired, and Azure 409 where nothing may be public.
const REFUSALS: &[u16] = &[400, 401, 403, 409];
/// Azure also hides a private container from an unsigned request.
const REFUSALS_OF_A_LISTING: &[u16] = &[400, 401, 403, 404, 409];
/// One call may find a new region, then credentials, and then that region again.
const MOST_CLIENTS: usize = 4;

pub struct CloudBucket {
    network: Arc<Network>,
    cloud: Cloud,
    name: String,
    /// It is locked during a search for credentials, so that refused requests share one.
    client: Mutex<Arc<CloudClient>>,
}

impl CloudBucket {
    pub async fn open(
        network: &Arc<Network>,
        cloud: Cloud,
        name: &str,
    ) -> Result<Self, RequestFault> {
        let tries = AtomicU32::new(1);
        let search = || async {
            match cloud.client(network, name).await? {
                CloudClient { lack: Some(Lack::Busy(fault)), .. }
                    if tries.fetch_add(1, Relaxed) < TRIES_OF_MACHINE =>
                {
                    Err(fault)
                }
                client => Ok(client),
            }
        };
        let client = Arc::new(network.retrying(TRIES, &false.into(), search).await?).into();
        Ok(Self { network: network.clone(), cloud, name: name.to_owned(), client })
    }

    /// Makes a call, and again if S3 names another region, or if an unsigned request is refused and
    /// credentials are found after all. A refusal has one of the statuses `refusals`.
    async fn call<T, F: Future<Output = object_store::Result<T>>>(
        &self,
        refusals: &[u16],
        call: impl Fn(Arc<dyn ListableStore>) -> F,
    ) -> Result<T, RequestFault> {
        let (mut used, mut tries) = (self.client.lock().await.clone(), 1..MOST_CLIENTS);
        loop {
            let fault = match call(used.objects.clone()).await {
                Ok(answer) => return Ok(answer),
                Err(error) => fault_of(error),
            };
            let is_refused = fault.status().is_some_and(|status| refusals.contains(&status));
            let region = fault.response().and_then(|it| header(it, "x-amz-bucket-region"));
            let mut client = self.client.lock().await;
            let moved = region.and_then(|region| used.moved_to(region));
            let has_moved = moved.is_some();
            if Arc::ptr_eq(&client, &used) {
                if let Some(moved) = moved {
                    *client = moved.into();
                } else if is_refused && matches!(used.lack, Some(Lack::Absent(_) | Lack::Busy(_))) {
                    *client = self.cloud.client(&self.network, &self.name).await?.into();
                }
            }
            let is_signed_now = used.lack.is_some() && client.lack.is_none();
            match &client.lack {
                _ if (has_moved || is_signed_now) && tries.next().is_some() => {
                    used = client.clone()
                }
                Some(Lack::Busy(outage)) if is_refused => return Err(outage.clone()),
                _ => return Err(fault),
            }
        }
    }

    async fn page(
        &self,
        folder: &str,
        options: PaginatedListOptions,
    ) -> Result<ListingPage, RequestFault> {
        let (prefix, options) = (&odd_keys::unmarked(&prefix_of(folder)), &options);
        let list = |objects: Arc<dyn ListableStore>| async move {
            let prefix = Some(prefix.as_str()).filter(|prefix| !prefix.is_empty());
            objects.list_paginated(prefix, options.clone()).await
        };
        let page = match self.call(REFUSALS_OF_A_LISTING, list).await {
            Ok(page) => page,
            Err(fault) if fault.status() == Some(404) => {
                let cause = "there is no such bucket: check the spelling";
                return Err(RequestFault::Lasting(cause.into()));
            }
            Err(fault) => return Err(self.explain(fault).await),
        };
        let files =
            page.result.objects.iter().map(|it| (&it.location, KeyKind::File(facts_of(it))));
        let folders = page.result.common_prefixes.iter().map(|folder| (folder, KeyKind::Folder));
        // The empty object `folder/`, which consoles make, comes back as `folder`.
        let entries = files.chain(folders).map(|(key, entry)| match key.as_ref() == folder {
            true => (key.to_string(), KeyKind::Folder),
            false => (key.to_string(), entry),
        });
        Ok(ListingPage { entries: entries.collect(), next: page.page_token })
    }

    async fn explain(&self, fault: RequestFault) -> RequestFault {
        if !fault.status().is_some_and(|status| REFUSALS.contains(&status)) {
            return fault;
        }
        let advice = self.cloud.advice(&**self.client.lock().await);
        RequestFault::Lasting(format!("{fault}: {advice}"))
    }
}

#[async_trait]
impl Store for CloudBucket {
    async fn look_up(&self, key: &str) -> Result<Option<KeyKind>, RequestFault> {
        let (path, mut otherwise) = (&path_of(key)?, None);
        if !key.is_empty() {
            match self.call(REFUSALS, |objects| async move { objects.head(path).await }).await {
                Ok(found) if found.size > 0 => return Ok(Some(KeyKind::File(facts_of(&found)))),
                // Some stores answer for a folder as for an empty file.
                Ok(found) => otherwise = Some(Ok(KeyKind::File(facts_of(&found)))),
                Err(fault) if fault.status() == Some(404) => {}
                // S3 denies a missing key to one who may list only a part of the bucket.
                Err(fault) if fault.is_denial() && is_glob(key.as_ref()) => {}
                Err(fault) if fault.is_denial() => otherwise = Some(Err(self.explain(fault).await)),
                Err(fault) => return Err(self.explain(fault).await),
            }
        }
        let one = PaginatedListOptions { max_keys: Some(1), ..Default::default() };
        let page = self.page(key, one).await?;
        let is_folder = key.is_empty() || !page.entries.is_empty() || page.next.is_some();
        if is_folder { Ok(Some(KeyKind::Folder)) } else { otherwise.transpose() }
    }

    async fn list(
        &self,
        folder: &str,
        reach: Reach,
        page: Option<&str>,
    ) -> Result<ListingPage, RequestFault> {
        let options = PaginatedListOptions {
            delimiter: (reach == Reach::Entries).then_some("/".into()),
            page_token: page.map(str::to_owned),
            ..Default::default()
        };
        self.page(folder, options).await
    }

    async fn read(&self, key: &str, range: Range<u64>) -> Result<RangeAnswer, RequestFault> {
        let (path, range) = (&path_of(key)?, &range);
        let get = |objects: Arc<dyn ListableStore>| async move {
            let options = GetOptions::new().with_range(Some(range.clone()));
            let answer = objects.get_opts(path, options).await?;
            let FileFacts { size, tag, .. } = facts_of(&answer.meta);
            Ok(RangeAnswer { bytes: answer.bytes().await?, size, tag: Some(tag) })
        };
        match self.call(REFUSALS, get).await {
            Err(fault) => Err(self.explain(fault).await),
            answer => answer,
        }
    }
}

fn path_of(key: &str) -> Result<Path, RequestFault> {
    Path::parse(key).map_err(|_| odd_keys::refusal(key))
}

fn facts_of(object: &ObjectMeta) -> FileFacts {
    let etag = object.e_tag.as_deref().unwrap_or_default();
    FileFacts::new(object.size, etag, object.last_modified.timestamp())
}

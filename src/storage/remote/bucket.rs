//! S3, Google Cloud Storage and Azure, through `object_store`.
//!
//! The library signs requests and reads answers. It sends them through our client, and retries
//! nothing itself, so that every store has the same patience, counters and messages.

use std::ops::Range;
use std::sync::{Arc, Mutex};

use async_trait::async_trait;
use object_store::aws::AmazonS3Builder;
use object_store::azure::MicrosoftAzureBuilder;
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpResponse, HttpService,
};
use object_store::gcp::GoogleCloudStorageBuilder;
use object_store::list::{PaginatedListOptions, PaginatedListStore};
use object_store::path::Path;
use object_store::{
    ClientConfigKey, ClientOptions, CredentialProvider, GetOptions, ObjectMeta, ObjectStore,
    ObjectStoreExt, RetryConfig,
};

use super::aws::AwsSettings;
use super::keys::prefix_of;
use super::store::{FileFacts, KeyKind, ListingPage, RangeAnswer, Store};
use crate::storage::environment::env;
use crate::storage::network::{Client, Network, RequestFault, header};
use crate::storage::path::{Reach, is_glob};
use crate::sync::Unpoisoned;

trait ListableStore: ObjectStore + PaginatedListStore {}
impl<T: ObjectStore + PaginatedListStore> ListableStore for T {}

pub struct CloudBucket {
    objects: Mutex<Arc<dyn ListableStore>>,
    /// An S3 bucket keeps its builder and its present region, as it may be sent to another.
    s3: Option<(AmazonS3Builder, Mutex<String>)>,
    /// Why its requests go unsigned, if they do, and how to give it credentials.
    lack: Option<String>,
    cure: &'static str,
}

impl CloudBucket {
    pub async fn on_s3(network: &Network, name: &str) -> Result<Self, RequestFault> {
        let AwsSettings { region, endpoint, credentials } = AwsSettings::find(network).await?;
        let mut builder = AmazonS3Builder::from_env()
            .with_bucket_name(name)
            .with_region(&region)
            .with_client_options(options())
            .with_retry(no_retries())
            .with_http_connector(StoreConnector::new(network)?)
            .with_skip_signature(credentials.lack().is_some());
        if let Some(endpoint) = endpoint {
            builder = builder.with_endpoint(endpoint);
        }
        let lack = credentials.lack().map(str::to_owned);
        let cure = "set AWS_PROFILE or AWS_ACCESS_KEY_ID, or run `aws sso login`";
        let builder = builder.with_credentials(Arc::new(credentials));
        let objects = builder.clone().build().map_err(fault_of)?;
        Ok(Self { s3: Some((builder, region.into())), ..Self::new(objects, lack, cure) })
    }

    pub async fn on_google(network: &Network, name: &str) -> Result<Self, RequestFault> {
        let builder = GoogleCloudStorageBuilder::from_env()
            .with_bucket_name(name)
            .with_client_options(options())
            .with_retry(no_retries())
            .with_http_connector(StoreConnector::new(network)?);
        let mut objects = builder.clone().build().map_err(fault_of)?;
        let lack = lack_of(&**objects.credentials(), "GOOGLE_SKIP_SIGNATURE").await;
        if lack.is_some() {
            objects = builder.with_skip_signature(true).build().map_err(fault_of)?;
        }
        let cure =
            "set GOOGLE_APPLICATION_CREDENTIALS, or run `gcloud auth application-default login`";
        Ok(Self::new(objects, lack, cure))
    }

    pub async fn on_azure(network: &Network, name: &str) -> Result<Self, RequestFault> {
        if env("AZURE_STORAGE_ACCOUNT_NAME").is_none() {
            let cure = "set AZURE_STORAGE_ACCOUNT_NAME";
            return Err(RequestFault::Lasting(format!(
                "the container's account is not known: {cure}"
            )));
        }
        let builder = MicrosoftAzureBuilder::from_env()
            .with_container_name(name)
            .with_client_options(options())
            .with_retry(no_retries())
            .with_http_connector(StoreConnector::new(network)?);
        let mut objects = builder.clone().build().map_err(fault_of)?;
        let lack = lack_of(&**objects.credentials(), "AZURE_SKIP_SIGNATURE").await;
        if lack.is_some() {
            objects = builder.with_skip_signature(true).build().map_err(fault_of)?;
        }
        let cure = "set AZURE_STORAGE_ACCOUNT_KEY or AZURE_STORAGE_SAS_KEY";
        Ok(Self::new(objects, lack, cure))
    }

    fn new(objects: impl ListableStore, lack: Option<String>, cure: &'static str) -> Self {
        Self { objects: Mutex::new(Arc::new(objects)), s3: None, lack, cure }
    }

    /// Makes a call, and once more if S3 answers that the bucket is in another region.
    async fn call<T, F: Future<Output = object_store::Result<T>>>(
        &self,
        call: impl Fn(Arc<dyn ListableStore>) -> F,
    ) -> Result<T, RequestFault> {
        let objects = || self.objects.lock().unpoisoned().clone();
        let first = objects();
        let outcome = call(first.clone()).await.map_err(fault_of);
        if let (Err(RequestFault::Status(response)), Some((builder, region))) = (&outcome, &self.s3)
            && let Some(named) = header(response, "x-amz-bucket-region")
            && let mut region = region.lock().unpoisoned()
            && *region != named
        {
            let moved = builder.clone().with_region(named).build().map_err(fault_of)?;
            (*self.objects.lock().unpoisoned(), *region) = (Arc::new(moved), named.to_owned());
        }
        match outcome {
            Err(_) if !Arc::ptr_eq(&first, &objects()) => call(objects()).await.map_err(fault_of),
            outcome => outcome,
        }
    }

    async fn page(
        &self,
        folder: &str,
        options: PaginatedListOptions,
    ) -> Result<ListingPage, RequestFault> {
        let (prefix, options) = (&prefix_of(folder), &options);
        let list = |objects: Arc<dyn ListableStore>| async move {
            let prefix = Some(prefix.as_str()).filter(|prefix| !prefix.is_empty());
            objects.list_paginated(prefix, options.clone()).await
        };
        let page = self.call(list).await.map_err(|fault| match fault.status() {
            Some(404) => {
                RequestFault::Lasting("there is no such bucket: check the spelling".into())
            }
            _ => self.explain(fault),
        })?;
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

    fn explain(&self, fault: RequestFault) -> RequestFault {
        // S3 answers 400 to a session that has expired.
        match fault.is_denial() || fault.status() == Some(400) {
            true => RequestFault::Lasting(format!(
                "{fault}: {}",
                advice(self.lack.as_deref(), self.cure)
            )),
            false => fault,
        }
    }
}

#[async_trait]
impl Store for CloudBucket {
    fn lacks_credentials(&self) -> bool {
        self.lack.is_some()
    }

    async fn look_up(&self, key: &str) -> Result<Option<KeyKind>, RequestFault> {
        let (path, mut otherwise) = (&path_of(key)?, None);
        if !key.is_empty() {
            match self.call(|objects| async move { objects.head(path).await }).await {
                Ok(found) if found.size > 0 => return Ok(Some(KeyKind::File(facts_of(&found)))),
                // Some stores answer for a folder as for an empty file.
                Ok(found) => otherwise = Some(Ok(KeyKind::File(facts_of(&found)))),
                Err(fault) if fault.status() == Some(404) => {}
                // S3 denies a missing key to one who may list only a part of the bucket.
                Err(fault) if fault.is_denial() && is_glob(key.as_ref()) => {}
                Err(fault) if fault.is_denial() => otherwise = Some(Err(self.explain(fault))),
                Err(fault) => return Err(self.explain(fault)),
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
        self.call(get).await.map_err(|fault| self.explain(fault))
    }
}

fn path_of(key: &str) -> Result<Path, RequestFault> {
    let invalid =
        |_| RequestFault::Lasting("a key cannot have `.`, `..` or nothing between slashes".into());
    Path::parse(key).map_err(invalid)
}

fn facts_of(object: &ObjectMeta) -> FileFacts {
    let etag = object.e_tag.as_deref().unwrap_or_default();
    FileFacts::new(object.size, etag, object.last_modified.timestamp())
}

/// Why requests go unsigned, as a public bucket allows, if they do.
async fn lack_of<C>(
    provider: &dyn CredentialProvider<Credential = C>,
    skip: &str,
) -> Option<String> {
    if env(skip).is_some_and(|value| value.eq_ignore_ascii_case("true")) {
        return Some(format!("{skip} is set"));
    }
    provider.get_credential().await.err().map(|cause| fault_of(cause).to_string())
}

fn advice(lack: Option<&str>, cure: &str) -> String {
    match lack {
        Some(lack) => format!("the request had no credentials ({lack}); {cure}"),
        None => "check that your credentials are valid, and may list and read it".into(),
    }
}

/// The fault of ours that `error` wraps. The library's own words for it would name the URL.
fn fault_of(error: object_store::Error) -> RequestFault {
    let mut causes =
        std::iter::successors(Some(&error as &dyn std::error::Error), |it| it.source());
    let ours = causes.find_map(|cause| cause.downcast_ref::<RequestFault>());
    ours.cloned().unwrap_or_else(|| RequestFault::Lasting(error.to_string()))
}

fn no_retries() -> RetryConfig {
    RetryConfig { max_retries: 0, ..RetryConfig::default() }
}

fn options() -> ClientOptions {
    ClientOptions::new().with_connect_timeout_disabled()
}

#[derive(Debug)]
struct StoreConnector {
    client: Client,
    metadata_client: Client,
}

impl StoreConnector {
    fn new(network: &Network) -> Result<Self, RequestFault> {
        Ok(Self { client: network.client()?, metadata_client: network.metadata_client()? })
    }
}

impl HttpConnector for StoreConnector {
    fn connect(&self, options: &ClientOptions) -> object_store::Result<HttpClient> {
        // The library puts a time-out into our options when it wants a metadata service.
        let is_for_metadata = options.get_config_value(&ClientConfigKey::ConnectTimeout).is_some();
        let client = if is_for_metadata { &self.metadata_client } else { &self.client };
        Ok(HttpClient::new(StoreTransport(client.clone())))
    }
}

#[derive(Debug)]
struct StoreTransport(Client);

#[async_trait]
impl HttpService for StoreTransport {
    async fn call(&self, request: HttpRequest) -> Result<HttpResponse, HttpError> {
        let request = request.map(|body| body.as_bytes().cloned().unwrap_or_default());
        let fault = match self.0.execute(request).await {
            Ok(response) if response.status().is_success() => return Ok(response.map(Into::into)),
            Ok(response) => response.into(),
            Err(fault) => fault,
        };
        Err(HttpError::new(HttpErrorKind::Unknown, fault))
    }
}

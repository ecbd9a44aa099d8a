//! One search for a cloud's credentials, and the client of `object_store` that comes of it.
//!
//! The library signs requests and reads answers. It retries nothing itself, so that every store has
//! the same patience, counters and messages.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey};
use object_store::azure::MicrosoftAzureBuilder;
use object_store::gcp::{GcpCredential, GoogleCloudStorageBuilder};
use object_store::list::PaginatedListStore;
use object_store::{CredentialProvider, ObjectStore, RetryConfig, StaticCredentialProvider};
use reqwest::Url;

use super::aws::AwsSettings;
use super::lack::{Lack, passing};
use super::transport::{StoreConnector, fault_of, options};
use crate::storage::environment::{env, is_on};
use crate::storage::network::{Network, RequestFault};

const BUCKET_IN_HOST: &str = "AWS_VIRTUAL_HOSTED_STYLE_REQUEST";

pub trait ListableStore: ObjectStore + PaginatedListStore {}
impl<T: ObjectStore + PaginatedListStore> ListableStore for T {}

#[derive(Clone, Copy)]
pub enum Cloud {
    S3,
    Google,
    Azure,
}

#[derive(Clone)]
pub struct CloudClient {
    pub objects: Arc<dyn ListableStore>,
    /// Why requests go unsigned, as a public bucket allows, if they do.
    pub lack: Option<Lack>,
    /// What else than credentials a refusal may be about.
    doubt: Option<String>,
    /// An S3 bucket keeps its builder, as it may be sent to another region.
    s3: Option<AmazonS3Builder>,
}

impl Cloud {
    /// Fails with a fault that may pass if a service that the user has named for credentials is down.
    pub async fn client(self, network: &Network, name: &str) -> Result<CloudClient, RequestFault> {
        match self {
            Self::S3 => on_s3(network, name).await,
            Self::Google => on_google(network, name).await,
            Self::Azure => on_azure(network, name).await,
        }
    }

    /// What to do if access is denied.
    pub fn advice(self, client: &CloudClient) -> String {
        let cure = match self {
            Self::S3 => "set AWS_PROFILE or AWS_ACCESS_KEY_ID, or run `aws sso login`",
            Self::Google => {
                "set GOOGLE_APPLICATION_CREDENTIALS to a service account's key, or run `gcloud auth \
                 application-default login`. A federated or impersonated identity needs its token \
                 in GOOGLE_BEARER_TOKEN"
            }
            Self::Azure => "set AZURE_STORAGE_ACCOUNT_KEY or AZURE_STORAGE_SAS_KEY",
        };
        let advice = match &client.lack {
            Some(lack) => format!("the request had no credentials ({lack}); {cure}"),
            None => "check that your credentials are valid, and may list and read it".into(),
        };
        client.doubt.iter().fold(advice, |advice, doubt| format!("{advice}. {doubt}"))
    }
}

impl CloudClient {
    fn new(objects: impl ListableStore, lack: Option<Lack>) -> Self {
        Self { objects: Arc::new(objects), lack, doubt: None, s3: None }
    }

    /// The same client for `region`, unless it is there already or has no regions.
    pub fn moved_to(&self, region: &str) -> Option<Self> {
        let builder = self.s3.as_ref()?;
        builder.get_config_value(&AmazonS3ConfigKey::Region).filter(|it| it != region)?;
        let builder = builder.clone().with_region(region);
        let objects = Arc::new(builder.clone().build().ok()?);
        Some(Self { objects, s3: Some(builder), ..self.clone() })
    }
}

async fn on_s3(network: &Network, name: &str) -> Result<CloudClient, RequestFault> {
    let AwsSettings { region, endpoint, wants_bucket_in_host, credentials, lack } =
        AwsSettings::find(network).await?;
    let mut builder = AmazonS3Builder::from_env()
        .with_bucket_name(name)
        .with_region(region)
        .with_client_options(options())
        .with_retry(no_retries())
        .with_http_connector(StoreConnector::new(network)?)
        .with_credentials(Arc::new(credentials))
        .with_skip_signature(lack.is_some());
    let named = |key| builder.get_config_value(&key).filter(|it| !it.is_empty());
    let endpoint =
        named(AmazonS3ConfigKey::S3Endpoint).or(endpoint).or(named(AmazonS3ConfigKey::Endpoint));
    let (wants_it, mut doubt) = (wants_bucket_in_host || is_on(BUCKET_IN_HOST), None);
    builder = match endpoint {
        // Amazon's certificates do not cover a name with dots.
        None => builder.with_virtual_hosted_style_request(wants_it && !name.contains('.')),
        Some(endpoint) => {
            doubt = (!wants_it).then(|| {
                format!("If the store needs the bucket in its host name, set {BUCKET_IN_HOST}=true")
            });
            let hosted = wants_it.then(|| with_bucket_in_host(&endpoint, name)).flatten();
            builder
                .with_virtual_hosted_style_request(hosted.is_some())
                .with_config(AmazonS3ConfigKey::S3Endpoint, hosted.unwrap_or(endpoint))
        }
    };
    let objects = builder.clone().build().map_err(fault_of)?;
    Ok(CloudClient { doubt, s3: Some(builder), ..CloudClient::new(objects, lack) })
}

/// The library would leave the bucket out, and so read whichever one the endpoint names. An IP
/// address has no room for a name.
fn with_bucket_in_host(endpoint: &str, bucket: &str) -> Option<String> {
    let mut url = Url::parse(endpoint).ok()?;
    let (host, front) = (url.domain()?, format!("{bucket}."));
    let host = format!("{front}{}", host.strip_prefix(&front).unwrap_or(host));
    url.set_host(Some(&host)).ok()?;
    Some(url.as_str().trim_end_matches('/').to_owned())
}

async fn on_google(network: &Network, name: &str) -> Result<CloudClient, RequestFault> {
    // The library's own reading would take any variable `SERVICE_ACCOUNT` for the path of a key.
    let settings = std::env::vars_os().filter_map(|(name, _)| {
        let name = name.to_str().filter(|name| name.starts_with("GOOGLE_"))?;
        Some((name.to_lowercase().parse().ok()?, env(name)?))
    });
    let connector = StoreConnector::new(network)?.accepting_gzip();
    let builder = settings
        .fold(GoogleCloudStorageBuilder::new(), |it, (key, value)| it.with_config(key, value))
        .with_bucket_name(name)
        .with_client_options(options())
        .with_retry(no_retries())
        .with_http_connector(connector.clone());
    let lack = match Lack::if_skipped("GOOGLE_SKIP_SIGNATURE") {
        Some(lack) => lack,
        None => match builder.clone().build() {
            Err(cause) => Lack::Absent(fault_of(cause).to_string()),
            Ok(objects) => match lack_of(&**objects.credentials(), &connector).await? {
                None => return Ok(CloudClient::new(objects, None)),
                Some(lack) => lack,
            },
        },
    };
    // With these, the library does not read a file of credentials that it may not understand.
    let none = StaticCredentialProvider::new(GcpCredential { bearer: String::new() });
    let objects = builder.with_credentials(Arc::new(none)).with_skip_signature(true).build();
    Ok(CloudClient::new(objects.map_err(fault_of)?, Some(lack)))
}

async fn on_azure(network: &Network, name: &str) -> Result<CloudClient, RequestFault> {
    if env("AZURE_STORAGE_ACCOUNT_NAME").is_none() {
        let cause = "the container's account is not known: set AZURE_STORAGE_ACCOUNT_NAME";
        return Err(RequestFault::Lasting(cause.into()));
    }
    let connector = StoreConnector::new(network)?;
    let builder = MicrosoftAzureBuilder::from_env()
        .with_container_name(name)
        .with_client_options(options())
        .with_retry(no_retries())
        .with_http_connector(connector.clone());
    let mut objects = builder.clone().build().map_err(fault_of)?;
    let lack = match Lack::if_skipped("AZURE_SKIP_SIGNATURE") {
        None => lack_of(&**objects.credentials(), &connector).await?,
        skipped => skipped,
    };
    if lack.is_some() {
        objects = builder.with_skip_signature(true).build().map_err(fault_of)?;
    }
    Ok(CloudClient::new(objects, lack))
}

async fn lack_of<C>(
    provider: &dyn CredentialProvider<Credential = C>,
    connector: &StoreConnector,
) -> Result<Option<Lack>, RequestFault> {
    match provider.get_credential().await.map_err(fault_of) {
        Ok(_) => Ok(None),
        Err(fault) if connector.asks_machine.load(Relaxed) => Ok(Some(Lack::of_machine(&fault))),
        Err(fault) if fault.may_pass() => Err(passing(&fault)),
        Err(fault) => Ok(Some(Lack::Absent(fault.to_string()))),
    }
}

fn no_retries() -> RetryConfig {
    RetryConfig { max_retries: 0, ..RetryConfig::default() }
}

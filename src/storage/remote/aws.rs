//! AWS credentials, region and endpoint, from the places where the `aws` command finds them.
//!
//! `object_store` knows no profiles, so `reqsign` finds the credentials, with our I/O.

use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use async_trait::async_trait;
use bytes::Bytes;
use http::Uri;
use object_store::CredentialProvider;
use object_store::aws::AwsCredential;
use reqsign_aws_core::{Credential, DefaultCredentialProvider, SharedConfig};
use reqsign_core::crypto::CryptoProvider;
use reqsign_core::time::Timestamp;
use reqsign_core::{
    CommandExecute, CommandOutput, Context, Error, FileRead, HttpSend, OsEnv, ProvideCredential,
    SigningCredential,
};
use ring::{digest, hmac};

use super::lack::{Lack, passing};
use crate::storage::environment::env;
use crate::storage::network::{Client, Network, RequestFault, Response};
use crate::sync::Unpoisoned;

const DEFAULT_REGION: &str = "us-east-1";
/// Credentials are renewed this long before they expire.
const MARGIN: Duration = Duration::from_secs(300);
/// Credentials without an expiry are read again this often, since tools rewrite their file.
const REREAD_AFTER: Duration = Duration::from_secs(60);
/// Requests that wait together must not each ask for credentials.
const LEAST_AGE: Duration = Duration::from_secs(1);

pub struct AwsSettings {
    pub region: String,
    pub endpoint: Option<String>,
    /// Whether the profile has `addressing_style = virtual`.
    pub wants_bucket_in_host: bool,
    pub credentials: AwsCredentials,
    pub lack: Option<Lack>,
}

#[derive(Debug)]
pub struct AwsCredentials {
    search: AwsSearch,
    /// The credentials, and when they were last asked for.
    current: tokio::sync::Mutex<(Credential, Instant)>,
}

#[derive(Debug)]
struct AwsSearch {
    context: Context,
    provider: DefaultCredentialProvider,
    outage: Arc<Mutex<Option<AwsOutage>>>,
}

/// A fault of the network in the latest search. It tells an outage from refused credentials, which
/// the library's errors do not.
#[derive(Clone, Debug)]
enum AwsOutage {
    /// Of a source that the user has named, or that the container has.
    Named(RequestFault),
    Machine(RequestFault),
}

impl AwsSettings {
    /// Fails with a fault that may pass if a named source of credentials is down.
    pub async fn find(network: &Network) -> Result<Self, RequestFault> {
        let sender = AwsSender {
            client: network.client()?,
            metadata_client: network.metadata_client()?,
            outage: Arc::default(),
        };
        let outage = sender.outage.clone();
        let context = Context::new()
            .with_env(OsEnv)
            .with_file_read(AwsEnvironment)
            .with_http_send(sender)
            .with_command_execute(AwsEnvironment)
            .with_crypto(AwsEnvironment);
        let profile = SharedConfig::new().load(&context).await;
        let profile =
            profile.map_err(|cause| RequestFault::Lasting(format!("{cause}: see ~/.aws")))?;
        let search = AwsSearch { context, provider: DefaultCredentialProvider::new(), outage };
        let found = match Lack::if_skipped("AWS_SKIP_SIGNATURE") {
            Some(lack) => Err(lack),
            None => match (search.ask().await, search.outage()) {
                (Ok(credential), _) => Ok(credential),
                (_, Some(AwsOutage::Named(fault))) => return Err(fault),
                (_, Some(AwsOutage::Machine(fault))) => Err(Lack::Busy(fault)),
                (Err(fault), None) => Err(Lack::Absent(fault.to_string())),
            },
        };
        // The lines that are nested under `s3 =` come as its value.
        let mut for_s3 = profile.get("s3").unwrap_or_default().lines();
        Ok(Self {
            region: profile.region().unwrap_or(DEFAULT_REGION).to_owned(),
            endpoint: profile.endpoint_url().map(str::to_owned),
            wants_bucket_in_host: for_s3
                .any(|it| it.replace(' ', "") == "addressing_style=virtual"),
            lack: found.as_ref().err().cloned(),
            credentials: AwsCredentials {
                search,
                current: (found.unwrap_or_default(), Instant::now()).into(),
            },
        })
    }
}

#[async_trait]
impl CredentialProvider for AwsCredentials {
    type Credential = AwsCredential;

    async fn get_credential(&self) -> object_store::Result<Arc<AwsCredential>> {
        let (current, asked) = &mut *self.current.lock().await;
        let is_due = !current.is_valid_at(Timestamp::now() + MARGIN)
            || (current.expires_in.is_none() && asked.elapsed() > REREAD_AFTER);
        if is_due && asked.elapsed() > LEAST_AGE {
            match self.search.ask().await {
                Ok(renewed) => *current = renewed,
                Err(cause) => tracing::warn!("cannot renew the AWS credentials: {cause}"),
            }
            *asked = Instant::now();
        }
        if !current.is_valid_at(Timestamp::now()) {
            let cause = "the AWS credentials have expired and cannot be renewed";
            let fault = match self.search.outage() {
                Some(AwsOutage::Named(fault) | AwsOutage::Machine(fault)) => {
                    RequestFault::Broken(format!("{cause}: {fault}"))
                }
                None => RequestFault::Unsigned(cause.into()),
            };
            return Err(object_store::Error::Generic { store: "batchring", source: fault.into() });
        }
        Ok(Arc::new(AwsCredential {
            key_id: current.access_key_id.clone(),
            secret_key: current.secret_access_key.clone(),
            token: current.session_token.clone(),
        }))
    }
}

impl AwsSearch {
    async fn ask(&self) -> Result<Credential, RequestFault> {
        self.outage.lock().unpoisoned().take();
        let found = self.provider.provide_credential(&self.context).await;
        found.map_err(|cause| RequestFault::Unsigned(cause.to_string()))?.ok_or_else(|| {
            RequestFault::Unsigned(match env("AWS_PROFILE") {
                Some(profile) => format!("the profile {profile:?} gives none"),
                None => "none were found".to_owned(),
            })
        })
    }

    fn outage(&self) -> Option<AwsOutage> {
        self.outage.lock().unpoisoned().clone()
    }
}

/// This machine's files, programs and hashes, as `reqsign` asks for them.
#[derive(Debug)]
struct AwsEnvironment;

impl FileRead for AwsEnvironment {
    async fn file_read(&self, path: &str) -> Result<Vec<u8>, Error> {
        Ok(std::fs::read(path)?)
    }
}

/// Sends the requests with which `reqsign` gets credentials.
#[derive(Debug)]
struct AwsSender {
    client: Client,
    metadata_client: Client,
    outage: Arc<Mutex<Option<AwsOutage>>>,
}

impl HttpSend for AwsSender {
    async fn http_send(&self, mut request: http::Request<Bytes>) -> Result<Response, Error> {
        let unexpected = |fault: RequestFault| Error::unexpected(fault.to_string());
        if let Some(uri) = at_own_sts(request.uri()).map_err(unexpected)? {
            *request.uri_mut() = uri;
        }
        let is_to_machine = request.uri().path().starts_with("/latest/");
        // Only a machine's or a container's own service gives credentials without TLS.
        let is_local = request.uri().scheme_str() == Some("http");
        // The library goes on to the next source, whose identity is not the one that the user means.
        if let Some(AwsOutage::Named(fault)) = &*self.outage.lock().unpoisoned()
            && is_local
        {
            return Err(unexpected(fault.clone()));
        }
        let client = if is_local { &self.metadata_client } else { &self.client };
        let outcome = client.execute(request).await;
        let fault = outcome.clone().map_or_else(|fault| fault, RequestFault::from);
        let outage = match Lack::of_machine(&fault) {
            _ if !is_to_machine => fault.may_pass().then(|| AwsOutage::Named(passing(&fault))),
            Lack::Busy(fault) => Some(AwsOutage::Machine(fault)),
            _ => None,
        };
        if outage.is_some() {
            *self.outage.lock().unpoisoned() = outage;
        }
        outcome.map_err(unexpected)
    }
}

/// A request to Amazon's STS at the endpoint that the environment names, if it does. `reqsign` heeds
/// that for a web identity, but not for a profile's role. The signed `Host` header stays as it is.
fn at_own_sts(uri: &Uri) -> Result<Option<Uri>, RequestFault> {
    let is_sts = uri.host().is_some_and(|it| it.starts_with("sts.") && it.contains(".amazonaws."));
    let endpoint = env("AWS_ENDPOINT_URL_STS").or_else(|| env("AWS_ENDPOINT_URL"));
    let Some(endpoint) = endpoint.filter(|_| is_sts) else { return Ok(None) };
    let moved = format!("{}/?{}", endpoint.trim_end_matches('/'), uri.query().unwrap_or_default());
    let invalid = |_| RequestFault::Lasting("the endpoint of STS is not a URL".into());
    moved.parse().map(Some).map_err(invalid)
}

impl CommandExecute for AwsEnvironment {
    async fn command_execute(&self, program: &str, args: &[&str]) -> Result<CommandOutput, Error> {
        let mut command = Command::new(program);
        command.args(args).stdin(Stdio::null());
        let output = tokio::task::spawn_blocking(move || command.output()).await;
        let output = output.map_err(std::io::Error::from)??;
        let status = output.status.code().unwrap_or(-1);
        Ok(CommandOutput { status, stdout: output.stdout, stderr: output.stderr })
    }
}

impl CryptoProvider for AwsEnvironment {
    fn sha1(&self, input: &[u8]) -> Result<[u8; 20], Error> {
        Ok(array(digest::digest(&digest::SHA1_FOR_LEGACY_USE_ONLY, input)))
    }

    fn sha256(&self, input: &[u8]) -> Result<[u8; 32], Error> {
        Ok(array(digest::digest(&digest::SHA256, input)))
    }

    fn hmac_sha1(&self, key: &[u8], input: &[u8]) -> Result<[u8; 20], Error> {
        Ok(array(hmac::sign(&hmac::Key::new(hmac::HMAC_SHA1_FOR_LEGACY_USE_ONLY, key), input)))
    }

    fn hmac_sha256(&self, key: &[u8], input: &[u8]) -> Result<[u8; 32], Error> {
        Ok(array(hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, key), input)))
    }
}

fn array<const N: usize>(hash: impl AsRef<[u8]>) -> [u8; N] {
    hash.as_ref().try_into().expect("each hash has its length")
}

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

use crate::storage::environment::env;
use crate::storage::network::{Client, Network, RequestFault, Response};
use crate::sync::Unpoisoned;

const DEFAULT_REGION: &str = "us-east-1";
/// AwsCredentials are renewed this long before they expire.
const MARGIN: Duration = Duration::from_secs(300);
/// AwsCredentials without an expiry are read again this often, since tools rewrite their file.
const REREAD_AFTER: Duration = Duration::from_secs(60);
/// Requests that wait together must not each ask for credentials.
const LEAST_AGE: Duration = Duration::from_secs(1);

pub struct AwsSettings {
    pub region: String,
    pub endpoint: Option<String>,
    pub credentials: AwsCredentials,
}

#[derive(Debug)]
pub struct AwsCredentials {
    context: Context,
    provider: DefaultCredentialProvider,
    /// The credentials, and when they were last asked for.
    current: tokio::sync::Mutex<(Credential, Instant)>,
    lack: Option<String>,
    /// See [`AwsSender::passing_fault`].
    passing_fault: Arc<Mutex<Option<RequestFault>>>,
}

impl AwsSettings {
    pub async fn find(network: &Network) -> Result<Self, RequestFault> {
        let sender = AwsSender {
            client: network.client()?,
            metadata_client: network.metadata_client()?,
            passing_fault: Arc::default(),
        };
        let passing_fault = sender.passing_fault.clone();
        let context = Context::new()
            .with_env(OsEnv)
            .with_file_read(AwsEnvironment)
            .with_http_send(sender)
            .with_command_execute(AwsEnvironment)
            .with_crypto(AwsEnvironment);
        let profile = SharedConfig::new().load(&context).await;
        let profile =
            profile.map_err(|cause| RequestFault::Lasting(format!("{cause}: see ~/.aws")))?;
        let provider = DefaultCredentialProvider::new();
        let found =
            match env("AWS_SKIP_SIGNATURE").is_some_and(|it| it.eq_ignore_ascii_case("true")) {
                true => Err(RequestFault::Unsigned("AWS_SKIP_SIGNATURE is set".into())),
                false => ask(&provider, &context).await,
            };
        let lack = found.as_ref().err().map(ToString::to_string);
        let current = (found.unwrap_or_default(), Instant::now()).into();
        Ok(Self {
            region: profile.region().unwrap_or(DEFAULT_REGION).to_owned(),
            endpoint: profile.endpoint_url().map(str::to_owned),
            credentials: AwsCredentials { context, provider, current, lack, passing_fault },
        })
    }
}

impl AwsCredentials {
    /// Why there are none, if so. Requests then go unsigned, as a public bucket allows.
    pub fn lack(&self) -> Option<&str> {
        self.lack.as_deref()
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
            self.passing_fault.lock().unpoisoned().take();
            match ask(&self.provider, &self.context).await {
                Ok(renewed) => *current = renewed,
                Err(cause) => tracing::warn!("cannot renew the AWS credentials: {cause}"),
            }
            *asked = Instant::now();
        }
        if !current.is_valid_at(Timestamp::now()) {
            let cause = "the AWS credentials have expired and cannot be renewed";
            let fault = match &*self.passing_fault.lock().unpoisoned() {
                Some(fault) => RequestFault::Broken(format!("{cause}, as {fault}")),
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

async fn ask(
    provider: &DefaultCredentialProvider,
    context: &Context,
) -> Result<Credential, RequestFault> {
    let found = provider
        .provide_credential(context)
        .await
        .map_err(|cause| RequestFault::Unsigned(cause.to_string()))?;
    found.ok_or_else(|| {
        RequestFault::Unsigned(match env("AWS_PROFILE") {
            Some(profile) => format!("the profile {profile:?} gives none"),
            None => "none were found".to_owned(),
        })
    })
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
    /// A fault of the network in the latest renewal. It tells an outage from refused credentials,
    /// which the library's errors do not.
    passing_fault: Arc<Mutex<Option<RequestFault>>>,
}

impl HttpSend for AwsSender {
    async fn http_send(&self, mut request: http::Request<Bytes>) -> Result<Response, Error> {
        let unexpected = |fault: RequestFault| Error::unexpected(fault.to_string());
        if let Some(uri) = at_own_sts(request.uri()).map_err(unexpected)? {
            *request.uri_mut() = uri;
        }
        // Only a machine's or a container's own service gives credentials without TLS.
        let is_local = request.uri().scheme_str() == Some("http");
        let client = if is_local { &self.metadata_client } else { &self.client };
        let outcome = client.execute(request).await;
        let fault = outcome.clone().map_or_else(|fault| fault, RequestFault::from);
        // Outside a cloud the local service never answers, and that is no outage.
        if fault.may_pass() && !(is_local && fault.response().is_none()) {
            *self.passing_fault.lock().unpoisoned() = Some(fault);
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

//! One file from the hub, with the endpoint, proxy and certificates that the environment names.
//!
//! The `hf-hub` crate is not used: 0.5 ignores the system's certificates and the offline setting,
//! and 1.0 brings an async runtime and the Xet client, over 200 crates, for a few small files.

use std::io::ErrorKind;
use std::sync::Arc;
use std::time::Duration;

use ureq::http::{Method, Response, Uri};
use ureq::tls::{Certificate, RootCerts, TlsConfig};
use ureq::{Agent, Body};

use super::files::MAX_FILE_BYTES;
use super::hub_retry::{Retries, asked_pause};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const BODY_TIMEOUT: Duration = Duration::from_secs(600);
const DEFAULT_RESPONSE_TIMEOUT_S: u32 = 30;
const MAX_REDIRECTS: usize = 8;

pub struct Client {
    agent: Agent,
    endpoint: String,
    token: Option<String>,
}

pub struct Failure {
    pub cause: String,
    /// If no answer came at all, why.
    pub unreachable: Option<String>,
}

impl From<String> for Failure {
    fn from(cause: String) -> Self {
        Self { cause, unreachable: None }
    }
}

/// Why one try of a request failed.
enum Fault {
    /// Status 429 or 5xx, with the pause that the hub asks for.
    Busy(u16, Option<Duration>),
    Connection(ureq::Error),
    /// Another try would end the same way.
    Lasting(String),
}

#[derive(Default)]
pub struct Download {
    /// `None` if there is no such file.
    pub body: Option<Vec<u8>>,
    pub commit: Option<String>,
    pub etag: Option<String>,
}

/// An environment variable, unless it is empty.
pub fn env(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

impl Client {
    pub fn from_env(token: Option<String>) -> Result<Self, String> {
        #[allow(deprecated, reason = "the provider that replaces it is a large C build")]
        let tls = TlsConfig::builder()
            .root_certs(root_certificates()?)
            .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::ring::default_provider()));
        let timeout_s = env("HF_HUB_DOWNLOAD_TIMEOUT").and_then(|seconds| seconds.parse().ok());
        let timeout = Duration::from_secs(timeout_s.unwrap_or(DEFAULT_RESPONSE_TIMEOUT_S).into());
        // ureq reads the proxy variables itself. Redirects are ours, for the headers on the way.
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .max_redirects(0)
            .http_status_as_error(false)
            .timeout_resolve(Some(CONNECT_TIMEOUT))
            .timeout_connect(Some(CONNECT_TIMEOUT))
            .timeout_recv_response(Some(timeout))
            .timeout_recv_body(Some(BODY_TIMEOUT))
            .user_agent(concat!("batchring/", env!("CARGO_PKG_VERSION")));
        let endpoint = env("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".to_owned());
        let endpoint = endpoint.trim_end_matches('/').to_owned();
        Ok(Self { agent: config.build().into(), endpoint, token })
    }

    /// Asks for the headers first, as `huggingface_hub` does: mirrors name the commit only there.
    pub fn download(&self, path: &str) -> Result<Download, Failure> {
        let mut retries = Retries::default();
        let described = self.request(Method::HEAD, path, &mut retries)?;
        if described.body.is_none() {
            return Ok(described);
        }
        // The file is now known to exist, so no failure may pass for its absence.
        let Download { body, commit, etag } =
            self.request(Method::GET, path, &mut retries).map_err(|failure| failure.cause)?;
        if body.is_none() {
            let endpoint = &self.endpoint;
            return Err(
                format!("{endpoint} lists {path} and then answers 404: try again later").into()
            );
        }
        Ok(Download { body, commit: commit.or(described.commit), etag: etag.or(described.etag) })
    }

    fn request(
        &self,
        method: Method,
        path: &str,
        retries: &mut Retries,
    ) -> Result<Download, Failure> {
        let endpoint = &self.endpoint;
        let unreachable = |cause: &str| Failure {
            cause: format!(
                "cannot download from {endpoint}: {cause}; check the network, or give a folder"
            ),
            unreachable: Some(format!("{endpoint}: {cause}")),
        };
        loop {
            let pause = match self.try_once(&method, path) {
                Ok(download) => return Ok(download),
                Err(Fault::Lasting(cause)) => return Err(cause.into()),
                Err(Fault::Busy(status, asked)) => retries.next_pause(asked).map_err(|end| {
                    format!("{endpoint} answers {status} {end}: try again later, or give a folder")
                })?,
                Err(Fault::Connection(cause)) if was_cut(&cause) => retries
                    .next_pause(None)
                    .map_err(|end| unreachable(&format!("{cause} {end}")))?,
                // A machine with no route to the hub must not wait out several time-outs.
                Err(Fault::Connection(cause)) => return Err(unreachable(&cause.to_string())),
            };
            tracing::warn!(
                path,
                "the hub is busy or the connection broke: trying again in {pause:.1?}"
            );
            std::thread::sleep(pause);
        }
    }

    fn try_once(&self, method: &Method, path: &str) -> Result<Download, Fault> {
        let endpoint = &self.endpoint;
        let mut url = format!("{endpoint}/{path}");
        let mut download = Download::default();
        for _ in 0..=MAX_REDIRECTS {
            let mut request =
                if method == Method::HEAD { self.agent.head(&url) } else { self.agent.get(&url) };
            // Large files redirect to storage hosts, which must not see the token.
            if let Some(token) = self.token.as_ref().filter(|_| origin(&url) == origin(endpoint)) {
                request = request.header("authorization", format!("Bearer {token}"));
            }
            let mut response = request.call().map_err(Fault::Connection)?;
            download.commit = download.commit.or(header(&response, "x-repo-commit"));
            download.etag = download.etag.or(etag(&response, "x-linked-etag"));
            match (response.status().as_u16(), header(&response, "location")) {
                (300..=399, Some(to)) if to.starts_with('/') => url = origin(&url) + &to,
                // The hub has said all there is to know, and a signed link may be for GET alone.
                (300..=399, Some(_)) if method == Method::HEAD && download.commit.is_some() => {
                    return Ok(Download { body: Some(Vec::new()), ..download });
                }
                (300..=399, Some(to)) => url = to,
                (200, _) => {
                    download.etag = download.etag.or(etag(&response, "etag"));
                    let body = response.body_mut().with_config().limit(MAX_FILE_BYTES);
                    download.body = Some(body.read_to_vec().map_err(Fault::Connection)?);
                    return Ok(download);
                }
                (404, _) => return Ok(download),
                (status @ (401 | 403), _) => {
                    return Err(Fault::Lasting(format!(
                        "there is no such file or folder, and {endpoint} answers {status}: check \
                         the spelling; a private or gated model needs HF_TOKEN or `hf auth login`"
                    )));
                }
                (status @ (429 | 500..=599), _) => {
                    return Err(Fault::Busy(status, asked_pause(response.headers())));
                }
                (status, _) => {
                    return Err(Fault::Lasting(format!(
                        "{endpoint} answers {status}: try again later"
                    )));
                }
            }
        }
        Err(Fault::Lasting(format!("{endpoint} redirects more than {MAX_REDIRECTS} times")))
    }
}

/// Whether a connection was made, and ended before the whole response had come.
fn was_cut(cause: &ureq::Error) -> bool {
    use ErrorKind::{BrokenPipe, ConnectionAborted, ConnectionReset, UnexpectedEof};
    matches!(cause, ureq::Error::Io(cause)
        if matches!(cause.kind(), BrokenPipe | ConnectionAborted | ConnectionReset | UnexpectedEof))
}

fn header(response: &Response<Body>, name: &str) -> Option<String> {
    Some(response.headers().get(name)?.to_str().ok()?.to_owned())
}

fn etag(response: &Response<Body>, name: &str) -> Option<String> {
    Some(header(response, name)?.trim_start_matches("W/").replace('"', ""))
}

/// Scheme, host and port.
fn origin(url: &str) -> String {
    let uri: Uri = url.parse().unwrap_or_default();
    let host = uri.authority().map_or("", |authority| authority.as_str());
    format!("{}://{host}", uri.scheme_str().unwrap_or_default())
}

/// The system's certificates (or those of `SSL_CERT_FILE` and `SSL_CERT_DIR`) and the bundles that
/// `requests` and `curl` are told of. Mozilla's serve a container that has none.
fn root_certificates() -> Result<RootCerts, String> {
    let mut found = rustls_native_certs::load_native_certs().certs;
    for variable in ["REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"] {
        let Some(path) = env(variable).map(std::path::PathBuf::from) else { continue };
        let (file, folder) =
            if path.is_dir() { (None, Some(&*path)) } else { (Some(&*path), None) };
        let bundle = rustls_native_certs::load_certs_from_paths(file, folder).certs;
        if bundle.is_empty() {
            return Err(format!("{variable} names {}, which has no certificates", path.display()));
        }
        found.extend(bundle);
    }
    let found: Vec<_> = found.iter().map(|der| Certificate::from_der(der).to_owned()).collect();
    Ok(if found.is_empty() { RootCerts::WebPki } else { RootCerts::new_with_certs(&found) })
}

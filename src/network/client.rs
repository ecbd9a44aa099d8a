//! One try of one request, with the proxy and the certificates that the environment names.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytes::Bytes;
use http::header::{ACCEPT_ENCODING, RANGE};
use http::{HeaderMap, Method, StatusCode};
use reqwest::{ClientBuilder, Url};
use rustls::{ClientConfig, RootCertStore};
use tokio::time::timeout;

use super::runtime::COUNTERS;
use super::{Fault, env};

pub const MAX_REDIRECTS: usize = 8;
/// A server that ignores `Range` sends the whole file, which is taken up to this size.
pub const WHOLE_ANSWER_BYTES: u64 = 8 << 20;
/// No range, listing or tokenizer is this large.
const MAX_BODY_BYTES: usize = 256 << 20;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// Outside a cloud nothing answers at a metadata address, and a job must not wait long for that.
const METADATA_CONNECT_TIMEOUT: Duration = Duration::from_secs(1);
const METADATA_SILENCE: Duration = Duration::from_secs(5);

pub type Response = http::Response<Bytes>;

/// An HTTP client that follows no redirect, because each caller has its own rule for the headers
/// on the way.
#[derive(Clone, Debug)]
pub struct Client {
    inner: reqwest::Client,
    /// A server that sends nothing for this long has stalled.
    silence: Duration,
}

impl Client {
    pub fn new(silence: Duration) -> Result<Self, String> {
        let tls = tls(root_certificates()?);
        Self::build(ClientBuilder::new().connect_timeout(CONNECT_TIMEOUT), tls, silence)
    }

    /// A client for the service that gives a cloud's machine its credentials, which no proxy may
    /// see.
    pub fn for_metadata() -> Result<Self, String> {
        let builder = ClientBuilder::new().no_proxy().connect_timeout(METADATA_CONNECT_TIMEOUT);
        Self::build(builder, tls(RootCertStore::empty()), METADATA_SILENCE)
    }

    fn build(builder: ClientBuilder, tls: ClientConfig, silence: Duration) -> Result<Self, String> {
        let builder = builder
            .tls_backend_preconfigured(tls)
            .redirect(reqwest::redirect::Policy::none())
            .user_agent(concat!("batchring/", env!("CARGO_PKG_VERSION")));
        Ok(Self { inner: builder.build().map_err(root_cause)?, silence })
    }

    /// Sends a request that a library has built.
    pub async fn execute(&self, request: http::Request<Bytes>) -> Result<Response, Fault> {
        let (head, body) = request.into_parts();
        let url = Url::parse(&head.uri.to_string())
            .map_err(|cause| Fault::Lasting(format!("the endpoint is not a URL: {cause}")))?;
        self.send_body(head.method, &url, head.headers, body).await
    }

    /// The whole answer, whatever its status.
    pub async fn send(
        &self,
        method: Method,
        url: &Url,
        headers: HeaderMap,
    ) -> Result<Response, Fault> {
        self.send_body(method, url, headers, Bytes::new()).await
    }

    async fn send_body(
        &self,
        method: Method,
        url: &Url,
        headers: HeaderMap,
        body: Bytes,
    ) -> Result<Response, Fault> {
        let (host, is_ranged) = (url.host_str().unwrap_or_default(), headers.contains_key(RANGE));
        let silent = || format!("{host} sent nothing for {:.0?}", self.silence);
        let broken = |cause| Fault::Broken(format!("the connection broke: {}", root_cause(cause)));
        let mut request = self.inner.request(method, url.clone()).headers(headers);
        if !body.is_empty() {
            request = request.body(body);
        }
        COUNTERS.requests.fetch_add(1, Relaxed);
        let sent = timeout(self.silence, request.header(ACCEPT_ENCODING, "identity").send()).await;
        let mut answer =
            sent.map_err(|_| Fault::Unreached(silent()))?.map_err(|cause| {
                match cause.is_connect() || cause.is_builder() {
                    true => {
                        Fault::Unreached(format!("no connection to {host}: {}", root_cause(cause)))
                    }
                    false => broken(cause),
                }
            })?;

        let length = answer.content_length();
        let mut response = Response::default();
        *response.status_mut() = answer.status();
        *response.headers_mut() = std::mem::take(answer.headers_mut());
        let is_whole_file = is_ranged && answer.status() == StatusCode::OK;
        if is_whole_file && length.is_none_or(|length| length > WHOLE_ANSWER_BYTES) {
            return Ok(response);
        }
        let mut body = Vec::with_capacity((length.unwrap_or(0) as usize).min(MAX_BODY_BYTES));
        let stalled = |_| Fault::Broken(silent());
        while let Some(chunk) =
            timeout(self.silence, answer.chunk()).await.map_err(stalled)?.map_err(broken)?
        {
            COUNTERS.bytes.fetch_add(chunk.len() as u64, Relaxed);
            if body.len() + chunk.len() > MAX_BODY_BYTES {
                let most = MAX_BODY_BYTES >> 20;
                return Err(Fault::Lasting(format!("{host} sends more than {most} MiB")));
            }
            body.extend_from_slice(&chunk);
        }
        Ok(response.map(|_| body.into()))
    }
}

pub fn header<'a>(response: &'a Response, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

/// Where the answer to a request for `url` leads, if it is a redirect.
pub fn redirect(url: &Url, response: &Response) -> Option<Url> {
    url.join(header(response, "location").filter(|_| response.status().is_redirection())?).ok()
}

/// The outer errors say only that a request failed, and name its URL.
fn root_cause(error: reqwest::Error) -> String {
    let error = error.without_url();
    let causes = std::iter::successors(Some(&error as &dyn std::error::Error), |it| it.source());
    causes.last().map(ToString::to_string).unwrap_or_default()
}

#[allow(deprecated, reason = "the provider that replaces it is a large C build")]
fn tls(roots: RootCertStore) -> ClientConfig {
    ClientConfig::builder_with_provider(Arc::new(rustls::crypto::ring::default_provider()))
        .with_safe_default_protocol_versions()
        .expect("ring has the default versions")
        .with_root_certificates(roots)
        .with_no_client_auth()
}

/// The system's certificates (or those of `SSL_CERT_FILE` and `SSL_CERT_DIR`) and the bundles that
/// `requests`, `curl` and `aws` are told of. Mozilla's serve a container that has none.
fn root_certificates() -> Result<RootCertStore, String> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    for variable in ["REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "AWS_CA_BUNDLE"] {
        let Some(path) = env(variable).map(PathBuf::from) else { continue };
        let (file, folder) =
            if path.is_dir() { (None, Some(&*path)) } else { (Some(&*path), None) };
        let bundle = rustls_native_certs::load_certs_from_paths(file, folder).certs;
        if bundle.is_empty() {
            return Err(format!("{variable} names {}, which has no certificates", path.display()));
        }
        roots.add_parsable_certificates(bundle);
    }
    if roots.is_empty() {
        roots.extend(webpki_roots::TLS_SERVER_ROOTS.iter().cloned());
    }
    Ok(roots)
}

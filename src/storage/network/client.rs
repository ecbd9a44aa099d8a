//! One try of one request, with the proxy and the certificates that the environment names.

use std::error::Error;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytes::Bytes;
use http::header::{ACCEPT_ENCODING, RANGE};
use http::{HeaderMap, HeaderValue, Method, StatusCode};
use reqwest::dns::{Addrs, Name, Resolve, Resolving};
use reqwest::{ClientBuilder, Url};
use rustls::{ClientConfig, RootCertStore};
use tokio::time::timeout;

use super::fault::{RequestFault, Response, header};
use super::traffic::TrafficCounters;
use crate::storage::environment::env;

const MAX_REDIRECTS: usize = 8;
/// A server that ignores `Range` sends the whole file, which is taken up to this size.
const WHOLE_ANSWER_BYTES: usize = 8 << 20;
/// No range, listing or tokenizer is this large.
const MAX_BODY_BYTES: usize = 256 << 20;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const USUAL_SILENCE: Duration = Duration::from_secs(30);
/// Outside a cloud nothing answers at a metadata address, and a job must not wait long for that.
const METADATA_CONNECT_TIMEOUT: Duration = Duration::from_secs(1);
const METADATA_SILENCE: Duration = Duration::from_secs(5);

#[derive(Clone, Debug)]
pub struct Client {
    inner: reqwest::Client,
    counters: Arc<TrafficCounters>,
    /// A server that sends nothing for this long has stalled.
    pub silence: Duration,
}

impl Client {
    pub(super) fn new(counters: &Arc<TrafficCounters>) -> Result<Self, RequestFault> {
        let builder = ClientBuilder::new().connect_timeout(CONNECT_TIMEOUT);
        let inner = build(builder, root_certificates()?)?;
        Ok(Self { inner, counters: counters.clone(), silence: USUAL_SILENCE })
    }

    /// A client for the service that gives a cloud's machine its credentials, which no proxy may
    /// see.
    pub(super) fn for_metadata(counters: &Arc<TrafficCounters>) -> Result<Self, RequestFault> {
        let builder = ClientBuilder::new().no_proxy().connect_timeout(METADATA_CONNECT_TIMEOUT);
        let inner = build(builder, RootCertStore::empty())?;
        Ok(Self { inner, counters: counters.clone(), silence: METADATA_SILENCE })
    }

    /// Sends a request that a library has built.
    pub async fn execute(&self, request: http::Request<Bytes>) -> Result<Response, RequestFault> {
        let (head, body) = request.into_parts();
        let url = Url::parse(&head.uri.to_string()).map_err(|cause| {
            RequestFault::Lasting(format!("the endpoint is not a URL: {cause}"))
        })?;
        self.send(head.method, &url, head.headers, body).await
    }

    /// Follows redirects from `url`, and returns the last answer, whatever its status, with the URL
    /// that has been reached.
    ///
    /// `headers` gives the headers for each URL, since a token must not follow to another host.
    /// `follows` sees each redirect with its target, and may make it the last answer.
    pub async fn follow(
        &self,
        method: Method,
        mut url: Url,
        headers: impl Fn(&Url) -> HeaderMap,
        mut follows: impl FnMut(&Response, &Url) -> bool,
    ) -> Result<(Url, Response), RequestFault> {
        for _ in 0..=MAX_REDIRECTS {
            let response = self.send(method.clone(), &url, headers(&url), Bytes::new()).await?;
            match redirect(&url, &response) {
                Some(to) if follows(&response, &to) => url = to,
                to => return Ok((to.unwrap_or(url), response)),
            }
        }
        let cause = format!("the server redirects more than {MAX_REDIRECTS} times: check the URL");
        Err(RequestFault::Lasting(cause))
    }

    /// A successful answer from `url` or from where it redirects.
    pub async fn get(
        &self,
        url: Url,
        headers: impl Fn(&Url) -> HeaderMap,
    ) -> Result<Response, RequestFault> {
        let (_, response) = self.follow(Method::GET, url, headers, |_, _| true).await?;
        if response.status().is_success() { Ok(response) } else { Err(response.into()) }
    }

    async fn send(
        &self,
        method: Method,
        url: &Url,
        mut headers: HeaderMap,
        body: Bytes,
    ) -> Result<Response, RequestFault> {
        let (host, is_ranged) = (url.host_str().unwrap_or_default(), headers.contains_key(RANGE));
        let silent = || format!("{host} sent nothing for {:.0?}", self.silence);
        let broken =
            |cause| RequestFault::Broken(format!("the connection broke: {}", root_cause(cause)));
        headers.entry(ACCEPT_ENCODING).or_insert(HeaderValue::from_static("identity"));
        let mut request = self.inner.request(method, url.clone()).headers(headers);
        if !body.is_empty() {
            request = request.body(body);
        }
        self.counters.requests.fetch_add(1, Relaxed);
        let sent = timeout(self.silence, request.send()).await;
        let mut answer = sent.map_err(|_| RequestFault::Unreached(silent()))?.map_err(|cause| {
            let fault = match () {
                () if is_untrusted(&cause) => RequestFault::Untrusted,
                () if cause.is_builder() => RequestFault::Lasting,
                () if cause.is_connect() => RequestFault::Unreached,
                () => return broken(cause),
            };
            fault(format!("no connection to {host}: {}", root_cause(cause)))
        })?;

        let length = answer.content_length().unwrap_or(0) as usize;
        let mut response = Response::default();
        *response.status_mut() = answer.status();
        *response.headers_mut() = std::mem::take(answer.headers_mut());
        let is_whole_file = is_ranged && answer.status() == StatusCode::OK;
        let most = if is_whole_file { WHOLE_ANSWER_BYTES } else { MAX_BODY_BYTES };
        let too_large = || {
            let most = most >> 20;
            RequestFault::Lasting(match is_whole_file {
                true => format!(
                    "the server does not serve ranges, without which a file of more than {most} MiB \
                     can be neither shuffled nor resumed: download it, or use a server that does"
                ),
                false => format!("{host} sends more than {most} MiB"),
            })
        };
        if is_whole_file && length > most {
            return Err(too_large());
        }
        let mut body = Vec::with_capacity(length.min(most));
        let stalled = |_| RequestFault::Broken(silent());
        while let Some(chunk) =
            timeout(self.silence, answer.chunk()).await.map_err(stalled)?.map_err(broken)?
        {
            self.counters.bytes.fetch_add(chunk.len() as u64, Relaxed);
            if body.len() + chunk.len() > most {
                return Err(too_large());
            }
            body.extend_from_slice(&chunk);
        }
        Ok(response.map(|_| body.into()))
    }
}

fn build(builder: ClientBuilder, roots: RootCertStore) -> Result<reqwest::Client, RequestFault> {
    let builder = builder
        .tls_backend_preconfigured(tls(roots))
        .dns_resolver(HostNames)
        .redirect(reqwest::redirect::Policy::none())
        .user_agent(concat!("batchring/", env!("CARGO_PKG_VERSION")));
    builder.build().map_err(|cause| RequestFault::Lasting(root_cause(cause)))
}

/// The system's names, and those below `localhost`, which most systems would ask the network for.
/// A store on this machine has such a name for each bucket.
struct HostNames;

impl Resolve for HostNames {
    fn resolve(&self, name: Name) -> Resolving {
        let host = if name.as_str().ends_with(".localhost") { "localhost" } else { name.as_str() };
        let address = (host.to_owned(), 0);
        Box::pin(async { Ok(Box::new(tokio::net::lookup_host(address).await?) as Addrs) })
    }
}

/// Where the answer to a request for `url` leads, if it is a redirect.
fn redirect(url: &Url, response: &Response) -> Option<Url> {
    url.join(header(response, "location").filter(|_| response.status().is_redirection())?).ok()
}

fn is_untrusted(error: &(dyn Error + 'static)) -> bool {
    // The source of an I/O error is not the error that it wraps, but that error's source.
    let inner = match error.downcast_ref::<std::io::Error>() {
        Some(error) => error.get_ref().map(|inner| inner as &(dyn Error + 'static)),
        None => error.source(),
    };
    matches!(error.downcast_ref(), Some(rustls::Error::InvalidCertificate(_)))
        || inner.is_some_and(is_untrusted)
}

/// The outer errors say only that a request failed, and name its URL.
fn root_cause(error: reqwest::Error) -> String {
    let error = error.without_url();
    let causes = std::iter::successors(Some(&error as &dyn Error), |&it| it.source());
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
fn root_certificates() -> Result<RootCertStore, RequestFault> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    for variable in ["REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "AWS_CA_BUNDLE"] {
        let Some(path) = env(variable).map(PathBuf::from) else { continue };
        let (file, folder) =
            if path.is_dir() { (None, Some(&*path)) } else { (Some(&*path), None) };
        let bundle = rustls_native_certs::load_certs_from_paths(file, folder).certs;
        if bundle.is_empty() {
            let cause = format!("{variable} names {}, which has no certificates", path.display());
            return Err(RequestFault::Lasting(cause));
        }
        roots.add_parsable_certificates(bundle);
    }
    if roots.is_empty() {
        roots.extend(webpki_roots::TLS_SERVER_ROOTS.iter().cloned());
    }
    Ok(roots)
}

//! One file of a model from the hub.
//!
//! The `hf-hub` crate is not used: 0.5 ignores the system's certificates and the offline setting,
//! and 1.0 brings the Xet client and aws-lc for a few small files.

use std::time::Duration;

use http::Method;
use reqwest::Url;

use crate::network::hub::Endpoint;
use crate::network::{self, Fault, MAX_REDIRECTS, Response, Retries, env, header, redirect};

const DEFAULT_SILENCE_S: u32 = 30;
const MOST_TRIES: u32 = 6;

pub struct Client {
    client: network::Client,
    /// The runtime uses the caller's thread and ends with the download, so the process may fork
    /// afterwards.
    runtime: tokio::runtime::Runtime,
    endpoint: Endpoint,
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

#[derive(Default)]
pub struct Download {
    /// `None` if there is no such file.
    pub body: Option<Vec<u8>>,
    pub commit: Option<String>,
    pub etag: Option<String>,
}

impl Client {
    pub fn from_env() -> Result<Self, String> {
        let silence_s = env("HF_HUB_DOWNLOAD_TIMEOUT").and_then(|seconds| seconds.parse().ok());
        let silence = Duration::from_secs(silence_s.unwrap_or(DEFAULT_SILENCE_S).into());
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
        Ok(Self {
            client: network::Client::new(silence)?,
            runtime: runtime.map_err(|cause| format!("cannot start a download: {cause}"))?,
            endpoint: Endpoint::from_env()?,
        })
    }

    /// Asks for the headers first, as `huggingface_hub` does: mirrors name the commit only there.
    pub fn download(&self, path: &str) -> Result<Download, Failure> {
        let mut retries = Retries::at_most(MOST_TRIES);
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
            let fault = match self.runtime.block_on(self.try_once(&method, endpoint.url(path))) {
                Ok(download) => return Ok(download),
                Err(fault) => fault,
            };
            let status = fault.status().unwrap_or_default();
            let pause = match &fault {
                Fault::Lasting(cause) => Err(cause.clone())?,
                // A machine with no route to the hub must not wait out several time-outs.
                Fault::Unreached(cause) => Err(unreachable(cause))?,
                Fault::Broken(cause) => retries
                    .next_pause(&fault)
                    .map_err(|end| unreachable(&format!("{cause} {end}")))?,
                Fault::Status(_) if fault.may_pass() => {
                    retries.next_pause(&fault).map_err(|end| {
                        format!(
                            "{endpoint} answers {status} {end}: try again later, or give a folder"
                        )
                    })?
                }
                Fault::Status(_) if fault.is_denial() => Err(format!(
                    "there is no such file or folder, and {endpoint} answers {status}: check the \
                     spelling; a private or gated model needs HF_TOKEN or `hf auth login`"
                ))?,
                Fault::Status(_) => Err(format!("{endpoint} answers {status}: try again later"))?,
            };
            tracing::warn!(
                path,
                "the hub is busy or the connection broke: trying again in {pause:.1?}"
            );
            std::thread::sleep(pause);
        }
    }

    async fn try_once(&self, method: &Method, mut url: Url) -> Result<Download, Fault> {
        let (endpoint, mut download) = (&self.endpoint, Download::default());
        for _ in 0..=MAX_REDIRECTS {
            let response = self.client.send(method.clone(), &url, endpoint.headers(&url)).await?;
            let commit = header(&response, "x-repo-commit").map(str::to_owned);
            download.commit = download.commit.or(commit);
            download.etag = download.etag.or(etag(&response, "x-linked-etag"));
            match (response.status().as_u16(), redirect(&url, &response)) {
                // The hub has said all there is to know, and a signed link may be for GET alone.
                (_, Some(to))
                    if method == Method::HEAD
                        && download.commit.is_some()
                        && !endpoint.serves(&to) =>
                {
                    return Ok(Download { body: Some(Vec::new()), ..download });
                }
                (_, Some(to)) => url = to,
                (200, _) => {
                    download.etag = download.etag.or(etag(&response, "etag"));
                    return Ok(Download { body: Some(response.into_body().into()), ..download });
                }
                (404, _) => return Ok(download),
                _ => return Err(response.into()),
            }
        }
        Err(Fault::Lasting(format!("{endpoint} redirects more than {MAX_REDIRECTS} times")))
    }
}

fn etag(response: &Response, name: &str) -> Option<String> {
    Some(header(response, name)?.trim_start_matches("W/").replace('"', ""))
}

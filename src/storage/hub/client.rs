//! Requests to the hub, for data sets and models alike.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Mutex, OnceLock};

use bytes::Bytes;
use http::Method;
use reqwest::Url;

use super::settings::{Endpoint, silence};
use crate::storage::network::{Client, Network, RequestFault, Response, header};
use crate::storage::remote::{RangeAnswer, read_range};
use crate::sync::Unpoisoned;

/// What one storage has learnt of the hub. It holds for every later listing, so that they agree.
pub struct Hub {
    pub(super) network: Arc<Network>,
    /// The commit of each data set, by its `ORG/NAME[@REVISION]`.
    commits: Mutex<BTreeMap<String, String>>,
    /// Why the hub did not answer for a model. From then on, what a cached model lacks is not asked
    /// for. Each rank would wait out the same time-out, and a later answer would change the tokenizer
    /// under the job.
    pub(super) unreachable: OnceLock<String>,
}

impl Hub {
    pub fn new(network: Arc<Network>) -> Self {
        Self { network, commits: Mutex::default(), unreachable: OnceLock::new() }
    }

    pub fn commits(&self) -> BTreeMap<String, String> {
        self.commits.lock().unpoisoned().clone()
    }

    /// Settles a data set's commit, unless it has one. Returns the commit that holds.
    pub fn pin(&self, name: &str, commit: &str) -> String {
        self.commits.lock().unpoisoned().entry(name.into()).or_insert_with(|| commit.into()).clone()
    }

    pub(super) fn client(&self) -> Result<HubClient, RequestFault> {
        let mut client = self.network.client()?;
        client.silence = silence().unwrap_or(client.silence);
        Ok(HubClient { endpoint: Endpoint::from_env()?, client })
    }
}

/// Each call is one try.
pub struct HubClient {
    pub endpoint: Endpoint,
    client: Client,
}

/// What the hub, and the hosts that it redirects to, say of a file.
pub struct HubFile {
    /// Where the file's bytes are.
    pub url: Url,
    pub commit: Option<String>,
    pub etag: Option<String>,
    /// The answer at the end of the redirects. It is a redirect itself if that was not followed.
    last: Response,
}

impl HubFile {
    /// The file's bytes, which are empty if only its headers were asked for, or the refusal.
    pub fn body(&self) -> Result<Bytes, RequestFault> {
        let is_link =
            self.last.status().is_redirection() && header(&self.last, "location").is_some();
        match self.last.status().is_success() || is_link {
            true => Ok(self.last.body().clone()),
            false => Err(self.last.clone().into()),
        }
    }
}

impl HubClient {
    pub async fn get(&self, url: Url) -> Result<Response, RequestFault> {
        self.client.get(url, |url| self.endpoint.headers(url)).await
    }

    pub async fn read_range(
        &self,
        url: Url,
        range: Range<u64>,
    ) -> Result<RangeAnswer, RequestFault> {
        read_range(&self.client, url, range, |url| self.endpoint.headers(url)).await
    }

    /// Asks for a file with GET or HEAD. A signed link may be for GET alone, so HEAD is not sent to
    /// other hosts, unless the caller `needs_commit` and no answer has named it yet.
    pub async fn file(
        &self,
        method: Method,
        path: &str,
        needs_commit: bool,
    ) -> Result<HubFile, RequestFault> {
        let (endpoint, is_get) = (&self.endpoint, method == Method::GET);
        let commit_in = |response: &Response| header(response, "x-repo-commit").map(str::to_owned);
        let (mut commit, mut etag) = (None, None);
        let follows = |response: &Response, to: &Url| {
            commit = commit.take().or(commit_in(response));
            etag = etag.take().or(etag_in(response, "x-linked-etag"));
            is_get || endpoint.serves(to) || (needs_commit && commit.is_none())
        };
        let headers = |url: &Url| endpoint.headers(url);
        let (url, last) = self.client.follow(method, endpoint.url(path), headers, follows).await?;
        let own_etag = etag_in(&last, "etag").filter(|_| last.status().is_success());
        let etag = etag.or(etag_in(&last, "x-linked-etag")).or(own_etag);
        Ok(HubFile { url, commit: commit.or(commit_in(&last)), etag, last })
    }
}

fn etag_in(response: &Response, name: &str) -> Option<String> {
    Some(header(response, name)?.trim_start_matches("W/").replace('"', ""))
}

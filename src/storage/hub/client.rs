//! Requests to the hub, for data sets and models alike.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Mutex, OnceLock};

use bytes::Bytes;
use http::Method;
use reqwest::Url;

use super::settings::{Endpoint, silence};
use super::token::{log_in, token};
use crate::storage::network::{Client, Network, Remark, RequestFault, Response, header};
use crate::storage::remote::{RangeAnswer, read_range};
use crate::sync::Unpoisoned;

const QUOTA: Remark = Remark(
    "All machines with one token, or with none and one address, share the hub's quota: set HF_TOKEN \
     to that of an account with a larger one, or download the files",
);

/// What one storage has learnt of the hub. It holds for every later listing, so that they agree.
pub struct Hub {
    pub(super) network: Arc<Network>,
    /// The commit of each data set, by its `ORG/NAME[@REVISION]`.
    commits: Mutex<BTreeMap<String, String>>,
    /// Why the hub did not answer for a model. From then on, what a cached model lacks is not asked
    /// for. Each rank would wait out the same time-out, and a later answer would change the tokenizer
    /// under the job.
    pub(super) unreachable: OnceLock<String>,
    refused_token: Arc<Mutex<Option<String>>>,
}

impl Hub {
    pub fn new(network: Arc<Network>) -> Self {
        let (commits, unreachable, refused_token) = Default::default();
        Self { network, commits, unreachable, refused_token }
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
        let refused_token = self.refused_token.clone();
        Ok(HubClient { endpoint: Endpoint::from_env()?, client, refused_token })
    }
}

/// Each call is one try.
pub struct HubClient {
    pub endpoint: Endpoint,
    client: Client,
    /// A token with which the hub refuses even what is public. It is not sent again.
    refused_token: Arc<Mutex<Option<String>>>,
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
    pub async fn get(&self, url: &Url) -> Result<Response, RequestFault> {
        self.ask(|token| {
            self.client.get(url.clone(), move |url| self.endpoint.headers(url, token.as_deref()))
        })
        .await
    }

    pub async fn read_range(
        &self,
        url: &Url,
        range: Range<u64>,
    ) -> Result<RangeAnswer, RequestFault> {
        self.ask(|token| {
            let headers = move |url: &Url| self.endpoint.headers(url, token.as_deref());
            read_range(&self.client, url.clone(), range.clone(), headers)
        })
        .await
    }

    /// Asks for a file with GET or HEAD. A signed link may be for GET alone, so HEAD is not sent to
    /// other hosts, unless the caller `needs_commit` and no answer has named it yet.
    pub async fn file(
        &self,
        method: Method,
        path: &str,
        needs_commit: bool,
    ) -> Result<HubFile, RequestFault> {
        self.ask(|token| self.file_with(token, method.clone(), path, needs_commit)).await
    }

    /// Makes a request with the user's token. The hub answers 401 to one that has expired, even for
    /// what is public, so the request is then made without it.
    async fn ask<T, F: Future<Output = Result<T, RequestFault>>>(
        &self,
        request: impl Fn(Option<String>) -> F,
    ) -> Result<T, RequestFault> {
        let refused = self.refused_token.lock().unpoisoned().clone();
        let token = token().filter(|token| Some(token) != refused.as_ref());
        let is_refused =
            |it: &Result<T, _>| it.as_ref().err().and_then(RequestFault::status) == Some(401);
        let mut outcome = request(token.clone()).await;
        if token.is_some() && is_refused(&outcome) {
            outcome = request(None).await;
            if outcome.is_ok() {
                tracing::warn!("the hub refuses the token, so it is left out: {}", log_in());
                *self.refused_token.lock().unpoisoned() = token;
            }
        }
        if let Err(RequestFault::Status(response)) = &mut outcome
            && response.status() == 429
        {
            Arc::make_mut(response).extensions_mut().insert(QUOTA);
        }
        outcome
    }

    async fn file_with(
        &self,
        token: Option<String>,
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
        let headers = |url: &Url| endpoint.headers(url, token.as_deref());
        let (url, last) = self.client.follow(method, endpoint.url(path), headers, follows).await?;
        if matches!(last.status().as_u16(), 401 | 429) {
            return Err(last.into());
        }
        let own_etag = etag_in(&last, "etag").filter(|_| last.status().is_success());
        let etag = etag.or(etag_in(&last, "x-linked-etag")).or(own_etag);
        Ok(HubFile { url, commit: commit.or(commit_in(&last)), etag, last })
    }
}

fn etag_in(response: &Response, name: &str) -> Option<String> {
    Some(header(response, name)?.trim_start_matches("W/").replace('"', ""))
}

//! A data set on the Hugging Face hub, at one commit.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use async_trait::async_trait;
use http::Method;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use reqwest::Url;
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::client::{Hub, HubClient};
use super::settings::{is_commit, is_plain_name, offline_variable};
use super::token::log_in;
use crate::storage::network::{RequestFault, Response, header};
use crate::storage::path::Reach;
use crate::storage::remote::{FileFacts, KeyKind, ListingPage, RangeAnswer, Store};
use crate::sync::Unpoisoned;

const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'~');
const ESCAPED_IN_PATHS: &AsciiSet = &ESCAPED.remove(b'/');

/// Every source and every reader looks at these, and the hub counts each request for them.
const CARDS: [&str; 2] = ["README.md", ".huggingface.yaml"];

pub struct HubDataSet {
    client: HubClient,
    /// The data set's `ORG/NAME`.
    id: String,
    commit: String,
    /// Where each file that has been reached is stored. The hub counts the requests that ask.
    links: Mutex<HashMap<String, Arc<tokio::sync::Mutex<Option<Url>>>>>,
    cards: tokio::sync::Mutex<HashMap<(Url, Range<u64>), RangeAnswer>>,
}

#[derive(Deserialize)]
struct HubRevision {
    sha: String,
}

#[derive(Deserialize)]
struct TreeEntry {
    r#type: String,
    path: String,
    #[serde(default)]
    size: u64,
    #[serde(default)]
    oid: String,
}

impl HubDataSet {
    pub async fn open(hub: &Hub, name: &str) -> Result<Self, RequestFault> {
        let (id, revision) = name.split_once('@').unwrap_or((name, "main"));
        if let Some(variable) = offline_variable() {
            let cure = "unset it, or give the folder of a downloaded copy";
            return Err(RequestFault::Lasting(format!("{variable} is set: {cure}")));
        }
        if !id.split('/').all(is_plain_name) {
            return Err(RequestFault::Lasting(format!("{id:?} is not a data set's ORG/NAME")));
        }
        let (client, (commit, links, cards)) = (hub.client()?, Default::default());
        let mut set = Self { client, id: id.to_owned(), commit, links, cards };
        let commit = match hub.commits().remove(name) {
            Some(commit) => commit,
            None if is_commit(revision) => revision.to_owned(),
            None => set.commit_of(&percent_decode_str(revision).decode_utf8_lossy()).await?,
        };
        set.commit = hub.pin(name, &commit);
        Ok(set)
    }

    async fn commit_of(&self, revision: &str) -> Result<String, RequestFault> {
        let revision = utf8_percent_encode(revision, ESCAPED);
        let mut url =
            self.client.endpoint.url(&format!("api/datasets/{}/revision/{revision}", self.id));
        // Without this, the answer names every file.
        url.set_query(Some("expand=sha"));
        let response = self.client.get(&url).await.map_err(|fault| self.explain(fault))?;
        let HubRevision { sha } = self.parse(&response)?;
        is_commit(&sha).then_some(sha).ok_or_else(|| self.not_a_hub())
    }

    fn path_of(&self, key: &str) -> String {
        let (Self { id, commit, .. }, key) = (self, utf8_percent_encode(key, ESCAPED_IN_PATHS));
        format!("datasets/{id}/resolve/{commit}/{key}")
    }

    fn listing_url(&self, folder: &str, reach: Reach) -> Url {
        let Self { client: HubClient { endpoint, .. }, id, commit, .. } = self;
        let path = format!("{commit}/{}", utf8_percent_encode(folder, ESCAPED_IN_PATHS));
        let mut url =
            endpoint.url(&format!("api/datasets/{id}/tree/{}", path.trim_end_matches('/')));
        url.set_query((reach == Reach::Tree).then_some("recursive=true"));
        url
    }

    /// The link from which a file is read. The request has no `Range`, to which the hub would tie
    /// the link's signature.
    async fn resolve(&self, key: &str) -> Result<Url, RequestFault> {
        let file = self.client.file(Method::HEAD, &self.path_of(key), false).await;
        file.and_then(|file| file.body().map(|_| file.url)).map_err(|fault| self.explain(fault))
    }

    /// The hub serves a card itself, so it needs no link.
    async fn read_card(&self, key: &str, range: Range<u64>) -> Result<RangeAnswer, RequestFault> {
        let place = (self.client.endpoint.url(&self.path_of(key)), range.clone());
        let mut cards = self.cards.lock().await;
        if !cards.contains_key(&place) {
            let answer = self.client.read_range(&place.0, range).await;
            let answer = answer.map_err(|fault| self.explain(fault))?;
            cards.insert(place.clone(), RangeAnswer { tag: None, ..answer });
        }
        Ok(cards[&place].clone())
    }

    /// The link to a file, and whether it is new. A link that has `expired` is replaced.
    async fn link(&self, key: &str, expired: Option<&Url>) -> Result<(Url, bool), RequestFault> {
        let link = self.links.lock().unpoisoned().entry(key.into()).or_default().clone();
        let mut link = link.lock().await;
        match link.as_ref().filter(|&link| Some(link) != expired) {
            Some(link) => Ok((link.clone(), false)),
            None => Ok((link.insert(self.resolve(key).await?).clone(), true)),
        }
    }

    fn parse<T: DeserializeOwned>(&self, response: &Response) -> Result<T, RequestFault> {
        serde_json::from_slice(response.body()).map_err(|cause| match cause.is_eof() {
            true => RequestFault::Broken("the answer was cut short".into()),
            false => self.not_a_hub(),
        })
    }

    fn not_a_hub(&self) -> RequestFault {
        RequestFault::Lasting(format!(
            "{} does not answer as a hub does: check HF_ENDPOINT",
            self.client.endpoint
        ))
    }

    /// Gives a refusal of the hub its next step.
    fn explain(&self, fault: RequestFault) -> RequestFault {
        let Self { client: HubClient { endpoint, .. }, id, .. } = self;
        let log_in = log_in();
        RequestFault::Lasting(match (error_code(&fault), fault.status()) {
            (Some("GatedRepo"), _) => format!(
                "the data set is gated: accept its terms at {endpoint}/datasets/{id}, and {log_in}"
            ),
            (Some("RevisionNotFound"), _) => format!(
                "the data set has no such revision: see its branches at {endpoint}/datasets/{id}"
            ),
            (Some("EntryNotFound"), _) => return fault,
            (_, Some(401 | 403 | 404)) => format!(
                "{endpoint} has no data set {id} that you may see: check the spelling; if it is \
                 private, {log_in}"
            ),
            _ => return fault,
        })
    }
}

#[async_trait]
impl Store for HubDataSet {
    /// Every key but the root's is found in its folder's listing.
    async fn look_up(&self, key: &str) -> Result<Option<KeyKind>, RequestFault> {
        Ok(key.is_empty().then_some(KeyKind::Folder))
    }

    async fn list(
        &self,
        folder: &str,
        reach: Reach,
        page: Option<&str>,
    ) -> Result<ListingPage, RequestFault> {
        let mut url = self.listing_url(folder, reach);
        if page.is_some() {
            // A mirror's link to the next page may name the hub itself, so only its query is taken.
            url.set_query(page);
        }
        let response = match self.client.get(&url).await {
            Err(fault) if page.is_none() && error_code(&fault) == Some("EntryNotFound") => {
                return Ok(ListingPage { entries: Vec::new(), next: None });
            }
            response => response.map_err(|fault| self.explain(fault))?,
        };
        let entry = |TreeEntry { r#type, path, size, oid }| match &*r#type {
            "directory" => (path, KeyKind::Folder),
            _ => (path, KeyKind::File(FileFacts::new(size, &oid, 0))),
        };
        let entries = self.parse::<Vec<_>>(&response)?.into_iter().map(entry).collect();
        Ok(ListingPage { entries, next: query_of_next_page(&response) })
    }

    async fn read(&self, key: &str, range: Range<u64>) -> Result<RangeAnswer, RequestFault> {
        if CARDS.contains(&key) {
            return self.read_card(key, range).await;
        }
        let mut expired = None;
        loop {
            let (link, is_new) = self.link(key, expired.as_ref()).await?;
            match self.client.read_range(&link, range.clone()).await {
                Ok(answer) => return Ok(RangeAnswer { tag: None, ..answer }),
                Err(fault) if !matches!(fault.status(), Some(400..=404 | 410)) => {
                    return Err(fault);
                }
                Err(fault) if is_new => {
                    let cause = format!("the hub's storage refuses a new link, as {fault}");
                    return Err(RequestFault::Lasting(format!(
                        "{cause}: check any proxy on the way"
                    )));
                }
                Err(_) => expired = Some(link),
            }
        }
    }

    fn lasting_name(&self) -> Option<String> {
        Some(format!("{} {} {}", self.client.endpoint, self.id, self.commit))
    }

    fn is_frozen(&self) -> bool {
        true
    }
}

fn error_code(fault: &RequestFault) -> Option<&str> {
    header(fault.response()?, "x-error-code")
}

/// The query in `Link: <https://host/path?query>; rel="next"`.
fn query_of_next_page(response: &Response) -> Option<String> {
    let mut links = header(response, "link")?.split('<').filter_map(|link| link.split_once('>'));
    let (url, _) = links.find(|(_, about)| about.replace('"', "").contains("rel=next"))?;
    Some(url.split_once('?')?.1.to_owned())
}

//! Files on any web server that serves ranges.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use async_trait::async_trait;
use http::header::RANGE;
use http::{HeaderMap, StatusCode};
use reqwest::Url;

use super::store::{FileFacts, KeyKind, ListingPage, RangeAnswer, Store, tag_of};
use crate::job::url::without_secrets;
use crate::storage::network::{Client, RequestFault, Response, WHOLE_ANSWER_BYTES, header};
use crate::storage::path::Reach;
use crate::sync::Unpoisoned;

const NO_LISTING: &str = "a web server's files cannot be listed: give the URL of each";

/// The URLs that have a query or a password, by the path that has neither. Only requests see them.
#[derive(Default)]
pub struct SecretUrls(Mutex<BTreeMap<String, String>>);

impl SecretUrls {
    /// Returns the URL as it may be shown, and keeps the rest for its requests.
    pub fn remember(&self, url: &str) -> PathBuf {
        let shown = without_secrets(url);
        if shown != url {
            self.0.lock().unpoisoned().insert(shown.to_string(), url.to_owned());
        }
        PathBuf::from(&*shown)
    }
}

pub struct WebServer {
    pub client: Client,
    pub root: String,
    pub secret_urls: Arc<SecretUrls>,
}

#[async_trait]
impl Store for WebServer {
    /// Asks for the first byte, because a signed URL is for GET alone. That also shows early
    /// whether the server has ranges.
    async fn look_up(&self, key: &str) -> Result<Option<KeyKind>, RequestFault> {
        if key.is_empty() || key.contains('*') {
            return Err(RequestFault::Lasting(NO_LISTING.into()));
        }
        match self.read(key, 0..1).await {
            Ok(RangeAnswer { size, tag, .. }) => {
                Ok(Some(KeyKind::File(FileFacts { size, tag: tag.unwrap_or(0), written: 0 })))
            }
            Err(fault) => match fault.status() {
                Some(404 | 410) => Ok(None),
                Some(416) => Ok(Some(KeyKind::File(FileFacts::new(0, "", 0)))),
                _ => Err(fault),
            },
        }
    }

    async fn list(&self, _: &str, _: Reach, _: Option<&str>) -> Result<ListingPage, RequestFault> {
        Err(RequestFault::Lasting(NO_LISTING.into()))
    }

    async fn read(&self, key: &str, range: Range<u64>) -> Result<RangeAnswer, RequestFault> {
        let shown = format!("{}/{key}", self.root);
        let url = self.secret_urls.0.lock().unpoisoned().get(&shown).cloned().unwrap_or(shown);
        let url = Url::parse(&url)
            .map_err(|cause| RequestFault::Lasting(format!("it is not a valid URL: {cause}")))?;
        read_range(&self.client, url, range, |_| HeaderMap::new()).await.map_err(
            |fault| match fault.is_denial() {
                true => RequestFault::Lasting(format!(
                    "{fault}: check the URL, and renew it if it is signed"
                )),
                false => fault,
            },
        )
    }
}

/// Reads from `url` or from where it redirects. `headers` gives the headers for each URL.
pub async fn read_range(
    client: &Client,
    url: Url,
    range: Range<u64>,
    headers: impl Fn(&Url) -> HeaderMap,
) -> Result<RangeAnswer, RequestFault> {
    let with_range = |url: &Url| {
        let (mut headers, value) =
            (headers(url), format!("bytes={}-{}", range.start, range.end - 1));
        headers.insert(RANGE, value.parse().expect("it is ASCII"));
        headers
    };
    let response = client.get(url, with_range).await?;
    let tag = header(&response, "etag").or(header(&response, "last-modified"));
    let (tag, body) = (Some(tag_of(tag.unwrap_or_default())), response.body());
    if response.status() == StatusCode::PARTIAL_CONTENT {
        return match content_range(&response) {
            Some((start, size)) if start == range.start => {
                Ok(RangeAnswer { bytes: body.clone(), size, tag })
            }
            _ => Err(RequestFault::Broken(
                "the server sends another range than was asked for".into(),
            )),
        };
    }
    if header(&response, "content-length") != Some(&body.len().to_string()) {
        return Err(RequestFault::Lasting(format!(
            "the server does not serve ranges, without which a file of more than {} MiB can be \
             neither shuffled nor resumed: download it, or use a server that does",
            WHOLE_ANSWER_BYTES >> 20
        )));
    }
    let [start, end] = [range.start, range.end].map(|offset| body.len().min(offset as usize));
    // A slice would keep the whole file in memory.
    Ok(RangeAnswer { bytes: body[start..end].to_vec().into(), size: body.len() as u64, tag })
}

/// The first byte and the file's size, from `bytes 0-9/100`.
fn content_range(response: &Response) -> Option<(u64, u64)> {
    let (start, rest) =
        header(response, "content-range")?.strip_prefix("bytes ")?.split_once('-')?;
    Some((start.parse().ok()?, rest.split_once('/')?.1.parse().ok()?))
}

//! Files on any web server that serves ranges.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use async_trait::async_trait;
use http::header::RANGE;
use http::{HeaderMap, StatusCode};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use reqwest::Url;

use super::store::{FileFacts, KeyKind, ListingPage, RangeAnswer, Store, tag_of};
use crate::storage::network::{Client, RequestFault, Response, header};
use crate::storage::path::{KEEP_ESCAPES, Reach, path_of};
use crate::sync::Unpoisoned;

const NO_LISTING: &str = "a web server's files cannot be listed: give the URL of each";
const ESCAPED: &AsciiSet =
    &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'~').remove(b'/');

/// The URLs as they were given, by the paths that the rest of the program knows. Only requests see
/// their passwords and queries.
#[derive(Default)]
pub struct GivenUrls(Mutex<BTreeMap<String, String>>);

impl GivenUrls {
    /// Returns the URL's path, and keeps the rest for its requests.
    pub fn remember(&self, url: &str) -> PathBuf {
        let path = path_of(url);
        self.0.lock().unpoisoned().insert(path.to_string_lossy().into(), url.to_owned());
        path
    }

    /// The given URL on `root` whose path starts most like that of `key`, and whether it is its own.
    fn nearest(&self, root: &str, key: &str) -> Option<(String, bool)> {
        let (urls, path) = (self.0.lock().unpoisoned(), format!("{root}/{key}"));
        let neighbours =
            [urls.range(..path.clone()).next_back(), urls.range(path.clone()..).next()];
        let shared =
            |other: &str| other.bytes().zip(path.bytes()).take_while(|(a, b)| a == b).count();
        let (other, url) =
            neighbours.into_iter().flatten().max_by_key(|(other, _)| shared(other))?;
        (shared(other) > root.len()).then(|| (url.clone(), *other == path))
    }
}

pub struct WebServer {
    pub client: Client,
    pub root: String,
    pub given_urls: Arc<GivenUrls>,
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

    fn query_of(&self, key: &str) -> Option<String> {
        let (url, _) = self.given_urls.nearest(&self.root, key)?;
        Some(url.split_once('?')?.1.to_owned())
    }

    async fn list(&self, _: &str, _: Reach, _: Option<&str>) -> Result<ListingPage, RequestFault> {
        Err(RequestFault::Lasting(NO_LISTING.into()))
    }

    async fn read(&self, key: &str, range: Range<u64>) -> Result<RangeAnswer, RequestFault> {
        let nearest = self.given_urls.nearest(&self.root, key);
        let (url, is_given) = nearest.unwrap_or_else(|| (self.root.clone(), false));
        let path = match url.ends_with(KEEP_ESCAPES) {
            true => key.to_owned(),
            false => utf8_percent_encode(key, ESCAPED).to_string().replace("%252F", "%2F"),
        };
        let mut url = Url::parse(&url)
            .map_err(|cause| RequestFault::Lasting(format!("it is not a valid URL: {cause}")))?;
        if !is_given {
            // A companion file has the password and the query of the file beside it.
            url.set_path(&path);
        }
        let read = |url| read_range(&self.client, url, range.clone(), |_| HeaderMap::new());
        let mut answer = read(url.clone()).await;
        if !is_given && url.query().is_some() && answer.as_ref().is_err_and(|it| it.is_denial()) {
            // A signature may hold for its own file alone.
            url.set_query(None);
            answer = read(url).await;
        }
        answer.map_err(|fault| match fault.is_denial() {
            true => RequestFault::Lasting(format!(
                "{fault}: check the URL, and renew it if it is signed"
            )),
            false => fault,
        })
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

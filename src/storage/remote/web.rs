//! Files on any web server that serves ranges.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Mutex;

use async_trait::async_trait;
use http::header::RANGE;
use http::{HeaderMap, Method, StatusCode};
use reqwest::Url;

use super::{Entry, Facts, Page, Piece, Reach, Service, tag_of};
use crate::job::url::without_secrets;
use crate::network::{
    Fault, MAX_REDIRECTS, Network, Response, WHOLE_ANSWER_BYTES, header, redirect,
};
use crate::sync::Unpoisoned;

/// The URLs that have a query or a password, by the path that has neither. Only requests see them.
static SECRET_URLS: Mutex<BTreeMap<String, String>> = Mutex::new(BTreeMap::new());

const NO_LISTING: &str = "a web server's files cannot be listed: give the URL of each";

/// Returns the URL as it may be shown, and keeps the rest for its requests.
pub fn remember(url: &str) -> Cow<'_, str> {
    let shown = without_secrets(url);
    if shown != url {
        SECRET_URLS.lock().unpoisoned().insert(shown.to_string(), url.to_owned());
    }
    shown
}

pub struct Server {
    pub root: String,
}

#[async_trait]
impl Service for Server {
    /// Asks for the first byte, because a signed URL is for GET alone. That also shows early
    /// whether the server has ranges.
    async fn look_up(&self, key: &str) -> Result<Option<Entry>, Fault> {
        if key.is_empty() || key.contains('*') {
            return Err(Fault::Lasting(NO_LISTING.into()));
        }
        match self.read(key, 0..1).await {
            Ok(Piece { size, tag, .. }) => {
                Ok(Some(Entry::File(Facts { size, tag: tag.unwrap_or(0), written: 0 })))
            }
            Err(fault) => match fault.status() {
                Some(404 | 410) => Ok(None),
                Some(416) => Ok(Some(Entry::File(Facts::new(0, "", 0)))),
                _ => Err(fault),
            },
        }
    }

    async fn list(&self, _: &str, _: Reach, _: Option<&str>) -> Result<Page, Fault> {
        Err(Fault::Lasting(NO_LISTING.into()))
    }

    async fn read(&self, key: &str, range: Range<u64>) -> Result<Piece, Fault> {
        let shown = format!("{}/{key}", self.root);
        let url = SECRET_URLS.lock().unpoisoned().get(&shown).cloned().unwrap_or(shown);
        let url = Url::parse(&url)
            .map_err(|cause| Fault::Lasting(format!("it is not a valid URL: {cause}")))?;
        read_range(url, range, |_| HeaderMap::new()).await.map_err(|fault| {
            match fault.is_denial() {
                true => {
                    Fault::Lasting(format!("{fault}: check the URL, and renew it if it is signed"))
                }
                false => fault,
            }
        })
    }
}

/// A successful answer from `url` or from where it redirects. `headers` gives those for each URL.
pub async fn get(mut url: Url, headers: impl Fn(&Url) -> HeaderMap) -> Result<Response, Fault> {
    for _ in 0..=MAX_REDIRECTS {
        let response = Network::get()?.client.send(Method::GET, &url, headers(&url)).await?;
        match redirect(&url, &response) {
            Some(to) => url = to,
            None if response.status().is_success() => return Ok(response),
            None => return Err(response.into()),
        }
    }
    Err(too_many_redirects())
}

pub fn too_many_redirects() -> Fault {
    Fault::Lasting(format!("the server redirects more than {MAX_REDIRECTS} times: check the URL"))
}

pub async fn read_range(
    url: Url,
    range: Range<u64>,
    headers: impl Fn(&Url) -> HeaderMap,
) -> Result<Piece, Fault> {
    let with_range = |url: &Url| {
        let (mut headers, value) =
            (headers(url), format!("bytes={}-{}", range.start, range.end - 1));
        headers.insert(RANGE, value.parse().expect("it is ASCII"));
        headers
    };
    let response = get(url, with_range).await?;
    let tag = header(&response, "etag").or(header(&response, "last-modified"));
    let (tag, body) = (Some(tag_of(tag.unwrap_or_default())), response.body());
    if response.status() == StatusCode::PARTIAL_CONTENT {
        return match content_range(&response) {
            Some((start, size)) if start == range.start => {
                Ok(Piece { bytes: body.clone(), size, tag })
            }
            _ => Err(Fault::Broken("the server sends another range than was asked for".into())),
        };
    }
    if header(&response, "content-length") != Some(&body.len().to_string()) {
        return Err(Fault::Lasting(format!(
            "the server does not serve ranges, without which a file of more than {} MiB can be \
             neither shuffled nor resumed: download it, or use a server that does",
            WHOLE_ANSWER_BYTES >> 20
        )));
    }
    let [start, end] = [range.start, range.end].map(|offset| body.len().min(offset as usize));
    // A slice would keep the whole file in memory.
    Ok(Piece { bytes: body[start..end].to_vec().into(), size: body.len() as u64, tag })
}

/// The first byte and the file's size, from `bytes 0-9/100`.
fn content_range(response: &Response) -> Option<(u64, u64)> {
    let (start, rest) =
        header(response, "content-range")?.strip_prefix("bytes ")?.split_once('-')?;
    Some((start.parse().ok()?, rest.split_once('/')?.1.parse().ok()?))
}

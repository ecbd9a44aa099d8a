//! What every kind of remote store can be asked.

use std::ops::Range;

use async_trait::async_trait;
use bytes::Bytes;

use serde::{Deserialize, Serialize};

use crate::storage::network::RequestFault;
use crate::storage::path::Reach;

/// One bucket, web server or data set. Each call is one try, which its caller may make again.
#[async_trait]
pub trait Store: Send + Sync {
    /// What is at `key`, without listing its folder.
    async fn look_up(&self, key: &str) -> Result<Option<KeyKind>, RequestFault>;

    /// A page of what is in `folder`: the first, or the one that an earlier page named.
    async fn list(
        &self,
        folder: &str,
        reach: Reach,
        page: Option<&str>,
    ) -> Result<ListingPage, RequestFault>;

    async fn read(&self, key: &str, range: Range<u64>) -> Result<RangeAnswer, RequestFault>;

    /// A text that stands for all its keys in any run, if they never change.
    fn lasting_name(&self) -> Option<String> {
        None
    }

    /// The query in a key's URL, which may choose the content.
    fn query_of(&self, _key: &str) -> Option<String> {
        None
    }

    /// Whether nothing in the store ever changes.
    fn is_frozen(&self) -> bool {
        false
    }
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum KeyKind {
    File(FileFacts),
    Folder,
}

/// What a store says of a file.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct FileFacts {
    pub size: u64,
    /// A hash of its ETag, or of whatever else changes with its content.
    pub tag: i64,
    /// The time of its last write in seconds since 1970, or 0.
    pub written: i64,
}

#[derive(Serialize, Deserialize)]
pub struct ListingPage {
    pub entries: Vec<(String, KeyKind)>,
    pub next: Option<String>,
}

/// Bytes of a file, with the size and the tag that it had when they were read.
#[derive(Clone)]
pub struct RangeAnswer {
    pub bytes: Bytes,
    pub size: u64,
    /// The tag is `None` where the address itself names the content.
    pub tag: Option<i64>,
}

impl FileFacts {
    pub fn new(size: u64, etag: &str, written: i64) -> Self {
        Self { size, tag: tag_of(etag), written }
    }
}

/// Stores quote an ETag in one answer and not in another.
pub fn tag_of(etag: &str) -> i64 {
    let digest = crate::text::digest([etag.trim_start_matches("W/").trim_matches('"')]);
    i64::from_str_radix(&digest[..15], 16).expect("a digest is hexadecimal")
}

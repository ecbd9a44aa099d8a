//! A commit's listings on the disk. They never change, and the hub rations the requests for them.
//!
//! A file is a digest of the rest, a newline, and a JSON list of `[path, size, tag]`, in which a
//! folder has no size. One that is missing or damaged costs the requests, and nothing else.

use std::io::Write;
use std::path::PathBuf;

use reqwest::Url;

use super::settings::assets_folder;
use crate::storage::remote::{FileFacts, KeyKind};
use crate::text::digest;

/// What the hub sends for one request. A listing is kept only if it took more.
const ENTRIES_A_PAGE: usize = 1000;

/// The file for the listing whose first page is at `url`.
fn file_for(url: &Url) -> PathBuf {
    assets_folder().join(format!("{}.listing-1", digest([url.as_str()])))
}

pub fn read(url: &Url) -> Option<Vec<(String, KeyKind)>> {
    let text = std::fs::read_to_string(file_for(url)).ok()?;
    let (_, json) = text.split_once('\n').filter(|(sum, json)| *sum == digest([json]))?;
    let rows: Vec<(String, Option<u64>, i64)> = serde_json::from_str(json).ok()?;
    let entry = |(path, size, tag): (_, Option<u64>, _)| {
        let file = size.map(|size| KeyKind::File(FileFacts { size, tag, written: 0 }));
        (path, file.unwrap_or(KeyKind::Folder))
    };
    Some(rows.into_iter().map(entry).collect())
}

/// Only its owner can read the file, as the data set may be private.
pub fn write(url: &Url, entries: &[(String, KeyKind)]) -> std::io::Result<()> {
    if entries.len() <= ENTRIES_A_PAGE {
        return Ok(());
    }
    let rows = entries.iter().map(|(path, kind)| match kind {
        KeyKind::File(facts) => (path, Some(facts.size), facts.tag),
        KeyKind::Folder => (path, None, 0),
    });
    let json = serde_json::to_string(&Vec::from_iter(rows))?;
    std::fs::create_dir_all(assets_folder())?;
    let mut partial = tempfile::NamedTempFile::new_in(assets_folder())?;
    write!(partial, "{}\n{json}", digest([&json]))?;
    partial.persist(file_for(url))?;
    Ok(())
}

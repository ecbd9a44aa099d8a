//! What a file's name says about it. Content has the last word: see [`super::open`].

use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use super::megatron::{MANIFEST_NAME, origins, untrained};
use crate::error::Result;
use crate::storage::Storage;

const COMPRESSED: &[&str] = &["gz", "gzip", "zst", "zstd", "bz2", "xz", "lz4", "br"];
pub const JSON: &[&str] = &["jsonl", "ndjson", "jsonlines", "ldjson", "jl", "json"];
pub const JSON_LINES: &[&str] = JSON.split_last().unwrap().1;
pub const PROSE: &[&str] = &["txt", "text", "md"];
pub const TABLES: &[&str] = &["csv", "tsv"];

/// Whether the name of a file of records leaves open that it is plain text or lines of ids.
pub fn may_be_plain(path: &Path) -> bool {
    let inner = uncompressed(path);
    inner.extension().is_none() || has_extension(inner, &["ids"])
}

/// Whether `path` is one of the files of ours that are read along with their Megatron files.
pub fn is_from_prepare(path: &Path) -> bool {
    among(path.file_name(), &[MANIFEST_NAME])
        || has_extension(path, &[untrained::EXTENSION, origins::EXTENSION])
}

/// The name without an ending such as `.gz`.
pub fn uncompressed(path: &Path) -> &Path {
    path.file_stem().filter(|_| has_extension(path, COMPRESSED)).map_or(path, Path::new)
}

pub fn has_extension(path: &Path, known: &[&str]) -> bool {
    among(path.extension(), known)
}

/// Megatron's `.bin` and `.idx`.
pub struct MegatronPair {
    pub tokens: PathBuf,
    pub index: PathBuf,
}

/// `None` unless `path` is one file of a pair, and the other is there too.
pub fn megatron_pair(storage: &Storage, path: &Path) -> Result<Option<MegatronPair>> {
    let beside = |endings: [&str; 2]| {
        let found =
            |other: PathBuf| storage.exists(&other).map(|is_there| is_there.then_some(other));
        endings.into_iter().find_map(|it| found(path.with_extension(it)).transpose()).transpose()
    };
    Ok(if has_extension(path, &["bin"]) {
        beside(["idx", "IDX"])?.map(|index| MegatronPair { tokens: path.to_owned(), index })
    } else if has_extension(path, &["idx"]) {
        beside(["bin", "BIN"])?.map(|tokens| MegatronPair { tokens, index: path.to_owned() })
    } else {
        None
    })
}

pub fn among(part: Option<&OsStr>, known: &[&str]) -> bool {
    let part = part.map(OsStr::as_encoded_bytes);
    part.is_some_and(|part| {
        known.iter().any(|it| it.len() == part.len() && part.eq_ignore_ascii_case(it.as_bytes()))
    })
}

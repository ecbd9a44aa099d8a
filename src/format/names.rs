//! What a file's name says about it. Content has the last word: see [`super::open`].

use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use super::FAMILIES;
use super::megatron::{MANIFEST_NAME, untrained};
use crate::error::Result;
use crate::storage::exists;

const COMPRESSED: &[&str] = &["gz", "gzip", "zst", "zstd", "bz2", "xz", "lz4", "br"];
pub const JSON: &[&str] = &["jsonl", "ndjson", "jsonlines", "ldjson", "jl", "json"];
pub const JSON_LINES: &[&str] = JSON.split_last().unwrap().1;
pub const PROSE: &[&str] = &["txt", "text", "md"];
pub const TABLES: &[&str] = &["csv", "tsv"];

/// What data set tools and tokenizers save beside the data.
const METADATA_NAMES: &[&str] = &[
    "added_tokens.json",
    "config.json",
    "croissant.json",
    "dataset-metadata.json",
    "dataset_dict.json",
    "dataset_info.json",
    "dataset_infos.json",
    "manifest.json",
    "merges.txt",
    "metadata.json",
    "requirements.txt",
    "special_tokens_map.json",
    "state.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "vocab.json",
    "_common_metadata",
    "_metadata",
    "_success",
];
const NOTICES: &[&str] =
    &["readme", "license", "licence", "copying", "notice", "changelog", "citation", "contributing"];

/// What a file's name suggests that it holds, which decides whether a folder or a glob takes it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Records,
    /// Plain text, which is data only in a folder without records.
    Text,
    /// datatrove's tokens, which are data only in a folder without records or text.
    Tokens,
    /// Passed over in a folder and by a glob.
    Metadata,
    /// Passed over in a folder.
    Other,
}

pub fn role(path: &Path) -> Role {
    let inner = uncompressed(path);
    let is_prose = has_extension(inner, PROSE);
    let is_notice = among(inner.file_stem(), NOTICES) && (is_prose || inner.extension().is_none());
    // Other tools keep an index beside a file of records, as `train.jsonl.idx`.
    let is_index = has_extension(path, &["idx"]) && !has_extension(&path.with_extension(""), JSON);
    let is_beside_tokens = has_extension(&path.with_extension(""), &["ds"])
        && has_extension(path, &["index", "loss", "metadata"]);
    if is_notice
        || is_beside_tokens
        || is_from_prepare(path)
        || among(path.file_name(), METADATA_NAMES)
    {
        Role::Metadata
    } else if is_prose {
        Role::Text
    } else if is_index || FAMILIES.iter().any(|family| has_extension(path, family.extensions)) {
        Role::Records
    } else if has_extension(path, &["ds"]) {
        Role::Tokens
    } else {
        Role::Other
    }
}

/// Whether the name of a file of records leaves open that it is plain text or lines of ids.
pub fn may_be_plain(path: &Path) -> bool {
    let inner = uncompressed(path);
    inner.extension().is_none() || has_extension(inner, &["ids"])
}

/// Whether `path` is a manifest or a loss mask, which are read along with their Megatron files.
pub fn is_from_prepare(path: &Path) -> bool {
    among(path.file_name(), &[MANIFEST_NAME]) || has_extension(path, &[untrained::EXTENSION])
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
pub fn megatron_pair(path: &Path) -> Result<Option<MegatronPair>> {
    let beside = |endings: [&str; 2]| {
        let found = |other: PathBuf| exists(&other).map(|is_there| is_there.then_some(other));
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

fn among(part: Option<&OsStr>, known: &[&str]) -> bool {
    part.is_some_and(|part| known.iter().any(|known| part.eq_ignore_ascii_case(known)))
}

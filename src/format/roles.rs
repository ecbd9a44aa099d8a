//! Whether a file's name marks it as data, so that a folder or a glob takes it.

use std::path::Path;

use super::names::{JSON, PROSE, among, has_extension, is_from_prepare, uncompressed};
use super::recognise::FAMILIES;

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

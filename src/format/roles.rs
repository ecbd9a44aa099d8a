//! Whether a file's name marks it as data, so that a folder or a glob takes it.

use std::path::Path;

use super::names::{JSON, JSON_LINES, PROSE, among, has_extension, is_from_prepare, uncompressed};
use super::recognise::FAMILIES;
use crate::text::BYTE_ORDER_MARK;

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

/// Files that tell of the records beside them. Among other text files, they are data.
#[rustfmt::skip]
const NOTES: &[&str] = &[
    "about", "authors", "checksums", "code_of_conduct", "datacard", "dataset_card", "datasheet",
    "md5sums", "notes", "sha256sums", "terms", "todo", "urls", "version",
];

/// The extensions of pictures, sound, checksums, indexes and weights.
#[rustfmt::skip]
const NO_TEXT: &[&str] = &[
    "png", "jpg", "jpeg", "gif", "svg", "webp", "bmp", "tif", "tiff", "ico",
    "wav", "mp3", "flac", "ogg", "opus", "m4a", "mp4", "mov", "avi", "mkv", "webm",
    "lock", "done", "md5", "sha1", "sha256", "sha512", "crc", "sig", "asc", "idx", "index",
    "pyc", "safetensors", "model",
];
/// The extensions of programs, and of their settings, logs, pickles and papers.
#[rustfmt::skip]
const PROGRAMS: &[&str] = &[
    "py", "ipynb", "sh", "js", "r", "yaml", "yml", "toml", "ini", "cfg", "jinja", "log",
    "pkl", "pt", "pth", "pdf", "html", "css", "rst", "tex", "bib", "cff",
];

/// What a file's name suggests that it holds, which decides whether a folder or a glob takes it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Records,
    Text,
    /// A file of Megatron, llm.c, nanoGPT or datatrove.
    Tokens,
    /// A NumPy array, which may hold token ids or anything else.
    Array,
    /// Passed over in a folder and by a glob.
    Metadata,
    /// Passed over in a folder.
    NoText,
    /// Passed over in a folder, unless such files are most of it.
    Program,
    /// The name says nothing.
    Other,
}

pub fn role(path: &Path) -> Role {
    let inner = uncompressed(path);
    // Most of a large folder has one of these, and no metadata does.
    if has_extension(inner, JSON_LINES) || has_extension(path, &["parquet", "arrow"]) {
        return Role::Records;
    }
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
    } else if is_index || has_extension(path, &["bin", "ds"]) {
        Role::Tokens
    } else if has_extension(path, &["npy"]) {
        Role::Array
    } else if FAMILIES.iter().any(|family| has_extension(path, family.extensions)) {
        Role::Records
    } else if has_extension(path, NO_TEXT) || is_marker(path) {
        Role::NoText
    } else if has_extension(path, PROGRAMS) {
        Role::Program
    } else {
        Role::Other
    }
}

pub fn is_usual_note(path: &Path) -> bool {
    // The second form is such as `README_zh.md` and `LICENSE-MIT`.
    let stem = path.file_stem().and_then(|stem| stem.to_str()).unwrap_or_default();
    among(path.file_stem(), NOTES)
        || among(stem.split(['-', '_', '.']).next().map(AsRef::as_ref), NOTICES)
}

/// Spark and its kin mark their progress with files such as `_committed_123`.
fn is_marker(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().as_encoded_bytes();
    name.starts_with(b"_") && path.extension().is_none()
}

/// Whether a file's first bytes are those of JSON records, Parquet, Arrow, gzip or zstd.
pub fn starts_like_records(head: &[u8]) -> bool {
    let text = head.strip_prefix(BYTE_ORDER_MARK.as_bytes()).unwrap_or(head);
    let opening: Vec<_> = text.iter().copied().filter(|it| !it.is_ascii_whitespace()).collect();
    let marks: [&[u8]; 7] =
        [b"{\"", b"[{", b"PAR1", b"ARROW1", b"\xff\xff\xff\xff", b"\x1f\x8b", b"\x28\xb5\x2f\xfd"];
    marks.iter().any(|mark| opening.starts_with(mark))
}

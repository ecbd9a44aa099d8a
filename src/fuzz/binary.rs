//! Tables and token files, which may be refused but must not be read wrongly.

use serde_json::json;

use super::files::{Found, by_blocks, in_order, open};
use super::input::{byte, pick, until};

const KINDS: &[(&str, &[&str])] = &[
    ("auto", &["a.parquet"]),
    ("auto", &["a.arrow"]),
    ("auto", &["a.bin", "a.idx", "a.untrained"]),
    ("auto", &["a.ds", "a.ds.index", "a.ds.loss"]),
    ("auto", &["a.npy"]),
    ("uint16", &["a.bin"]),
    ("uint32", &["a.bin"]),
];

/// Two bytes choose the kind of file and the job; the rest is the files, with `|NEXT|` between them.
pub fn binary(mut input: &[u8]) {
    let ((format, names), job) = (pick(&mut input, KINDS), byte(&mut input));
    let mut settings = json!({"format": format, "stream_version": 2 - job % 2});
    match job / 2 % 4 {
        0 => {}
        1 => settings["tokenizer"] = ().into(),
        2 => settings["where"] = "score".into(),
        _ => settings["template"] = "{{ text }} {{ score }} {{ more }}".into(),
    }
    let files = names.iter().map(|&name| (name, until(&mut input, b"|NEXT|")));
    let files =
        Vec::from_iter(files.filter(|(name, bytes)| *name == names[0] || !bytes.is_empty()));
    let folder = tempfile::tempdir().unwrap();
    let Some(source) = open(folder.path(), &files, &settings) else { return };
    // Damage may cost the two ways of reading different numbers of records.
    let is_sound = |found: &Found| found.iter().all(|(_, shown)| !shown.starts_with("bad"));
    let found = by_blocks(&source).ok().filter(is_sound);
    if let Some(found) = found.filter(|_| files.len() == 1) {
        assert_eq!(in_order(&source).unwrap(), found);
    }
}

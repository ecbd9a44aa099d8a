//! Settings, URLs, globs and data set cards. Settings and URLs are only parsed, and never opened.

use std::path::Path;

use serde_json::json;

use super::input::{byte, until};
use crate::catalog::Listing;
use crate::job::{self, Job, ReaderSettings, url};
use crate::storage::{Storage, glob};

/// One byte chooses what the rest is.
pub fn settings(mut input: &[u8]) {
    match byte(&mut input) % 4 {
        0 => check_settings(input),
        1 => check_url(&String::from_utf8_lossy(input)),
        2 => {
            let [pattern, path] = [until(&mut input, b"\n"), input].map(String::from_utf8_lossy);
            glob::would_match(Path::new(&*pattern), Path::new(&*path));
        }
        _ => check_card(input),
    }
}

/// Whatever a client accepts must mean the same to the daemon.
fn check_settings(json: &[u8]) {
    let Ok(Ok((job, reader))) = serde_json::from_slice(json).map(job::split) else { return };
    let (job, reader) = (Job::parse(&job, Path::new("/base")), ReaderSettings::parse(&reader));
    let sent = |settings| serde_json::from_str(&serde_json::to_string(&settings).unwrap()).unwrap();
    if let Ok(job) = &job {
        assert_eq!(Job::parse(&sent(job.to_settings()), Path::new("/")).as_ref(), Ok(job));
        assert_eq!(job.source_names().len(), job.source_entries().len());
        assert!(job.phase_weights().all(|(_, all)| all.iter().all(|it| it.is_finite())));
        crate::order::Phases::new(job.phase_weights());
    }
    if let Ok(reader) = &reader {
        assert_eq!(ReaderSettings::parse(&sent(reader.to_settings())).as_ref(), Ok(reader));
        if job.is_ok_and(|job| reader.check_against(job.seq_len).is_ok()) {
            assert!(reader.max_micro_steps() > 0);
        }
    }
}

fn check_url(text: &str) {
    if let Ok(parsed) = url::parse(text) {
        assert_eq!(url::parse(&parsed).as_ref(), Ok(&parsed));
    }
}

/// A card cannot lead out of its data set.
fn check_card(card: &[u8]) {
    let folder = tempfile::tempdir().unwrap();
    let root = folder.path().canonicalize().unwrap().join("set");
    std::fs::create_dir_all(root.join("data")).unwrap();
    std::fs::write(root.join("README.md"), card).unwrap();
    for name in ["../outside.jsonl", "train.jsonl", "data/test-0.jsonl"] {
        std::fs::write(root.join(name), "{}").unwrap();
    }
    let settings = json!({"data": root, "split": "train", "seq_len": 1});
    let job = Job::parse(settings.as_object().unwrap(), &root).unwrap();
    if let Ok(listing) = Listing::of(&job.data, &Storage::default()) {
        assert!(listing.files.iter().all(|it| it.path.canonicalize().unwrap().starts_with(&root)));
    }
}

//! Files made of awkward pieces, read by every path that there is, which must all agree.
//!
//! `PROPTEST_CASES=1000000 cargo test --release source::` fuzzes for longer.

use std::io::Write;
use std::ops::ControlFlow::{Break, Continue};
use std::path::Path;

use proptest::prelude::*;
use proptest::sample::select;

use super::read::{Item, Scratch};
use super::{Locator, Source};
use crate::format::Lookup;
use crate::job::Job;
use crate::record::RecordError;
use crate::record::{Content, Record};

#[rustfmt::skip]
const PIECES: &[&str] = &[
    "{\"text\": \"a\"}", "{\"text\": \"", "\"}", "{\"input_ids\": [1, 2], \"labels\": [", "-100", "]}",
    "{\n \"text\":\n", "{", "}", "[", "]", ",", ":", "\"", "\\", "\\ud800", "NaN", "1", "2 3", "é😀",
    "\n", "\n", "\n", "\n\n", "\r\n", "\r", " ", "\u{feff}", "\0",
];
const FORMATS: &[&str] = &["auto", "json", "text", "lines", "paragraphs", "ids"];

type Fuzzed = Vec<(Locator, String)>;

fn text() -> impl Strategy<Value = String> {
    // The long ones straddle the reader's first buffers, and at times a block.
    let piece = prop_oneof![
        200 => select(PIECES).prop_map(String::from),
        10 => (select(&[" ", "a", "\n"][..]), 1000..4200usize).prop_map(|(s, n)| s.repeat(n)),
        1 => (262_100..262_150usize).prop_map(|count| " ".repeat(count)),
    ];
    prop::collection::vec(piece, 0..24).prop_map(|pieces| pieces.concat())
}

fn open(path: &Path, bytes: &[u8], format: &str, version: u32) -> Option<Source> {
    std::fs::write(path, bytes).unwrap();
    let job = serde_json::json!({
        "data": path, "format": format, "tokenizer": "builtin", "seq_len": 1, "stream_version": version,
        "on_error": "skip",
    });
    Source::of_job(&Job::parse(job.as_object().unwrap(), path).unwrap()).ok()
}

fn show(record: Result<Record, RecordError>) -> Option<String> {
    match record.map(|record| record.content) {
        Ok(Content::Blank) => None,
        Ok(Content::Text(text)) => Some(format!("text {text}")),
        Ok(Content::Ids(ids)) => Some(format!("{ids:?}")),
        Ok(Content::Example(example)) => Some(format!("{example:?}")),
        Err(cause) => Some(format!("bad {cause}")),
    }
}

fn in_order(source: &Source) -> Fuzzed {
    let mut found = Fuzzed::new();
    let walked = source.for_each_record(|locator, record| {
        found.extend(show(record).map(|shown| (locator, shown)));
        Continue(())
    });
    walked.map(|()| found).unwrap()
}

fn by_blocks(source: &Source) -> Fuzzed {
    let (mut found, mut scratch) = (Fuzzed::new(), Scratch::default());
    let mut _decoder = None;
    for mut visit in source.pass(None, 0).unwrap() {
        loop {
            let request = source.request(source.block_of(&visit));
            while !source.approach(&request) {}
            let read = source.read_block(&request, &mut scratch, |at, item| {
                let record = item.map(|item| match item {
                    Item::Record(record) => record,
                    Item::Stored { .. } => unreachable!("these files are text"),
                });
                found.extend(show(record).map(|shown| (at, shown)));
                Continue(())
            });
            _decoder = request.tape();
            if !read.unwrap().continues {
                break;
            }
            visit.part += 1;
        }
    }
    found
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).and_then(|()| encoder.finish()).unwrap()
}

proptest! {
    #![proptest_config(crate::testing::seeded())]

    #[test]
    fn every_way_to_read_a_text_gives_the_same_records(text in text(), format in select(FORMATS), version in 1..=2u32) {
        let folder = tempfile::tempdir().unwrap();
        let open = |name, bytes: &[u8]| open(&folder.path().join(name), bytes, format, version);
        let Some(plain) = open("a.json", text.as_bytes()) else { return Ok(()) };
        let expected = in_order(&plain);
        prop_assert_eq!(&by_blocks(&plain), &expected);
        prop_assert_eq!(&by_blocks(&open("a.json.gz", &gzip(text.as_bytes())).unwrap()), &expected);

        let packed = zstd::encode_all(text.as_bytes(), 1).unwrap();
        prop_assert_eq!(&by_blocks(&open("a.json.zst", &packed).unwrap()), &expected);

        for (locator, shown) in expected.iter().filter(|(_, shown)| !shown.starts_with("bad")) {
            let mut again = None;
            plain.read_from(*locator, |_, record| {
                again = show(record);
                Break(())
            }).unwrap();
            prop_assert_eq!(again.as_ref(), Some(shown));
            prop_assert!(!plain.describe(*locator, Lookup::Always).contains("byte"));
        }
    }

    #[test]
    fn damaged_bytes_end_in_records_or_errors(
        text in text(),
        format in select(FORMATS),
        storage in 0..4u8,
        changes in prop::collection::vec(any::<(prop::sample::Index, u8)>(), 0..3),
        cut: Option<prop::sample::Index>,
    ) {
        let mut bytes = match storage {
            0 => text.into_bytes(),
            1 => gzip(text.as_bytes()),
            2 => zstd::encode_all(text.as_bytes(), 1).unwrap(),
            _ => [0xfeff].into_iter().chain(text.encode_utf16()).flat_map(u16::to_le_bytes).collect(),
        };
        bytes.push(b'\n');
        changes.iter().for_each(|(at, byte)| *at.get_mut(&mut bytes) = *byte);
        bytes.truncate(cut.map_or(bytes.len() - 1, |cut| cut.index(bytes.len())));
        let folder = tempfile::tempdir().unwrap();
        let open = |version| open(&folder.path().join(format!("{version}.json")), &bytes, format, version);
        let (Some(first), Some(second)) = (open(1), open(2)) else { return Ok(()) };
        let (expected, sliced) = (in_order(&first), by_blocks(&second));
        prop_assert_eq!(&by_blocks(&first), &expected);
        // Slices give the text up to the damage, of which a buffered decoder loses some.
        let is_damaged = |found: &Fuzzed| found.iter().any(|(_, shown)| shown.contains(" archive is "));
        let sound_in = |found: &Fuzzed| found.len() - usize::from(is_damaged(found));
        // But they take zstd blocks whole, where a buffered decoder gives part of a raw one that is cut off.
        let is_cut_zstd = storage == 2 && is_damaged(&sliced);
        let sound = sound_in(&expected).min(if is_cut_zstd { sound_in(&sliced) } else { usize::MAX });
        prop_assert_eq!(&sliced[..sound.min(sliced.len())], &expected[..sound]);
        prop_assert!(!is_damaged(&sliced) || is_damaged(&expected));
    }
}

//! Text files, read by every path that there is, which must all agree.

use std::io::Write;
use std::ops::ControlFlow::Break;

use serde_json::json;

use super::files::{Found, by_blocks, in_order, open, show};
use super::input::{byte, pick};
use crate::blocks::Source;
use crate::format::Lookup;
use crate::frozen::{BLOCK_BYTES, HEAD_BYTES};

const FORMATS: &[&str] = &["auto", "json", "text", "lines", "paragraphs", "ids", "csv", "tsv"];
const NAMES: &[&str] = &["a.json", "a.txt", "a.csv", "a"];

/// Three bytes choose the format, the name and what is done; the rest is the file.
pub fn text(mut input: &[u8]) {
    let (format, name) = (pick(&mut input, FORMATS), pick(&mut input, NAMES));
    match byte(&mut input) % 8 {
        0 => check_sound(&stretched(input, HEAD_BYTES), name, format, 2),
        1 => check_damaged(&stretched(input, HEAD_BYTES), name, format),
        2 => check_damaged(&stretched(input, BLOCK_BYTES), name, format),
        _ => check_damaged(input, name, format),
    }
}

/// A form feed becomes enough spaces for the eighth byte after it to lie at `edge`, so that a short
/// input can straddle a buffer or a block.
fn stretched(input: &[u8], edge: u64) -> Vec<u8> {
    let Some(at) = memchr::memchr(b'\x0c', input) else { return input.to_vec() };
    [&input[..at], &vec![b' '; (edge as usize).saturating_sub(at + 8)], &input[at + 1..]].concat()
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).and_then(|()| encoder.finish()).unwrap()
}

fn zstd(bytes: &[u8]) -> Vec<u8> {
    zstd::bulk::compress(bytes, 1).unwrap()
}

fn is_in(source: &Source, compression: &str) -> bool {
    source.formats().any(|name| name.contains(compression))
}

/// Compression changes no record, and each record can be found again.
fn check_sound(text: &[u8], name: &str, format: &str, version: u32) {
    let (folder, settings) =
        (tempfile::tempdir().unwrap(), json!({"format": format, "stream_version": version}));
    let open = |ending, bytes: &[u8]| {
        open(folder.path(), &[(&format!("{name}{ending}"), bytes)], &settings)
    };
    // An archive inside an archive is not unpacked.
    let is_text = |plain: &Source| !is_in(plain, "gzip") && !is_in(plain, "zstd");
    let Some(plain) = open("", text).filter(is_text) else { return };
    let expected = in_order(&plain).unwrap();
    assert_eq!(by_blocks(&plain).unwrap(), expected);
    assert_eq!(by_blocks(&open(".gz", &gzip(text)).unwrap()).unwrap(), expected);
    assert_eq!(by_blocks(&open(".zst", &zstd(text)).unwrap()).unwrap(), expected);

    for (locator, shown) in expected.iter().filter(|(_, shown)| !shown.starts_with("bad")) {
        let mut again = None;
        let read = plain.read_from(*locator, |_, record| {
            again = show(record);
            Break(())
        });
        assert_eq!(read.map(|()| again).unwrap().as_ref(), Some(shown));
        assert!(!plain.describe(*locator, Lookup::Always).contains("byte"));
    }
}

/// Both stream versions find the same records, up to any damage in an archive.
fn check_damaged(bytes: &[u8], name: &str, format: &str) {
    let folders = [1, 2].map(|version| (version, tempfile::tempdir().unwrap()));
    let [Some(first), Some(second)] = folders.each_ref().map(|(version, folder)| {
        open(folder.path(), &[(name, bytes)], &json!({"format": format, "stream_version": version}))
    }) else {
        return;
    };
    let (expected, sliced) = (in_order(&first).unwrap(), by_blocks(&second).unwrap());
    assert_eq!(by_blocks(&first).unwrap(), expected);
    // Slices give the text up to the damage, of which a buffered decoder loses some.
    let is_damaged = |found: &Found| found.iter().any(|(_, shown)| shown.contains(" archive is "));
    let sound_in = |found: &Found| found.len() - usize::from(is_damaged(found));
    // But they take zstd blocks whole, where a buffered decoder gives part of a raw one that is cut off.
    let is_cut_zstd = is_in(&second, "zstd") && is_damaged(&sliced);
    let sound = sound_in(&expected).min(if is_cut_zstd { sound_in(&sliced) } else { usize::MAX });
    assert_eq!(sliced[..sound.min(sliced.len())], expected[..sound]);
    assert!(!is_damaged(&sliced) || is_damaged(&expected));
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::sample::select;

    use super::*;

    #[rustfmt::skip]
    const PIECES: &[&str] = &[
        "{\"text\": \"a\"}", "{\"text\": \"", "\"}", "{\"input_ids\": [1, 2], \"labels\": [", "-100", "]}",
        "{\n \"text\":\n", "{", "}", "[", "]", ",", ":", "\"", "\\", "\\ud800", "NaN", "1", "2 3", "é😀",
        "\n", "\n", "\n", "\n\n", "\r\n", "\r", " ", "\u{feff}", "\0",
    ];

    fn awkward_text() -> impl Strategy<Value = String> {
        // The long ones straddle the reader's first buffers, and at times a block.
        let piece = prop_oneof![
            200 => select(PIECES).prop_map(String::from),
            10 => (select(&[" ", "a", "\n"][..]), 1000..4200usize).prop_map(|(s, n)| s.repeat(n)),
            1 => (262_100..262_150usize).prop_map(|count| " ".repeat(count)),
        ];
        prop::collection::vec(piece, 0..24).prop_map(|pieces| pieces.concat())
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn every_way_to_read_a_text_gives_the_same_records(
            text in awkward_text(),
            format in select(FORMATS),
            version in 1..=2u32,
        ) {
            check_sound(text.as_bytes(), "a.json", format, version);
        }

        #[test]
        fn damaged_bytes_end_in_records_or_errors(
            text in awkward_text(),
            format in select(FORMATS),
            storage in 0..4u8,
            changes in prop::collection::vec(any::<(prop::sample::Index, u8)>(), 0..3),
            cut: Option<prop::sample::Index>,
        ) {
            let mut bytes = match storage {
                0 => text.into_bytes(),
                1 => gzip(text.as_bytes()),
                2 => zstd(text.as_bytes()),
                _ => [0xfeff].into_iter().chain(text.encode_utf16()).flat_map(u16::to_le_bytes).collect(),
            };
            bytes.push(b'\n');
            changes.iter().for_each(|(at, byte)| *at.get_mut(&mut bytes) = *byte);
            bytes.truncate(cut.map_or(bytes.len() - 1, |cut| cut.index(bytes.len())));
            check_damaged(&bytes, "a.json", format);
        }
    }
}

//! A quick way to the text of a usual JSON record, which is nearly all of that record's bytes.
//!
//! serde_json takes a branch that it cannot predict at each escape, and allocates for each record
//! that has one. So the text alone is unescaped here, and serde_json reads the rest. Any record that
//! is faulty or unusual is left to it whole.

use std::fmt;

use serde::de::{Deserializer, IgnoredAny, MapAccess, Visitor};

/// The bytes that are searched and copied at once.
const STRIDE: usize = 16;

/// For the byte after a backslash, what the two stand for; or 0.
const ESCAPED: [u8; 256] = {
    let (names, meanings) = (b"\"\\/bfnrt", b"\"\\/\x08\x0c\n\r\t");
    let (mut table, mut at) = ([0; 256], 0);
    while at < names.len() {
        table[names[at] as usize] = meanings[at];
        at += 1;
    }
    table
};

/// Replaces `text` by the string that the object `record` has under `key`. `None` says nothing about
/// the record, and leaves anything in `text`.
pub fn read(record: &str, key: &str, text: &mut String) -> Option<()> {
    if !key.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_') {
        return None;
    }
    let (key_start, inside) = memchr::memchr_iter(b'"', record.as_bytes()).find_map(|at| {
        let value = record[at + 1..].strip_prefix(key)?.strip_prefix("\":")?;
        Some((at, value.strip_prefix(' ').unwrap_or(value).strip_prefix('"')?))
    })?;
    let (before, after) = (&record[..record.len() - inside.len()], unescape(inside, text)?);
    if &record[..key_start] == "{" && after == "\"}" {
        return Some(());
    }
    // The record with that string emptied must be sound, and have that very string under the key.
    let len = text.len();
    text.extend([before, after]);
    let (emptied, place) = (&text[len..], text[len + before.len()..].as_ptr());
    let mut parser = serde_json::Deserializer::from_str(emptied);
    let found = parser.deserialize_map(LastUnder(key)).ok()??;
    (found.as_ptr() == place && parser.end().is_ok()).then(|| text.truncate(len))
}

/// Finds an object's last value under a key. It fails on a key or such a value that has an escape.
struct LastUnder<'a>(&'a str);

impl<'de> Visitor<'de> for LastUnder<'_> {
    type Value = Option<&'de str>;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut object: A) -> Result<Self::Value, A::Error> {
        let mut found = None;
        while let Some(key) = object.next_key::<&str>()? {
            if key == self.0 {
                found = Some(object.next_value()?);
            } else {
                object.next_value::<IgnoredAny>()?;
            }
        }
        Ok(found)
    }
}

/// Replaces `text` by the string whose inside starts `json`. Returns `json` from the closing quote on.
fn unescape<'a>(json: &'a str, text: &mut String) -> Option<&'a str> {
    let mut out = std::mem::take(text).into_bytes();
    out.resize(json.len() + STRIDE + 1, 0);
    let ends = copy_unescaped(json.as_bytes(), &mut out);
    out.truncate(ends.map_or(0, |(_, written)| written));
    // SAFETY: these are the characters of `json` up to a quote, with whole characters in the place
    // of escapes, which are ASCII.
    *text = unsafe { String::from_utf8_unchecked(out) };
    ends.map(|(read, _)| &json[read..])
}

/// Returns the numbers of bytes read and written before the closing quote.
fn copy_unescaped(json: &[u8], out: &mut [u8]) -> Option<(usize, usize)> {
    let (mut read, mut written) = (0, 0);
    loop {
        // A NUL is not allowed, so the padding stops a string that has no end.
        let (rest, mut padded) = (&json[read..], [0; STRIDE + 2]);
        let ahead = rest.first_chunk().unwrap_or_else(|| {
            padded[..rest.len()].copy_from_slice(rest);
            &padded
        });
        let (plain, to) = (plain_bytes(ahead), &mut out[written..][..=STRIDE]);
        let (has_stopped, meaning) = (plain < STRIDE, ESCAPED[usize::from(ahead[plain + 1])]);
        to[..STRIDE].copy_from_slice(&ahead[..STRIDE]);
        to[plain] = meaning;
        (read, written) = (read + plain, written + plain);
        // One number, so that the only branch is on what is rare.
        let is_odd = u8::from(ahead[plain] != b'\\') | u8::from(meaning == 0);
        if std::hint::black_box(is_odd & u8::from(has_stopped)) == 0 {
            read += 2 * usize::from(has_stopped);
            written += usize::from(has_stopped);
        } else if ahead[plain] == b'"' {
            return Some((read, written));
        } else {
            loop {
                let (char, len) = numbered_char(&json[read..])?;
                (read, written) =
                    (read + len, written + char.encode_utf8(&mut out[written..]).len());
                if !json[read..].starts_with(b"\\u") {
                    break;
                }
            }
        }
    }
}

/// How many of the first `STRIDE` bytes come before a quote, a backslash or a control character.
#[inline(always)]
fn plain_bytes(bytes: &[u8; STRIDE + 2]) -> usize {
    const ONES: u64 = u64::MAX / 0xff;
    // The first byte that is below `limit` gets its top bit, and none before it does.
    let below = |eight: u64, limit: u64| eight.wrapping_sub(ONES * limit) & !eight;
    let stops = |at: usize| {
        let eight = u64::from_le_bytes(bytes.as_chunks().0[at]);
        // Flipping this bit takes a quote to just past the control characters.
        let found = below(eight ^ (ONES * 2), 0x21) | below(eight ^ (ONES * u64::from(b'\\')), 1);
        u128::from(found & (ONES << 7))
    };
    (stops(0) | stops(1) << 64).trailing_zeros() as usize / 8
}

/// The character of the one or two `\u` escapes that `json` starts with, and their length.
fn numbered_char(json: &[u8]) -> Option<(char, usize)> {
    let unit = |at: usize| {
        let digits = json.get(at..at + 6)?.strip_prefix(b"\\u")?;
        digits.iter().try_fold(0, |unit, &it| Some(unit << 4 | HEX[usize::from(it)]?))
    };
    let first = unit(0)?;
    match char::from_u32(first.into()) {
        Some(char) => Some((char, 6)),
        None => Some((char::decode_utf16([first, unit(6)?]).next()?.ok()?, 12)),
    }
}

/// A table takes no branch on whether a digit is a letter.
const HEX: [Option<u16>; 256] = {
    let (mut table, mut byte) = ([None; 256], 0);
    while byte < 256 {
        if let Some(digit) = (byte as u8 as char).to_digit(16) {
            table[byte] = Some(digit as u16);
        }
        byte += 1;
    }
    table
};

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::Value;

    use super::*;

    fn text_of(record: &str) -> Option<String> {
        let mut text = "of the record before".to_owned();
        read(record, "text", &mut text).map(|()| text)
    }

    #[test]
    fn every_character_is_read_in_each_of_its_spellings() {
        let all = String::from_iter('\0'..=char::MAX);
        let numbered = all.encode_utf16().enumerate().map(|(at, unit)| match at % 2 {
            0 => format!("\\u{unit:04x}"),
            _ => format!("\\u{unit:04X}"),
        });
        for string in
            [Value::from(&*all).to_string(), format!("\"{}\"", String::from_iter(numbered))]
        {
            assert!(text_of(&format!("{{\"text\": {string}}}")).unwrap() == all);
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 3000, ..crate::testing::seeded() })]

        #[test]
        fn a_string_is_read_exactly_if_serde_json_reads_it(
            inside in r#"([x !#\[\]é語😀]{0,20}(\\["\\/bfnrt]|\\u00e9|\\ud83d\\ude00|\\ud83d|\\ude00|\\u|[\\"\x00\t\x1f\x7f0g])?){0,5}"#,
            before in r#"("id": 1, |"meta": \{"a": \["b"\]\},)?"#,
            after in r#"(\}|\}\r|, "meta": \{"text": 2\}\})"#,
        ) {
            let expected = serde_json::from_str::<String>(&format!("\"{inside}\"")).ok();
            prop_assert_eq!(text_of(&format!("{{{before}\"text\":\"{inside}\"{after}")), expected);
        }

        #[test]
        fn only_a_sound_records_last_text_at_the_top_is_taken(
            record in r#"[\{\[]?(("text"|"te\\u0078t"|"a\\"text"|"a"): ?(""|"1\\n"|"2|3|\{"text": "4"\}|\{),?){1,3}\}{0,2}"#
        ) {
            if let Some(text) = text_of(&record) {
                prop_assert_eq!(&serde_json::from_str::<Value>(&record).unwrap()["text"], &text);
            }
        }
    }
}

//! Finds the records in JSON that does not have one on each line: arrays, and pretty-printed
//! objects.
//!
//! It follows only strings and brackets, and leaves all judgement to the parser. After a broken
//! record it finds the next one where it can, so that one fault does not swallow the whole file.

use memchr::memchr3;

use super::scanned::Scanned;
use crate::frozen::MAX_TRACKED_DEPTH;

#[derive(Default)]
pub struct JsonValues {
    /// Whether the scanner is inside the outermost array, whose elements are the records.
    in_array: bool,
    in_record: bool,
    in_string: bool,
    after_backslash: bool,
    /// The record's open brackets.
    open: Vec<u8>,
    /// Brackets opened beyond [`MAX_TRACKED_DEPTH`], whose kinds are not kept.
    deeper: u64,
    /// The last byte outside strings that was not white space.
    last: u8,
}

impl JsonValues {
    pub fn new(in_array: bool) -> Self {
        Self { in_array, ..Self::default() }
    }

    /// Whether the text so far lacks a closing bracket or quote.
    pub fn is_open(&self) -> bool {
        self.in_array || self.in_string || !self.open.is_empty()
    }

    pub fn step(&mut self, text: &[u8]) -> Scanned {
        if !self.in_record {
            match text.iter().position(|&byte| !self.skips(byte)) {
                Some(0) => (self.in_record, self.last) = (true, 0),
                count => return Scanned::Skip(count.unwrap_or(text.len())),
            }
        }
        let Some(end) = self.end_of_record(text) else { return Scanned::Take(text.len()) };
        self.in_record = false;
        self.open.clear();
        Scanned::End(end)
    }

    /// Consumes a byte between records, or returns false if a record starts with it.
    fn skips(&mut self, byte: u8) -> bool {
        match byte {
            b'[' if !self.in_array => self.in_array = true,
            b']' if self.in_array => self.in_array = false,
            // The last three are a byte-order mark.
            b' ' | b'\t' | b'\r' | b'\n' | b',' | 0xef | 0xbb | 0xbf => {}
            _ => return false,
        }
        true
    }

    fn end_of_record(&mut self, text: &[u8]) -> Option<usize> {
        let mut at = 0;
        while at < text.len() {
            if self.in_string {
                at += self.end_of_string(&text[at..])?;
                if self.open.is_empty() {
                    return Some(at);
                }
                continue;
            }
            let byte = text[at];
            let in_a_word = self.open.is_empty() && self.last != 0;
            let within = self.open.last().filter(|_| self.deeper == 0);
            match byte {
                b',' | b'\n' | b'{' | b']' if in_a_word => return Some(at),
                // Only a key can come here, so the record lacks its end and this is the next.
                b'{' if within == Some(&b'{') && self.last != b':' => return Some(at),
                b'{' | b'[' if self.open.len() == MAX_TRACKED_DEPTH => self.deeper += 1,
                b'{' | b'[' => self.open.push(byte),
                b'}' | b']' if self.deeper > 0 => self.deeper -= 1,
                b']' if within == Some(&b'{') => {}
                b']' => drop(self.open.pop()),
                b'}' => while self.open.pop() == Some(b'[') {},
                b'"' => self.in_string = true,
                _ => {}
            }
            at += 1;
            if matches!(byte, b'}' | b']') && self.open.is_empty() {
                return Some(at);
            }
            if !matches!(byte, b' ' | b'\t' | b'\r' | b'\n') {
                self.last = byte;
            }
        }
        None
    }

    /// The length of the rest of the current string. No string has a raw line feed, so one ends it
    /// too.
    fn end_of_string(&mut self, text: &[u8]) -> Option<usize> {
        let mut at = 0;
        loop {
            if self.after_backslash {
                text.get(at)?;
                (at, self.after_backslash) = (at + 1, false);
            }
            at += memchr3(b'"', b'\\', b'\n', &text[at..])? + 1;
            if text[at - 1] != b'\\' {
                self.in_string = false;
                return Some(at);
            }
            self.after_backslash = true;
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::{Value, json};

    use super::*;

    /// The records of `text`, given to the scanner `piece` bytes at a time, and whether it is open.
    fn records(text: &[u8], piece: usize) -> (Vec<String>, bool) {
        let (mut scanner, mut records, mut record) = (JsonValues::default(), vec![], vec![]);
        for mut rest in text.chunks(piece) {
            while !rest.is_empty() {
                let step = scanner.step(rest);
                let (Scanned::Skip(count) | Scanned::Take(count) | Scanned::End(count)) = step;
                if !matches!(step, Scanned::Skip(_)) {
                    record.extend_from_slice(&rest[..count]);
                }
                if matches!(step, Scanned::End(_)) {
                    assert!(!record.is_empty(), "a record with no bytes would repeat for ever");
                    records.push(String::from_utf8_lossy(&std::mem::take(&mut record)).into());
                }
                rest = &rest[count..];
            }
        }
        (records, scanner.is_open())
    }

    fn value() -> impl Strategy<Value = Value> {
        let text = r#"[\]\[{}",:\\\na é]{0,6}"#;
        let leaf = prop_oneof![text.prop_map(Value::from), any::<i8>().prop_map(Value::from)];
        leaf.prop_recursive(4, 20, 3, move |inner| {
            prop_oneof![
                prop::collection::vec(inner.clone(), 0..3).prop_map(Value::from),
                (text, inner).prop_map(|(key, value)| json!({key: value, "z": null})),
            ]
        })
    }

    #[test]
    fn a_broken_record_spares_the_next() {
        for broken in [r#"{"a": 1"#, "{\"a\": \"b\n}", r#"{"a": [1}"#, r#"{"a": 1]}"#, "oops"] {
            let text = format!("[{broken},\n{{\"ok\": 1}}]");
            let (found, is_open) = records(text.as_bytes(), 3);
            assert_eq!((found.len(), &*found[1], is_open), (2, r#"{"ok": 1}"#, false), "{broken}");
        }
    }

    #[test]
    fn nesting_of_any_depth_is_one_record() {
        let deep = format!("{}1{}", r#"{"a":["#.repeat(5000), "]}".repeat(5000));
        assert_eq!(records(format!("[{deep},{deep}]").as_bytes(), 999).0, [deep.clone(), deep]);
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn an_array_gives_its_elements(
            values in prop::collection::vec(value(), 0..5), pretty: bool, piece in 1..20usize
        ) {
            let array = Value::from(values.clone());
            let text = if pretty { format!("{array:#}") } else { array.to_string() };
            let (found, is_open) = records(text.as_bytes(), piece);
            let found: Vec<Value> = found.iter().map(|text| text.parse().unwrap()).collect();
            prop_assert_eq!((found, is_open), (values, false));
        }

        #[test]
        fn any_text_is_cut_alike_in_pieces_of_any_size(
            text in r#"[\]\[{}",:\\\n1 ]{0,40}"#, piece in 1..8usize
        ) {
            prop_assert_eq!(records(text.as_bytes(), piece), records(text.as_bytes(), 64));
        }
    }
}

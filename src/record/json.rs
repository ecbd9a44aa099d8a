//! The text or the ids in one JSON record. Other fields are skipped without being built.

use std::cell::Cell;
use std::fmt;

use serde::de::{DeserializeSeed, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde_json::Value;

use super::error::{RecordError, bad, syntax_error};
use super::example::KeySet;
use super::forms::rivals::{self, Rivals};
use super::forms::{self, CleanExample};
use super::ids::{BESIDE_KEYS, Columns, IDS_KEY, OLDEST_BESIDE_KEYS, faulty_list};
use super::repair;
use super::revision::{Revision, Revisions};
use super::rules::{Rules, Syntax};
use crate::job::TEXT_KEY;
use crate::text::{excerpt, quoted_list};

/// What a record turned out to be. Text and ids are left in the caller's buffers.
pub enum ParsedJson {
    Text {
        had_surrogates: bool,
    },
    Ids(Revisions),
    /// An example, and whether it had lone surrogates.
    Example(CleanExample, bool),
}

pub fn parse(
    record: &str,
    rules: Rules,
    text: &mut String,
    columns: &mut Columns,
) -> Result<ParsedJson, RecordError> {
    parse_strictly(record, None, rules, text, columns).unwrap_or_else(|_| {
        let (strict, had_surrogates) = repair::to_strict_json(record);
        let repaired = Some(Repaired { original: record, had_surrogates });
        parse_strictly(&strict, repaired, rules, text, columns).map_err(|it| syntax_error(&it))?
    })
}

/// What a record was before it was made strict JSON.
#[derive(Clone, Copy)]
struct Repaired<'a> {
    original: &'a str,
    had_surrogates: bool,
}

/// The outer error is invalid JSON, which a repair may cure. The inner error is final.
fn parse_strictly(
    record: &str,
    repaired: Option<Repaired>,
    rules: Rules,
    text: &mut String,
    columns: &mut Columns,
) -> serde_json::Result<Result<ParsedJson, RecordError>> {
    let had_surrogates = repaired.is_some_and(|it| it.had_surrogates);
    let is_messages = rules.may_hold_examples() && holds_objects(record);
    let is_bare =
        rules.syntax == Syntax::JsonArray && record.starts_with(['"', '[']) && !is_messages;
    let rivals = &Cell::new(Rivals::default());
    let mut search = |key: &str, numbers: Option<&mut Vec<i64>>, takes_booleans| {
        let key = Some(key).filter(|_| !is_bare);
        if let Some(key) = key.filter(|key| numbers.is_none() && !key.contains('.'))
            && let Some(found) = find_text(record, key, text, rivals)
        {
            return Ok(found);
        }
        let mut parser = serde_json::Deserializer::from_str(record);
        let found =
            KeySearch { key, text, numbers, takes_booleans, rivals }.deserialize(&mut parser)?;
        parser.end().map(|()| found)
    };
    let mut found = ("", FoundValue::Nothing);
    for key in rules.keys() {
        // The search for the text has seen every key, so an example is not read through again.
        if (found.0, key) == (TEXT_KEY, IDS_KEY) && !rivals.get().ids {
            break;
        }
        let holds_ids = rules.may_hold_ids(key) || (is_bare && !rules.text_only);
        found = (key, search(key, holds_ids.then_some(&mut columns.ids), false)?);
        if !matches!(found.1, FoundValue::Nothing) {
            break;
        }
    }
    let is_vacant = matches!(found.1, FoundValue::Nothing | FoundValue::Other("null"));
    if is_vacant
        && rules.may_hold_examples()
        && !is_bare
        && let Some(found) = find_example(record, repaired, rules)?.transpose()
    {
        return Ok(found.map(|example| ParsedJson::Example(example, had_surrogates)));
    }
    if rivals.get().are_possible(found.0)
        && matches!(found.1, FoundValue::Text | FoundValue::Numbers { .. })
        && rules.may_have_rivals(found.0)
        && let Ok(whole) = serde_json::from_str(record)
        && let Err(error) = rivals::check_record(&whole, found.0, rules.ignored)
    {
        return Ok(Err(error));
    }
    Ok(match found {
        (key, FoundValue::Text) if key != IDS_KEY || is_bare => {
            Ok(ParsedJson::Text { had_surrogates })
        }
        (_, FoundValue::Numbers { .. }) => {
            columns.beside.clear();
            let quotes: Vec<_> = memchr::memchr_iter(b'"', record.as_bytes()).collect();
            let is_named =
                |key: &&&str| quotes.iter().any(|at| record[at + 1..].starts_with(**key));
            let mut revisions = Revisions::default();
            for &key in BESIDE_KEYS.iter().filter(is_named) {
                let mut numbers = Vec::with_capacity(columns.ids.len());
                // A label that is no list belongs to the whole record, as a class does.
                match search(key, Some(&mut numbers), key.contains("mask"))? {
                    FoundValue::Numbers { has_booleans } => {
                        let was_refused = has_booleans && OLDEST_BESIDE_KEYS.contains(&key);
                        revisions.note_if(was_refused, Revision::BooleanMask);
                        columns.beside.push((key, numbers));
                    }
                    FoundValue::Stray(value) => {
                        return Ok(Err(faulty_list(key, stray(key, &value)).by(revisions)));
                    }
                    _ => {}
                }
            }
            Ok(ParsedJson::Ids(revisions))
        }
        (key, FoundValue::Stray(value)) => Err(stray(key, &value)),
        (IDS_KEY, FoundValue::Text) => Err(bad!("{IDS_KEY:?} is a string, not a list of ids")),
        (IDS_KEY, FoundValue::Other(what)) => Err(bad!("{IDS_KEY:?} is {what}, not a list of ids")),
        (key, FoundValue::Other(what)) => Err(bad!("{key:?} is {what}, not a string")),
        _ => Err(missing_key(record, rules)),
    })
}

/// The search in a sound object that has a text under `key`, or nothing.
///
/// sonic-rs undoes escapes in two thirds of serde_json's time, which is a twentieth of the whole job.
/// Its deserializer grows a buffer anew for each record, so its parser is called directly.
/// serde_json reads everything else, so that numbers and messages come from one parser.
fn find_text(
    record: &str,
    key: &str,
    text: &mut String,
    rivals: &Cell<Rivals>,
) -> Option<FoundValue> {
    type SonicParser<'a> = sonic_rs::parser::Parser<sonic_rs::Read<'a>>;
    let pass = |parser: &mut SonicParser, mark| parser.skip_space().filter(|&it| it == mark);
    let parser = &mut SonicParser::new(sonic_rs::Read::from(record));
    let (unescaped, mut found) = (&mut Vec::with_capacity(record.len() + 64), FoundValue::Nothing);
    pass(parser, b'{')?;
    loop {
        pass(parser, b'"')?;
        let name = parser.parse_str(unescaped).ok()?;
        rivals.update(|rivals| rivals.with(&name));
        let is_sought = *name == *key;
        pass(parser, b':')?;
        if is_sought {
            pass(parser, b'"')?;
            parser.parse_str(unescaped).ok()?.clone_into(text);
            found = FoundValue::Text;
        } else {
            parser.skip_one(true).ok()?;
        }
        match parser.skip_space()? {
            b',' => {}
            b'}' => return parser.skip_space().is_none().then_some(found),
            _ => return None,
        }
    }
}

fn holds_objects(record: &str) -> bool {
    record.strip_prefix('[').is_some_and(|rest| rest.trim_ascii_start().starts_with('{'))
}

fn find_example(
    record: &str,
    repaired: Option<Repaired>,
    rules: Rules,
) -> serde_json::Result<Result<Option<CleanExample>, RecordError>> {
    let find = |json| {
        let find = if rules.wants_pairs { forms::find_pair } else { forms::find };
        Ok(find(&serde_json::from_str(json)?, rules.example_keys, rules.ignored, record.len()))
    };
    let Some(Repaired { original, .. }) = repaired else { return find(record) };
    let with_nulls = repair::to_json_with_nulls(original);
    let mut found = find(&with_nulls)?;
    // `record` has a number for each NaN, so it tells whether any NaN lies within the example.
    if with_nulls != record
        && let with_numbers = find(record)?
        && with_numbers != found
    {
        let before = with_numbers
            .map_or_else(|it| it.revisions, |it| it.map(|it| it.revisions).unwrap_or_default());
        if let Ok(Some(CleanExample { revisions, .. })) | Err(RecordError { revisions, .. }) =
            &mut found
        {
            revisions.forget(revisions.accepting());
            *revisions |= before.accepting();
            revisions.note(Revision::NanIsNull);
        }
    }
    Ok(found)
}

fn stray(key: &str, value: &str) -> RecordError {
    bad!("{key:?} holds {value}, which is not a whole number")
}

/// The key that is tried first, and the settings that choose it, for an error message.
fn sought(rules: Rules) -> (String, &'static str) {
    match (rules.keys().next(), KeySet::all(rules.example_keys).next()) {
        _ if rules.wants_pairs => (r#""chosen" with "rejected""#.into(), "objective, or template"),
        (None, Some(KeySet::Messages(key))) => (format!("{key:?}"), "messages_key"),
        (None, Some(KeySet::Pair([prompt, completion]))) => {
            (format!("{prompt:?} with {completion:?}"), "prompt_key and completion_key")
        }
        (Some(key), _) if rules.may_hold_examples() => {
            (format!("{key:?}"), "text_key, or prompt_key and completion_key, or template")
        }
        (key, _) => (format!("{:?}", key.unwrap_or_default()), "text_key"),
    }
}

/// Why a table with these `columns` gives no documents.
pub fn missing_column(columns: impl IntoIterator<Item = impl AsRef<str>>, rules: Rules) -> String {
    let (key, setting) = sought(rules);
    format!("no column {key}; its columns are {} (see {setting})", quoted_list(columns))
}

fn missing_key(line: &str, rules: Rules) -> RecordError {
    type Keys = std::collections::BTreeMap<String, IgnoredAny>;
    let Ok(found) = serde_json::from_str::<Keys>(line) else {
        return bad!("the record is not a JSON object: {}", excerpt(line.trim()));
    };
    let ((key, setting), keys) = (sought(rules), quoted_list(found.keys()));
    bad!("no key {key} in this record; its keys are {keys} (see {setting})")
}

enum FoundValue {
    Nothing,
    Text,
    Numbers {
        has_booleans: bool,
    },
    /// The first element of a list of numbers that is not one.
    Stray(String),
    Other(&'static str),
}

/// Looks for `key` in a value; with no key left, the value itself is what was sought.
struct KeySearch<'a> {
    key: Option<&'a str>,
    text: &'a mut String,
    /// The buffer for a list of numbers, if the value may be one.
    numbers: Option<&'a mut Vec<i64>>,
    /// Whether `true` and `false` in that list are 1 and 0.
    takes_booleans: bool,
    /// The other keys that were met.
    rivals: &'a Cell<Rivals>,
}

impl KeySearch<'_> {
    fn other<E>(&self, what: &'static str) -> Result<FoundValue, E> {
        Ok(if self.key.is_none() { FoundValue::Other(what) } else { FoundValue::Nothing })
    }
}

impl<'de> DeserializeSeed<'de> for KeySearch<'_> {
    type Value = FoundValue;

    fn deserialize<D: Deserializer<'de>>(self, parser: D) -> Result<FoundValue, D::Error> {
        parser.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for KeySearch<'_> {
    type Value = FoundValue;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a JSON value")
    }

    fn visit_str<E>(self, value: &str) -> Result<FoundValue, E> {
        if self.key.is_some() {
            return Ok(FoundValue::Nothing);
        }
        self.text.clear();
        self.text.push_str(value);
        Ok(FoundValue::Text)
    }

    /// If a key comes twice, its later value counts, as in Python.
    fn visit_map<A: MapAccess<'de>>(mut self, mut object: A) -> Result<FoundValue, A::Error> {
        let Some(key) = self.key else {
            IgnoredAny.visit_map(object)?;
            return self.other("an object");
        };
        let mut found = FoundValue::Nothing;
        while let Some(matched) = object.next_key_seed(KeyPrefix(key, self.rivals))? {
            let rest = match matched {
                Some(len) => key[len..].strip_prefix('.'),
                None => {
                    object.next_value::<IgnoredAny>()?;
                    continue;
                }
            };
            let numbers = self.numbers.as_deref_mut();
            match object.next_value_seed(KeySearch {
                key: rest,
                text: self.text,
                numbers,
                takes_booleans: self.takes_booleans,
                rivals: self.rivals,
            })? {
                FoundValue::Nothing => {}
                something => found = something,
            }
        }
        Ok(found)
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut list: A) -> Result<FoundValue, A::Error> {
        let Some(numbers) = self.numbers.take().filter(|_| self.key.is_none()) else {
            IgnoredAny.visit_seq(list)?;
            return self.other("a list");
        };
        numbers.clear();
        let mut has_booleans = false;
        while let Some(element) = list.next_element::<Value>()? {
            // pandas writes 5.0 for 5.
            let whole = || element.as_f64().filter(|number| number.fract() == 0.0);
            let flag = || element.as_bool().filter(|_| self.takes_booleans).map(i64::from);
            let Some(number) =
                element.as_i64().or_else(|| whole().map(|number| number as i64)).or_else(flag)
            else {
                IgnoredAny.visit_seq(list)?;
                let shown =
                    if element.is_f64() { "a fraction or NaN".into() } else { element.to_string() };
                return Ok(FoundValue::Stray(excerpt(&shown)));
            };
            has_booleans |= element.is_boolean();
            numbers.push(number);
        }
        Ok(FoundValue::Numbers { has_booleans })
    }

    fn visit_unit<E>(self) -> Result<FoundValue, E> {
        self.other("null")
    }

    fn visit_bool<E>(self, _: bool) -> Result<FoundValue, E> {
        self.other("a boolean")
    }

    fn visit_u64<E>(self, _: u64) -> Result<FoundValue, E> {
        self.other("a number")
    }

    fn visit_i64<E>(self, _: i64) -> Result<FoundValue, E> {
        self.other("a number")
    }

    fn visit_f64<E>(self, _: f64) -> Result<FoundValue, E> {
        self.other("a number")
    }
}

/// The length of an object's key, if it is the wanted key or that key up to one of its dots.
struct KeyPrefix<'a>(&'a str, &'a Cell<Rivals>);

impl<'de> DeserializeSeed<'de> for KeyPrefix<'_> {
    type Value = Option<usize>;

    fn deserialize<D: Deserializer<'de>>(self, parser: D) -> Result<Self::Value, D::Error> {
        parser.deserialize_str(self)
    }
}

impl Visitor<'_> for KeyPrefix<'_> {
    type Value = Option<usize>;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a key")
    }

    fn visit_str<E>(self, name: &str) -> Result<Self::Value, E> {
        self.1.update(|rivals| rivals.with(name));
        let rest = self.0.strip_prefix(name);
        Ok(rest.filter(|rest| rest.is_empty() || rest.starts_with('.')).map(|_| name.len()))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn text_of(line: &str, key: &str) -> Result<String, RecordError> {
        let (syntax, example_keys) = (Syntax::JsonLines, &Default::default());
        let rules = Rules {
            syntax,
            text_key: key,
            example_keys,
            ignored: &Default::default(),
            prefer_ids: false,
            text_only: false,
            wants_pairs: false,
            was_utf16: false,

            steps: Default::default(),
        };
        let mut text = String::new();
        parse(line, rules, &mut text, &mut Columns::default()).map(|_| text)
    }

    #[test]
    fn dots_go_into_objects_or_belong_to_a_key() {
        assert_eq!(text_of(r#"{"a": {"x": 1, "b": "in"}, "ab": 2}"#, "a.b").unwrap(), "in");
        assert_eq!(text_of(r#"{"a.b": "flat", "a": 1}"#, "a.b").unwrap(), "flat");
        assert_eq!(text_of(r#"{"text": "1", "te\u0078t": "2"}"#, "text").unwrap(), "2");
    }

    #[test]
    fn what_python_writes_is_read() {
        let line =
            r#"{"s": NaN, "l": [-Infinity, Infinity], "text": "NaN \\ud800 \ud83d\ude00 \udc00"}"#;
        assert_eq!(text_of(line, "text").unwrap(), "NaN \\ud800 😀 \u{fffd}");
    }

    #[test]
    fn every_character_is_read_in_each_of_its_spellings() {
        let all = String::from_iter('\0'..=char::MAX);
        let numbered = String::from_iter(all.encode_utf16().map(|unit| format!("\\u{unit:04X}")));
        for string in [Value::from(&*all).to_string(), format!("\"{numbered}\"")] {
            assert!(text_of(&format!("{{\"text\": {string}}}"), "text").unwrap() == all);
        }
        assert!(text_of("{\"text\": \"a\tb\"}", "text").is_err());
    }

    #[test]
    fn deep_nesting_in_other_fields_needs_no_stack() {
        let line =
            format!(r#"{{"x": {}{}, "text": "ok"}}"#, "[".repeat(99_999), "]".repeat(99_999));
        assert_eq!(text_of(&line, "text").unwrap(), "ok");
        assert!(text_of(&"[".repeat(99_999), "text").is_err());
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn any_string_comes_back(text: String, other: String) {
            let line = serde_json::json!({"before": {"text": other}, "text": text}).to_string();
            prop_assert_eq!(text_of(&line, "text").unwrap(), text);
        }

        #[test]
        fn the_two_parsers_accept_the_same_texts(
            at in 0..90usize,
            cut in 0..3usize,
            put in r#"("|\\|\\u|d800|\t|\x00|,|:|\{|\}|\[|\]|0|-|\.|e|"text"){1,2}"#,
        ) {
            let mut line = r#"{"a": [1, -2.5e3, {"b": null}, "s\\\u0041"], "text": "x\n\ud83d\ude00", "c": {"d": true}}   "#.to_owned();
            line.replace_range(at..at + cut, &put);
            let mut text = String::new();
            if let Some(FoundValue::Text) = find_text(&line, "text", &mut text, &Cell::default()) {
                #[derive(serde::Deserialize)]
                struct Fields { text: String }
                prop_assert_eq!(serde_json::from_str::<Fields>(&line).unwrap().text, text);
            }
        }

        #[test]
        fn broken_lines_agree_with_a_whole_parse(
            line in r#"\{?("text"|"a"|:|,|\[|\]|\{|\}|"|\\|\\u|d800|é|NaN|1| ){0,12}\}?"#
        ) {
            let strict = repair::to_strict_json(&line).0;
            let whole = serde_json::from_str::<serde_json::Value>(&strict).ok();
            let expected = whole.as_ref().and_then(|value| value.get("text")?.as_str());
            let found = text_of(&line, "text").ok();
            prop_assert_eq!(found.as_deref(), expected);
        }
    }
}

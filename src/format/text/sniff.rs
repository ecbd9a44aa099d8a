//! Tells a text file's compression, encoding and syntax from its first bytes and its name.

use std::io::{self, BufRead, Read};
use std::sync::Arc;

use super::csv;
use super::decode::{Coding, Encoding};
use super::sliced::Compression;
use super::zstd_frames;
use crate::error::Result;
use crate::format::names::{self, has_extension};
use crate::format::refusal::{CONVERT, FETCH_AGAIN, LONE_BIN, RECODE, Verdict};
use crate::format::{DataFile, OpenError};
use crate::frozen::{HEAD_BYTES, LINE_BYTES, MAX_BLANK_BYTES};
use crate::job::Format;
use crate::record::forms;
use crate::record::rules::{Rules, Syntax};
use crate::storage::{Object, Sequential};
use crate::text::{BYTE_ORDER_MARK, without_bom};

const NUMBERS: Verdict =
    ("numbers, which may be token ids or text to tokenize", "set format to \"ids\" or \"text\"");
const TABS: Verdict = (
    "a table with tabs, by its first lines",
    "name it .tsv; or, for one document, set format to \"text\"",
);
const COMMAS: Verdict = (
    "a CSV table, by its first lines",
    "name it .csv; or, for one document, set format to \"text\"",
);
const WEB_PAGE: Verdict = ("a web page", "download the data file itself");

/// A file's first bytes, decompressed.
#[derive(Default)]
pub struct Head {
    pub bytes: Vec<u8>,
    compression: Compression,
    /// The window of the file's first zstd frame, or 0.
    pub window_bytes: u64,
}

impl Head {
    /// Opens and reads the file just once, since a job of many small files waits for each.
    pub fn read(file: &Arc<Object>) -> Result<Self> {
        let mut stored = Sequential::new(file.clone(), 0);
        let start = stored.fill_buf().map_err(|cause| file.read_error(cause))?;
        let window_bytes = zstd_frames::first_window(start);
        let compression = match start {
            [0x1f, 0x8b, ..] => Compression::Gzip,
            // The second is a skippable frame, with which pzstd starts.
            [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => Compression::Zstd,
            _ => Compression::None,
        };
        let coding = Coding { compression, ..Coding::default() };
        Ok(Self {
            bytes: read_head(file, coding, stored, 0, HEAD_BYTES)?,
            compression,
            window_bytes,
        })
    }

    /// Whether the bytes have no control characters but white space. Every binary format has some.
    pub fn is_printable(&self) -> bool {
        self.bytes.iter().all(|byte| !byte.is_ascii_control() || byte.is_ascii_whitespace())
    }

    pub fn is_compressed(&self) -> bool {
        self.compression != Compression::None
    }
}

/// The flag is whether the file starts like one array, but has a list of messages on each line.
pub fn sniff(
    file: &DataFile,
    head: Head,
    rules: Rules,
) -> Result<(Coding, Syntax, bool), OpenError> {
    if file.format == Format::Megatron {
        return Err(LONE_BIN.into());
    }
    if file.size() == 0 && names::uncompressed(&file.path) != file.path {
        return Err(("empty, so it is not a valid archive", FETCH_AGAIN).into());
    }
    let Head { bytes: mut head, compression, .. } = head;
    let mut coding = Coding { compression, ..Coding::default() };
    let again = || Sequential::new(file.object.clone(), 0);
    // Ids of 16 bits would pass for UTF-16.
    if !has_extension(&file.path, &["bin"]) {
        coding.encoding = match head[..] {
            [0xff, 0xfe, ..] | [1..0x80, 0, 1..0x80, 0, ..] => Encoding::Utf16Le,
            [0xfe, 0xff, ..] | [0, 1..0x80, 0, 1..0x80, ..] => Encoding::Utf16Be,
            _ => Encoding::Utf8,
        };
    }
    if coding.encoding != Encoding::Utf8 {
        head = read_head(file, coding, again(), 0, HEAD_BYTES)?;
    }
    // A return at the very end may be the first half of a pair.
    let has_bare_returns = |text: &[u8], asked: u64| {
        text[..text.len().min(asked as usize - 1)].contains(&b'\r') && !text.contains(&b'\n')
    };
    // Unless line ends divide the text into documents, a wrong guess is harmless or gives an error.
    // So only then is it worth reading further in each of many files.
    let divides = matches!(file.format, Format::Lines | Format::Paragraphs);
    let is_undecided = head.len() == HEAD_BYTES as usize && !head.contains(&b'\n');
    coding.bare_returns = match is_undecided && (divides || head.contains(&b'\r')) {
        true => has_bare_returns(&read_head(file, coding, again(), 0, LINE_BYTES)?, LINE_BYTES),
        false => has_bare_returns(&head, HEAD_BYTES),
    };
    if head.len() == HEAD_BYTES as usize && head.trim_ascii().len() < head.len() / 2 {
        head = read_head(file, coding, again(), MAX_BLANK_BYTES, HEAD_BYTES)?;
    }
    let (start, is_cut) = (String::from_utf8_lossy(&head), head.len() == HEAD_BYTES as usize);
    let head = FirstLines::new(&start, if coding.bare_returns { '\r' } else { '\n' });
    let syntax = match file.format {
        Format::Text => Syntax::Whole,
        Format::Lines => Syntax::Lines,
        Format::Paragraphs => Syntax::Paragraphs,
        Format::Ids => Syntax::IdLines,
        format
            if head.is_web_page()
                && (format.is_delimited() || matches!(format, Format::Json | Format::Jsonl)) =>
        {
            return Err(WEB_PAGE.into());
        }
        format if format.is_delimited() => Syntax::Cells,
        Format::Json | Format::Jsonl => head.json_syntax(),
        _ => head.syntax(file, rules.prefer_ids)?,
    };
    if file.format == Format::Auto
        && syntax == Syntax::Whole
        && let Some(delimiter) =
            csv::delimiter_of(&start, is_cut, coding.encoding != Encoding::Utf8, rules)
    {
        return Err(if delimiter == b'\t' { TABS } else { COMMAS }.into());
    }
    let finds_messages = rules.may_hold_examples() && !rules.example_keys.is_set();
    let is_bare_lists = syntax == Syntax::JsonArray
        && finds_messages
        && rules.steps.template.is_none()
        && head.has_message_lists();
    let syntax = if is_bare_lists { Syntax::JsonLines } else { syntax };
    if matches!(syntax, Syntax::Whole | Syntax::Lines | Syntax::Paragraphs) && head.is_wide_text() {
        return Err(("UTF-16 text without a byte-order mark, or binary data", RECODE).into());
    }
    Ok((coding, syntax, is_bare_lists))
}

/// The first `bytes` of text after up to `blank_bytes` of white space. A damaged archive gives what
/// it can: its damage is reported when the stream gets there.
fn read_head(
    file: &Object,
    coding: Coding,
    stored: Sequential,
    blank_bytes: u64,
    bytes: u64,
) -> Result<Vec<u8>> {
    let mut head = Vec::with_capacity(HEAD_BYTES.min(8 * file.size()) as usize);
    let mut text = coding.decode(stored).map_err(|cause| file.read_error(cause))?;
    let read = skip_blank(text.by_ref().take(blank_bytes))
        .and_then(|()| text.take(bytes).read_to_end(&mut head));
    if let Err(cause) = read {
        coding.damage(file, &cause)?;
    }
    Ok(head)
}

fn skip_blank(mut text: impl BufRead) -> io::Result<()> {
    loop {
        let piece = text.fill_buf()?;
        let rest = piece.strip_prefix(BYTE_ORDER_MARK.as_bytes()).unwrap_or(piece);
        match piece.len() - rest.trim_ascii_start().len() {
            0 => return Ok(()),
            blank => text.consume(blank),
        }
    }
}

/// The first lines of a text that are not blank.
struct FirstLines<'a> {
    lines: Vec<&'a str>,
}

impl<'a> FirstLines<'a> {
    fn new(text: &'a str, line_end: char) -> Self {
        let lines = text.split(line_end);
        let lines = lines.map(|line| without_bom(line).trim_ascii_end());
        Self { lines: lines.filter(|line| !line.is_empty()).collect() }
    }

    fn syntax(&self, file: &DataFile, prefer_ids: bool) -> Result<Syntax, Verdict> {
        let named = |known| has_extension(names::uncompressed(&file.path), known);
        let opening = self.opening();
        let opens_with = |starts: [&str; 2]| starts.iter().any(|start| opening.starts_with(start));
        let is_json = match named(names::PROSE) {
            true => opens_with(["{\"", "[{"]) && self.starts_with_valid_json(),
            false => opens_with(["{\"", "[{"]) || opens_with(["{}", "[]"]),
        };
        if is_json {
            Ok(self.json_syntax())
        } else if named(names::TABLES) && !self.is_web_page() {
            Ok(Syntax::Cells)
        } else if named(&["ids"]) || (prefer_ids && self.is_numbers()) {
            Ok(Syntax::IdLines)
        } else if !named(names::JSON) && self.is_numbers() {
            Err(NUMBERS)
        } else if named(names::PROSE) {
            Ok(Syntax::Whole)
        } else if self.is_web_page() {
            Err(WEB_PAGE)
        } else if named(&["bin", "idx"]) {
            Err(LONE_BIN)
        } else if named(names::JSON)
            || opening.is_empty()
            || opening.starts_with('[')
            || self.lines.iter().any(|line| line.starts_with("{\""))
        {
            Ok(self.json_syntax())
        } else if named(&["parquet"]) || self.lines.iter().any(|line| line.contains('\0')) {
            Err(("binary data of no format that is read", CONVERT))
        } else {
            Err((
                "not JSON, and not named .txt",
                "for plain text, set format to \"text\", \"lines\" or \"paragraphs\"",
            ))
        }
    }

    fn is_web_page(&self) -> bool {
        let opening = self.opening().to_lowercase();
        ["<!doctype", "<html"].iter().any(|tag| opening.starts_with(tag))
    }

    /// Whether the lines have as many NULs as Latin text has in UTF-16.
    fn is_wide_text(&self) -> bool {
        let bytes = || self.lines.iter().flat_map(|line| line.bytes());
        bytes().filter(|&byte| byte == 0).count() > bytes().count().max(16) / 3
    }

    /// The first characters that are not white space.
    fn opening(&self) -> String {
        let characters = self.lines.iter().flat_map(|line| line.chars());
        characters.filter(|c| !c.is_ascii_whitespace()).take(9).collect()
    }

    /// Prose may open with a brace, but does not go on as JSON does.
    fn starts_with_valid_json(&self) -> bool {
        let text = crate::record::to_strict_json(&self.lines.join("\n")).0;
        let mut values =
            serde_json::Deserializer::from_str(&text).into_iter::<serde::de::IgnoredAny>();
        values.next().is_some_and(|first| first.err().is_none_or(|cause| cause.is_eof()))
            || self.lines.iter().all(|line| line.starts_with('{'))
    }

    fn json_syntax(&self) -> Syntax {
        let first = self.lines.first().map_or("", |line| line.trim_ascii_start());
        let second = self.lines.get(1).copied();
        // JSON Lines stays what it is if its first line is broken.
        let record_follows = second.is_some_and(|line| line.starts_with('{'));
        let opening = self.opening();
        let holds_records =
            opening.len() == 1 || opening.get(1..2).is_some_and(|next| "{[\"]".contains(next));
        if first.starts_with('[') && holds_records && !(first.ends_with(']') && record_follows) {
            Syntax::JsonArray
        } else if first.starts_with('{')
            && !first.ends_with('}')
            && second.is_some()
            && !record_follows
        {
            Syntax::JsonValues
        } else {
            Syntax::JsonLines
        }
    }

    /// Whether each line is a conversation, with no object around its messages.
    fn has_message_lists(&self) -> bool {
        let is_a_line = self.lines.get(1).is_none_or(|line| line.starts_with('['));
        is_a_line && self.lines.first().is_some_and(|line| forms::starts_message_list(line))
    }

    /// Whether each line is a list of numbers and nothing else.
    fn is_numbers(&self) -> bool {
        let is_list = |line: &&str| {
            let line = line.trim_ascii_start();
            let line = line.strip_prefix('[').map_or(line, |line| line.trim_end_matches(']'));
            let allowed = |byte: u8| byte.is_ascii_digit() || b" \t,-".contains(&byte);
            line.bytes().all(allowed)
        };
        let has_digits = |line: &&str| line.bytes().any(|byte| byte.is_ascii_digit());
        self.lines.first().is_some_and(has_digits) && self.lines.iter().all(is_list)
    }
}

//! Tells a file's format from its first bytes and, where they leave a choice, from its name.
//!
//! What is not read is refused here by name, or `on_error="skip"` would pass over it line by line.

use std::io::{self, BufRead, Read};
use std::sync::Arc;

use super::names::{self, has_extension};
use crate::error::{Error, Result, error};
use crate::format::text::decode::{Compression, Encoding, Storage};
use crate::frozen::{HEAD_BYTES, LINE_BYTES, MAX_BLANK_BYTES};
use crate::job::Format;
use crate::record::parser::{BYTE_ORDER_MARK, Syntax};
use crate::storage::file::{DataFile, Stored, failure};

const PARQUET: &[u8] = b"PAR1";

type Refusal = (&'static str, &'static str);

const DECOMPRESS: &str = "decompress it first, or compress it with zstd or gzip";
const UNPACK: &str = "unpack it first";
const CONVERT: &str = "convert it to JSON Lines or Parquet";
const RECODE: &str = "save it as UTF-8";
/// The older dataset classes get this too, and they have no such setting.
const ANY_FORMAT: &str = "read it with a Loader or a command, and leave format out";

/// Each with the offset at which it stands.
#[rustfmt::skip]
const SIGNATURES: &[(usize, &[u8], Refusal)] = &[
    (0, b"version https://git-lfs", ("a Git LFS pointer", "run `git lfs pull` to fetch the data")),
    (0, b"\x1f\x8b", ("compressed twice", "decompress it once")),
    (0, b"\x28\xb5\x2f\xfd", ("compressed twice", "decompress it once")),
    (0, b"BZh", ("bzip2-compressed", DECOMPRESS)),
    (0, b"\xfd7zXZ\0", ("xz-compressed", DECOMPRESS)),
    (0, b"\x04\x22\x4d\x18", ("lz4-compressed", DECOMPRESS)),
    (0, b"PK\x03\x04", ("a zip archive", UNPACK)),
    (0, b"7z\xbc\xaf\x27\x1c", ("a 7z archive", UNPACK)),
    (257, b"ustar\0", ("a tar archive", UNPACK)),
    (257, b"ustar  \0", ("a tar archive", UNPACK)),
    (0, b"ARROW1", ("an Arrow file", CONVERT)),
    (0, b"\xff\xff\xff\xff", ("an Arrow stream", CONVERT)),
    (0, b"Obj\x01", ("an Avro file", CONVERT)),
    (0, b"\x93NUMPY", ("a NumPy array", CONVERT)),
    (0, b"\x89HDF", ("an HDF5 file", CONVERT)),
    (0, b"SQLite format 3\0", ("an SQLite database", CONVERT)),
    (0, b"%PDF-", ("a PDF file", "extract its text first")),
    (0, b"PARE\x15", ("an encrypted Parquet file", "decrypt it first")),
    (0, b"MMIDIDX\0\0", ("a Megatron index without its .bin", "keep the two files together")),
    (0, b"\xff\xfe\0\0", ("UTF-32 text", RECODE)),
    (0, b"\0\0\xfe\xff", ("UTF-32 text", RECODE)),
];

pub enum Kind {
    Text(Storage, Syntax),
    Parquet,
    Megatron,
}

pub fn sniff(file: &Arc<DataFile>, prefer_ids: bool) -> Result<Kind> {
    let refuse = |(what, cure): Refusal| refusal(file, what, cure);
    if file.index.is_some() {
        return match file.format {
            Format::Auto | Format::Megatron => Ok(Kind::Megatron),
            _ => Err(refuse(("a Megatron file", ANY_FORMAT))),
        };
    }
    // Most files are opened and read just once here, which is what a job of many small ones waits for.
    let mut stored = Stored::new(file.clone(), 0);
    let compression = match stored.fill_buf().map_err(|cause| failure(file, cause))? {
        [0x1f, 0x8b, ..] => Compression::Gzip,
        // The second is a skippable frame, with which pzstd starts.
        [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => Compression::Zstd,
        _ => Compression::None,
    };
    let mut storage = Storage { compression, ..Storage::default() };
    let mut head = read_head(file, storage, stored, 0, HEAD_BYTES)?;
    let again = || Stored::new(file.clone(), 0);
    let found = |&&(at, mark, _): &&(usize, &[u8], _)| head.get(at..at + mark.len()) == Some(mark);
    if let Some(&(_, _, known)) = SIGNATURES.iter().find(found) {
        return Err(refuse(known));
    }
    match (head.starts_with(PARQUET), file.format) {
        (true, _) if !storage.is_plain() => {
            return Err(refuse(("a Parquet file, compressed as a whole", "decompress it first")));
        }
        (true, Format::Auto | Format::Parquet) => return Ok(Kind::Parquet),
        (true, _) => return Err(refuse(("a Parquet file", ANY_FORMAT))),
        (_, Format::Parquet) => return Err(refuse(("not a Parquet file", "leave format out"))),
        (_, Format::Megatron) => return Err(refuse(LONE_BIN)),
        _ if head.is_empty() && has_extension(&file.path, &["parquet"]) => {
            return Err(refuse(("empty, which no Parquet file is", "download or write it again")));
        }
        _ if file.size == 0 && names::uncompressed(&file.path) != file.path => {
            return Err(refuse(("empty, which no archive is", "download or write it again")));
        }
        _ => {}
    }

    // Ids of 16 bits would pass for UTF-16.
    if !has_extension(&file.path, &["bin"]) {
        storage.encoding = match head[..] {
            [0xff, 0xfe, ..] | [1..0x80, 0, 1..0x80, 0, ..] => Encoding::Utf16Le,
            [0xfe, 0xff, ..] | [0, 1..0x80, 0, 1..0x80, ..] => Encoding::Utf16Be,
            _ => Encoding::Utf8,
        };
    }
    if storage.encoding != Encoding::Utf8 {
        head = read_head(file, storage, again(), 0, HEAD_BYTES)?;
    }
    // A return at the very end may be the first half of a pair.
    let has_bare_returns = |text: &[u8], asked: u64| {
        text[..text.len().min(asked as usize - 1)].contains(&b'\r') && !text.contains(&b'\n')
    };
    // Where the endings do not divide the text into documents, a wrong guess is harmless or fails
    // aloud. That is not worth reading on for, in each of many files.
    let divides = matches!(file.format, Format::Lines | Format::Paragraphs);
    let is_undecided = head.len() == HEAD_BYTES as usize && !head.contains(&b'\n');
    storage.bare_returns = match is_undecided && (divides || head.contains(&b'\r')) {
        true => has_bare_returns(&read_head(file, storage, again(), 0, LINE_BYTES)?, LINE_BYTES),
        false => has_bare_returns(&head, HEAD_BYTES),
    };
    if head.len() == HEAD_BYTES as usize && head.trim_ascii().len() < head.len() / 2 {
        head = read_head(file, storage, again(), MAX_BLANK_BYTES, HEAD_BYTES)?;
    }
    let head = String::from_utf8_lossy(&head);
    let head = Head::new(&head, if storage.bare_returns { '\r' } else { '\n' });
    let syntax = match file.format {
        Format::Text => Syntax::Whole,
        Format::Lines => Syntax::Lines,
        Format::Paragraphs => Syntax::Paragraphs,
        Format::Ids => Syntax::IdLines,
        Format::Json | Format::Jsonl if head.is_web_page() => return Err(refuse(WEB_PAGE)),
        Format::Json | Format::Jsonl => head.json_syntax(),
        _ => head.syntax(file, prefer_ids).map_err(refuse)?,
    };
    if matches!(syntax, Syntax::Whole | Syntax::Lines | Syntax::Paragraphs) && head.is_wide_text() {
        return Err(refuse(("UTF-16 text without a byte-order mark, or binary data", RECODE)));
    }
    Ok(Kind::Text(storage, syntax))
}

const WEB_PAGE: Refusal = ("a web page", "download the data file itself");
const LONE_BIN: Refusal =
    ("not one of a Megatron .bin and .idx pair", "keep both files together, under one name");

fn refusal(file: &DataFile, what: &str, cure: &str) -> Error {
    error!(Data, "{} is {what}: {cure}", file.path.display())
}

/// The first `bytes` after up to `blank_bytes` of white space. A damaged archive gives what it can:
/// its damage is reported when the stream gets there.
fn read_head(
    file: &DataFile,
    storage: Storage,
    stored: Stored,
    blank_bytes: u64,
    bytes: u64,
) -> Result<Vec<u8>> {
    let mut head = Vec::with_capacity(HEAD_BYTES.min(8 * file.size) as usize);
    let mut text = storage.decode(stored).map_err(|cause| failure(file, cause))?;
    let read = skip_blank(text.by_ref().take(blank_bytes))
        .and_then(|()| text.take(bytes).read_to_end(&mut head));
    if let Err(cause) = read {
        storage.damage(file, &cause)?;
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
struct Head<'a> {
    lines: Vec<&'a str>,
}

impl<'a> Head<'a> {
    fn new(text: &'a str, line_end: char) -> Self {
        let lines = text.split(line_end);
        let lines = lines.map(|line| line.trim_start_matches(BYTE_ORDER_MARK).trim_ascii_end());
        Self { lines: lines.filter(|line| !line.is_empty()).collect() }
    }

    fn syntax(&self, file: &DataFile, prefer_ids: bool) -> Result<Syntax, Refusal> {
        let named = |known| has_extension(names::uncompressed(&file.path), known);
        let opening = self.opening();
        let opens_with = |starts: [&str; 2]| starts.iter().any(|start| opening.starts_with(start));
        let is_json = match named(names::PROSE) {
            true => opens_with(["{\"", "[{"]) && self.starts_with_valid_json(),
            false => opens_with(["{\"", "[{"]) || opens_with(["{}", "[]"]),
        };
        if is_json {
            Ok(self.json_syntax())
        } else if named(names::TABLES) {
            Err(("a CSV or TSV table", CONVERT))
        } else if named(&["ids"]) || (self.is_numbers() && (prefer_ids || !named(names::JSON))) {
            Ok(Syntax::IdLines)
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

    /// Whether it has as many NULs as Latin text has in UTF-16.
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

    /// Whether it has numbers and nothing else, a list of them to a line.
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

//! Cuts text that must be read in order into records.
//!
//! Chunk k holds the records that start in the k-th [`BLOCK_BYTES`] of the decoded text. So chunks
//! depend on the text alone, and not on how a library happens to hand it over.

use std::io::BufRead;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use memchr::memchr;

use super::Text;
use super::decode::{Decoded, Encoding, Storage};
use super::json_values::JsonValues;
use crate::error::Result;
use crate::format::{Chunk, Decoder, Entry, LineAndColumn};
use crate::frozen::{BLOCK_BYTES, MAX_RECORD_BYTES};
use crate::record::parser::{BYTE_ORDER_MARK, Syntax};
use crate::storage::Object;

/// What the first bytes of some text are, and how many.
#[derive(Debug)]
pub enum Step {
    /// Between records.
    Skip(usize),
    /// Of a record that goes on.
    Take(usize),
    /// The last of a record.
    End(usize),
}

enum Scanner {
    Lines,
    /// If the line is blank so far, the bytes of a byte-order mark that it ends with.
    Paragraphs {
        blank_so_far: Option<usize>,
    },
    Whole,
    JsonValues(JsonValues),
}

impl Scanner {
    fn step(&mut self, text: &[u8]) -> Step {
        match self {
            Self::Lines => {
                memchr(b'\n', text).map_or(Step::Take(text.len()), |end| Step::End(end + 1))
            }
            Self::Paragraphs { blank_so_far } => {
                let end = memchr(b'\n', text);
                let mut line = text[..end.unwrap_or(text.len())].iter();
                *blank_so_far = blank_so_far.and_then(|marks| line.try_fold(marks, stays_blank));
                match end {
                    None => Step::Take(text.len()),
                    Some(end) if blank_so_far.replace(0) == Some(0) => Step::End(end + 1),
                    Some(end) => Step::Take(end + 1),
                }
            }
            Self::Whole => Step::Take(text.len()),
            Self::JsonValues(values) => values.step(text),
        }
    }
}

fn stays_blank(mark_bytes: usize, byte: &u8) -> Option<usize> {
    let mark = BYTE_ORDER_MARK.as_bytes();
    match *byte == mark[mark_bytes] {
        true => Some((mark_bytes + 1) % mark.len()),
        false => (mark_bytes == 0 && byte.is_ascii_whitespace()).then_some(0),
    }
}

/// Where a record starts.
#[derive(Clone, Copy)]
struct Start {
    offset: u64,
    line: Option<LineAndColumn>,
    in_chunk: usize,
}

impl Start {
    fn enter(self, chunk: &mut Chunk, entry: Entry) {
        chunk.entries.push((self.offset, entry));
        chunk.lines.extend(self.line);
    }
}

pub struct Frames {
    file: Arc<Object>,
    storage: Storage,
    syntax: Syntax,
    text: Decoded,
    scanner: Scanner,
    /// The offset in the text of the next byte, and of the end of the last chunk's share.
    offset: u64,
    boundary: u64,
    /// Of the next byte, if the text was begun at its start.
    line: Option<LineAndColumn>,
    /// The bytes of text that the next chunk's share has.
    span: u64,
    /// Inside a record over the limit. It has been reported, and its bytes are let go by.
    discarding: bool,
    stored: Arc<AtomicU64>,
    stored_before: u64,
}

impl Frames {
    /// `offset` is 0 or the start of a record. The first chunk has `span` bytes of text, and later
    /// ones double that up to a block's.
    pub fn open(
        &Text { ref file, storage, syntax }: &Text,
        offset: u64,
        span: u64,
    ) -> Result<Self> {
        let (text, stored) = storage.open(file, offset)?;
        let scanner = match syntax {
            Syntax::JsonLines | Syntax::IdLines | Syntax::Lines => Scanner::Lines,
            Syntax::Paragraphs => Scanner::Paragraphs { blank_so_far: Some(0) },
            Syntax::Whole | Syntax::Value => Scanner::Whole,
            Syntax::JsonArray => Scanner::JsonValues(JsonValues::new(offset > 0)),
            Syntax::JsonValues => Scanner::JsonValues(JsonValues::new(false)),
        };
        Ok(Self {
            file: file.clone(),
            storage,
            syntax,
            text,
            scanner,
            offset,
            boundary: offset,
            span,
            line: (offset == 0).then_some(LineAndColumn::START),
            discarding: false,
            stored,
            stored_before: 0,
        })
    }

    /// The records that start in the next `span` bytes.
    fn take(&mut self, span: u64) -> Result<Chunk> {
        self.boundary += span;
        let was_utf16 = self.storage.encoding != Encoding::Utf8;
        let mut chunk = Chunk { syntax: self.syntax, was_utf16, ..Chunk::default() };
        chunk.bytes.reserve((span + span / 8).min(8 * self.file.size()) as usize);
        let mut record: Option<Start> = None;
        while !chunk.is_last && (record.is_some() || self.offset < self.boundary) {
            let here = self.start_in(&chunk);
            let text = match self.text.fill_buf() {
                Ok([]) => {
                    self.finish(&mut chunk, record);
                    break;
                }
                Ok(text) if record.is_some() => text,
                Ok(text) => &text[..(self.boundary - self.offset).min(text.len() as u64) as usize],
                Err(cause) => {
                    let damage = self.storage.damage(&self.file, &cause)?;
                    record.unwrap_or(self.start_in(&chunk)).enter(&mut chunk, Entry::Bad(damage));
                    chunk.is_last = true;
                    break;
                }
            };
            let step = self.scanner.step(text);
            let (Step::Skip(count) | Step::Take(count) | Step::End(count)) = step;
            let ends = matches!(step, Step::End(_));
            if self.discarding {
                self.discarding = !ends;
            } else if !matches!(step, Step::Skip(_)) {
                let begun @ Start { in_chunk: start, .. } = *record.get_or_insert(here);
                let has_line_feed = ends && text[..count].ends_with(b"\n");
                let len = chunk.bytes.len() - start + count - usize::from(has_line_feed);
                if len > MAX_RECORD_BYTES {
                    chunk.bytes.truncate(start);
                    chunk.bytes.shrink_to_fit();
                    begun.enter(&mut chunk, Entry::TooLong);
                    chunk.is_last = self.syntax == Syntax::Whole;
                    (record, self.discarding) = (None, !ends);
                } else {
                    grow(&mut chunk.bytes, &text[..count], start + MAX_RECORD_BYTES + 1);
                    if ends {
                        begun.enter(&mut chunk, Entry::Bytes(start..start + len));
                        record = None;
                    }
                }
            }
            self.line.iter_mut().for_each(|line| line.pass(&text[..count]));
            self.text.consume(count);
            self.offset += count as u64;
        }
        let stored =
            if chunk.is_last { self.file.size() } else { self.stored.load(Ordering::Relaxed) };
        chunk.stored_bytes = stored - std::mem::replace(&mut self.stored_before, stored);
        Ok(chunk)
    }

    /// Ends the last chunk, with the record that the text's end has interrupted.
    fn finish(&self, chunk: &mut Chunk, record: Option<Start>) {
        chunk.is_last = true;
        let is_cut_off = matches!(&self.scanner, Scanner::JsonValues(values) if values.is_open());
        let is_empty_document = self.syntax == Syntax::Whole && self.offset == 0;
        let entry = match record {
            _ if is_cut_off => Entry::Bad("the JSON is not closed: the file is cut off".into()),
            Some(start) => Entry::Bytes(start.in_chunk..chunk.bytes.len()),
            None if is_empty_document => Entry::Bytes(0..0),
            None => return,
        };
        record.unwrap_or(self.start_in(chunk)).enter(chunk, entry);
    }

    fn start_in(&self, chunk: &Chunk) -> Start {
        Start { offset: self.offset, line: self.line, in_chunk: chunk.bytes.len() }
    }
}

impl Decoder for Frames {
    fn next_chunk(&mut self) -> Result<Chunk> {
        let span = self.span;
        self.span = (2 * span).min(BLOCK_BYTES);
        self.take(span)
    }
}

/// Appends, doubling the room as a `Vec` does, but never past `limit`.
fn grow(bytes: &mut Vec<u8>, more: &[u8], limit: usize) {
    let needed = bytes.len() + more.len();
    if needed > bytes.capacity() {
        bytes.reserve_exact((2 * needed).min(limit) - bytes.len());
    }
    bytes.extend_from_slice(more);
}

//! Cuts text that must be read in order into records, and those into chunks.
//!
//! A record belongs to the chunk in whose share of the file it starts. So chunks depend on the file
//! alone, and not on how a library happens to hand the text over.

use std::io::BufRead;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::decode::{Coding, Decoded, Encoding};
use super::file::Text;
use super::scanned::Scanned;
use super::scanner::Scanner;
use super::sliced::Compression;
use super::zstd_frames;
use crate::error::Result;
use crate::format::{Chunk, Decoder, Entry, LineAndColumn, Slicing};
use crate::frozen::{BLOCK_BYTES, MAX_RECORD_BYTES, PART_BYTES};
use crate::order::portion;
use crate::record::rules::Syntax;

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

pub struct Cutter {
    file: Text,
    text: Decoded,
    scanner: Scanner,
    shares: Shares,
    /// The offset in the text of the next byte.
    offset: u64,
    /// The line of the next byte, if decoding began at the file's start.
    line: Option<LineAndColumn>,
    /// The stored offset of the zstd frame at which decoding began, unless that is the first.
    frame: Option<u64>,
    /// Whether the current record's bytes are dropped, as it is over the size limit or began before
    /// `frame`.
    discarding: bool,
    repeats_damage: bool,
}

/// How the file is divided among chunks.
enum Shares {
    /// Each chunk gets a span of the text. The last span ended at `end`, and the next has `span`
    /// bytes.
    Text { end: u64, span: u64, stored: Arc<AtomicU64>, stored_before: u64 },
    /// Each chunk gets a slice of the stored bytes. `decoding` is the slice that the text's next
    /// piece belongs to.
    Slices { next: u64, decoding: Arc<AtomicU64> },
}

impl Cutter {
    /// `offset` is 0 or the start of a record. The first chunk has `span` bytes of text, and later
    /// ones double that up to a block's.
    pub fn open(file: &Text, offset: u64, span: u64) -> Result<Self> {
        let (text, stored) = file.coding.open(&file.file, offset)?;
        Ok(Self::new(
            file,
            text,
            offset,
            Shares::Text { end: offset, span, stored, stored_before: 0 },
        ))
    }

    pub fn in_slices(file: &Text, slicing: &Slicing) -> Result<Self> {
        let Text { file: object, coding, .. } = file;
        // After a jump, the next line feed must be the end of a record.
        let can_jump = *coding == Coding { compression: Compression::Zstd, ..Coding::default() }
            && matches!(Scanner::new(file.syntax, false), Scanner::Lines);
        let limit = portion(object.size(), slicing.first, slicing.slices);
        // Finding a frame reads every block's header in turn, which costs a remote file a round trip.
        let start = match can_jump && slicing.may_jump && limit > 0 && !object.is_remote() {
            true => zstd_frames::last_frame_before(object, limit)?,
            false => 0,
        };
        let (text, decoding) = file.open_sliced(slicing.slices, start)?;
        let shares = Shares::Slices { next: decoding.load(Relaxed), decoding };
        let mut cutter = Self::new(file, text, 0, shares);
        cutter.repeats_damage = slicing.repeats_damage;
        if start > 0 {
            (cutter.line, cutter.frame, cutter.discarding) = (None, Some(start), true);
        }
        Ok(cutter)
    }

    /// The slice of the next chunk.
    pub fn slice(&self) -> u64 {
        if let Shares::Slices { next, .. } = self.shares { next } else { 0 }
    }

    fn new(file: &Text, text: Decoded, offset: u64, shares: Shares) -> Self {
        Self {
            file: file.clone(),
            text,
            scanner: Scanner::new(file.syntax, offset > 0),
            shares,
            offset,
            line: (offset == 0).then_some(LineAndColumn::START),
            frame: None,
            discarding: false,
            repeats_damage: false,
        }
    }

    /// Adds the records that start before `end` and in the current slice. Without an `end`, it lies
    /// `PART_BYTES` after the first record's start.
    fn take(&mut self, chunk: &mut Chunk, mut end: Option<u64>) -> Result<()> {
        let mut record: Option<Start> = None;
        while !chunk.is_last {
            let room = end.filter(|_| record.is_none()).map(|end| end.saturating_sub(self.offset));
            if room == Some(0) && matches!(self.shares, Shares::Text { .. }) {
                break;
            }
            let here = self.start_in(chunk);
            let Text { file, coding, .. } = &self.file;
            let text = match self.text.fill_buf() {
                Err(cause) => Err(coding.damage(file, &cause)?),
                Ok(text) => Ok(text),
            };
            let text = match text {
                _ if record.is_none() && self.shares.has_left_the_slice() => break,
                Err(damage) => {
                    record.unwrap_or(here).enter(chunk, Entry::Bad(damage));
                    chunk.is_last = !self.repeats_damage;
                    break;
                }
                Ok([]) => {
                    self.finish(chunk, record);
                    break;
                }
                Ok(_) if room == Some(0) => {
                    chunk.continues = true;
                    break;
                }
                Ok(text) => &text[..room.unwrap_or(u64::MAX).min(text.len() as u64) as usize],
            };
            let step = self.scanner.step(text);
            let (Scanned::Skip(count) | Scanned::Take(count) | Scanned::End(count)) = step;
            let ends = matches!(step, Scanned::End(_));
            if self.discarding {
                self.discarding = !ends;
            } else if !matches!(step, Scanned::Skip(_)) {
                end.get_or_insert(self.offset + PART_BYTES);
                let begun @ Start { in_chunk: start, .. } = *record.get_or_insert(here);
                let has_line_feed = ends && text[..count].ends_with(b"\n");
                let len = chunk.bytes.len() - start + count - usize::from(has_line_feed);
                if len > MAX_RECORD_BYTES {
                    chunk.bytes.truncate(start);
                    chunk.bytes.shrink_to_fit();
                    begun.enter(chunk, Entry::TooLong);
                    chunk.is_last = self.file.syntax == Syntax::Whole;
                    (record, self.discarding) = (None, !ends);
                } else {
                    grow(&mut chunk.bytes, &text[..count], start + MAX_RECORD_BYTES + 1);
                    if ends {
                        begun.enter(chunk, Entry::Bytes(start..start + len));
                        record = None;
                    }
                }
            }
            self.line.iter_mut().for_each(|line| line.pass(&text[..count]));
            self.text.consume(count);
            self.offset += count as u64;
        }
        Ok(())
    }

    /// Ends the last chunk, with the record that the text's end has interrupted.
    fn finish(&self, chunk: &mut Chunk, record: Option<Start>) {
        chunk.is_last = true;
        let is_cut_off = matches!(&self.scanner, Scanner::JsonValues(values) if values.is_open());
        let is_empty_document = self.file.syntax == Syntax::Whole && self.offset == 0;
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

impl Shares {
    fn has_left_the_slice(&self) -> bool {
        matches!(self, Self::Slices { next, decoding } if decoding.load(Relaxed) > *next)
    }
}

impl Decoder for Cutter {
    fn next_chunk(&mut self) -> Result<Chunk> {
        let (size, was_utf16) =
            (self.file.file.size(), self.file.coding.encoding != Encoding::Utf8);
        let mut chunk =
            Chunk { syntax: self.file.syntax, was_utf16, frame: self.frame, ..Chunk::default() };
        let (end, usual_bytes) = match &mut self.shares {
            Shares::Text { end, span, .. } => {
                let bytes = std::mem::replace(span, (2 * *span).min(BLOCK_BYTES));
                *end += bytes;
                (Some(*end), bytes)
            }
            Shares::Slices { .. } => (None, BLOCK_BYTES / 2),
        };
        chunk.bytes.reserve((usual_bytes + usual_bytes / 8).min(8 * size) as usize);
        self.take(&mut chunk, end)?;
        match &mut self.shares {
            Shares::Text { stored, stored_before, .. } => {
                let stored = if chunk.is_last { size } else { stored.load(Relaxed) };
                chunk.stored_bytes = stored - std::mem::replace(stored_before, stored);
            }
            Shares::Slices { next, .. } => *next += u64::from(!chunk.continues),
        }
        Ok(chunk)
    }

    fn memory_bytes(&self) -> u64 {
        self.file.memory_after(self.offset)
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

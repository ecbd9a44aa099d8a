//! A table's rows in chunks.

use std::collections::VecDeque;
use std::io::{self, BufRead, Read};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use csv::ByteRecord;

use super::cells::{Cells, CsvRow};
use super::signs::{is_blank, is_total};
use super::{CsvColumn, CsvTable, doubtful};
use crate::error::Result;
use crate::format::text::decode::Decoded;
use crate::format::text::file::Text;
use crate::format::{Chunk, Decoder, Entry, Records, Slicing};
use crate::frozen::{BLOCK_BYTES, MAX_ROW_DELIMITERS, PART_BYTES, ROW_BYTES};
use crate::record::error::{RecordError, bad};
use crate::record::rules::Syntax;
use crate::record::too_long;

impl CsvTable {
    fn rows(
        &self,
        text: Decoded,
        progress: Arc<AtomicU64>,
        slicing: Option<&Slicing>,
    ) -> RowDecoder {
        let pieces = Pieces { text, progress, offset: 0, marks: VecDeque::new() };
        RowDecoder {
            cells: Cells::new(pieces, self.dialect),
            table: self.clone(),
            row: ByteRecord::new(),
            waiting: None,
            has_short_rows: false,
            slice: slicing.map(|_| 0),
            repeats_damage: slicing.is_some_and(|it| it.repeats_damage),
            damage: None,
            stored_before: 0,
        }
    }
}

impl Records for CsvTable {
    fn name(&self) -> String {
        let kind = if self.dialect.delimiter == b'\t' { "tsv" } else { "csv" };
        self.text.name().replacen("csv", kind, 1)
    }

    fn syntax(&self) -> Syntax {
        Syntax::Cells
    }

    fn may_hold_examples(&self) -> bool {
        true
    }

    fn runs(&self) -> Vec<u64> {
        vec![self.text.decoded_bytes()]
    }

    fn open_run(&self, _: usize) -> Result<Box<dyn Decoder>> {
        self.open_at(0)
    }

    fn open_slices(&self, slicing: &Slicing) -> Result<(u64, Box<dyn Decoder>)> {
        let (text, slice) = self.text.open_sliced(slicing.slices, 0)?;
        Ok((0, Box::new(self.rows(text, slice, Some(slicing)))))
    }

    fn decoder_bytes(&self) -> u64 {
        self.text.decoder_bytes()
    }

    fn open_at(&self, _: u64) -> Result<Box<dyn Decoder>> {
        let (text, stored) = self.text.coding.open(&self.text.file, 0)?;
        Ok(Box::new(self.rows(text, stored, None)))
    }
}

/// The text, with a note of how far the stored file had been read at each piece of it.
struct Pieces {
    text: Decoded,
    /// How far the stored file has been read: in slices if it is sliced, and otherwise in bytes.
    progress: Arc<AtomicU64>,
    offset: u64,
    /// The end of each piece that rows have not passed.
    marks: VecDeque<PieceEnd>,
}

struct PieceEnd {
    /// The offset in the text at which a piece ends.
    end: u64,
    progress: u64,
}

impl Read for Pieces {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let count = self.text.fill_buf()?.read(out)?;
        self.offset += count as u64;
        let progress = self.progress.load(Relaxed);
        self.marks.pop_back_if(|mark| mark.progress == progress);
        self.marks.push_back(PieceEnd { end: self.offset, progress });
        self.text.consume(count);
        Ok(count)
    }
}

impl Pieces {
    /// The progress at which the byte before `offset` was read.
    fn progress_at(&mut self, offset: u64) -> u64 {
        while self.marks.pop_front_if(|mark| mark.end < offset).is_some() {}
        self.marks.front().map_or(0, |mark| mark.progress)
    }
}

/// Gives a table's rows in chunks. A row belongs to the slice in which it ends.
struct RowDecoder {
    table: CsvTable,
    cells: Cells<Pieces>,
    row: ByteRecord,
    /// A row that has been read and belongs to a later chunk, with its progress.
    waiting: Option<(CsvRow, u64)>,
    /// Whether the file's writer has been seen to leave out a row's last cells.
    has_short_rows: bool,
    /// The slice of the next chunk, or `None` if the chunks are blocks.
    slice: Option<u64>,
    repeats_damage: bool,
    /// The line from which nothing can be read, and why.
    damage: Option<(u64, RecordError)>,
    stored_before: u64,
}

impl RowDecoder {
    /// The entry of the row that was read last, by what the rows around it show.
    fn entry(&mut self, out: &mut Vec<u8>) -> Result<Option<Entry>> {
        let (cells, width) = (self.row.len(), self.table.width);
        let is_short = cells < width && !is_blank(&self.row);
        // A file's only short row is more likely cut off, if nothing ends it.
        if is_short && !self.has_short_rows && self.cells.ends_within_row() {
            return Ok(Some(Entry::Bad(bad!(
                "the last row has {cells} cells of {width} and no line ending, so the file seems \
                 cut off: if it is whole, end it with a line break"
            ))));
        }
        self.has_short_rows |= is_short;
        let entry = self.table.entry(&self.row, out);
        let is_read = |it: &CsvColumn| self.row.get(it.at).is_some_and(|cell| !cell.is_empty());
        let may_be_total = is_total(&self.row) && self.table.columns.iter().any(is_read);
        Ok(if may_be_total && self.ends_table()? { Some(doubtful(TOTAL.into())) } else { entry })
    }

    /// Reads ahead to tell whether the file ends here, or goes on with an empty row or a footnote.
    fn ends_table(&mut self) -> Result<bool> {
        let (next, progress) = self.read_row()?;
        let ends = match next {
            CsvRow::End => true,
            CsvRow::Cells { .. } => self.row.iter().skip(1).all(<[u8]>::is_empty),
            _ => false,
        };
        self.waiting = Some((next, progress));
        Ok(ends)
    }

    fn read_row(&mut self) -> Result<(CsvRow, u64)> {
        let Text { file, coding, .. } = &self.table.text;
        match self.cells.next(&mut self.row) {
            Ok(row) => {
                let offset = self.cells.offset();
                Ok((row, self.cells.text().progress_at(offset)))
            }
            Err(cause) if coding.is_plain() => Err(file.read_error(cause)),
            Err(cause) => {
                let progress = self.cells.text().progress.load(Relaxed);
                self.damage = Some((self.cells.line(), coding.damage(file, &cause)?));
                Ok((CsvRow::End, progress))
            }
        }
    }
}

impl Decoder for RowDecoder {
    fn next_chunk(&mut self) -> Result<Chunk> {
        let was_utf16 = self.table.text.is_utf16();
        let mut chunk = Chunk { syntax: Syntax::Cells, was_utf16, ..Chunk::default() };
        let room = if self.slice.is_some() { PART_BYTES } else { BLOCK_BYTES };
        let (start, mut progress) = (self.cells.offset(), self.stored_before);
        loop {
            let row;
            (row, progress) = (self.waiting.take().map_or_else(|| self.read_row(), Ok))
                .map(|(row, reached)| (row, reached.max(progress)))?;
            let is_later = self.slice.is_some_and(|slice| progress > slice);
            let used = self.cells.offset() - start + (chunk.entries.len() * ROW_BYTES) as u64;
            if is_later || (used > room && !chunk.entries.is_empty()) {
                self.waiting = Some((row, progress));
                chunk.continues = self.slice.is_some() && !is_later;
                break;
            }
            match row {
                CsvRow::Cells { line } | CsvRow::CellsOrLines { line }
                    if line <= self.table.header_line => {}
                CsvRow::CellsOrLines { line } if self.row.len() == self.table.width => {
                    let cause = RecordError::from(CELLS_OR_LINES).never_skipped();
                    chunk.entries.push((line, Entry::Bad(cause)))
                }
                CsvRow::Cells { line } | CsvRow::CellsOrLines { line } => {
                    let entry = self.entry(&mut chunk.bytes)?;
                    chunk.entries.extend(entry.map(|entry| (line, entry)));
                }
                CsvRow::BadQuotes { line } => {
                    chunk.entries.push((line, Entry::Bad(BAD_QUOTES.into())))
                }
                CsvRow::TooLong { line } => {
                    let cause = bad!(
                        "{}, or has over {MAX_ROW_DELIMITERS} delimiters: is a quote left open? If \
                         it is TSV that quotes nothing, set format to \"tsv-unquoted\"",
                        too_long(Syntax::Cells)
                    );
                    self.damage = Some((line, cause));
                    self.waiting = Some((CsvRow::End, progress));
                }
                CsvRow::End => {
                    let damage = self.damage.clone();
                    chunk.entries.extend(damage.map(|(line, cause)| (line, Entry::Bad(cause))));
                    chunk.is_last = self.damage.is_none() || !self.repeats_damage;
                    self.waiting = Some((CsvRow::End, progress));
                    break;
                }
            }
        }
        match &mut self.slice {
            Some(slice) => *slice += u64::from(!chunk.continues),
            None => {
                chunk.stored_bytes = progress - std::mem::replace(&mut self.stored_before, progress)
            }
        }
        Ok(chunk)
    }

    fn memory_bytes(&self) -> u64 {
        self.table.text.memory_after(self.cells.offset())
    }
}

const BAD_QUOTES: &str = "a quoted cell does not end with its quote; write a quote inside it twice";

const TOTAL: &str = "this last row looks like a spreadsheet's row of totals: delete it, or move it \
    up if it is a record";

const CELLS_OR_LINES: &str = "a quote opens here and closes in a later line, but each of these \
    lines has the header's number of cells: set format to \"tsv-unquoted\" if they are rows, or to \
    \"tsv-quoted\" if they are one row";

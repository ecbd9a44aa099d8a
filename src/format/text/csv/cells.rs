//! Rows of cells from text, by the `csv` crate, which is more lenient about quotes than is safe.
//!
//! The crate reads `"a" b` as `a b`, and an unclosed quote as a cell that goes on to the file's
//! end. So the text of each row is kept, and its quotes are checked.

use std::collections::VecDeque;
use std::io::{self, Read};

use csv::{ByteRecord, Reader, ReaderBuilder};

use crate::frozen::MAX_RECORD_BYTES;

const BUFFER_BYTES: usize = 16 << 10;

pub struct Cells<R> {
    reader: Reader<Recorder<R>>,
    delimiter: u8,
    /// The line of the next byte that no row has taken, counted from 1.
    line: u64,
    after_return: bool,
    /// Lines of a TSV file that were first taken for one quoted cell.
    unquoted: VecDeque<(u64, ByteRecord)>,
}

pub enum CsvRow {
    Cells {
        line: u64,
    },
    BadQuotes {
        line: u64,
    },
    /// A row over the size limit, after which nothing can be read.
    TooLong {
        line: u64,
    },
    End,
}

/// A reader that keeps a copy of what it gives. At the size limit it pretends that the text has
/// ended.
struct Recorder<R> {
    text: R,
    bytes: Vec<u8>,
    /// How many of `bytes` rows have taken.
    taken: usize,
    /// The offset of `bytes` in the text.
    before: u64,
}

impl<R: Read> Read for Recorder<R> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        self.bytes.drain(..self.taken);
        self.before += std::mem::take(&mut self.taken) as u64;
        let count = if self.bytes.len() > MAX_RECORD_BYTES { 0 } else { self.text.read(out)? };
        self.bytes.extend_from_slice(&out[..count]);
        Ok(count)
    }
}

impl<R: Read> Cells<R> {
    pub fn new(text: R, delimiter: u8) -> Self {
        let kept = Recorder { text, bytes: Vec::new(), taken: 0, before: 0 };
        let mut options = ReaderBuilder::new();
        options.delimiter(delimiter).has_headers(false).flexible(true);
        let reader = options.buffer_capacity(BUFFER_BYTES).from_reader(kept);
        Self { reader, delimiter, line: 1, after_return: false, unquoted: VecDeque::new() }
    }

    pub fn text(&mut self) -> &mut R {
        &mut self.reader.get_mut().text
    }

    /// The line that has been reached.
    pub fn line(&self) -> u64 {
        self.line
    }

    /// The bytes of text that rows have taken.
    pub fn offset(&self) -> u64 {
        self.reader.position().byte()
    }

    /// Replaces `cells` by those of the next row.
    pub fn next(&mut self, cells: &mut ByteRecord) -> io::Result<CsvRow> {
        if let Some((line, unquoted)) = self.unquoted.pop_front() {
            *cells = unquoted;
            return Ok(CsvRow::Cells { line });
        }
        let has_row = self.reader.read_byte_record(cells).map_err(|it| match it.into_kind() {
            csv::ErrorKind::Io(cause) => cause,
            other => unreachable!("rows of bytes in any number cannot fail: {other:?}"),
        })?;
        let end = self.offset();
        let kept = self.reader.get_mut();
        let end = (end - kept.before) as usize;
        let text = &kept.bytes[std::mem::replace(&mut kept.taken, end)..end];
        let is_break = |byte: &u8| b"\r\n".contains(byte);
        let (blank, row) = text.split_at(text.iter().take_while(|it| is_break(it)).count());
        let line = self.line + count_breaks(blank, &mut self.after_return);
        self.line = line + count_breaks(row, &mut self.after_return);
        if text.len() > MAX_RECORD_BYTES {
            return Ok(CsvRow::TooLong { line });
        } else if !has_row {
            return Ok(CsvRow::End);
        } else if has_sound_quotes(row, self.delimiter) {
            return Ok(CsvRow::Cells { line });
        } else if self.delimiter != b'\t' {
            return Ok(CsvRow::BadQuotes { line });
        }
        // Many TSV files quote nothing, and then a quote is a character like any other.
        let row = row.strip_suffix(b"\n").unwrap_or(row);
        for (line, text) in (line..).zip(row.split(|&byte| byte == b'\n')) {
            let text = text.strip_suffix(b"\r").unwrap_or(text);
            self.unquoted.push_back((line, text.split(|&byte| byte == b'\t').collect()));
        }
        self.next(cells)
    }
}

/// Counts line breaks: a carriage return, a line feed, or the pair, which may be split over two
/// calls.
fn count_breaks(text: &[u8], after_return: &mut bool) -> u64 {
    let follows_return = |at: usize| if at == 0 { *after_return } else { text[at - 1] == b'\r' };
    let breaks = memchr::memchr2_iter(b'\r', b'\n', text);
    let count = breaks.filter(|&at| text[at] == b'\r' || !follows_return(at)).count();
    *after_return = text.last().map_or(*after_return, |&last| last == b'\r');
    count as u64
}

/// Whether each cell that opens with a quote is closed by one, just before its end.
fn has_sound_quotes(row: &[u8], delimiter: u8) -> bool {
    let ends_cell = |byte: &u8| [delimiter, b'\r', b'\n'].contains(byte);
    let (mut quotes, mut is_open) = (memchr::memchr_iter(b'"', row), false);
    while let Some(at) = quotes.next() {
        match row.get(at + 1) {
            _ if !is_open => is_open = at == 0 || row[at - 1] == delimiter,
            Some(b'"') => drop(quotes.next()),
            next if next.is_none_or(ends_cell) => is_open = false,
            _ => return false,
        }
    }
    !is_open
}

#[cfg(test)]
mod tests {
    use csv::Terminator;
    use proptest::prelude::*;

    use super::*;

    fn rows(text: &[u8], delimiter: u8) -> Vec<(u64, Option<Vec<String>>)> {
        let (mut reader, mut cells) = (Cells::new(text, delimiter), ByteRecord::new());
        let next = || match reader.next(&mut cells).unwrap() {
            CsvRow::Cells { line } => {
                let text = |cell| String::from_utf8_lossy(cell).into_owned();
                Some((line, Some(cells.iter().map(text).collect())))
            }
            CsvRow::BadQuotes { line } | CsvRow::TooLong { line } => Some((line, None)),
            CsvRow::End => None,
        };
        std::iter::from_fn(next).collect()
    }

    #[test]
    fn stray_quotes_are_refused_between_commas_and_kept_between_tabs() {
        let cells = |cells: [&str; 2]| Some(cells.map(String::from).to_vec());
        assert_eq!(
            rows(b"\"a\" b,1\n5\" c,2\n\n\"d,3\ne,4\n", b','),
            [(1, None), (2, cells(["5\" c", "2"])), (4, None)]
        );
        assert_eq!(
            rows(b"\"a\" b\t1\n\"d\t3\r\ne\t4", b'\t'),
            [(1, cells(["\"a\" b", "1"])), (2, cells(["\"d", "3"])), (3, cells(["e", "4"]))]
        );
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn what_is_written_comes_back_with_its_line(
            table in prop::collection::vec(prop::collection::vec("[aé\",;\t\n ]{0,6}|a{9000}", 2), 0..6),
            delimiter in prop::sample::select(b",;\t".to_vec()),
            terminator in prop::sample::select(vec![Terminator::CRLF, Terminator::Any(b'\n'), Terminator::Any(b'\r')]),
        ) {
            let mut options = csv::WriterBuilder::new();
            let mut writer = options.delimiter(delimiter).terminator(terminator).from_writer(vec![]);
            let (mut expected, mut line) = (Vec::new(), 1);
            for row in table {
                writer.write_record(&row).unwrap();
                let lines = 1 + row.concat().matches('\n').count() as u64;
                expected.push((line, Some(row)));
                line += lines;
            }
            prop_assert_eq!(rows(&writer.into_inner().unwrap(), delimiter), expected);
        }

        #[test]
        fn any_text_gives_rows_in_order(text in "[a\",\t\r\n]{0,24}", is_tsv: bool) {
            let rows = rows(text.as_bytes(), if is_tsv { b'\t' } else { b',' });
            prop_assert!(rows.is_sorted_by_key(|row| row.0));
        }
    }
}

//! Rows of cells from text, by the `csv` crate, which is more lenient about quotes than is safe.
//!
//! The crate reads `"a" b` as `a b`, and an unclosed quote as a cell that goes on to the file's
//! end. So the text of each row is kept, and its quotes are checked.

use std::io::{self, Read};

use csv::{ByteRecord, Reader, ReaderBuilder};

use crate::frozen::{MAX_RECORD_BYTES, MAX_ROW_DELIMITERS};

const BUFFER_BYTES: usize = 16 << 10;

/// How a table's rows are written.
#[derive(Clone, Copy)]
pub struct Dialect {
    pub delimiter: u8,
    pub quoting: Quoting,
}

impl Dialect {
    /// The dialect of a file whose `format` does not say how it quotes.
    pub fn usual(delimiter: u8) -> Self {
        Self {
            delimiter,
            quoting: if delimiter == b'\t' { Quoting::Unknown } else { Quoting::Always },
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Quoting {
    /// A cell that starts with a quote is quoted.
    Always,
    /// Many TSV files quote nothing, so each row's quotes must show which kind it is.
    Unknown,
    Never,
}

pub struct Cells<R> {
    reader: Reader<Recorder<R>>,
    dialect: Dialect,
    /// The line of the next byte that no row has taken, counted from 1.
    line: u64,
    after_return: bool,
    /// Whether the text has ended within a line.
    lacks_last_break: bool,
    unquoted: UnquotedLines,
}

/// Lines of a TSV file that were first taken for one quoted cell.
#[derive(Default)]
struct UnquotedLines {
    text: Vec<u8>,
    /// The start of the next one in `text`, and its number.
    at: usize,
    line: u64,
}

pub enum CsvRow {
    Cells {
        line: u64,
    },
    /// Cells whose quotes span lines, each of which would also be a row of that many cells.
    CellsOrLines {
        line: u64,
    },
    BadQuotes {
        line: u64,
    },
    /// A row over a limit, after which nothing can be read.
    TooLong {
        line: u64,
    },
    End,
}

/// A reader that keeps a copy of what it gives. At a row's limits it pretends that the text has
/// ended.
struct Recorder<R> {
    text: R,
    delimiter: u8,
    bytes: Vec<u8>,
    /// How many of `bytes` rows have taken.
    taken: usize,
    /// The offset of `bytes` in the text.
    before: u64,
    size: RowSize,
}

/// The delimiters in the first bytes of a row. The library keeps 8 bytes for each.
#[derive(Default)]
struct RowSize {
    bytes: usize,
    delimiters: usize,
}

impl RowSize {
    /// `row` starts with the bytes of all earlier calls.
    fn passes_limits(&mut self, row: &[u8], delimiter: u8) -> bool {
        if row.len() > MAX_ROW_DELIMITERS {
            self.delimiters += memchr::memchr_iter(delimiter, &row[self.bytes..]).count();
            self.bytes = row.len();
        }
        row.len() > MAX_RECORD_BYTES || self.delimiters > MAX_ROW_DELIMITERS
    }
}

impl<R: Read> Read for Recorder<R> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        self.bytes.drain(..self.taken);
        self.before += std::mem::take(&mut self.taken) as u64;
        let is_full = self.size.passes_limits(&self.bytes, self.delimiter);
        let count = if is_full { 0 } else { self.text.read(out)? };
        self.bytes.extend_from_slice(&out[..count]);
        Ok(count)
    }
}

impl<R: Read> Cells<R> {
    pub fn new(text: R, dialect @ Dialect { delimiter, quoting }: Dialect) -> Self {
        let (bytes, size, unquoted) = Default::default();
        let kept = Recorder { text, delimiter, bytes, taken: 0, before: 0, size };
        let mut options = ReaderBuilder::new();
        options.delimiter(delimiter).quoting(quoting != Quoting::Never);
        options.has_headers(false).flexible(true).buffer_capacity(BUFFER_BYTES);
        let reader = options.from_reader(kept);
        Self { reader, dialect, line: 1, after_return: false, lacks_last_break: false, unquoted }
    }

    pub fn text(&mut self) -> &mut R {
        &mut self.reader.get_mut().text
    }

    /// The line that has been reached.
    pub fn line(&self) -> u64 {
        self.line
    }

    /// Whether the text ends with the last row that was given, and without a line break.
    pub fn ends_within_row(&self) -> bool {
        self.lacks_last_break && self.unquoted.at >= self.unquoted.text.len()
    }

    /// The bytes of text that rows have taken.
    pub fn offset(&self) -> u64 {
        self.reader.position().byte()
    }

    /// Replaces `cells` by those of the next row.
    pub fn next(&mut self, cells: &mut ByteRecord) -> io::Result<CsvRow> {
        let Dialect { delimiter, quoting } = self.dialect;
        if let Some(line) = self.unquoted.next(cells, delimiter) {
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
        let (blank, row) = text.split_at(text.iter().take_while(|it| is_break(it)).count());
        let line = self.line + count_breaks(blank, &mut self.after_return);
        self.line = line + count_breaks(row, &mut self.after_return);
        self.lacks_last_break = !row.last().is_some_and(is_break);
        if std::mem::take(&mut kept.size).passes_limits(text, delimiter) {
            *cells = ByteRecord::new();
            return Ok(CsvRow::TooLong { line });
        } else if !has_row {
            return Ok(CsvRow::End);
        }
        let is_sound = quoting == Quoting::Never || has_sound_quotes(row, delimiter);
        Ok(match (is_sound, quoting) {
            (true, Quoting::Unknown)
                if self.line > line && may_be_lines(row, cells.len(), delimiter) =>
            {
                CsvRow::CellsOrLines { line }
            }
            (true, _) => CsvRow::Cells { line },
            (false, Quoting::Unknown) => {
                self.unquoted = UnquotedLines { text: row.to_vec(), at: 0, line };
                *cells = ByteRecord::new();
                return self.next(cells);
            }
            (false, _) => CsvRow::BadQuotes { line },
        })
    }
}

impl UnquotedLines {
    /// Replaces `cells` by those of the next line, and returns its number.
    fn next(&mut self, cells: &mut ByteRecord, delimiter: u8) -> Option<u64> {
        let rest = self.text.get(self.at..).filter(|rest| !rest.is_empty())?;
        let end = memchr::memchr2(b'\r', b'\n', rest).unwrap_or(rest.len());
        cells.clear();
        cells.extend(rest[..end].split(|&byte| byte == delimiter));
        self.at += end + 1 + usize::from(rest[end..].starts_with(b"\r\n"));
        self.line += 1;
        Some(self.line - 1)
    }
}

fn is_break(byte: &u8) -> bool {
    b"\r\n".contains(byte)
}

/// Whether a row of `width` cells may as well be several such rows with two stray quotes. Only a
/// writer that quotes would double a quote.
fn may_be_lines(row: &[u8], width: usize, delimiter: u8) -> bool {
    let first = memchr::memchr2(b'\r', b'\n', row).unwrap_or(row.len());
    let is_whole = |line: &[u8]| memchr::memchr_iter(delimiter, line).count() + 1 == width;
    width > 1
        && !row[first..].iter().all(is_break)
        && row.split(is_break).all(|line| line.is_empty() || is_whole(line))
        && memchr::memmem::find(row, b"\"\"").is_none()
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
        let mut reader = Cells::new(text, Dialect::usual(delimiter));
        let mut cells = ByteRecord::new();
        let next = || match reader.next(&mut cells).unwrap() {
            CsvRow::Cells { line } | CsvRow::CellsOrLines { line } => {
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

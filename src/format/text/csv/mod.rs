//! CSV and TSV. A cell may hold line breaks, so a file is read from its start.

mod cells;
mod decoder;
mod signs;

use std::io::Read;
use std::ops::Range;
use std::sync::Arc;

use csv::ByteRecord;

use super::file::Text;
use crate::format::columns::{self, write_all, write_bytes, write_key};
use crate::format::{Entry, OpenError};
use crate::frozen::{HEAD_BYTES, LINE_BYTES};
use crate::job::{Format, TEXT_KEY};
use crate::record::Revision;
use crate::record::error::{RecordError, bad, not_utf8};
use crate::record::forms::rivals::Rivals;
use crate::record::rules::Rules;
use crate::text::{BYTE_ORDER_MARK, without_bom};
use cells::{Cells, CsvRow, Dialect, Quoting};
pub use signs::delimiter_of;
use signs::{has_names_of, is_blank, names_in};

const DELIMITERS: [u8; 4] = *b",;\t|";

/// The delimiter of a file with one column, whose commas are then text. No UTF-8 has this byte.
const NO_DELIMITER: u8 = 0xfe;

#[derive(Clone)]
pub struct CsvTable {
    text: Text,
    dialect: Dialect,
    /// The line on which the header starts. Rows come after it.
    header_line: u64,
    width: usize,
    /// The most cells that a row may have, of which those past the width are empty.
    most_cells: usize,
    /// The columns' names, as they are written.
    header: Arc<ByteRecord>,
    /// Whether the header has a space after each delimiter. Such a space is then no part of a cell.
    is_spaced: bool,
    columns: Arc<[CsvColumn]>,
    /// Those that `id_key` and `keep` read. They are written apart, so that none is taken for content.
    labels: Option<Arc<[CsvColumn]>>,
}

/// One of the columns that are read.
struct CsvColumn {
    at: usize,
    name: String,
    /// Whether a cell such as `[1, 2]` is a list.
    may_hold_ids: bool,
}

impl CsvTable {
    pub fn open(text: Text, format: Format, rules: Rules) -> Result<Self, OpenError> {
        let is_tsv = matches!(format, Format::Tsv | Format::TsvQuoted | Format::TsvUnquoted);
        let dialect = |delimiter| match format {
            Format::TsvUnquoted => Dialect { delimiter, quoting: Quoting::Never },
            Format::TsvQuoted => Dialect { delimiter, quoting: Quoting::Always },
            _ => Dialect::usual(delimiter),
        };
        let mut start = Vec::with_capacity(HEAD_BYTES as usize);
        let mut lines = text.coding.open(&text.file, 0)?.0.take(LINE_BYTES);
        if let Err(cause) = lines.read_to_end(&mut start) {
            text.coding.damage(&text.file, &cause)?;
        }
        // Excel may write a line such as `sep=;` before the header.
        let named = match start.strip_prefix(BYTE_ORDER_MARK.as_bytes()).unwrap_or(&start) {
            [b's', b'e', b'p', b'=', delimiter, b'\r' | b'\n', ..] => Some(*delimiter),
            _ => None,
        };
        let header_with = |delimiter| {
            let (mut cells, mut header) =
                (Cells::new(&start[..], dialect(delimiter)), ByteRecord::new());
            let mut lines_to_pass = usize::from(named.is_some());
            loop {
                let Ok(CsvRow::Cells { line } | CsvRow::CellsOrLines { line }) =
                    cells.next(&mut header)
                else {
                    return None;
                };
                if lines_to_pass == 0 && !is_blank(&header) {
                    return Some((delimiter, line, header));
                }
                lines_to_pass = 0;
            }
        };
        let candidates = if is_tsv { &b"\t"[..] } else { &DELIMITERS };
        let widest = (named.iter().chain(candidates).rev().filter_map(|&it| header_with(it)))
            .max_by_key(|(delimiter, _, header)| (Some(*delimiter) == named, header.len()));
        let (delimiter, header_line, header) = widest.ok_or_else(|| {
            OpenError::Faulty("it has no header: put the columns' names in its first line".into())
        })?;
        let is_spaced = header.iter().skip(1).all(|name| name.starts_with(b" "));
        let names: Vec<_> = header.iter().map(String::from_utf8_lossy).collect();
        let names: Vec<_> = names.iter().map(|name| without_bom(name).trim()).collect();
        let columns = match CsvColumn::choose(&names, rules) {
            Err(_) if !header.iter().all(is_utf8) => {
                return Err(OpenError::Faulty(not_utf8("in its header").to_string()));
            }
            columns => columns?.into(),
        };
        let delimiter = if names.len() == 1 && !is_tsv { NO_DELIMITER } else { delimiter };
        let dialect = dialect(delimiter);
        let column = |at: usize| CsvColumn { at, name: names[at].to_owned(), may_hold_ids: false };
        let labels =
            columns::of_labels(&names, rules).map(|it| it.into_iter().map(column).collect());
        let most_cells =
            signs::most_cells(&start, dialect, start.len() as u64 == LINE_BYTES, &header);
        let (width, header) = (names.len(), header.clone().into());
        Ok(Self {
            text,
            dialect,
            header_line,
            width,
            most_cells,
            header,
            is_spaced,
            columns,
            labels,
        })
    }

    /// A row as a JSON object, or `None` if it is not a record.
    fn entry(&self, row: &ByteRecord, out: &mut Vec<u8>) -> Option<Entry> {
        if is_blank(row) {
            return None;
        }
        if has_names_of(&self.header, row) {
            if !names_in(row).eq(names_in(&self.header)) {
                return Some(doubtful(RecordError::from(OTHER_ORDER).never_skipped()));
            }
            return Some(Entry::Revised(Entry::Bytes(0..0).into(), Revision::SecondHeader.into()));
        }
        // Some writers leave out a row's last cells if they are empty.
        let lacks_first = self.columns.first().is_some_and(|column| column.at >= row.len());
        let has_any_from = |at| row.iter().skip(at).any(|cell| !cell.is_empty());
        let miscounted = || {
            let (cells, width) = (row.len(), self.width);
            bad!(
                "the row has {cells} cells and the header {width}; a cell with {:?} or a line \
                 break in it needs quotes around it",
                char::from(self.dialect.delimiter)
            )
        };
        if lacks_first || has_any_from(self.width) {
            return Some(Entry::Bad(miscounted()));
        }
        // A delimiter inside a cell pushes an empty last cell past the header's.
        if row.len() > self.most_cells && has_any_from(1) {
            return Some(doubtful(miscounted()));
        }
        if self.is_spaced && row.iter().skip(1).any(|cell| cell.starts_with(b" \"")) {
            return Some(Entry::Bad(
                "a space stands before a cell's opening quote: remove it".into(),
            ));
        }
        let is_unsound = |it: &&CsvColumn| row.get(it.at).is_some_and(|cell| !is_utf8(cell));
        if let Some(column) = self.columns.iter().find(is_unsound).filter(|_| !self.text.is_utf16())
        {
            return Some(Entry::Bad(not_utf8(&format!("in the column {:?}", column.name))));
        }
        let mut entry = Entry::Bytes(self.write(&self.columns, row, out));
        if row.len() < self.width {
            entry = Entry::Revised(entry.into(), Revision::ShortRow.into());
        }
        Some(entry.with_labels(self.labels.as_ref().map(|columns| self.write(columns, row, out))))
    }

    /// Appends some of a row's cells as a JSON object, and returns where that is.
    fn write(&self, columns: &[CsvColumn], row: &ByteRecord, out: &mut Vec<u8>) -> Range<usize> {
        let start = out.len();
        write_all(columns, *b"{}", out, |column, out| {
            write_key(&column.name, out);
            let Some(cell) = row.get(column.at) else { return out.extend(b"null") };
            let has_space = self.is_spaced && column.at > 0;
            let cell = cell.strip_prefix(b" ").filter(|_| has_space).unwrap_or(cell);
            let is_list = || serde_json::from_slice::<Vec<serde::de::IgnoredAny>>(cell).is_ok();
            if column.may_hold_ids && is_list() { out.extend(cell) } else { write_bytes(cell, out) }
        });
        start..out.len()
    }
}

impl CsvColumn {
    fn choose(names: &[&str], rules: Rules) -> Result<Vec<Self>, OpenError> {
        columns::check_recipe(names, rules)?;
        // A cell may hold anything, so each row shows for itself whether it can be read in two ways.
        let examples = columns::of_examples(names, &|_| None, rules)?;
        let mut read = columns::of_content(names, examples.as_ref(), rules)?;
        let key = rules.keys().find(|key| names.contains(key)).unwrap_or(TEXT_KEY);
        let has_ids = rules.steps.template.is_none() && rules.may_hold_ids(key);
        let content = read.len();
        let for_filter = columns::of_filter(names, rules);
        let rivals = names.iter().fold(Rivals::default(), |rivals, name| rivals.with(name));
        let may_have_rivals = rules.steps.template.is_none()
            && rules.may_have_rivals(key)
            && rivals.are_possible(key);
        let is_needed =
            |at: &usize| for_filter.contains(at) || (may_have_rivals && Rivals::need(names[*at]));
        read.extend(Vec::from_iter(
            (0..names.len()).filter(|at| is_needed(at) && !read.contains(at)),
        ));
        let column = |(index, at): (usize, usize)| Self {
            at,
            name: names[at].to_owned(),
            may_hold_ids: has_ids && index < content,
        };
        Ok(read.into_iter().enumerate().map(column).collect())
    }
}

fn is_utf8(cell: &[u8]) -> bool {
    simdutf8::basic::from_utf8(cell).is_ok()
}

/// A bad row that release 0.2 took for a record.
fn doubtful(cause: RecordError) -> Entry {
    Entry::Revised(Entry::Bad(cause).into(), Revision::DoubtfulRow.into())
}

const OTHER_ORDER: &str = "this row is a header with the columns in another order, so the rows \
    after it would be misread: save them as a file of their own";

//! The signs by which a row is no record, and by which a text is a table.

use csv::ByteRecord;

use super::cells::{Cells, CsvRow, Dialect};
use crate::format::columns;
use crate::record::rules::Rules;
use crate::text::{BYTE_ORDER_MARK, without_bom};

/// This many rows show how a file is written.
const SAMPLE_ROWS: usize = 100;

/// What spreadsheets and their users call a row of sums, in lower case.
#[rustfmt::skip]
const TOTALS: [&str; 22] = [
    "total", "totals", "grand total", "subtotal", "sum", "summe", "gesamt", "gesamtergebnis",
    "ergebnis", "total général", "total general", "total geral", "totale", "totaal", "suma",
    "итог", "итого", "合计", "总计", "合計", "総計", "합계",
];

/// Spreadsheets write an empty row as delimiters alone.
pub fn is_blank(row: &ByteRecord) -> bool {
    row.as_slice().trim_ascii().is_empty()
}

/// The cells of a header. Files get joined with `cat`, each with any byte-order mark.
pub fn names_in(row: &ByteRecord) -> impl Iterator<Item = &[u8]> {
    row.iter().map(|cell| cell.strip_prefix(BYTE_ORDER_MARK.as_bytes()).unwrap_or(cell))
}

/// Whether a row has the names of a `header`, in any order.
pub fn has_names_of(header: &ByteRecord, row: &ByteRecord) -> bool {
    fn sorted(row: &ByteRecord) -> Vec<&[u8]> {
        let mut names = Vec::from_iter(names_in(row));
        names.sort_unstable();
        names
    }
    header.len() > 1
        && row.len() == header.len()
        && row.as_slice().len().abs_diff(header.as_slice().len()) <= BYTE_ORDER_MARK.len()
        && sorted(row) == sorted(header)
}

/// Whether a row has a word such as "Total", and otherwise only numbers and empty cells.
pub fn is_total(row: &ByteRecord) -> bool {
    const LONGEST_BYTES: usize = 24;
    let is_label = |cell: &[u8]| {
        cell.len() <= LONGEST_BYTES && {
            let label = String::from_utf8_lossy(cell).to_lowercase();
            TOTALS.contains(&label.trim_end_matches(':'))
        }
    };
    let is_number = |cell: &&[u8]| {
        cell.len() <= LONGEST_BYTES
            && cell.iter().any(u8::is_ascii_digit)
            && !cell.iter().any(u8::is_ascii_alphabetic)
    };
    let filled = || row.iter().map(<[u8]>::trim_ascii).filter(|cell| !cell.is_empty());
    let mut words = filled().filter(|cell| !is_number(cell));
    matches!((words.next(), words.next()), (Some(word), None) if is_label(word))
        && filled().any(|cell| is_number(&cell))
}

/// The first rows of a text that are not blank. If the text `is_cut`, a row that
/// reaches its end is left out.
fn first_rows(text: &[u8], dialect: Dialect, is_cut: bool) -> Vec<ByteRecord> {
    let (mut cells, mut rows) = (Cells::new(text, dialect), Vec::new());
    let mut row = ByteRecord::new();
    while rows.len() < SAMPLE_ROWS
        && let Ok(CsvRow::Cells { .. } | CsvRow::CellsOrLines { .. }) = cells.next(&mut row)
        && !(is_cut && cells.ends_within_row())
    {
        rows.extend((!is_blank(&row)).then(|| row.clone()));
    }
    rows
}

/// The most cells that a row may have. That is more than the header has only if the file's writer
/// ends every row with a delimiter, as the `start` of the text shows.
pub fn most_cells(start: &[u8], dialect: Dialect, is_cut: bool, header: &ByteRecord) -> usize {
    let is_header = |row: &ByteRecord| has_names_of(header, row);
    let rows = first_rows(start, dialect, is_cut).into_iter().skip_while(|row| !is_header(row));
    let rows = Vec::from_iter(rows.filter(|row| row.len() >= header.len() && !is_header(row)));
    // A comma in a sentence has a space after it.
    let has_space = |row: &ByteRecord| row.iter().skip(1).any(|cell| cell.starts_with(b" "));
    let may_all_be_shifted = !has_space(header) && rows.iter().all(has_space);
    let fewest = rows.iter().map(ByteRecord::len).min();
    fewest.filter(|_| !may_all_be_shifted).unwrap_or(header.len())
}

/// The delimiter of a text that is named as prose, if its `start` is that of a table: it has a column
/// that the job would read, or is what Excel saves as "Unicode Text".
pub fn delimiter_of(start: &str, is_cut: bool, is_utf16: bool, rules: Rules) -> Option<u8> {
    let (header, rest) =
        without_bom(start).trim_start_matches(['\r', '\n']).split_once(['\r', '\n'])?;
    let is_table = |&delimiter: &u8| {
        let names =
            Vec::from_iter(header.split(char::from(delimiter)).map(|it| it.trim_matches('"')));
        let has_content = || {
            let examples = columns::of_examples(&names, &|_| None, rules);
            let read = examples.and_then(|it| columns::of_content(&names, it.as_ref(), rules));
            read.is_ok_and(|read| !read.is_empty())
        };
        let has_even_rows = || {
            let rows = first_rows(start.as_bytes(), Dialect::usual(delimiter), is_cut);
            rows.iter().all(|row| row.len() == names.len())
        };
        match delimiter {
            b'\t' if names.len() == 1 => is_utf16 && has_content(),
            b'\t' => has_content() || (is_utf16 && !names[0].is_empty() && has_even_rows()),
            // Prose has a space after its commas.
            _ if names.len() == 1 || names.iter().any(|name| name.starts_with(' ')) => false,
            _ => has_content() && has_even_rows(),
        }
    };
    b"\t,;".iter().copied().find(is_table).filter(|_| !rest.trim_start().is_empty())
}

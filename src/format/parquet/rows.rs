//! A row group's rows in order: the needed columns, a page at a time.

use std::sync::Arc;

use parquet::column::reader::{ColumnReader, ColumnReaderImpl, get_column_reader};
use parquet::data_type::DataType;
use parquet::file::metadata::ColumnChunkMetaData;
use parquet::file::reader::SerializedPageReader;

use super::examples::ExampleRows;
use super::library::{Fault, Pages, guarded};
use super::table::{RowGroup, Table};
use crate::error::Result;
use crate::format::{Chunk, Decoder, Entry};
use crate::frozen::{BLOCK_BYTES, ID_BYTES, MAX_RECORD_BYTES, ROW_BYTES};
use crate::order::portion;
use crate::record::ids::{Columns, LABELS_KEY};
use crate::record::parser::Syntax;
use crate::record::too_long;
use crate::storage::Object;

pub struct Rows {
    table: Arc<Table>,
    row_group: usize,
    next_row: u64,
    /// One for each of the table's columns, once the first row has been asked for.
    readers: Vec<ColumnReader>,
    /// In their place, for a table of examples.
    examples: Option<ExampleRows>,
    pages: Pages,
    /// The first row that cannot be read, and why.
    damage: Option<(u64, String)>,
}

impl Decoder for Rows {
    fn next_chunk(&mut self) -> Result<Chunk> {
        let (start, mut chunk, mut room) = (self.next_row, Chunk::default(), BLOCK_BYTES as i64);
        self.take(self.left(), &mut room, &mut chunk)?;
        let bytes_before = |row| portion(self.table.file.size(), row, self.table.rows);
        chunk.stored_bytes = bytes_before(self.next_row) - bytes_before(start);
        chunk.is_last = self.left() == 0;
        Ok(chunk)
    }

    /// A dictionary and a page, each of which may be as large as the largest so far.
    fn memory_bytes(&self) -> u64 {
        let group = &self.table.row_groups[self.row_group];
        let stored = self.stored_bytes().max(1);
        portion(group.bytes, stored.min(2 * self.pages.largest_read()), stored)
    }
}

impl Rows {
    pub fn new(table: Arc<Table>, row_group: usize) -> Self {
        let (next_row, pages) = (table.row_groups[row_group].first_row, Pages::new(&table.file));
        Self {
            table,
            row_group,
            next_row,
            pages,
            readers: Vec::new(),
            examples: None,
            damage: None,
        }
    }

    /// Starts to fetch its columns, if the file is remote. See [`Pages::fetch`] for `sure`.
    pub fn fetch(&self, sure: u64) {
        let chunks = self.table.row_groups[self.row_group].chunks.iter();
        self.pages.fetch(chunks.map(|&(start, len, _)| start as u64..(start + len) as u64), sure);
    }

    /// Of the columns that are read.
    pub fn stored_bytes(&self) -> u64 {
        self.table.row_groups[self.row_group].chunks.iter().map(|&(_, len, _)| len as u64).sum()
    }

    pub fn left(&self) -> u64 {
        let group = &self.table.row_groups[self.row_group];
        group.first_row + group.rows - self.next_row
    }

    /// The bad record that stands for the rest of the row group, once damage has been met.
    pub fn damage(&self) -> Option<(u64, Entry)> {
        self.damage.clone().map(|(row, cause)| (row, Entry::Bad(cause)))
    }

    /// Moves up to `rows` rows into `chunk`, and stops after the one that uses up `room`.
    pub fn take(&mut self, rows: u64, room: &mut i64, chunk: &mut Chunk) -> Result<()> {
        let end = self.next_row + rows;
        if self.damage.is_none() {
            let cause = match self.fill(end, room, chunk) {
                Ok(()) => return Ok(()),
                Err(Fault::Machine(error)) => return Err(error),
                Err(Fault::Damage(cause)) => cause,
            };
            let (first, last) = (self.next_row + 1, self.next_row + self.left());
            let lost = format!("rows {first} to {last} cannot be read: {cause}");
            self.damage = Some((self.next_row, lost));
            chunk.entries.extend(self.damage());
        }
        self.next_row = end;
        Ok(())
    }

    fn fill(&mut self, end: u64, room: &mut i64, chunk: &mut Chunk) -> Result<(), Fault> {
        if self.readers.is_empty() && self.examples.is_none() {
            self.open(&self.table.clone().row_groups[self.row_group])?;
        }
        let (mut levels, mut strings) = (Levels::default(), Vec::new());
        while *room > 0 && self.next_row < end {
            let mut weight = ROW_BYTES;
            let entry = match (&mut self.examples, self.readers.first_mut()) {
                (Some(examples), _) => {
                    let start = chunk.bytes.len();
                    examples.write_next(&mut chunk.bytes)?;
                    weight += chunk.bytes.len() - start;
                    match chunk.bytes.len() - start {
                        ..=MAX_RECORD_BYTES => Entry::Json(start..chunk.bytes.len()),
                        _ => Entry::TooLong,
                    }
                }
                (_, Some(ColumnReader::ByteArrayColumnReader(reader))) => {
                    levels.read_row(&self.table.file, reader, &mut strings)?;
                    match strings.pop() {
                        None => Entry::Bad(format!(
                            "{:?} is null, not a string",
                            self.table.columns[0].0
                        )),
                        Some(text) if text.len() > MAX_RECORD_BYTES => Entry::TooLong,
                        Some(text) => {
                            weight += text.len();
                            chunk.bytes.extend_from_slice(text.data());
                            Entry::Bytes(chunk.bytes.len() - text.len()..chunk.bytes.len())
                        }
                    }
                }
                _ => self.read_ids(&mut levels)?,
            };
            if let Entry::Ids(columns) = &entry {
                weight += columns.ids.len() * ID_BYTES;
            }
            *room -= weight as i64;
            chunk.entries.push((self.next_row, entry));
            self.next_row += 1;
        }
        Ok(())
    }

    fn open(&mut self, group: &RowGroup) -> Result<(), Fault> {
        // The library decodes a value whole, so this is the one chance to refuse it unread.
        if group.bytes / group.rows > MAX_RECORD_BYTES as u64 + BLOCK_BYTES {
            return Err(Fault::Damage(too_long(Syntax::Value)));
        }
        let chunks = self.table.columns.iter().zip(&group.chunks).map(
            |((_, column), &(start, len, codec))| {
                ColumnChunkMetaData::builder(column.clone())
                    .set_data_page_offset(start)
                    .set_total_compressed_size(len)
                    .set_compression_codec(codec)
                    .build()
            },
        );
        self.fetch(0);
        let file = &self.table.file;
        let chunks: Vec<_> = guarded(file, || chunks.collect())?;
        if let Some(schema) = &self.table.examples {
            self.examples = Some(ExampleRows::open(&self.pages, schema, chunks, group.rows)?);
            return Ok(());
        }
        for ((_, column), chunk) in self.table.columns.iter().zip(chunks) {
            let (pages, rows) = (Arc::new(self.pages.clone()), group.rows as usize);
            let pages = guarded(file, || SerializedPageReader::new(pages, &chunk, rows, None))?;
            self.readers.push(get_column_reader(column.clone(), Box::new(pages)));
        }
        Ok(())
    }

    fn read_ids(&mut self, levels: &mut Levels) -> Result<Entry, Fault> {
        let (mut columns, mut fault) = (Columns::default(), None);
        for (at, (reader, (key, column))) in
            self.readers.iter_mut().zip(&self.table.columns).enumerate()
        {
            let mut list = Vec::new();
            match reader {
                ColumnReader::Int64ColumnReader(reader) => {
                    levels.read_row(&self.table.file, reader, &mut list)?
                }
                ColumnReader::Int32ColumnReader(reader) => {
                    let mut narrow = Vec::new();
                    levels.read_row(&self.table.file, reader, &mut narrow)?;
                    list.extend(narrow.into_iter().map(i64::from));
                }
                _ => unreachable!("only lists of integers are chosen"),
            }
            // A row with no values has one level, which says how much of it is there.
            let empty = column.max_def_level() - 1 - i16::from(column.self_type().is_optional());
            match levels.definition[..] {
                [level] if level < empty && at > 0 => continue,
                [level] if level < empty => {
                    fault = Some(format!("{key:?} is null, not a list of ids"))
                }
                [level] if level == empty => {}
                _ if list.len() * ID_BYTES > MAX_RECORD_BYTES => {
                    fault = Some(too_long(Syntax::Value))
                }
                ref all if all.len() > list.len() => {
                    fault = Some(format!("{key:?} holds null, which is not a whole number"))
                }
                _ => {}
            }
            match key.as_str() {
                _ if at == 0 => columns.ids = list,
                LABELS_KEY => columns.labels = Some(list),
                _ => columns.mask = Some(list),
            }
        }
        Ok(fault.map_or(Entry::Ids(columns), Entry::Bad))
    }
}

/// How Parquet marks the nulls and the lists of one row.
#[derive(Default)]
struct Levels {
    definition: Vec<i16>,
    repetition: Vec<i16>,
}

impl Levels {
    fn read_row<T: DataType>(
        &mut self,
        file: &Object,
        reader: &mut ColumnReaderImpl<T>,
        values: &mut Vec<T::T>,
    ) -> Result<(), Fault> {
        self.definition.clear();
        self.repetition.clear();
        let (definition, repetition) = (Some(&mut self.definition), Some(&mut self.repetition));
        match guarded(file, || reader.read_records(1, definition, repetition, values))? {
            (1, ..) => Ok(()),
            _ => Err(Fault::too_few_rows()),
        }
    }
}

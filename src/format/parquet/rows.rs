//! A row group's rows in order: the needed columns, a page at a time.

use std::ops::Range;
use std::sync::Arc;

use parquet::column::reader::{ColumnReader, ColumnReaderImpl, get_column_reader};
use parquet::data_type::DataType;
use parquet::file::metadata::ColumnChunkMetaData;

use super::library::{Pages, too_few_rows};
use super::nested::{JsonRows, RowNotes, is_json};
use super::table::{ParquetColumn, ParquetTable};
use crate::format::Entry;
use crate::format::groups::{Groups, ReadRows};
use crate::format::guard::{Fault, guarded};
use crate::frozen::{BLOCK_BYTES, ID_BYTES, MAX_RECORD_BYTES};
use crate::order::portion;
use crate::record::error::bad;
use crate::record::ids::{BESIDE_KEYS, Columns, faulty_list};
use crate::record::rules::Syntax;
use crate::record::{RecordError, Revision, too_long};
use crate::storage::Object;

pub struct GroupReader {
    table: Arc<ParquetTable>,
    row_group: usize,
    /// A reader for each column of text or numbers, once the first row has been asked for.
    readers: Vec<ColumnReader>,
    /// Used instead of `readers` if the rows are read as JSON.
    content: Option<JsonRows>,
    filter: Option<JsonRows>,
    labels: Option<JsonRows>,
    pages: Pages,
    levels: Levels,
    /// The notes on the row that was read last.
    notes: RowNotes,
}

impl Groups for ParquetTable {
    type Reader = GroupReader;

    const NAME: &str = "parquet";

    fn may_hold_examples(&self) -> bool {
        self.content.is_some()
    }

    fn file(&self) -> &Object {
        &self.file
    }

    fn count(&self) -> usize {
        self.row_groups.len()
    }

    fn rows(&self, group: usize) -> Range<u64> {
        let group = &self.row_groups[group];
        group.first_row..group.first_row + group.rows
    }

    fn decoded_bytes(&self, group: usize) -> u64 {
        self.row_groups[group].bytes
    }

    fn read(self: Arc<Self>, row_group: usize) -> GroupReader {
        let (pages, levels) = (Pages::new(&self.file), Levels::default());
        GroupReader {
            table: self,
            row_group,
            readers: vec![],
            content: None,
            filter: None,
            labels: None,
            pages,
            levels,
            notes: RowNotes::default(),
        }
    }
}

impl ReadRows for GroupReader {
    fn read_row(&mut self, _: u64, out: &mut Vec<u8>) -> Result<Option<Entry>, Fault> {
        if self.readers.is_empty() && self.content.is_none() {
            self.open()?;
        }
        self.notes = RowNotes::default();
        let entry = match (&mut self.content, self.readers.first_mut()) {
            (Some(content), _) => match content.write_next(out, &mut self.notes)? {
                json if json.len() > MAX_RECORD_BYTES => Entry::TooLong,
                json => Entry::Json(json),
            },
            (_, Some(ColumnReader::ByteArrayColumnReader(reader))) => {
                let mut strings = Vec::with_capacity(1);
                self.levels.read_row(&self.table.file, reader, &mut strings)?;
                self.text_entry(strings.first().map(|text| text.data()), out)
            }
            _ => self.read_ids()?,
        };
        let fields = self
            .filter
            .as_mut()
            .map(|filter| filter.write_next(out, &mut self.notes))
            .transpose()?;
        let (entry, mut revisions) = (entry.with_fields(fields), self.notes.revisions);
        revisions.note_if(self.pages.met_empty(), Revision::ParquetEncoding);
        Ok(Some(if revisions.is_empty() { entry } else { Entry::Revised(entry.into(), revisions) }))
    }

    fn read_labels(&mut self, _: u64, out: &mut Vec<u8>) -> Result<Option<Range<usize>>, Fault> {
        self.labels.as_mut().map(|it| it.write_next(out, &mut RowNotes::default())).transpose()
    }

    fn bytes_in_version_1(&self) -> Option<usize> {
        self.table.in_version_1.then_some(self.notes.bytes_in_version_1)
    }

    fn unmeasured_bytes(&self) -> usize {
        self.notes.unmeasured_bytes
    }

    fn fetch(&self, sure: u64) {
        let chunks = self.table.row_groups[self.row_group].chunks.iter();
        self.pages.fetch(chunks.map(|chunk| chunk.offset..chunk.offset + chunk.bytes), sure);
    }

    fn stored_bytes(&self) -> u64 {
        self.table.row_groups[self.row_group].chunks.iter().map(|chunk| chunk.bytes).sum()
    }

    /// The library holds a dictionary and a page, each of which may be as large as the largest so
    /// far.
    fn memory_bytes(&self) -> u64 {
        let group = &self.table.row_groups[self.row_group];
        let stored = self.stored_bytes().max(1);
        portion(group.bytes, stored.min(2 * self.pages.largest_read()), stored)
    }
}

impl GroupReader {
    fn open(&mut self) -> Result<(), Fault> {
        let (table, group) = (&*self.table, &self.table.row_groups[self.row_group]);
        // The library decodes a value whole, so a huge one must be refused from the footer's sizes.
        let bytes = group.bytes.max(group.values.saturating_mul(ID_BYTES as u64));
        if bytes / group.rows > MAX_RECORD_BYTES as u64 + BLOCK_BYTES {
            return Err(Fault::Damage(too_long(Syntax::Value)));
        }
        let chunks = table.columns.iter().zip(&group.chunks).map(|(column, chunk)| {
            ColumnChunkMetaData::builder(column.descriptor.clone())
                .set_data_page_offset(chunk.offset as i64)
                .set_total_compressed_size(chunk.bytes as i64)
                .set_compression_codec(chunk.codec)
                .build()
        });
        self.fetch(0);
        let mut chunks: Vec<_> = guarded(&table.file, || chunks.collect())?;
        for (projection, rows) in
            [(&table.labels, &mut self.labels), (&table.filter, &mut self.filter)]
        {
            if let Some(projection) = projection {
                let chunks = chunks.split_off(chunks.len() - projection.schema.num_columns());
                *rows = Some(JsonRows::open(&self.pages, projection, chunks, group.rows)?);
            }
        }
        if let Some(content) = &table.content {
            self.content = Some(JsonRows::open(&self.pages, content, chunks, group.rows)?);
            return Ok(());
        }
        for (column, chunk) in table.columns.iter().zip(chunks) {
            let open = || self.pages.of_column(&chunk, group.rows as usize);
            self.readers
                .push(get_column_reader(column.descriptor.clone(), guarded(&table.file, open)?));
        }
        Ok(())
    }

    fn text_entry(&mut self, text: Option<&[u8]>, out: &mut Vec<u8>) -> Entry {
        let ParquetColumn { key, descriptor } = &self.table.columns[0];
        let json = text.filter(|_| is_json(descriptor.self_type()));
        let decoded = json.and_then(|json| serde_json::from_slice::<Option<String>>(json).ok());
        self.notes.revisions.note_if(decoded.is_some(), Revision::JsonColumn);
        self.notes.bytes_in_version_1 +=
            text.map(<[u8]>::len).filter(|&len| len <= MAX_RECORD_BYTES).unwrap_or(0);
        match decoded.as_ref().map_or(text, |string| string.as_deref().map(str::as_bytes)) {
            None => Entry::Bad(bad!("{key:?} is null, not a string")),
            Some(text) if text.len() > MAX_RECORD_BYTES => Entry::TooLong,
            Some(text) => {
                out.extend_from_slice(text);
                Entry::Bytes(out.len() - text.len()..out.len())
            }
        }
    }

    fn read_ids(&mut self) -> Result<Entry, Fault> {
        let (mut columns, mut fault) = (Columns::default(), None::<RecordError>);
        let mut was_sound = true;
        let (file, levels) = (&*self.table.file, &mut self.levels);
        for (at, (reader, ParquetColumn { key, descriptor })) in
            self.readers.iter_mut().zip(&self.table.columns).enumerate()
        {
            let mut cause = None;
            let mut whole = |number: f64| {
                if number.fract() != 0.0 {
                    cause = Some(format!("{key:?} holds {number}, which is not a whole number"));
                }
                number as i64
            };
            let list = match reader {
                ColumnReader::Int64ColumnReader(it) => levels.read_list(file, it, |id| id)?,
                ColumnReader::Int32ColumnReader(it) => levels.read_list(file, it, i64::from)?,
                ColumnReader::BoolColumnReader(it) => levels.read_list(file, it, i64::from)?,
                ColumnReader::DoubleColumnReader(it) => levels.read_list(file, it, whole)?,
                ColumnReader::FloatColumnReader(it) => {
                    levels.read_list(file, it, |number| whole(number.into()))?
                }
                _ => unreachable!("only lists of numbers are chosen"),
            };
            // A row without values has one level, which tells a null list from an empty one.
            let empty =
                descriptor.max_def_level() - 1 - i16::from(descriptor.self_type().is_optional());
            match levels.definition[..] {
                [level] if level < empty && at > 0 => continue,
                [level] if level < empty => {
                    cause = Some(format!("{key:?} is null, not a list of ids"))
                }
                [level] if level == empty => {}
                _ if list.len() * ID_BYTES > MAX_RECORD_BYTES => {
                    cause = Some(too_long(Syntax::Value))
                }
                ref all if all.len() > list.len() => {
                    cause = Some(format!("{key:?} holds null, which is not a whole number"))
                }
                _ => {}
            }
            if let Some(cause) = cause {
                let error = if at > 0 { faulty_list(key, cause.into()) } else { cause.into() };
                if was_sound || error.revisions.is_empty() {
                    was_sound &= !error.revisions.is_empty();
                    fault = Some(error);
                }
            }
            match BESIDE_KEYS.iter().find(|known| *known == key).filter(|_| at > 0) {
                Some(key) => columns.beside.push((key, list)),
                None => columns.ids = list,
            }
        }
        self.notes.bytes_in_version_1 += usize::from(was_sound) * columns.ids.len() * ID_BYTES;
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
    fn read_list<T: DataType>(
        &mut self,
        file: &Object,
        reader: &mut ColumnReaderImpl<T>,
        convert: impl FnMut(T::T) -> i64,
    ) -> Result<Vec<i64>, Fault> {
        let mut values = Vec::new();
        self.read_row(file, reader, &mut values)?;
        Ok(values.into_iter().map(convert).collect())
    }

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
            _ => Err(too_few_rows()),
        }
    }
}

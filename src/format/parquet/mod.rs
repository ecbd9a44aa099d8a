//! Parquet: the needed columns of a row group, a page at a time.

mod examples;

use std::cell::Cell;
use std::panic;
use std::sync::{Arc, Once};

use bytes::Bytes;
use parquet::basic::{CompressionCodec, Type};
use parquet::column::reader::{ColumnReader, ColumnReaderImpl, get_column_reader};
use parquet::data_type::DataType;
use parquet::errors::ParquetError;
use parquet::file::metadata::{ColumnChunkMetaData, ParquetMetaData, ParquetMetaDataReader};
use parquet::file::reader::{ChunkReader, Length, SerializedPageReader};
use parquet::schema::types::{ColumnDescPtr, SchemaDescPtr, SchemaDescriptor};

use crate::error::{Error, Result, contain_panic, error, fail};
use crate::format::chunk::{Chunk, Decoder, Entry};
use crate::frozen::{BLOCK_BYTES, ID_BYTES, MAX_RECORD_BYTES, ROW_BYTES};
use crate::order::portion;
use crate::record::ids::{Columns, LABELS_KEY, MASK_KEY};
use crate::record::json::sought;
use crate::record::parser::{Rules, Syntax};
use crate::record::too_long;
use crate::storage::file::{DataFile, Stored, fatal};
use crate::text::excerpt;
use examples::ExampleRows;

const MAX_COLUMNS_LISTED: usize = 20;

/// The little of a file's footer that reading it needs.
pub struct Table {
    file: Arc<DataFile>,
    /// The text; or the ids, then any labels and mask; or those of `examples`.
    columns: Vec<(String, ColumnDescPtr)>,
    /// The part of the schema that is read, if the rows are conversations or completions.
    examples: Option<SchemaDescPtr>,
    /// Those that have rows.
    pub row_groups: Vec<RowGroup>,
    rows: u64,
}

pub struct RowGroup {
    pub first_row: u64,
    rows: u64,
    /// The size of its text, ids or examples, decompressed.
    pub bytes: u64,
    /// For each column: its offset, its length and its codec.
    chunks: Box<[(i64, i64, CompressionCodec)]>,
}

impl Table {
    pub fn open(file: &Arc<DataFile>, rules: Rules) -> Result<Self> {
        let path = file.path.display();
        let read_footer = || ParquetMetaDataReader::new().parse_and_finish(&Pages(file.clone()));
        let footer = guarded(read_footer)?.map_err(|cause| {
            error!(
                Data,
                "{path} is a Parquet file that is cut off or damaged ({cause}): \
                 download or write it again"
            )
        })?;
        let schema = footer.file_metadata().schema_descr();
        let has_documents = rules.keys().any(|key| !columns_under(schema, key).is_empty());
        let examples = (rules.may_hold_examples() && !has_documents)
            .then(|| examples::project(schema, rules.example_keys))
            .flatten();
        let columns = match &examples {
            Some(part) => {
                let is_read = |at: &usize| {
                    part.root_schema().get_fields().contains(&schema.get_column_root_ptr(*at))
                };
                (0..schema.num_columns()).filter(is_read).map(|at| ("", at)).collect()
            }
            None => {
                choose_columns(schema, rules).map_err(|cause| error!(Data, "{path}: {cause}"))?
            }
        };
        let mut table = Self {
            file: file.clone(),
            columns: Vec::new(),
            examples,
            row_groups: Vec::new(),
            rows: 0,
        };
        table.note_row_groups(&footer, &columns)?;
        table.columns =
            columns.into_iter().map(|(key, at)| (key.into(), schema.column(at))).collect();
        Ok(table)
    }

    fn note_row_groups(
        &mut self,
        footer: &ParquetMetaData,
        columns: &[(&str, usize)],
    ) -> Result<()> {
        for group in footer.row_groups().iter().filter(|group| group.num_rows() != 0) {
            let chunks = columns.iter().map(|&(_, at)| {
                let chunk = group.columns().get(at)?;
                // Some writers put 0 for a dictionary that is not there.
                let dictionary = chunk.dictionary_page_offset().filter(|&offset| offset > 0);
                let (start, len) =
                    (dictionary.unwrap_or(chunk.data_page_offset()), chunk.compressed_size());
                let is_inside =
                    start >= 0 && len >= 0 && start as u64 + len as u64 <= self.file.size;
                is_inside.then_some((start, len, chunk.compression_codec()))
            });
            let rows = u32::try_from(group.num_rows()).map(u64::from);
            let (Some(chunks), Ok(rows)) = (chunks.collect(), rows) else {
                let (path, row) = (self.file.path.display(), self.rows + 1);
                fail!(Data, "{path}, row {row}: the Parquet footer puts it outside the file");
            };
            let first = group.column(columns[0].1);
            let bytes = match first.column_type() {
                _ if self.examples.is_some() => {
                    let sizes = columns.iter().map(|&(_, at)| group.column(at).uncompressed_size());
                    sizes.fold(0, i64::saturating_add)
                }
                Type::BYTE_ARRAY => first.uncompressed_size(),
                _ => first.num_values().saturating_mul(ID_BYTES as i64),
            };
            let bytes = bytes.clamp(0, 1 << 50) as u64;
            self.row_groups.push(RowGroup { first_row: self.rows, rows, bytes, chunks });
            self.rows += rows;
        }
        Ok(())
    }

    pub fn has_examples(&self) -> bool {
        self.examples.is_some()
    }

    pub fn decoder(self: &Arc<Self>, row_group: usize) -> Box<dyn Decoder> {
        let next_row = self.row_groups[row_group].first_row;
        Box::new(Rows {
            table: self.clone(),
            row_group,
            next_row,
            readers: Vec::new(),
            examples: None,
        })
    }
}

fn columns_under(schema: &SchemaDescriptor, key: &str) -> Vec<usize> {
    let is_under = |at: &usize| {
        let path = schema.column(*at).path().string();
        path.strip_prefix(key).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
    };
    (0..schema.num_columns()).filter(is_under).collect()
}

/// The keys to read, each with the index of its column.
fn choose_columns<'a>(
    schema: &SchemaDescriptor,
    rules: Rules<'a>,
) -> Result<Vec<(&'a str, usize)>, String> {
    let under = |key: &str| columns_under(schema, key);
    let list_of_integers = |key: &'a str| {
        let [at] = under(key)[..] else { return None };
        let column = schema.column(at);
        let is_integer = matches!(column.physical_type(), Type::INT32 | Type::INT64);
        (is_integer && column.max_rep_level() == 1).then_some((key, at))
    };
    let Some(key) = rules.keys().find(|key| !under(key).is_empty()) else {
        let fields = schema.root_schema().get_fields().iter().take(MAX_COLUMNS_LISTED);
        let names: Vec<_> = fields.map(|field| format!("{:?}", excerpt(field.name()))).collect();
        let (key, setting) = sought(rules);
        return Err(format!(
            "no column {key}; its columns are [{}] (see {setting})",
            names.join(", ")
        ));
    };
    if let Some(ids) = list_of_integers(key).filter(|_| rules.may_hold_ids(key)) {
        // A label that is no list belongs to the whole record, as a class does.
        let is_list =
            |key: &&str| under(key).iter().any(|&at| schema.column(at).max_rep_level() > 0);
        let beside = [LABELS_KEY, MASK_KEY].into_iter().filter(is_list).map(|key| {
            list_of_integers(key)
                .ok_or(format!("the column {key:?} is not a list of integers: cast it to one"))
        });
        return std::iter::once(Ok(ids)).chain(beside).collect();
    }
    let at = under(key).into_iter().find(|&at| schema.column(at).path().string() == key);
    match at.map(|at| (at, schema.column(at))) {
        Some((at, column))
            if column.physical_type() == Type::BYTE_ARRAY && column.max_rep_level() == 0 =>
        {
            Ok(vec![(key, at)])
        }
        Some((_, column)) => {
            Err(format!("the column {key:?} holds {}, not strings", column.physical_type()))
        }
        None => Err(format!("the column {key:?} holds lists or structs, not strings or token ids")),
    }
}

/// A row group's rows, in order.
struct Rows {
    table: Arc<Table>,
    row_group: usize,
    next_row: u64,
    /// One for each of the table's columns, once the first row has been asked for.
    readers: Vec<ColumnReader>,
    /// In their place, for a table of examples.
    examples: Option<ExampleRows>,
}

impl Decoder for Rows {
    fn next_chunk(&mut self) -> Result<Chunk> {
        let table = self.table.clone();
        let group = &table.row_groups[self.row_group];
        let (start, end) = (self.next_row, group.first_row + group.rows);
        let mut chunk = Chunk::default();
        if let Err(cause) = guarded(|| self.fill(&mut chunk, group))? {
            let lost = format!("rows {} to {end} cannot be read: {cause}", self.next_row + 1);
            chunk.entries.push((self.next_row, Entry::Bad(lost)));
            self.next_row = end;
        }
        let bytes_before = |row| portion(table.file.size, row, table.rows);
        chunk.stored_bytes = bytes_before(self.next_row) - bytes_before(start);
        chunk.is_last = self.next_row == end;
        Ok(chunk)
    }
}

impl Rows {
    fn fill(&mut self, chunk: &mut Chunk, group: &RowGroup) -> Result<(), ParquetError> {
        if self.readers.is_empty() && self.examples.is_none() {
            self.open(group)?;
        }
        let (mut weight, mut levels, mut strings) = (0, Levels::default(), Vec::new());
        while weight < BLOCK_BYTES as usize && self.next_row < group.first_row + group.rows {
            let entry = match (&mut self.examples, self.readers.first_mut()) {
                (Some(examples), _) => {
                    let start = chunk.bytes.len();
                    examples.write_next(&mut chunk.bytes)?;
                    weight += chunk.bytes.len() - start;
                    match chunk.bytes.len() - start {
                        ..=MAX_RECORD_BYTES => Entry::Json(start..chunk.bytes.len()),
                        _ => Entry::Bad(too_long(Syntax::Value)),
                    }
                }
                (_, Some(ColumnReader::ByteArrayColumnReader(reader))) => {
                    levels.read_row(reader, &mut strings)?;
                    match strings.pop() {
                        None => Entry::Bad(format!(
                            "{:?} is null, not a string",
                            self.table.columns[0].0
                        )),
                        Some(text) if text.len() > MAX_RECORD_BYTES => {
                            Entry::Bad(too_long(Syntax::Value))
                        }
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
            weight += ROW_BYTES;
            chunk.entries.push((self.next_row, entry));
            self.next_row += 1;
        }
        Ok(())
    }

    fn open(&mut self, group: &RowGroup) -> Result<(), ParquetError> {
        // The library decodes a value whole, so this is the one chance to refuse it unread.
        if group.bytes / group.rows > MAX_RECORD_BYTES as u64 + BLOCK_BYTES {
            return Err(ParquetError::General(too_long(Syntax::Value)));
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
        let chunks: Vec<_> = chunks.collect::<Result<_, _>>()?;
        if let Some(schema) = &self.table.examples {
            let file = Pages(self.table.file.clone());
            self.examples = Some(ExampleRows::open(file, schema, chunks, group.rows)?);
            return Ok(());
        }
        for ((_, column), chunk) in self.table.columns.iter().zip(chunks) {
            let file = Arc::new(Pages(self.table.file.clone()));
            let pages = SerializedPageReader::new(file, &chunk, group.rows as usize, None)?;
            self.readers.push(get_column_reader(column.clone(), Box::new(pages)));
        }
        Ok(())
    }

    fn read_ids(&mut self, levels: &mut Levels) -> Result<Entry, ParquetError> {
        let (mut columns, mut fault) = (Columns::default(), None);
        for (at, (reader, (key, column))) in
            self.readers.iter_mut().zip(&self.table.columns).enumerate()
        {
            let mut list = Vec::new();
            match reader {
                ColumnReader::Int64ColumnReader(reader) => levels.read_row(reader, &mut list)?,
                ColumnReader::Int32ColumnReader(reader) => {
                    let mut narrow = Vec::new();
                    levels.read_row(reader, &mut narrow)?;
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
        reader: &mut ColumnReaderImpl<T>,
        values: &mut Vec<T::T>,
    ) -> Result<(), ParquetError> {
        self.definition.clear();
        self.repetition.clear();
        match reader.read_records(
            1,
            Some(&mut self.definition),
            Some(&mut self.repetition),
            values,
        )? {
            (1, ..) => Ok(()),
            _ => Err(ParquetError::EOF("the column has fewer rows than the footer says".into())),
        }
    }
}

/// Runs the library. The inner error is damage to the file, on which it may also panic.
fn guarded<T>(work: impl FnOnce() -> Result<T, ParquetError>) -> Result<Result<T, String>> {
    // Such a panic becomes a bad record, so its message and backtrace would only mislead.
    thread_local!(static IS_INSIDE: Cell<bool> = const { Cell::new(false) });
    static QUIETEN: Once = Once::new();
    QUIETEN.call_once(|| {
        let report = panic::take_hook();
        panic::set_hook(Box::new(move |info| {
            if !IS_INSIDE.get() {
                report(info)
            }
        }));
    });
    IS_INSIDE.set(true);
    let outcome = contain_panic(|| Ok(work()));
    IS_INSIDE.set(false);
    let Ok(outcome) = outcome else {
        return Ok(Err("its Parquet structures are inconsistent".to_owned()));
    };
    if let Err(ParquetError::External(cause)) = &outcome {
        let failure = cause.downcast_ref::<Error>().cloned();
        if let Some(failure) = failure.or_else(|| fatal(cause.downcast_ref()?)) {
            return Err(failure);
        }
    }
    Ok(outcome.map_err(|cause| cause.to_string()))
}

/// The library's access to a file, with our checks and without a descriptor held open.
struct Pages(Arc<DataFile>);

impl Length for Pages {
    fn len(&self) -> u64 {
        self.0.size
    }
}

impl ChunkReader for Pages {
    type T = Stored;

    fn get_read(&self, start: u64) -> Result<Stored, ParquetError> {
        Ok(Stored::new(self.0.clone(), start))
    }

    fn get_bytes(&self, start: u64, length: usize) -> Result<Bytes, ParquetError> {
        if start.saturating_add(length as u64) > self.0.size {
            return Err(ParquetError::EOF("a page ends outside the file".into()));
        }
        let mut bytes = vec![0; length];
        let read = self.0.open().and_then(|file| self.0.read_at(&file, &mut bytes, start));
        read.map_err(|failure| ParquetError::External(Box::new(failure)))?;
        Ok(bytes.into())
    }
}

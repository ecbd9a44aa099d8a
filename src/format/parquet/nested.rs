//! Columns that may nest, such as those of examples. Their rows are assembled and written as JSON.

use std::cell::Cell;
use std::ops::Range;
use std::sync::Arc;

use chrono::{DateTime, Utc};
use parquet::basic::{ConvertedType, LogicalType};
use parquet::bloom_filter::Sbbf;
use parquet::column::page::PageReader;
use parquet::errors::Result;
use parquet::file::metadata::{ColumnChunkMetaData, RowGroupMetaData};
use parquet::file::reader::RowGroupReader;
use parquet::record::reader::{ReaderIter, RowIter, TreeBuilder};
use parquet::record::{Field, Row};
use parquet::schema::types::{SchemaDescPtr, SchemaDescriptor, Type, TypePtr};

use super::library::{Pages, too_few_rows};
use crate::format::columns::{Nulls, bytes_as_members, write_all, write_json, write_key};
use crate::format::guard::{Fault, guarded};
use crate::record::forms::names_medium;
use crate::record::{Revision, Revisions};
use crate::storage::Object;

/// Rows decoded at a time. Each may be large, and a source reads many row groups at once.
const BATCH_ROWS: usize = 16;

/// Some of a table's top-level fields.
#[derive(Clone)]
pub struct Projection {
    pub schema: SchemaDescPtr,
    pub nulls: Nulls,
    /// In stream version 1, whether each field counts towards a block's size.
    pub measured: Option<Vec<bool>>,
    /// The indices of the fields that count towards a block's size in no version.
    pub unmeasured: Vec<usize>,
}

impl Projection {
    /// The projection onto `fields`, and the indices of its columns in the whole `schema`.
    pub fn of(
        schema: &SchemaDescriptor,
        fields: &[usize],
        nulls: Nulls,
        measured: Option<Vec<bool>>,
    ) -> (Self, Vec<usize>) {
        let kept = fields.iter().map(|&at| schema.root_schema().get_fields()[at].clone());
        let root = Type::group_type_builder(schema.name()).with_fields(kept.collect()).build();
        let root = Arc::new(root.expect("a root takes any fields"));
        let is_kept = |at: &usize| fields.contains(&schema.get_column_root_idx(*at));
        let columns = (0..schema.num_columns()).filter(is_kept).collect();
        (
            Self {
                schema: Arc::new(SchemaDescriptor::new(root)),
                nulls,
                measured,
                unmeasured: Vec::new(),
            },
            columns,
        )
    }
}

/// Writes one row as JSON.
struct RowWriter<'a> {
    projection: &'a Projection,
    /// The number of two-level lists that have been written.
    two_level_lists: Cell<usize>,
    /// Whether a value has been written that release 0.2 wrote otherwise, and that may matter.
    has_new_value: Cell<bool>,
}

impl RowWriter<'_> {
    fn write_row(&self, row: &Row, schema: &Type, out: &mut Vec<u8>) {
        self.write_members(row.get_column_iter().zip(schema.get_fields()), schema, out);
    }

    /// Version 1 measures a row without nulls at its top, and a two-level list with two pairs of brackets.
    fn bytes_in_version_1(&self, row: &Row, measured: &[bool]) -> usize {
        let (Projection { schema, nulls, .. }, mut json) = (self.projection, Vec::new());
        let members = row.get_column_iter().zip(schema.root_schema().get_fields()).zip(measured);
        let members = members.filter_map(|(member, is_measured)| is_measured.then_some(member));
        let members =
            members.filter(|((_, field), _)| *nulls == Nulls::Kept || **field != Field::Null);
        self.write_members(members, schema.root_schema(), &mut json);
        json.len() + 2 * self.two_level_lists.take()
    }

    fn unmeasured_bytes(&self, row: &Row) -> usize {
        let (Projection { schema, unmeasured, .. }, mut json) = (self.projection, Vec::new());
        let members = row.get_column_iter().zip(schema.root_schema().get_fields()).enumerate();
        let members = members.filter_map(|(at, member)| unmeasured.contains(&at).then_some(member));
        self.write_members(members, schema.root_schema(), &mut json);
        self.two_level_lists.take();
        bytes_as_members(&json)
    }

    fn write_members<'a>(
        &self,
        members: impl Iterator<Item = ((&'a String, &'a Field), &'a TypePtr)>,
        schema: &Type,
        out: &mut Vec<u8>,
    ) {
        let Projection { schema: all, nulls, .. } = self.projection;
        let is_top = std::ptr::eq(schema, all.root_schema());
        let keeps_nulls = *nulls == Nulls::Kept || is_top;
        let present = members.filter(|((_, field), _)| keeps_nulls || **field != Field::Null);
        write_all(present, *b"{}", out, |((name, field), schema), out| {
            write_key(name, out);
            // Only a count of an example's media is written, since nothing reads their bytes.
            let is_medium = || is_top && *nulls == Nulls::LeftOut && names_medium(name);
            match field {
                Field::ListInternal(list) if is_medium() => write_json(&list.len(), out),
                Field::Group(_) | Field::Bytes(_) if is_medium() => write_json(&1, out),
                _ => self.write_field(field, schema, out),
            }
        });
    }

    fn write_field(&self, field: &Field, schema: &Type, out: &mut Vec<u8>) {
        match field {
            Field::Group(row) => self.write_row(row, schema, out),
            Field::ListInternal(list) => {
                let elements = match list.elements() {
                    [Field::ListInternal(inner)] if has_two_levels(schema) => {
                        self.two_level_lists.update(|count| count + 1);
                        inner.elements()
                    }
                    elements => elements,
                };
                write_all(elements, *b"[]", out, |element, out| {
                    self.write_field(element, element_type(schema, element), out);
                });
            }
            Field::MapInternal(map) => {
                write_all(map.entries(), *b"{}", out, |(key, value), out| {
                    match key {
                        Field::Str(key) => write_key(key, out),
                        other => write_key(&other.to_string(), out),
                    }
                    self.write_field(value, &schema.get_fields()[0].get_fields()[1], out);
                })
            }
            Field::Str(json) if is_json(schema) => out.extend_from_slice(json.as_bytes()),
            Field::Str(text) => write_json(text, out),
            Field::Bytes(bytes) => match bytes.as_utf8() {
                Ok(text) => write_json(text, out),
                // The parser then refuses the row as invalid UTF-8.
                Err(_) => out.extend_from_slice(bytes.data()),
            },
            Field::Float16(number) => self.write_anew(&number.to_f32(), field, out),
            Field::TimestampMillis(count) => {
                self.write_anew(&moment(DateTime::from_timestamp_millis(*count)), field, out)
            }
            Field::TimestampMicros(count) => {
                self.write_anew(&moment(DateTime::from_timestamp_micros(*count)), field, out)
            }
            // The library has no variant for nanoseconds.
            Field::Long(count) if is_timestamp(schema) => {
                self.write_anew(&moment(Some(DateTime::from_timestamp_nanos(*count))), field, out)
            }
            Field::Float(number) => write_json(number, out),
            Field::Double(number) => write_json(number, out),
            Field::Null
            | Field::Bool(_)
            | Field::Byte(_)
            | Field::Short(_)
            | Field::Int(_)
            | Field::Long(_)
            | Field::UByte(_)
            | Field::UShort(_)
            | Field::UInt(_)
            | Field::ULong(_) => out.extend_from_slice(field.to_string().as_bytes()),
            other => write_json(&other.to_string(), out),
        }
    }

    /// Writes `value` for a `field` that release 0.2 wrote as the library prints it. The sizes of rows
    /// decide where blocks end, so spaces make up for what is shorter now.
    fn write_anew(&self, value: &impl serde::Serialize, field: &Field, out: &mut Vec<u8>) {
        let end = out.len()
            + match field {
                Field::TimestampMillis(_) => r#""2024-01-03 00:00:00.000 +00:00""#.len(),
                Field::TimestampMicros(_) => r#""2024-01-03 00:00:00.000000 +00:00""#.len(),
                Field::Long(count) => count.to_string().len(),
                other => other.to_string().len() + 2,
            };
        write_json(value, out);
        // In an example such a value is metadata.
        let may_matter = self.projection.nulls == Nulls::Kept || out.len() > end;
        self.has_new_value.update(|before| before || may_matter);
        out.resize(end.max(out.len()), b' ');
    }
}

/// How a row compares with what release 0.1 decoded.
#[derive(Default)]
pub struct RowNotes {
    pub revisions: Revisions,
    /// What the row adds to a block's size. It is complete only in stream version 1.
    pub bytes_in_version_1: usize,
    pub unmeasured_bytes: usize,
}

/// A row group's rows under a projection, in order.
pub struct JsonRows {
    file: Arc<Object>,
    rows: ReaderIter,
    projection: Projection,
}

impl JsonRows {
    /// `chunks` has one entry for each column of the projection.
    pub fn open(
        pages: &Pages,
        projection: &Projection,
        chunks: Vec<ColumnChunkMetaData>,
        rows: u64,
    ) -> Result<Self, Fault> {
        let (file, schema) = (&pages.file, &projection.schema);
        let metadata = RowGroupMetaData::builder(schema.clone()).set_num_rows(rows as i64);
        let metadata = guarded(file, || metadata.set_column_metadata(chunks).build())?;
        let group = Group { pages: pages.clone(), metadata };
        let tree = TreeBuilder::new().with_batch_size(BATCH_ROWS);
        let rows = guarded(file, || tree.as_iter(schema.clone(), &group))?;
        Ok(Self { file: file.clone(), rows, projection: projection.clone() })
    }

    /// Appends the next row as a JSON object, and returns where that is.
    pub fn write_next(
        &mut self,
        out: &mut Vec<u8>,
        notes: &mut RowNotes,
    ) -> Result<Range<usize>, Fault> {
        let row = guarded(&self.file, || self.rows.next().transpose())?.ok_or_else(too_few_rows)?;
        let start = out.len();
        let writer = RowWriter {
            projection: &self.projection,
            two_level_lists: Cell::new(0),
            has_new_value: Cell::new(false),
        };
        if let Some(measured) = &self.projection.measured {
            notes.bytes_in_version_1 += writer.bytes_in_version_1(&row, measured);
        }
        if !self.projection.unmeasured.is_empty() {
            notes.unmeasured_bytes += writer.unmeasured_bytes(&row);
        }
        writer.write_row(&row, self.projection.schema.root_schema(), out);
        notes.revisions.note_if(writer.two_level_lists.get() > 0, Revision::ParquetEncoding);
        notes.revisions.note_if(writer.has_new_value.get(), Revision::ParquetValue);
        Ok(start..out.len())
    }
}

/// Whether a list's repeated field is its element, by the format's rules for older writers. The
/// library gives such a list inside another.
fn has_two_levels(list: &Type) -> bool {
    let is_list = list.is_group() && list.get_basic_info().converted_type() == ConvertedType::LIST;
    let [repeated] = (if is_list { list.get_fields() } else { &[] }) else { return false };
    let name = repeated.name();
    let is_element =
        || repeated.get_fields().len() > 1 || name == "array" || name.ends_with("_tuple");
    repeated.is_primitive() || is_element()
}

/// Writers wrap a list's element in up to two groups of one field.
fn element_type<'a>(mut schema: &'a Type, element: &Field) -> &'a Type {
    for _ in 0..2 {
        let fields = if schema.is_group() { schema.get_fields() } else { &[] };
        let is_element = matches!(element, Field::Group(row)
            if row.get_column_iter().map(|(name, _)| name).eq(fields.iter().map(|it| it.name())));
        match fields {
            [inner] if !is_element => schema = inner,
            _ => break,
        }
    }
    schema
}

/// A time in UTC, as Python prints it and as Arrow's are written.
fn moment(time: Option<DateTime<Utc>>) -> Option<String> {
    time.map(|it| it.naive_utc().to_string())
}

fn is_timestamp(schema: &Type) -> bool {
    matches!(schema.get_basic_info().logical_type_ref(), Some(LogicalType::Timestamp(_)))
}

pub fn is_json(schema: &Type) -> bool {
    schema.get_basic_info().logical_type_ref() == Some(&LogicalType::Json)
}

/// The library's view of a row group, made from the little of the footer that is kept.
struct Group {
    pages: Pages,
    metadata: RowGroupMetaData,
}

impl RowGroupReader for Group {
    fn metadata(&self) -> &RowGroupMetaData {
        &self.metadata
    }

    fn num_columns(&self) -> usize {
        self.metadata.num_columns()
    }

    fn get_column_page_reader(&self, at: usize) -> Result<Box<dyn PageReader>> {
        let (chunk, rows) = (self.metadata.column(at), self.metadata.num_rows() as usize);
        self.pages.of_column(chunk, rows)
    }

    fn get_column_bloom_filter(&self, _: usize) -> Option<&Sbbf> {
        None
    }

    fn get_row_iter(&self, projection: Option<Type>) -> Result<RowIter<'_>> {
        RowIter::from_row_group(projection, self)
    }
}

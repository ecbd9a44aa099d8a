//! Parquet rows that hold examples. Their columns nest, so they are put together and read as JSON.

use std::sync::Arc;

use parquet::basic::LogicalType;
use parquet::bloom_filter::Sbbf;
use parquet::column::page::PageReader;
use parquet::errors::Result;
use parquet::file::metadata::{ColumnChunkMetaData, RowGroupMetaData};
use parquet::file::reader::{RowGroupReader, SerializedPageReader};
use parquet::record::reader::{ReaderIter, RowIter, TreeBuilder};
use parquet::record::{Field, Row};
use parquet::schema::types::{SchemaDescPtr, SchemaDescriptor, Type, TypePtr};

use super::library::{Fault, Pages, guarded};
use crate::job::ExampleKeys;
use crate::record::example::{Place, SIDE_KEYS};
use crate::storage::Object;

/// Rows decoded at a time. Each may be large, and a source reads many row groups at once.
const BATCH_ROWS: usize = 16;

/// The part of a schema that examples are read from, if it has one.
pub fn project(schema: &SchemaDescriptor, keys: &ExampleKeys) -> Option<SchemaDescPtr> {
    let fields = schema.root_schema().get_fields();
    let holds = |field: &TypePtr, key: &str| {
        key.strip_prefix(field.name()).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
    };
    let is_present = |key: &&str| fields.iter().any(|field| holds(field, key));
    let places: Vec<_> = Place::all(keys).filter(|at| at.keys().iter().all(is_present)).collect();
    places.first()?;
    let wanted = || places.iter().flat_map(Place::keys).chain(&SIDE_KEYS);
    let kept = fields.iter().filter(|field| wanted().any(|key| holds(field, key)));
    let root = Type::group_type_builder(schema.name()).with_fields(kept.cloned().collect());
    Some(Arc::new(SchemaDescriptor::new(Arc::new(root.build().ok()?))))
}

/// A row group's examples, in order.
pub struct ExampleRows {
    file: Arc<Object>,
    rows: ReaderIter,
    schema: SchemaDescPtr,
}

impl ExampleRows {
    /// `chunks` has one entry for each column of `schema`.
    pub fn open(
        pages: &Pages,
        schema: &SchemaDescPtr,
        chunks: Vec<ColumnChunkMetaData>,
        rows: u64,
    ) -> Result<Self, Fault> {
        let file = &pages.file;
        let metadata = RowGroupMetaData::builder(schema.clone()).set_num_rows(rows as i64);
        let metadata = guarded(file, || metadata.set_column_metadata(chunks).build())?;
        let group = Group { file: Arc::new(pages.clone()), metadata };
        let tree = TreeBuilder::new().with_batch_size(BATCH_ROWS);
        let rows = guarded(file, || tree.as_iter(schema.clone(), &group))?;
        Ok(Self { file: file.clone(), rows, schema: schema.clone() })
    }

    /// Appends the next row as a JSON object.
    pub fn write_next(&mut self, out: &mut Vec<u8>) -> Result<(), Fault> {
        let row = guarded(&self.file, || self.rows.next().transpose())?;
        write_row(&row.ok_or_else(Fault::too_few_rows)?, self.schema.root_schema(), out);
        Ok(())
    }
}

/// A struct has the fields of all rows, and null for those that this one lacks. They are left out.
fn write_row(row: &Row, schema: &Type, out: &mut Vec<u8>) {
    let columns = row.get_column_iter().zip(schema.get_fields());
    let present = columns.filter(|((_, field), _)| **field != Field::Null);
    write_all(present, *b"{}", out, |((name, field), schema), out| {
        write_json(name, out);
        out.push(b':');
        write_field(field, schema, out);
    });
}

fn write_field(field: &Field, schema: &Type, out: &mut Vec<u8>) {
    match field {
        Field::Group(row) => write_row(row, schema, out),
        Field::ListInternal(list) => write_all(list.elements(), *b"[]", out, |element, out| {
            write_field(element, element_type(schema, element), out);
        }),
        Field::MapInternal(map) => write_all(map.entries(), *b"{}", out, |(key, value), out| {
            match key {
                Field::Str(key) => write_json(key, out),
                other => write_json(&other.to_string(), out),
            }
            out.push(b':');
            write_field(value, &schema.get_fields()[0].get_fields()[1], out);
        }),
        Field::Str(json) if is_json(schema) => out.extend_from_slice(json.as_bytes()),
        Field::Str(text) => write_json(text, out),
        Field::Bytes(bytes) => match bytes.as_utf8() {
            Ok(text) => write_json(text, out),
            // The parser then refuses the row as invalid UTF-8.
            Err(_) => out.extend_from_slice(bytes.data()),
        },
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

fn is_json(schema: &Type) -> bool {
    schema.get_basic_info().logical_type_ref() == Some(&LogicalType::Json)
}

fn write_all<T>(
    parts: impl IntoIterator<Item = T>,
    [open, close]: [u8; 2],
    out: &mut Vec<u8>,
    mut write: impl FnMut(T, &mut Vec<u8>),
) {
    out.push(open);
    for (at, part) in parts.into_iter().enumerate() {
        out.extend((at > 0).then_some(b','));
        write(part, out);
    }
    out.push(close);
}

fn write_json(value: &(impl serde::Serialize + ?Sized), out: &mut Vec<u8>) {
    serde_json::to_writer(out, value).expect("memory takes any string or number");
}

/// The library's view of a row group, made from the little of the footer that is kept.
struct Group {
    file: Arc<Pages>,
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
        Ok(Box::new(SerializedPageReader::new(self.file.clone(), chunk, rows, None)?))
    }

    fn get_column_bloom_filter(&self, _: usize) -> Option<&Sbbf> {
        None
    }

    fn get_row_iter(&self, projection: Option<Type>) -> Result<RowIter<'_>> {
        RowIter::from_row_group(projection, self)
    }
}

//! The parts of a Parquet file's footer that are kept for reading it, and the choice of its columns.

use std::sync::Arc;

use parquet::basic::{CompressionCodec, ConvertedType, Repetition, Type};
use parquet::file::metadata::{ParquetMetaData, ParquetMetaDataReader};
use parquet::schema::types::{ColumnDescPtr, SchemaDescriptor};

use super::library::Pages;
use super::nested::Projection;
use crate::format::OpenError;
use crate::format::columns::{self, Nulls, holds};
use crate::format::guard::guarded;
use crate::format::version_1::measured_columns;
use crate::frozen::ID_BYTES;
use crate::record::forms::ValueShape;
use crate::record::ids::BESIDE_KEYS;
use crate::record::json::missing_column;
use crate::record::rules::Rules;
use crate::storage::Object;

pub struct ParquetTable {
    pub file: Arc<Object>,
    /// The columns that are read: the text, or the ids and then the lists beside them, or the
    /// columns of `content`. Those of `filter` follow, and then those of `labels`.
    pub columns: Vec<ParquetColumn>,
    /// The fields that are read as JSON, if the rows are examples or go through a template.
    pub content: Option<Projection>,
    /// The fields that `where` reads.
    pub filter: Option<Projection>,
    /// Those that `id_key` and `keep` read.
    pub labels: Option<Projection>,
    /// Whether sizes are measured for the order of stream version 1.
    pub in_version_1: bool,
    /// The row groups that have rows.
    pub row_groups: Vec<RowGroup>,
    pub rows: u64,
}

pub struct ParquetColumn {
    /// The record's key that the column holds. It is empty for the columns of a projection.
    pub key: String,
    pub descriptor: ColumnDescPtr,
}

pub struct RowGroup {
    pub first_row: u64,
    pub rows: u64,
    /// The size of its text, ids or examples, decompressed.
    pub bytes: u64,
    /// The most values that one of the `columns` has in it. A few stored bytes can stand for billions.
    pub values: u64,
    /// One for each of the table's `columns`.
    pub chunks: Box<[ChunkExtent]>,
}

/// Where one column of one row group is stored.
pub struct ChunkExtent {
    pub offset: u64,
    pub bytes: u64,
    pub codec: CompressionCodec,
}

impl ParquetTable {
    pub fn open(file: &Arc<Object>, rules: Rules, in_version_1: bool) -> Result<Self, OpenError> {
        let read_footer = || ParquetMetaDataReader::new().parse_and_finish(&Pages::new(file));
        let footer = guarded(file, read_footer)
            .map_err(|fault| OpenError::of_table("a Parquet file", fault))?;
        let schema = footer.file_metadata().schema_descr();
        let names = top_level_names(schema);
        columns::check_recipe(&names, rules)?;
        let shape = |at: usize| Some(shape_of(&schema.root_schema().get_fields()[at]));
        let examples = columns::of_examples(&names, &shape, rules)?;
        let project = |fields: Vec<usize>, nulls| {
            let measured = in_version_1.then(|| match nulls {
                Nulls::Kept => vec![true; fields.len()],
                Nulls::LeftOut => measured_columns(
                    &Vec::from_iter(fields.iter().map(|&at| names[at])),
                    examples.as_ref(),
                    rules,
                ),
            });
            let (mut projection, columns) = Projection::of(schema, &fields, nulls, measured);
            if let Some(examples) = examples.as_ref().filter(|_| nulls == Nulls::LeftOut) {
                let is_unmeasured = |at: &usize| !examples.measures(names[fields[*at]]);
                projection.unmeasured = (0..fields.len()).filter(is_unmeasured).collect();
            }
            (Some(projection), Vec::from_iter(columns.into_iter().map(|at| ("", at))))
        };
        let has_documents = rules.keys().any(|key| !columns_under(schema, key).is_empty());
        let those = |is_read: &dyn Fn(&str) -> bool| columns::those(&names, is_read);
        let (content, mut columns) = match (rules.steps.template, &examples) {
            (Some(template), _) => project(those(&|it| template.fields.reads(it)), Nulls::Kept),
            (_, Some(examples)) if !has_documents => {
                project(those(&|name| examples.reads(name)), Nulls::LeftOut)
            }
            _ => (None, choose_columns(schema, rules)?),
        };
        let for_filter = rules.steps.has_expressions().then(|| columns::of_filter(&names, rules));
        let (filter, more) = for_filter.map(|it| project(it, Nulls::Kept)).unwrap_or_default();
        columns.extend(more);
        let (shaping, for_labels) = (columns.len(), columns::of_labels(&names, rules));
        let (labels, more) = for_labels.map(|it| project(it, Nulls::Kept)).unwrap_or_default();
        columns.extend(more);
        let mut table = Self {
            file: file.clone(),
            columns: Vec::new(),
            content,
            filter,
            labels,
            in_version_1,
            row_groups: Vec::new(),
            rows: 0,
        };
        table.note_row_groups(&footer, &columns, shaping)?;
        let column = |(key, at): (&str, usize)| ParquetColumn {
            key: key.into(),
            descriptor: schema.column(at),
        };
        table.columns = columns.into_iter().map(column).collect();
        Ok(table)
    }

    /// Whether one of the `columns` counts towards a row group's size.
    fn is_measured(&self, column: usize) -> bool {
        let content = self.content.as_ref().filter(|it| column < it.schema.num_columns());
        content.is_none_or(|Projection { schema, measured, unmeasured, .. }| {
            let field = schema.get_column_root_idx(column);
            measured.as_ref().map_or(!unmeasured.contains(&field), |measured| measured[field])
        })
    }

    /// Only the first `shaping` of the `columns` count towards a size.
    fn note_row_groups(
        &mut self,
        footer: &ParquetMetaData,
        columns: &[(&str, usize)],
        shaping: usize,
    ) -> Result<(), OpenError> {
        for group in footer.row_groups().iter().filter(|group| group.num_rows() != 0) {
            let chunks = columns.iter().map(|&(_, at)| {
                let chunk = group.columns().get(at)?;
                // Some writers put 0 for a dictionary that is not there.
                let dictionary = chunk.dictionary_page_offset().filter(|&offset| offset > 0);
                let offset = u64::try_from(dictionary.unwrap_or(chunk.data_page_offset())).ok()?;
                let bytes = u64::try_from(chunk.compressed_size()).ok()?;
                let extent = ChunkExtent { offset, bytes, codec: chunk.compression_codec() };
                (offset + bytes <= self.file.size()).then_some(extent)
            });
            let rows = u32::try_from(group.num_rows()).map(u64::from);
            let (Some(chunks), Ok(rows)) = (chunks.collect(), rows) else {
                let cause = format!("its footer puts row {} outside the file", self.rows + 1);
                return Err(OpenError::Faulty(cause));
            };
            let first = group.column(columns[0].1);
            let bytes = match first.column_type() {
                _ if self.content.is_some() => {
                    let measured = columns[..shaping]
                        .iter()
                        .enumerate()
                        .filter(|(at, _)| self.is_measured(*at));
                    let sizes = measured.map(|(_, &(_, at))| group.column(at).uncompressed_size());
                    sizes.fold(0, i64::saturating_add)
                }
                Type::BYTE_ARRAY => first.uncompressed_size(),
                _ => first.num_values().saturating_mul(ID_BYTES as i64),
            };
            let bytes = bytes.clamp(0, 1 << 50) as u64;
            let values = columns.iter().map(|&(_, at)| group.column(at).num_values().max(0) as u64);
            let values = values.max().unwrap_or(0);
            self.row_groups.push(RowGroup { first_row: self.rows, rows, bytes, values, chunks });
            self.rows += rows;
        }
        Ok(())
    }
}

fn shape_of(field: &parquet::schema::types::Type) -> ValueShape {
    if field.is_group() {
        return ValueShape::around(field.get_fields().iter().map(|it| shape_of(it)));
    }
    let info = field.get_basic_info();
    let shape = match (field.get_physical_type(), info.converted_type()) {
        (Type::BYTE_ARRAY, ConvertedType::UTF8 | ConvertedType::JSON) => ValueShape::Text,
        (Type::BYTE_ARRAY | Type::FIXED_LEN_BYTE_ARRAY, _) => ValueShape::Bytes,
        _ => ValueShape::Other,
    };
    let is_list = info.repetition() == Repetition::REPEATED;
    if is_list { ValueShape::around([shape].into_iter()) } else { shape }
}

fn top_level_names(schema: &SchemaDescriptor) -> Vec<&str> {
    schema.root_schema().get_fields().iter().map(|field| field.name()).collect()
}

fn columns_under(schema: &SchemaDescriptor, key: &str) -> Vec<usize> {
    let is_under = |at: &usize| holds(key, &schema.column(*at).path().string());
    (0..schema.num_columns()).filter(is_under).collect()
}

/// The keys to read, each with the index of its column.
fn choose_columns<'a>(
    schema: &SchemaDescriptor,
    rules: Rules<'a>,
) -> Result<Vec<(&'a str, usize)>, OpenError> {
    let under = |key: &str| columns_under(schema, key);
    let faulty = |key: &str, how: &str| OpenError::Faulty(format!("the column {key:?} {how}"));
    let list_of_integers = |key: &'a str| {
        let [at] = under(key)[..] else { return None };
        let column = schema.column(at);
        let is_integer = matches!(column.physical_type(), Type::INT32 | Type::INT64);
        (is_integer && column.max_rep_level() == 1).then_some((key, at))
    };
    let Some(key) = rules.keys().find(|key| !under(key).is_empty()) else {
        return Err(OpenError::Faulty(missing_column(top_level_names(schema), rules)));
    };
    if let Some(ids) = list_of_integers(key).filter(|_| rules.may_hold_ids(key)) {
        // A label that is no list belongs to the whole record, as a class does.
        let is_list =
            |key: &&str| under(key).iter().any(|&at| schema.column(at).max_rep_level() > 0);
        let list_of_numbers = |key: &'a str| {
            let [at] = under(key)[..] else { return None };
            let column = schema.column(at);
            let is_number =
                matches!(column.physical_type(), Type::FLOAT | Type::DOUBLE | Type::BOOLEAN);
            (is_number && column.max_rep_level() == 1).then_some((key, at))
        };
        let beside = BESIDE_KEYS.iter().copied().filter(is_list).map(|key| {
            (list_of_integers(key).or_else(|| list_of_numbers(key)))
                .ok_or_else(|| faulty(key, "is not a list of integers: cast it to one"))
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
            Err(faulty(key, &format!("holds {}, not strings", column.physical_type())))
        }
        None => Err(faulty(key, "holds lists or structs, not strings or token ids")),
    }
}

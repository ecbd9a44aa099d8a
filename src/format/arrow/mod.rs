//! Arrow files and streams, such as those of `datasets`. Each batch of rows is a run.

mod header;
mod messages;
mod remote;
mod saved;
mod values;
mod view;

use std::ops::Range;
use std::sync::Arc;

use arrow_array::RecordBatch;
use arrow_schema::DataType;

use super::columns::{self, Nulls};
use super::groups::{Groups, ReadRows};
use super::guard::Fault;
use super::names::has_extension;
use super::refusal::{ANY_FORMAT, FETCH_AGAIN};
use super::version_1::measured_columns;
use super::{DataFile, Entry, Family, Guess, Layout, OpenError, Probe};
use crate::error::Result;
use crate::frozen::{ID_BYTES, MAX_RECORD_BYTES};
use crate::job::Format;
use crate::record::forms::ValueShape;
use crate::record::ids::{BESIDE_KEYS, Columns};
use crate::record::rules::{Rules, Syntax};
use crate::record::too_long;
use crate::storage::Object;
use header::CONTINUATION;
use messages::{ArrowIndex, FILE_SIGNATURE};
pub use saved::{is_beside_saved, is_cache_name};
use view::{ArrowColumn, ArrowView};

pub(super) const FAMILY: Family = Family {
    extensions: &["arrow", "arrows", "feather"],
    guess: |file| is_named(file).then_some(Guess::Table),
    open,
};

fn is_named(file: &DataFile) -> bool {
    file.format == Format::Arrow || has_extension(&file.path, FAMILY.extensions)
}

fn open(probe: &mut Probe) -> Result<Option<Layout>, OpenError> {
    let (file, rules, in_version_1) = (probe.file, probe.rules(), probe.reading.in_version_1);
    let head = probe.head()?;
    let is_stream = head.bytes.starts_with(CONTINUATION);
    let is_file = head.bytes.starts_with(FILE_SIGNATURE) && !head.is_printable();
    let verdict = match (is_stream || is_file, file.format) {
        (true, _) if head.is_compressed() => {
            ("an Arrow file, compressed as a whole", "decompress it first")
        }
        (true, Format::Auto | Format::Arrow) => {
            let table = Arc::new(ArrowTable::open(file, is_stream, rules, in_version_1)?);
            return Ok(Some(Layout::Records(Box::new(table))));
        }
        (true, _) => ("an Arrow file", ANY_FORMAT),
        (_, Format::Arrow) => ("not an Arrow file", "leave format out"),
        _ if is_named(file) && (head.bytes.is_empty() || !head.is_printable()) => {
            ("empty, damaged, or of a version before Arrow 0.15", FETCH_AGAIN)
        }
        _ => return Ok(None),
    };
    Err(verdict.into())
}

struct ArrowTable {
    file: Arc<Object>,
    index: ArrowIndex,
    shown: ArrowView,
    /// The indices of the file's columns that are decoded, in order.
    decoded: Vec<usize>,
    /// The columns that a record's content is read from, and those that `where` reads. Their
    /// indices count among the `decoded` columns.
    content: Vec<ArrowColumn>,
    filter: Option<Vec<ArrowColumn>>,
    /// Those that `id_key` and `keep` read.
    labels: Option<Vec<ArrowColumn>>,
    kind: ContentKind,
    /// In stream version 1, those of `content` that count towards a block's size.
    measured: Option<Vec<ArrowColumn>>,
    /// The columns of `content` that count towards no block's size.
    unmeasured: Vec<ArrowColumn>,
}

/// What the first of the content's columns is expected to hold. A row that holds anything else is
/// written as JSON, for the parser to judge.
#[derive(Clone, Copy, PartialEq)]
enum ContentKind {
    Text,
    /// Text or ids, as the column's type says.
    TextOrIds {
        is_ids_key: bool,
    },
    Example,
    TemplateFields,
}

impl ArrowTable {
    fn open(
        file: &DataFile,
        is_stream: bool,
        rules: Rules,
        in_version_1: bool,
    ) -> Result<Self, OpenError> {
        let mut index = ArrowIndex::read(file, is_stream)
            .map_err(|fault| OpenError::of_table("an Arrow file", fault))?;
        let shown = ArrowView::of(file.view.as_deref(), &index)?;
        index.batches.retain(|batch| batch.rows().any(|row| shown.has_row(row)));
        let names: Vec<_> = shown.columns.iter().map(|column| column.name.as_str()).collect();
        columns::check_recipe(&names, rules)?;
        let shape =
            |at: usize| Some(shape_of(index.schema.field(shown.columns[at].index).data_type()));
        let examples = columns::of_examples(&names, &shape, rules)?;
        let content = columns::of_content(&names, examples.as_ref(), rules)?;
        let filter = columns::of_filter(&names, rules);
        let labels = columns::of_labels(&names, rules);
        let read = content.iter().chain(&filter).chain(labels.iter().flatten());
        let mut decoded: Vec<_> = read.map(|&at| shown.columns[at].index).collect();
        decoded.sort_unstable();
        decoded.dedup();
        for field in decoded.iter().map(|&at| index.schema.field(at)) {
            if !values::is_readable(field.data_type()) {
                let (name, kind) = (field.name(), field.data_type());
                let cause = format!("the column {name:?} holds {kind}: cast it to strings");
                return Err(OpenError::Faulty(cause));
            }
        }
        let first = content.first().map(|&at| names[at]);
        let kind = match rules.keys().find(|&key| Some(key) == first) {
            _ if rules.steps.template.is_some() => ContentKind::TemplateFields,
            Some(key) if rules.may_hold_ids(key) => {
                ContentKind::TextOrIds { is_ids_key: key == crate::record::ids::IDS_KEY }
            }
            Some(_) => ContentKind::Text,
            None => ContentKind::Example,
        };
        let among_decoded = |chosen: Vec<usize>| {
            let index = |at: usize| decoded.partition_point(|&it| it < shown.columns[at].index);
            chosen
                .into_iter()
                .map(|at| ArrowColumn { name: names[at].to_owned(), index: index(at) })
                .collect()
        };
        let measured = in_version_1.then(|| {
            let names: Vec<_> = content.iter().map(|&at| names[at]).collect();
            let each = content.iter().zip(measured_columns(&names, examples.as_ref(), rules));
            among_decoded(each.filter_map(|(&at, is_measured)| is_measured.then_some(at)).collect())
        });
        let is_unmeasured =
            |at: &usize| examples.as_ref().is_some_and(|it| !it.measures(names[*at]));
        let unmeasured = among_decoded(content.iter().copied().filter(is_unmeasured).collect());
        let (content, filter) = (among_decoded(content), among_decoded(filter));
        let filter = rules.steps.has_expressions().then_some(filter);
        let labels = labels.map(among_decoded);
        Ok(Self {
            file: file.object.clone(),
            index,
            shown,
            decoded,
            content,
            filter,
            labels,
            kind,
            measured,
            unmeasured,
        })
    }

    fn entry(
        &self,
        columns: &[ArrowColumn],
        batch: &RecordBatch,
        row: usize,
        out: &mut Vec<u8>,
    ) -> Entry {
        let start = out.len();
        let content = self.plain_entry(columns, batch, row, out).unwrap_or_else(|| {
            let nulls =
                if self.kind == ContentKind::TemplateFields { Nulls::Kept } else { Nulls::LeftOut };
            write_row(batch, columns, row, nulls, out).map_or(Entry::TooLong, Entry::Json)
        });
        if out.len() - start > MAX_RECORD_BYTES {
            out.truncate(start);
            return Entry::TooLong;
        }
        let fields = |columns: &Vec<_>| write_row(batch, columns, row, Nulls::Kept, out);
        match self.filter.as_ref().map(fields) {
            Some(None) => Entry::TooLong,
            fields => content.with_fields(fields.flatten()),
        }
    }

    /// The row's entry if it is a string or lists of integers, which need not go through JSON.
    fn plain_entry(
        &self,
        columns: &[ArrowColumn],
        batch: &RecordBatch,
        row: usize,
        out: &mut Vec<u8>,
    ) -> Option<Entry> {
        let (first, beside) = columns.split_first()?;
        let (field, column) = (batch.schema_ref().field(first.index), batch.column(first.index));
        match (self.kind, values::text(field, column, row)) {
            (ContentKind::Text | ContentKind::TextOrIds { is_ids_key: false, .. }, Some(text)) => {
                out.extend_from_slice(text);
                Some(Entry::Bytes(out.len() - text.len()..out.len()))
            }
            (ContentKind::TextOrIds { .. }, None) => {
                let list = |ArrowColumn { name, index }: &ArrowColumn| {
                    let key = BESIDE_KEYS.iter().find(|key| **key == name)?;
                    Some((*key, values::integers(batch.column(*index), row)?))
                };
                let (ids, beside) = (values::integers(column, row)?, beside.iter().map(list));
                let is_too_long = ids.len() * ID_BYTES > MAX_RECORD_BYTES;
                let columns =
                    Columns { ids, beside: beside.collect::<Option<_>>()?, is_flat: false };
                Some(if is_too_long { Entry::TooLong } else { Entry::Ids(columns) })
            }
            _ => None,
        }
    }
}

fn write_row(
    batch: &RecordBatch,
    columns: &[ArrowColumn],
    row: usize,
    nulls: Nulls,
    out: &mut Vec<u8>,
) -> Option<Range<usize>> {
    let schema = batch.schema_ref();
    let members =
        columns.iter().map(|it| (&*it.name, schema.field(it.index), batch.column(it.index)));
    values::ArrowRowWriter::write_row(members, row, nulls, out)
}

impl Groups for ArrowTable {
    type Reader = BatchReader;

    const NAME: &str = "arrow";

    fn may_hold_examples(&self) -> bool {
        matches!(self.kind, ContentKind::Example | ContentKind::TemplateFields)
    }

    fn file(&self) -> &Object {
        &self.file
    }

    fn count(&self) -> usize {
        self.index.batches.len()
    }

    fn rows(&self, group: usize) -> Range<u64> {
        self.index.batches[group].rows()
    }

    fn decoded_bytes(&self, group: usize) -> u64 {
        self.index.batches[group].bytes
    }

    fn read(self: Arc<Self>, group: usize) -> BatchReader {
        BatchReader { table: self, group, batch: None, measured_bytes: None, unmeasured_bytes: 0 }
    }
}

fn shape_of(kind: &DataType) -> ValueShape {
    use DataType::*;
    match kind {
        Utf8 | LargeUtf8 | Utf8View => ValueShape::Text,
        Dictionary(_, values) => shape_of(values),
        Struct(fields) => ValueShape::around(fields.iter().map(|it| shape_of(it.data_type()))),
        List(item)
        | LargeList(item)
        | FixedSizeList(item, _)
        | ListView(item)
        | LargeListView(item)
        | Map(item, _) => ValueShape::around([shape_of(item.data_type())].into_iter()),
        _ if kind.is_binary() || !values::is_readable(kind) => ValueShape::Bytes,
        _ => ValueShape::Other,
    }
}

struct BatchReader {
    table: Arc<ArrowTable>,
    group: usize,
    batch: Option<RecordBatch>,
    measured_bytes: Option<usize>,
    unmeasured_bytes: usize,
}

impl ReadRows for BatchReader {
    fn read_row(&mut self, row: u64, out: &mut Vec<u8>) -> Result<Option<Entry>, Fault> {
        let ArrowTable { file, index, decoded, shown, content, measured, unmeasured, .. } =
            &*self.table;
        if !shown.has_row(row) {
            return Ok(None);
        }
        let listed = index.batches[self.group];
        let batch = self.batch.take().map_or_else(|| index.decode(file, listed, decoded), Ok)?;
        let (batch, row) = (&*self.batch.insert(batch), (row - listed.first_row) as usize);
        self.measured_bytes = measured.as_ref().map(|columns| {
            let mut bytes = Vec::new();
            self.table.entry(columns, batch, row, &mut bytes).bytes_of_ids() + bytes.len()
        });
        if !unmeasured.is_empty() {
            let mut json = Vec::new();
            write_row(batch, unmeasured, row, Nulls::LeftOut, &mut json);
            self.unmeasured_bytes = columns::bytes_as_members(&json);
        }
        Ok(Some(self.table.entry(content, batch, row, out)))
    }

    fn read_labels(&mut self, row: u64, out: &mut Vec<u8>) -> Result<Option<Range<usize>>, Fault> {
        let (Some(columns), Some(batch)) = (&self.table.labels, &self.batch) else {
            return Ok(None);
        };
        let row = (row - self.table.index.batches[self.group].first_row) as usize;
        let json = write_row(batch, columns, row, Nulls::Kept, out);
        json.map(Some).ok_or_else(|| Fault::Damage(too_long(Syntax::Value)))
    }

    fn bytes_in_version_1(&self) -> Option<usize> {
        self.measured_bytes
    }

    fn unmeasured_bytes(&self) -> usize {
        self.unmeasured_bytes
    }

    fn stored_bytes(&self) -> u64 {
        self.table.index.batches[self.group].bytes
    }

    fn memory_bytes(&self) -> u64 {
        let decoded = self.batch.iter().flat_map(RecordBatch::columns);
        let bytes = decoded.filter_map(|column| column.to_data().get_slice_memory_size().ok());
        (bytes.sum::<usize>() as u64).max(self.stored_bytes())
    }
}

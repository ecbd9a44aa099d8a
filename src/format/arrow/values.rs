//! One row's value in an Arrow column: as text, as numbers, or as JSON.

use std::cell::Cell;
use std::ops::Range;

use arrow_array::cast::AsArray;
use arrow_array::types::*;
use arrow_array::{Array, ArrayRef, downcast_integer_array, downcast_temporal_array};
use arrow_schema::{DataType, Field};

use crate::format::columns::{Nulls, write_all, write_bytes, write_json, write_key};
use crate::frozen::{ID_BYTES, MAX_RECORD_BYTES};
use crate::record::forms::names_medium;

/// The row's string, unless it is null or the column's type is JSON.
pub fn text<'a>(field: &Field, column: &'a dyn Array, row: usize) -> Option<&'a [u8]> {
    bytes(column, row).filter(|_| column.is_valid(row) && !is_json(field))
}

/// The row's list of integers, unless it holds a null.
pub fn integers(column: &dyn Array, row: usize) -> Option<Vec<i64>> {
    let list = list(column, row).filter(|list| column.is_valid(row) && list.null_count() == 0)?;
    let list = &*list;
    downcast_integer_array!(
        list => list.values().iter().map(|&number| i128::from(number).try_into().ok()).collect(),
        _ => None
    )
}

/// Writes one row as JSON, and stops at the size limit. A few stored bytes can stand for billions
/// of values, such as nulls.
pub struct ArrowRowWriter {
    nulls: Nulls,
    /// The length that the output may have.
    limit: usize,
    is_too_long: Cell<bool>,
}

impl ArrowRowWriter {
    /// Appends an object of some columns of a batch, and returns where it is, unless it is too long.
    pub fn write_row<'a>(
        members: impl Iterator<Item = (&'a str, &'a Field, &'a ArrayRef)>,
        row: usize,
        nulls: Nulls,
        out: &mut Vec<u8>,
    ) -> Option<Range<usize>> {
        let start = out.len();
        let writer = Self { nulls, limit: start + MAX_RECORD_BYTES, is_too_long: Cell::new(false) };
        writer.write_object(members, row, out);
        if writer.is_too_long.get() || out.len() > writer.limit {
            out.truncate(start);
            return None;
        }
        Some(start..out.len())
    }

    fn write_object<'a>(
        &self,
        members: impl Iterator<Item = (&'a str, &'a Field, &'a ArrayRef)>,
        row: usize,
        out: &mut Vec<u8>,
    ) {
        write_all(members, *b"{}", out, |(name, field, column), out| {
            write_key(name, out);
            let start = out.len();
            self.write(field, column, row, out);
            // Nothing reads the bytes of an example's media, so they need not be UTF-8.
            if self.nulls == Nulls::LeftOut
                && simdutf8::basic::from_utf8(&out[start..]).is_err()
                && names_medium(name)
            {
                out[start..].iter_mut().filter(|it| !it.is_ascii()).for_each(|it| *it = b'?');
            }
        });
    }

    /// The indices of a list's items, as far as the limit allows. An item counts as an id does.
    fn indices(&self, len: usize) -> impl Iterator<Item = usize> {
        self.is_too_long.update(|before| before || len > MAX_RECORD_BYTES / ID_BYTES);
        (0..len).take_while(|_| !self.is_too_long.get())
    }

    fn write(&self, field: &Field, column: &dyn Array, row: usize, out: &mut Vec<u8>) {
        self.is_too_long.update(|before| before || out.len() > self.limit);
        if is_null(column, row) {
            return out.extend_from_slice(b"null");
        } else if let Some(bytes) = bytes(column, row) {
            return if is_json(field) {
                out.extend_from_slice(bytes)
            } else {
                write_bytes(bytes, out)
            };
        }
        use DataType::*;
        match column.data_type() {
            List(item)
            | LargeList(item)
            | FixedSizeList(item, _)
            | ListView(item)
            | LargeListView(item) => {
                let list = list(column, row).expect("these are lists");
                write_all(self.indices(list.len()), *b"[]", out, |at, out| {
                    self.write(item, &list, at, out)
                });
            }
            Struct(fields) => {
                let members = fields.iter().zip(column.as_struct().columns());
                let members =
                    members.filter(|(_, it)| self.nulls == Nulls::Kept || !is_null(it, row));
                self.write_object(
                    members.map(|(it, column)| (&**it.name(), &**it, column)),
                    row,
                    out,
                );
            }
            Map(..) => {
                let entries = column.as_map().value(row);
                write_all(self.indices(entries.len()), *b"{}", out, |at, out| {
                    let mut key = Vec::new();
                    self.write(&entries.fields()[0], entries.column(0), at, &mut key);
                    if key.starts_with(b"\"") {
                        out.extend(key)
                    } else {
                        write_bytes(&key, out)
                    }
                    out.push(b':');
                    self.write(&entries.fields()[1], entries.column(1), at, out);
                });
            }
            Dictionary(..) => {
                let (keys, values) =
                    (column.as_any_dictionary().keys(), column.as_any_dictionary());
                let at = downcast_integer_array!(keys => i128::from(keys.value(row)), _ => 0);
                self.write(field, values.values(), at as usize, out);
            }
            Boolean => write_json(&column.as_boolean().value(row), out),
            Float16 => write_json(&column.as_primitive::<Float16Type>().value(row).to_f32(), out),
            Float32 => write_json(&column.as_primitive::<Float32Type>().value(row), out),
            Float64 => write_json(&column.as_primitive::<Float64Type>().value(row), out),
            Decimal128(..) => {
                write_json(&column.as_primitive::<Decimal128Type>().value_as_string(row), out);
            }
            Date32 | Date64 | Timestamp(..) => {
                let time =
                    downcast_temporal_array!(column => column.value_as_datetime(row), _ => None);
                let is_day = matches!(column.data_type(), Date32 | Date64);
                let shown =
                    time.map(|it| if is_day { it.date().to_string() } else { it.to_string() });
                write_json(&shown, out);
            }
            _ => downcast_integer_array!(
                column => write_json(&column.value(row), out),
                _ => unreachable!("the columns were checked by `is_readable`")
            ),
        }
    }
}

/// Whether values of this type can be written as JSON.
pub fn is_readable(kind: &DataType) -> bool {
    use DataType::*;
    match kind {
        List(item)
        | LargeList(item)
        | FixedSizeList(item, _)
        | ListView(item)
        | LargeListView(item)
        | Map(item, _) => is_readable(item.data_type()),
        Struct(fields) => fields.iter().all(|field| is_readable(field.data_type())),
        Dictionary(_, values) => is_readable(values),
        Null | Boolean | Utf8 | LargeUtf8 | Utf8View | Binary | LargeBinary | BinaryView
        | Decimal128(..) | Date32 | Date64 | Timestamp(..) => true,
        _ => kind.is_integer() || kind.is_floating(),
    }
}

fn is_null(column: &dyn Array, row: usize) -> bool {
    column.is_null(row) || column.data_type().is_null()
}

fn is_json(field: &Field) -> bool {
    field.extension_type_name() == Some("arrow.json")
}

fn bytes(column: &dyn Array, row: usize) -> Option<&[u8]> {
    Some(match column.data_type() {
        DataType::Utf8 => column.as_string::<i32>().value(row).as_bytes(),
        DataType::LargeUtf8 => column.as_string::<i64>().value(row).as_bytes(),
        DataType::Utf8View => column.as_string_view().value(row).as_bytes(),
        DataType::Binary => column.as_binary::<i32>().value(row),
        DataType::LargeBinary => column.as_binary::<i64>().value(row),
        DataType::BinaryView => column.as_binary_view().value(row),
        _ => return None,
    })
}

fn list(column: &dyn Array, row: usize) -> Option<ArrayRef> {
    Some(match column.data_type() {
        DataType::List(_) => column.as_list::<i32>().value(row),
        DataType::LargeList(_) => column.as_list::<i64>().value(row),
        DataType::FixedSizeList(..) => column.as_fixed_size_list().value(row),
        DataType::ListView(_) => column.as_list_view::<i32>().value(row),
        DataType::LargeListView(_) => column.as_list_view::<i64>().value(row),
        _ => return None,
    })
}

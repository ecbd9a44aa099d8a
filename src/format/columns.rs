//! What the formats of tables share: the choice of columns, and rows written as JSON.

use super::refusal::OpenError;
use crate::record::forms::ExampleColumns;
use crate::record::forms::ValueShape;
pub use crate::record::forms::holds;
use crate::record::ids::BESIDE_KEYS;
use crate::record::json::missing_column;
use crate::record::rules::Rules;

const QUICK_STRING_BYTES: usize = 256 << 10;

/// What becomes of a struct's null members.
#[derive(Clone, Copy, PartialEq)]
pub enum Nulls {
    /// Null members are not written. A struct's type has the members of all rows, so null often
    /// means absent.
    LeftOut,
    Kept,
}

/// The columns of a table's examples, unless it has none or a template makes them. `shape` tells
/// what the column at an index holds.
pub fn of_examples<'a>(
    names: &[&str],
    shape: &dyn Fn(usize) -> Option<ValueShape>,
    rules: Rules<'a>,
) -> Result<Option<ExampleColumns<'a>>, OpenError> {
    if rules.steps.template.is_some() {
        return Ok(None);
    }
    let found =
        rules.example_columns(names, &|name| shape(names.iter().position(|it| *it == name)?));
    found.map_err(|cause| OpenError::Faulty(cause.to_string()))
}

/// The indices of the columns that a record's content is read from, with any text or ids first.
pub fn of_content(
    names: &[&str],
    examples: Option<&ExampleColumns>,
    rules: Rules,
) -> Result<Vec<usize>, OpenError> {
    let named = |key: &str| names.iter().position(|name| holds(name, key));
    let read = if let Some(template) = rules.steps.template {
        those(names, &|name| template.fields.reads(name))
    } else if let Some(examples) = examples {
        those(names, &|name| examples.reads(name))
    } else {
        let first = rules.keys().find_map(|key| Some((key, named(key)?)));
        let (key, at) = first.ok_or_else(|| OpenError::Faulty(missing_column(names, rules)))?;
        let beside = BESIDE_KEYS.iter().filter(|_| rules.may_hold_ids(key));
        std::iter::once(at).chain(beside.filter_map(|key| named(key))).collect()
    };
    let is_twice = |&&at: &&usize| names.iter().filter(|name| **name == names[at]).count() > 1;
    match read.iter().find(is_twice) {
        Some(&at) => {
            Err(OpenError::Faulty(format!("two columns are named {:?}: rename one", names[at])))
        }
        None => Ok(read),
    }
}

/// The columns that the recipe's expressions read.
pub fn of_filter(names: &[&str], rules: Rules) -> Vec<usize> {
    those(names, &|name| rules.steps.expressions().any(|it| it.fields.reads(name)))
}

/// The columns that `id_key`, `keep`, `carry` and `loss_weight` read, if any is set.
pub fn of_labels(names: &[&str], rules: Rules) -> Option<Vec<usize>> {
    let labelling = rules.steps.labelling;
    labelling.is_set().then(|| those(names, &|name| labelling.fields().any(|it| it.reads(name))))
}

pub fn those(names: &[&str], is_read: &dyn Fn(&str) -> bool) -> Vec<usize> {
    (0..names.len()).filter(|&at| is_read(names[at])).collect()
}

/// Refuses a recipe that names a column which the table lacks.
pub fn check_recipe(names: &[&str], rules: Rules) -> Result<(), OpenError> {
    match rules.steps.fields().find_map(|it| Some((it.setting, it.missing_from(names)?))) {
        Some((step, name)) => Err(OpenError::Faulty(format!(
            "no column {name:?}, which {step} names; its columns are {}",
            crate::text::quoted_list(names)
        ))),
        None => Ok(()),
    }
}

/// Writes `parts` between two brackets, separated by commas.
pub fn write_all<T>(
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

/// What the members of a JSON `object` add to another that has some already.
pub fn bytes_as_members(object: &[u8]) -> usize {
    if object == b"{}" { 0 } else { object.len() - 1 }
}

pub fn write_json(value: &(impl serde::Serialize + ?Sized), out: &mut Vec<u8>) {
    serde_json::to_writer(out, value).expect("memory takes any string or number");
}

pub fn write_key(name: &str, out: &mut Vec<u8>) {
    write_json(name, out);
    out.push(b':');
}

/// Writes a JSON string. Bytes that are not UTF-8 stay as they are, for the parser to refuse.
pub fn write_bytes(bytes: &[u8], out: &mut Vec<u8>) {
    // sonic-rs escapes much faster than serde_json, but first makes room for six times the text.
    if bytes.len() <= QUICK_STRING_BYTES
        && let Ok(text) = simdutf8::basic::from_utf8(bytes)
    {
        return sonic_rs::to_writer(out, text).expect("memory takes any string");
    }
    out.push(b'"');
    for piece in bytes.utf8_chunks() {
        let start = out.len();
        write_json(piece.valid(), out);
        out.pop();
        out.remove(start);
        out.extend_from_slice(piece.invalid());
    }
    out.push(b'"');
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        /// The size of a row's JSON decides where blocks end.
        #[test]
        fn both_libraries_write_a_string_alike(text in r"[\x00-\x7f\u{2028}é😀]{0,100}") {
            let (mut quick, mut usual) = (Vec::new(), Vec::new());
            write_bytes(text.as_bytes(), &mut quick);
            write_json(&text, &mut usual);
            prop_assert_eq!(quick, usual);
        }
    }
}

//! An expression over a record's fields, such as `where`.

use minijinja::Value;
use minijinja::value::ValueKind;

use super::expectations::{Expectations, Expected};
use super::false_cells;
use super::fields::{FieldPath, Fields, RawFields};
use super::operands::{number, shown, truth};
use super::program::Program;
use crate::error::{Result, fail};
use crate::record::error::{RecordError, bad};
use crate::record::example::with_field;
use crate::record::revision::{Revision, Revisions};
use crate::text::excerpt;

/// What an expression is to give. It decides how a cell of CSV is read.
#[derive(Clone, Copy)]
pub enum Wanted {
    Truth,
    Number,
    Value,
}

pub struct Expression {
    program: Program,
    pub fields: Fields,
    /// The path of each field that is compared, what it must be, and whether only a newer release knows that.
    expectations: Vec<(FieldPath, Expected, bool)>,
}

impl Expression {
    pub fn compile(setting: &'static str, source: &str, wanted: Wanted) -> Result<Self> {
        let program = Program::compile(setting, source, true)?;
        let mut fields = Fields::new(setting, program.paths.clone(), source);
        fields.item_keys.clone_from(&program.item_keys);
        if program.paths.is_empty() {
            let example = "score >= 3 and meta.lang == 'en'";
            let source = excerpt(source);
            fail!(Settings, "{setting}: {source:?} names no field, as {example:?} does");
        }
        let expected = match wanted {
            Wanted::Truth => Expected::Anything,
            Wanted::Number => Expected::Ordered,
            Wanted::Value => Expected::AsWritten,
        };
        let all = Expectations::of(source, expected).expect("it has been compiled").into_list();
        let expectations = all.filter(|(path, ..)| fields.reads(&path[0])).collect();
        Ok(Self { program, fields, expectations })
    }

    pub fn truth(&self, raw: &RawFields, revisions: &mut Revisions) -> Result<bool, RecordError> {
        let record = self.record(raw, revisions)?;
        let (value, _) = self.program.run((&self.fields, raw), &record, revisions)?;
        let is_false_cell = false_cells::has(&record, &value);
        revisions.note_if(is_false_cell, Revision::TextAsNumber);
        Ok(value.is_true() && !is_false_cell)
    }

    /// True is 1 and false is 0.
    pub fn number(&self, raw: &RawFields, revisions: &mut Revisions) -> Result<f64, RecordError> {
        let value = self.run(raw, revisions)?;
        let found = match value.kind() {
            ValueKind::Bool => Some(u8::from(value.is_true()).into()),
            _ => number(&value).and_then(|number| f64::try_from(number).ok()),
        };
        let setting = self.program.setting;
        let found = found.filter(|it| it.is_finite());
        found.ok_or_else(|| bad!("{setting} gives {}, not a number", shown(&value)))
    }

    /// Anything but null.
    pub fn value(&self, raw: &RawFields, revisions: &mut Revisions) -> Result<Value, RecordError> {
        let value = Some(self.run(raw, revisions)?).filter(|it| !it.is_none());
        value.ok_or_else(|| bad!("{} gives null: give the field a default", self.program.setting))
    }

    fn run(&self, raw: &RawFields, revisions: &mut Revisions) -> Result<Value, RecordError> {
        let record = self.record(raw, revisions)?;
        self.program.run((&self.fields, raw), &record, revisions).map(|(value, _)| value)
    }

    /// The fields that it reads, each as what it is used as.
    fn record(&self, raw: &RawFields, revisions: &mut Revisions) -> Result<Value, RecordError> {
        let mut record = self.fields.pick(raw)?;
        let (setting, cells) = (self.program.setting, matches!(raw, RawFields::Cells(_)));
        for (path, expected, is_new) in &self.expectations {
            let convert = |value: &Value| {
                conform(value, *expected, cells).map_err(|wanted| {
                    let (path, value) = (path.join("."), shown(value));
                    bad!("{setting} compares {path:?} with {wanted}, and it is {value}")
                })
            };
            let converted = replaced(&record, path, &convert);
            revisions.note_if(*is_new && !matches!(converted, Ok(None)), Revision::TextAsNumber);
            record = converted?.unwrap_or(record);
        }
        Ok(false_cells::listed(record, raw, &[]))
    }
}

/// The object with another value at `path`, if `convert` gives one.
fn replaced(
    object: &Value,
    path: &[String],
    convert: &dyn Fn(&Value) -> Result<Option<Value>, RecordError>,
) -> Result<Option<Value>, RecordError> {
    let Some((key, rest)) = path.split_first() else { return convert(object) };
    let Some(inner) = object.get_attr(key).ok().filter(|it| !it.is_undefined()) else {
        return Ok(None);
    };
    Ok(replaced(&inner, rest, convert)?.map(|inner| with_field(object, key, inner)))
}

/// A replacement for a value that is not as `expected`, or an error that says what it should have
/// been. An undefined value fails only if the expression gets as far as comparing it.
fn conform(value: &Value, expected: Expected, cells: bool) -> Result<Option<Value>, &'static str> {
    use Expected::{Anything, AsWritten, Number, NumberIfSpelled, NumberOrNull, Ordered, Text};
    let null = if matches!(expected, Number | Ordered) { Value::UNDEFINED } else { ().into() };
    match (value.kind(), expected) {
        (ValueKind::None, Number | Ordered) => Ok(Some(null)),
        (ValueKind::None, _) | (_, AsWritten) => Ok(None),
        (ValueKind::Number | ValueKind::Bool, Text) => Err("a string"),
        (ValueKind::String, Anything | Ordered) if !cells => Ok(None),
        (ValueKind::String, Anything | Ordered | NumberIfSpelled | NumberOrNull | Number) => {
            let text = value.as_str().unwrap_or_default().trim();
            match number(value) {
                Some(number) => Ok(Some(number)),
                None if expected == NumberIfSpelled && !(cells && text.is_empty()) => Ok(None),
                None if text.is_empty() || text == "NaN" => Ok(Some(null)),
                None if matches!(expected, Number | NumberOrNull) => Err("a number"),
                None => Ok(truth(value)),
            }
        }
        (ValueKind::Seq | ValueKind::Map, Number | NumberOrNull) => Err("a number"),
        _ => Ok(None),
    }
}

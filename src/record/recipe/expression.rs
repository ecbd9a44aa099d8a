//! `where`: an expression over a record's fields.

use minijinja::value::ValueKind;
use minijinja::{Environment, ErrorKind, Value};

use super::expectations::{Expectations, Expected};
use super::fields::Fields;
use super::program::{describe, environment, fields_among};
use crate::error::{Result, error, fail};
use crate::record::error::{RecordError, bad};
use crate::record::example::with_field;
use crate::record::revision::{Revision, Revisions};
use crate::text::excerpt;

const NAME: &str = "where";

pub struct Filter {
    environment: Environment<'static>,
    pub fields: Fields,
    /// The path of each field that is compared, what it must be, and whether only a newer release knows that.
    expectations: Vec<(Vec<String>, Expected, bool)>,
}

impl Filter {
    pub fn compile(expression: &str) -> Result<Self> {
        let mut environment = environment();
        let checked = environment.compile_expression_owned(expression.to_owned());
        let paths = checked.map(|it| it.undeclared_variables(true)).map_err(|cause| {
            let example = "score >= 3 and meta.lang == 'en'";
            error!(
                Settings,
                "where: {}. Give a Jinja expression, such as {example:?}",
                describe(&cause)
            )
        })?;
        let fields = fields_among(&environment, expression, paths);
        if fields.paths().next().is_none() {
            fail!(Settings, "where: {:?} names no field", excerpt(expression));
        }
        // An environment cannot store an expression, so the expression is wrapped in a template.
        let template = format!("{{% if ({expression}) %}}1{{% endif %}}");
        environment
            .add_template_owned(NAME, template)
            .map_err(|cause| error!(Settings, "where: {}", describe(&cause)))?;
        let Expectations { direct, mut overlooked } =
            Expectations::of(expression).expect("it has been compiled");
        overlooked.retain(|path, _| direct.get(path) != Some(&Expected::Text));
        let direct = direct.into_iter().map(|(path, expected)| (path, expected, false));
        let all =
            direct.chain(overlooked.into_iter().map(|(path, expected)| (path, expected, true)));
        let expectations = all.filter(|(path, ..)| fields.reads(&path[0])).collect();
        Ok(Self { environment, fields, expectations })
    }

    /// Whether a record passes. Its `json` is only for error messages. If it is a row of CSV
    /// `cells`, every value is a string, whatever it stands for.
    pub fn passes(
        &self,
        given: &Value,
        json: Option<&str>,
        cells: bool,
        revisions: &mut Revisions,
    ) -> Result<bool, RecordError> {
        let mut record = given.clone();
        for (path, expected, is_new) in &self.expectations {
            let convert = |value: &Value| {
                conform(value, *expected, cells).map_err(|wanted| {
                    let (path, value) = (path.join("."), excerpt(&format!("{value:?}")));
                    bad!("where compares {path:?} with {wanted}, and it is {value}")
                })
            };
            let converted = replaced(&record, path, &convert);
            revisions.note_if(*is_new && !matches!(converted, Ok(None)), Revision::NumberInWhere);
            record = converted?.unwrap_or(record);
        }
        let template = self.environment.get_template(NAME).expect("it was added");
        template.render(record).map(|text| !text.is_empty()).map_err(|cause| match cause.kind() {
            ErrorKind::UndefinedError => bad!(
                "where: {}. To allow that, test it first, as in \"x is defined and x > 1\"",
                self.fields.explain_undefined(given, json)
            ),
            _ => bad!("where fails: {}", describe(&cause)),
        })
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
            let number = text.parse::<i64>().map(Value::from).ok();
            let fraction = || text.parse().ok().filter(|it: &f64| !it.is_nan()).map(Value::from);
            match number.or_else(fraction) {
                Some(number) => Ok(Some(number)),
                None if expected == NumberIfSpelled && !(cells && text.is_empty()) => Ok(None),
                None if text.is_empty() || text == "NaN" => Ok(Some(null)),
                None if matches!(expected, Number | NumberOrNull) => Err("a number"),
                None => Ok(text.to_ascii_lowercase().parse::<bool>().ok().map(Value::from)),
            }
        }
        (ValueKind::Seq | ValueKind::Map, Number | NumberOrNull) => Err("a number"),
        _ => Ok(None),
    }
}

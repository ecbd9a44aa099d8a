//! The Jinja that `where` and `template` are written in.

use std::collections::BTreeSet;

use minijinja::syntax::SyntaxConfig;
use minijinja::{AutoEscape, Environment, ErrorKind, UndefinedBehavior, Value};

use super::fields::Fields;
use crate::frozen::TEMPLATE_FUEL;
use crate::record::python;
use crate::text::excerpt;

/// Jinja as Python has it, except that `none`, `defined` and `default` treat null and missing
/// values alike.
pub fn environment() -> Environment<'static> {
    let mut environment = Environment::new();
    let syntax = SyntaxConfig::builder().keep_trailing_newline(true).build();
    environment.set_syntax(syntax.expect("the delimiters are the usual ones"));
    environment.set_auto_escape_callback(|_| AutoEscape::None);
    environment.set_undefined_behavior(UndefinedBehavior::Strict);
    environment.set_fuel(Some(TEMPLATE_FUEL));
    python::install(&mut environment);
    let is_absent = |value: &Value| value.is_undefined() || value.is_none();
    environment.add_test("none", is_absent);
    environment.add_test("defined", move |value: &Value| !is_absent(value));
    environment.add_filter(
        "default",
        move |value: &Value, other: Option<Value>, if_false: Option<bool>| {
            let is_replaced = is_absent(value) || (if_false == Some(true) && !value.is_true());
            if is_replaced { other.unwrap_or("".into()) } else { value.clone() }
        },
    );
    environment
}

/// The fields among the `paths` that some Jinja `source` uses and does not set itself.
pub fn fields_among(
    environment: &Environment,
    source: &str,
    paths: impl IntoIterator<Item = String>,
) -> Fields {
    let is_function = |path: &String| environment.globals().any(|(name, _)| name == path);
    let paths: BTreeSet<_> = paths.into_iter().filter(|path| !is_function(path)).collect();
    let may_lack = ["defined", "none", "default"].iter().any(|test| source.contains(test));
    Fields::new(paths, may_lack)
}

pub fn describe(error: &minijinja::Error) -> String {
    match (error.kind(), error.detail()) {
        (ErrorKind::OutOfFuel, _) => "it passes its limit of work".to_owned(),
        (kind, None) => kind.to_string(),
        (kind, Some(detail)) => format!("{kind}: {}", excerpt(detail)),
    }
}

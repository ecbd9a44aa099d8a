//! What a job does to each record: `where` filters, `template` reshapes, and `holdout` divides.

mod comparisons;
mod fields;
mod filter;
pub mod holdout;
mod template;

use std::collections::BTreeSet;

use minijinja::syntax::SyntaxConfig;
use minijinja::{AutoEscape, Environment, ErrorKind, UndefinedBehavior, Value};

pub use fields::Fields;
pub use filter::Filter;
pub use template::{Rendered, Template};

use super::python;
use crate::error::Result;
use crate::frozen::TEMPLATE_FUEL;
use crate::job::{HoldoutSetting, RecipeSettings, TrainOn};
use crate::text::excerpt;

/// One entry's recipe, compiled.
#[derive(Default)]
pub struct Recipe {
    pub settings: RecipeSettings,
    filter: Option<Filter>,
    template: Option<Template>,
}

/// The steps that records go through, in this order.
#[derive(Clone, Copy, Default)]
pub struct Steps<'a> {
    pub filter: Option<&'a Filter>,
    pub template: Option<&'a Template>,
    pub holdout: Option<HoldoutSetting>,
    /// The entry's own `train_on`, which its examples carry to the tokenizer.
    pub train_on: Option<TrainOn>,
}

impl Recipe {
    pub fn compile(settings: &RecipeSettings) -> Result<Self> {
        Ok(Self {
            filter: settings.filter.as_deref().map(Filter::compile).transpose()?,
            template: settings.template.as_ref().map(Template::compile).transpose()?,
            settings: settings.clone(),
        })
    }

    pub fn steps(&self) -> Steps<'_> {
        let Self { filter, template, settings } = self;
        let RecipeSettings { holdout, train_on, .. } = *settings;
        Steps { filter: filter.as_ref(), template: template.as_ref(), holdout, train_on }
    }
}

impl<'a> Steps<'a> {
    /// Each setting that reads fields, with those fields.
    pub fn fields(self) -> impl Iterator<Item = (&'static str, &'a Fields)> {
        let filter = self.filter.map(|it| ("where", &it.fields));
        filter.into_iter().chain(self.template.map(|it| ("template", &it.fields)))
    }
}

/// Jinja as Python has it, except that `none`, `defined` and `default` treat null and missing
/// values alike.
fn environment() -> Environment<'static> {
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
fn fields_among(
    environment: &Environment,
    source: &str,
    paths: impl IntoIterator<Item = String>,
) -> Fields {
    let is_function = |path: &String| environment.globals().any(|(name, _)| name == path);
    let paths: BTreeSet<_> = paths.into_iter().filter(|path| !is_function(path)).collect();
    let may_lack = ["defined", "none", "default"].iter().any(|test| source.contains(test));
    Fields::new(paths, may_lack)
}

fn describe(error: &minijinja::Error) -> String {
    match (error.kind(), error.detail()) {
        (ErrorKind::OutOfFuel, _) => "it passes its limit of work".to_owned(),
        (kind, None) => kind.to_string(),
        (kind, Some(detail)) => format!("{kind}: {}", excerpt(detail)),
    }
}

//! What a job does to each record: `where` filters, `template` reshapes, and `holdout` divides.

mod expectations;
mod expression;
mod fields;
pub mod holdout;
mod program;
mod template;

pub use expression::Filter;
pub use fields::Fields;
pub use template::{RecordTemplate, Rendered};

use crate::error::Result;

use crate::job::{HoldoutSetting, RecipeSettings, TrainOn};

/// One entry's recipe, compiled.
#[derive(Default)]
pub struct Recipe {
    pub settings: RecipeSettings,
    filter: Option<Filter>,
    template: Option<RecordTemplate>,
}

/// The steps that records go through, in this order.
#[derive(Clone, Copy, Default)]
pub struct Steps<'a> {
    pub filter: Option<&'a Filter>,
    pub template: Option<&'a RecordTemplate>,
    pub holdout: Option<HoldoutSetting>,
    /// The entry's own `train_on`, which its examples carry to the tokenizer.
    pub train_on: Option<TrainOn>,
}

impl Recipe {
    pub fn compile(settings: &RecipeSettings) -> Result<Self> {
        Ok(Self {
            filter: settings.filter.as_deref().map(Filter::compile).transpose()?,
            template: settings.template.as_ref().map(RecordTemplate::compile).transpose()?,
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

//! What a job does to each record: `where` filters, `template` reshapes, and `holdout` divides.

mod carried;
mod expectations;
mod expression;
mod false_cells;
mod fields;
mod holdout;
mod id_key;
mod labels;
mod operands;
mod program;
mod spelling;
mod template;

pub use carried::ValueRules;
pub use expression::{Expression, Wanted};
pub use fields::{Fields, RawFields};
pub use holdout::Holdout;
use id_key::IdKey;
pub use labels::Labelling;
pub use spelling::{AbsentField, FieldsSeen};
pub use template::{RecordTemplate, Rendered};

use super::example::LABEL_KEY;
use crate::error::Result;
use crate::job::{HoldoutSetting, IgnoredFields, RecipeSettings, TrainOn};

/// One entry's recipe, compiled.
#[derive(Default)]
pub struct Recipe {
    pub settings: RecipeSettings,
    filter: Option<Expression>,
    template: Option<RecordTemplate>,
    holdout: Option<Holdout>,
    /// The same, for a job that reads the other side.
    pub other_side: Option<Holdout>,
    id_key: Option<IdKey>,
    pub ignored: IgnoredFields,
}

/// The steps that records go through, in this order.
#[derive(Clone, Copy, Default)]
pub struct Steps<'a> {
    pub filter: Option<&'a Expression>,
    pub template: Option<&'a RecordTemplate>,
    pub holdout: Option<&'a Holdout>,
    /// A table writes the fields for this apart, and counts them in no block's size. So the same
    /// records fall in each block under any `keep`.
    pub labelling: Labelling<'a>,
    /// The entry's own `train_on`, which its examples carry to the tokenizer.
    pub train_on: Option<TrainOn>,
    pub ignores_text: bool,
}

impl Recipe {
    pub fn compile(settings: &RecipeSettings) -> Result<Self> {
        let filter = |source| Expression::compile("where", source, Wanted::Truth);
        let filter = settings.filter.as_deref().map(filter).transpose()?;
        let holdout = |setting| Holdout::compile(setting, &settings.holdout_by);
        let mut ignored = settings.ignored.clone();
        // Whoever chooses records by their label has said what it means.
        if filter.as_ref().is_some_and(|it| it.fields.reads(LABEL_KEY)) {
            ignored.names = ignored.names.iter().cloned().chain([LABEL_KEY.into()]).collect();
        }
        let template = |setting| RecordTemplate::compile(setting, &settings.ignored.names);
        Ok(Self {
            filter,
            ignored,
            template: settings.template.as_ref().map(template).transpose()?,
            holdout: settings.holdout.map(holdout).transpose()?,
            other_side: settings
                .holdout
                .map(HoldoutSetting::other_side)
                .map(holdout)
                .transpose()?,
            id_key: settings.id_key.as_deref().map(IdKey::new),
            settings: settings.clone(),
        })
    }

    /// A replan may change `keep`, so it is no part of the recipe.
    pub fn steps<'a>(&'a self, keep: Option<&'a Expression>) -> Steps<'a> {
        Steps {
            filter: self.filter.as_ref(),
            template: self.template.as_ref(),
            holdout: self.holdout.as_ref(),
            labelling: Labelling { id_key: self.id_key.as_ref(), keep, values: None },
            train_on: self.settings.train_on,
            ignores_text: self.settings.ignores_text,
        }
    }
}

impl<'a> Steps<'a> {
    /// The steps that read fields beside the content. A table writes those fields apart.
    pub fn expressions(self) -> impl Iterator<Item = &'a Expression> {
        [self.filter, self.holdout.and_then(|it| it.by.as_ref())].into_iter().flatten()
    }

    pub fn has_expressions(self) -> bool {
        self.expressions().next().is_some()
    }

    /// The steps without their [`Self::expressions`].
    pub fn of_content(self) -> Self {
        Self { filter: None, holdout: self.holdout.filter(|it| it.by.is_none()), ..self }
    }

    pub fn without_labelling(self) -> Self {
        Self { labelling: Labelling::default(), ..self }
    }

    /// The fields that each step reads.
    pub fn fields(self) -> impl Iterator<Item = &'a Fields> {
        let shaping =
            self.expressions().map(|it| &it.fields).chain(self.template.map(|it| &it.fields));
        shaping.chain(self.labelling.fields())
    }
}

//! What a record's fields say of its documents beside their content: ids, chances and values.

use super::carried::ValueRules;
use super::expression::Expression;
use super::fields::{Fields, RawFields};
use super::id_key::IdKey;
use crate::record::content::RecordLabels;
use crate::record::error::{RecordError, bad};
use crate::record::revision::Revisions;

/// Scores often pass their scale's end by a little. A chance this high is a wish for copies.
const TOO_HIGH: f64 = 2.0;

#[derive(Clone, Copy, Default)]
pub struct Labelling<'a> {
    pub id_key: Option<&'a IdKey>,
    pub keep: Option<&'a Expression>,
    pub values: Option<&'a ValueRules>,
}

impl<'a> Labelling<'a> {
    pub fn is_set(self) -> bool {
        self.id_key.is_some() || self.keep.is_some() || self.values.is_some()
    }

    pub fn fields(self) -> impl Iterator<Item = &'a Fields> {
        let own = [self.id_key.map(|it| &it.fields), self.keep.map(|it| &it.fields)];
        own.into_iter().flatten().chain(self.values.into_iter().flat_map(ValueRules::fields))
    }

    pub fn labels(self, raw: &RawFields) -> Result<RecordLabels, RecordError> {
        let id = self.id_key.map(|key| key.id(raw)).transpose()?;
        let chance = self.keep.map_or(Ok(1.0), |keep| chance(keep, raw));
        Ok(match self.values.map(|rules| rules.read(raw)).transpose() {
            Ok(values) => RecordLabels { id, chance, values: values.map(Box::new) },
            Err(cause) => RecordLabels { id, chance: chance.and(Err(cause)), values: None },
        })
    }
}

fn chance(keep: &Expression, raw: &RawFields) -> Result<f64, RecordError> {
    // No older release had `keep`, so none read it otherwise.
    let mut revisions = Revisions::default();
    match keep.number(raw, &mut revisions).map_err(|it| RecordError::from(it.to_string()))? {
        chance if chance < TOO_HIGH => Ok(chance.clamp(0.0, 1.0)),
        // To skip these would leave out the very documents that are wanted most.
        chance => Err(bad!(
            "keep gives {chance}, but a document comes at most once in a pass: divide by the \
             highest value, so that the chance is from 0 to 1"
        )
        .never_skipped()),
    }
}

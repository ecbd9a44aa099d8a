//! `carry` and `loss_weight`: the numbers that a record gives its documents.

use minijinja::value::ValueKind;

use super::expression::{Expression, Wanted};
use super::fields::{Fields, RawFields};
use super::operands::{number, shown, truth};
use crate::error::Result;
use crate::job::MAX_LOSS_WEIGHT;
use crate::record::error::{RecordError, bad};
use crate::record::example::look_up;
use crate::record::revision::Revisions;
use crate::record::values::DocumentValues;

/// A float holds every whole number up to this one.
const EXACT_FLOATS: u128 = 1 << 53;

/// The two settings of one entry of `data`, compiled.
pub struct ValueRules {
    pub carry: Vec<String>,
    /// The text of `loss_weight`, if that is an expression.
    pub loss_weight: Option<String>,
    carried: Fields,
    weight: Option<Expression>,
}

impl ValueRules {
    /// `None` if neither reads a record.
    pub fn compile(carry: &[String], loss_weight: Option<&str>) -> Result<Option<Self>> {
        let compile = |source| Expression::compile("loss_weight", source, Wanted::Number);
        let rules = Self {
            carry: carry.to_vec(),
            loss_weight: loss_weight.map(str::to_owned),
            carried: Fields::of_keys("carry", carry),
            weight: loss_weight.map(compile).transpose()?,
        };
        Ok((!carry.is_empty() || loss_weight.is_some()).then_some(rules))
    }

    pub fn fields(&self) -> impl Iterator<Item = &Fields> {
        let carried = (!self.carry.is_empty()).then_some(&self.carried);
        carried.into_iter().chain(self.weight.as_ref().map(|it| &it.fields))
    }

    pub fn read(&self, raw: &RawFields) -> Result<DocumentValues, RecordError> {
        // No older release had these settings, so none read a record otherwise.
        let unrevised = |cause: RecordError| RecordError::from(cause.to_string());
        let weight =
            self.weight.as_ref().map(|it| weight(it, raw)).transpose().map_err(unrevised)?;
        let carried = if self.carry.is_empty() { Vec::new() } else { self.carried(raw)? };
        Ok(DocumentValues { carried, weight, ..DocumentValues::default() })
    }

    fn carried(&self, raw: &RawFields) -> Result<Vec<f64>, RecordError> {
        let record = self.carried.pick(raw)?;
        let read = |name: &String| {
            let value = look_up(&record, name);
            let value = value.ok_or_else(|| bad!("carry: {name:?} is null or missing"))?;
            let flag = || {
                if value.kind() == ValueKind::Bool { Some(value.clone()) } else { truth(&value) }
            };
            let found = number(&value).or_else(|| Some(u8::from(flag()?.is_true()).into()));
            let whole =
                found.clone().filter(|it| it.is_integer()).and_then(|it| it.try_into().ok());
            if whole.is_some_and(|whole: i128| whole.unsigned_abs() > EXACT_FLOATS) {
                return Err(bad!(
                    "carry: {name:?} is {value}, which a float64 would round. To name documents, use \
                     id_key and the field document_ids"
                ));
            }
            let found = found.and_then(|it| f64::try_from(it).ok()).filter(|it| it.is_finite());
            found.ok_or_else(|| bad!("carry: {name:?} is {}, not a number", shown(&value)))
        };
        self.carry.iter().map(read).collect()
    }
}

fn weight(expression: &Expression, raw: &RawFields) -> Result<f64, RecordError> {
    match expression.number(raw, &mut Revisions::default())? {
        weight if (0.0..=MAX_LOSS_WEIGHT).contains(&weight) => Ok(weight),
        weight => Err(bad!("loss_weight gives {weight}, and a weight is from 0 to 1e9")),
    }
}

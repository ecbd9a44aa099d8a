//! `carry`, `loss_weight` and `loss_per`: the values that travel with a document.

use serde::{Deserialize, Serialize};

use super::values::{Values, one_or_many, wrong_value};
use crate::batch::{Field, MOST_CARRIED};
use crate::error::{Result, fail};

/// A record's and a turn's weight are each at most this, so their product is far from overflowing.
pub const MAX_LOSS_WEIGHT: f64 = 1e9;

#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(untagged)]
pub enum LossWeight {
    Constant(f64),
    Expression(String),
}

/// What weighs the same in the loss, before `loss_weight`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum LossPer {
    Token,
    Document,
}

impl LossWeight {
    pub fn parse(values: &Values) -> Result<Option<Self>> {
        let Some(given) = values.get("loss_weight") else { return Ok(None) };
        let text = given.as_str().map(str::trim);
        match (given.as_f64().or_else(|| text?.parse().ok()), text) {
            (Some(weight), _) if weight > 0.0 && weight <= MAX_LOSS_WEIGHT => {
                Ok(Some(Self::Constant(weight)))
            }
            (None, Some(source)) if !source.is_empty() => Ok(Some(Self::Expression(source.into()))),
            _ => {
                let wanted =
                    r#"a number above 0 and up to 1e9, or an expression such as "score / 5""#;
                Err(wrong_value("loss_weight", wanted, given))
            }
        }
    }

    pub fn expression(&self) -> Option<&str> {
        if let Self::Expression(source) = self { Some(source) } else { None }
    }
}

/// A flag gives the names with commas between them.
pub fn parse_carry(values: &Values) -> Result<Vec<String>> {
    let Some(given) = values.get("carry") else { return Ok(Vec::new()) };
    let wrong =
        || wrong_value("carry", "a list of names, or names with commas between them", given);
    let mut names: Vec<String> = Vec::new();
    for text in one_or_many(given) {
        let text = text.as_str().filter(|it| !it.starts_with('[')).ok_or_else(wrong)?;
        for name in text.split(',').map(str::trim).filter(|name| !name.is_empty()) {
            let head = name.split('.').next().unwrap_or(name);
            if Field::ALL.iter().any(|field| field.name() == head) {
                fail!(
                    Settings,
                    "carry: {head:?} is the name of a batch's own field: rename it in the data"
                );
            }
            if !names.iter().any(|known| known == name) {
                names.push(name.into());
            }
        }
    }
    if names.len() > MOST_CARRIED {
        fail!(Settings, "carry has {} names; the limit is {MOST_CARRIED}", names.len());
    }
    Ok(names)
}

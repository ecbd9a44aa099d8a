//! What a model is trained to do.

use serde::{Deserialize, Serialize};

use super::values::{Values, wrong_value};
use crate::error::{Result, fail};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Objective {
    #[default]
    NextToken,
    Masked,
    Pairs,
}

impl Objective {
    pub fn name(self) -> &'static str {
        match self {
            Self::NextToken => "next-token",
            Self::Masked => "masked",
            Self::Pairs => "pairs",
        }
    }
}

pub fn parse_mask_rate(values: &Values, objective: Objective) -> Result<Option<f64>> {
    let Some(given) = values.get("mask_rate") else { return Ok(None) };
    if objective != Objective::Masked {
        fail!(Settings, "mask_rate needs objective \"masked\"");
    }
    let rate = given.as_f64().filter(|&rate| rate > 0.0 && rate <= 1.0);
    rate.map(Some).ok_or_else(|| wrong_value("mask_rate", "a share above 0 and up to 1", given))
}

//! The settings of fill-in-the-middle. A replan may change them all.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::values::{Values, wrong_value};
use crate::error::Result;

/// The job's own settings, which need a `fim_rate` somewhere.
pub const FIM_OF_JOB: [&str; 2] = ["fim_spm_rate", "fim_tokens"];

/// What holds for one entry of `data`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct FimSettings {
    pub rate: f64,
    pub spm_rate: f64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tokens: Option<FimTokens>,
}

/// The markers of the prefix, the suffix and the middle.
pub type FimTokens = [TokenSetting; 3];

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum TokenSetting {
    Id(u32),
    Text(String),
}

pub fn parse_chance(values: &Values, name: &str) -> Result<Option<f64>> {
    let checked = |given: &Value| {
        let chance = given.as_f64().filter(|it| (0.0..=1.0).contains(it));
        chance.ok_or_else(|| wrong_value(name, "a chance from 0 to 1", given))
    };
    values.get(name).map(checked).transpose()
}

pub fn parse_tokens(values: &Values) -> Result<Option<FimTokens>> {
    let Some(given) = values.get("fim_tokens") else { return Ok(None) };
    // A flag can give a list only as JSON.
    let decoded = given.as_str().and_then(|text| serde_json::from_str::<Value>(text).ok());
    let token = |it: &Value| match it {
        Value::String(text) if !text.is_empty() => Some(TokenSetting::Text(text.clone())),
        _ => Some(TokenSetting::Id(it.as_u64()?.try_into().ok()?)),
    };
    let tokens = || match &decoded.as_ref().unwrap_or(given).as_array()?[..] {
        [prefix, suffix, middle] => Some([token(prefix)?, token(suffix)?, token(middle)?]),
        _ => None,
    };
    let wanted = "a list of three tokens or ids, for the prefix, the suffix and the middle";
    tokens().map(Some).ok_or_else(|| wrong_value("fim_tokens", wanted, given))
}

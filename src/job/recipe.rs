//! The settings that say which of an entry's records are trained on, and in what shape.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::ignored::IgnoredFields;
use super::values::{Values, wrong_value};
use crate::error::{Result, fail};

pub const TRAIN_SPLIT: &str = "train";
pub const VALIDATION_SPLIT: &str = "validation";
/// The value of `split` that takes the files of every split.
pub const ALL_SPLITS: &str = "all";

/// The value of `holdout_by` that hashes a document's whole content. It is no expression.
pub const BY_CONTENT: &str = "@content";

/// A recipe as its user wrote it. This goes into fingerprints as JSON, so its form never changes.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct RecipeSettings {
    pub filter: Option<String>,
    pub template: Option<TemplateSetting>,
    pub holdout: Option<HoldoutSetting>,
    #[serde(skip_serializing_if = "HoldoutBy::is_no_expression")]
    pub holdout_by: HoldoutBy,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub train_on: Option<TrainOn>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub id_key: Option<String>,
    #[serde(skip)]
    pub ignored: IgnoredFields,
    /// This alone of `ignore_fields` changes what a record gives, so it is in the fingerprint.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub ignores_text: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(untagged, deny_unknown_fields)]
pub enum TemplateSetting {
    Text(String),
    Conversation(Vec<TurnTemplate>),
    Completion { prompt: String, completion: String },
    Pair { prompt: Box<Self>, chosen: String, rejected: String },
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct TurnTemplate {
    role: String,
    content: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct HoldoutSetting {
    /// A document whose 64-bit hash is below this is for validation.
    pub threshold: u64,
    pub keeps_validation: bool,
}

/// What `holdout` hashes.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub enum HoldoutBy {
    #[default]
    Default,
    Content,
    Expression(String),
}

impl HoldoutBy {
    pub fn new(setting: Option<&str>) -> Self {
        match setting {
            None => Self::Default,
            Some(BY_CONTENT) => Self::Content,
            Some(expression) => Self::Expression(expression.to_owned()),
        }
    }

    pub fn expression(&self) -> Option<&str> {
        if let Self::Expression(source) = self { Some(source) } else { None }
    }

    fn is_no_expression(&self) -> bool {
        self.expression().is_none()
    }
}

/// The part of one Arrow file that a `datasets.Dataset` shows. Only the Python package writes it.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct View {
    /// The name that stands for a file in memory, whose path differs from process to process.
    pub name: Option<String>,
    /// For each column that is shown, its name in the file.
    pub columns: BTreeMap<String, String>,
    /// A bit for each row, lowest first, compressed by zlib and written in hex. By default, all.
    pub rows: Option<String>,
}

impl RecipeSettings {
    pub fn is_set(&self) -> bool {
        *self != Self { ignored: self.ignored.clone(), ..Self::default() }
    }
}

impl TemplateSetting {
    /// The template's Jinja strings, in the order in which they are rendered.
    pub fn strings(&self) -> Vec<&str> {
        match self {
            Self::Text(text) => vec![text],
            Self::Conversation(turns) => {
                turns.iter().flat_map(|it| [&*it.role, &it.content]).collect()
            }
            Self::Completion { prompt, completion } => vec![prompt, completion],
            Self::Pair { prompt, chosen, rejected } => {
                [prompt.strings(), vec![chosen, rejected]].concat()
            }
        }
    }

    pub fn parse(values: &Values) -> Result<Option<Self>> {
        let Some(given) = values.get("template") else { return Ok(None) };
        // A flag can give a list or an object only as JSON.
        let decoded = given.as_str().and_then(|text| serde_json::from_str::<Value>(text).ok());
        let decoded =
            decoded.filter(|it| !it.is_string()).and_then(|it| Self::deserialize(it).ok());
        match decoded.or_else(|| Self::deserialize(given).ok()) {
            Some(template) if !template.strings().is_empty() => Ok(Some(template)),
            _ => Err(wrong_value(
                "template",
                r#"a string, a list of {"role", "content"}, {"prompt", "completion"} or {"prompt", "chosen", "rejected"}"#,
                given,
            )),
        }
    }
}

impl HoldoutSetting {
    pub fn other_side(self) -> Self {
        Self { keeps_validation: !self.keeps_validation, ..self }
    }

    pub fn parse_share(values: &Values) -> Result<Option<f64>> {
        let Some(given) = values.get("holdout") else { return Ok(None) };
        let share = given.as_f64().filter(|&share| share > 0.0 && share < 1.0);
        let wanted = "a share above 0 and below 1, such as 0.01";
        share.map(Some).ok_or_else(|| wrong_value("holdout", wanted, given))
    }

    pub fn new(share: f64, split: Option<&str>) -> Result<Self> {
        let keeps_validation = match split {
            None | Some(TRAIN_SPLIT) => false,
            Some(VALIDATION_SPLIT) => true,
            Some(other) => fail!(
                Settings,
                "with holdout, split must be {TRAIN_SPLIT:?} or {VALIDATION_SPLIT:?}, not {other:?}"
            ),
        };
        Ok(Self { threshold: (share * 2f64.powi(64)) as u64, keeps_validation })
    }
}

/// Which tokens of a conversation get the loss.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum TrainOn {
    Assistant,
    Last,
    All,
}

/// What happens to a document that is longer than a row.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Overflow {
    /// Text is split, and an example that would lose a trained token stops the job.
    Auto,
    Split,
    Truncate,
    Drop,
}

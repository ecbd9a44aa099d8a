//! What a state says of each of its sources.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::job::{FimSettings, Limits, Weight};
#[cfg(feature = "daemon")]
use crate::record::Release;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SavedSource {
    pub name: String,
    /// The digest that the data would have if this were the job's only source.
    pub files: String,
    /// A digest of samples of the files' bytes. Remote files and states of 0.2 have none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub content: Option<String>,
    /// Only a mixture's sources have a weight.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub weight: Option<Weight>,
    #[serde(flatten)]
    pub limits: Limits,
    /// The value for each of the source's entries, unless none has one.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub split_special_tokens: Vec<Option<bool>>,
    /// A replan that removes the source finds its files by this.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub entry: Option<SavedEntry>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub steering: Option<SavedSteering>,
}

/// A source's `exclude`, `keep` and `fim_rate`, which a replan needs to draw the state's window again.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SavedSteering {
    /// Each holds for the entries of `data` whose first file has this index, or a later one.
    pub entries: Vec<(u32, SavedEntrySteering)>,
    /// The excluded files, packed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub files: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SavedEntrySteering {
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub keep: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub fim: Option<FimSettings>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub lists: Vec<SavedList>,
    /// These two left out the records that lack their fields.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub carry: Vec<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub loss_weight: Option<String>,
}

/// The ids of an `exclude` list.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SavedList {
    pub count: usize,
    pub digest: u64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub path: Option<String>,
    /// The ids, packed, if they are few and no earlier source has them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ids: Option<String>,
}

/// A source's part of the `data` setting, without names, weights and secrets.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum SavedEntry {
    /// A long one, such as a list of many files, is compressed.
    Packed(String),
    Plain(Value),
}

/// The release that read the data up to a saved position. Another may read some records otherwise.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum SavedBy {
    /// This includes 0.2 in stream version 1, in which it read as 0.1 did.
    #[serde(rename = "0.1")]
    Release01,
    #[serde(rename = "0.2")]
    Release02,
    /// A release that saves a digest of the window, by its version.
    #[serde(untagged)]
    Later(String),
}

impl SavedBy {
    #[cfg(feature = "daemon")]
    pub fn release(&self) -> Release {
        match self {
            Self::Release01 => Release::V0_1,
            Self::Release02 => Release::V0_2,
            Self::Later(_) => Release::NEWEST,
        }
    }

    pub fn this_release() -> Self {
        Self::Later(env!("CARGO_PKG_VERSION").into())
    }
}

impl SavedSource {
    /// Whether the other sources' windows are the same without it.
    pub fn is_idle(&self) -> bool {
        self.weight.as_ref().is_some_and(Weight::is_zero)
    }

    /// Whether the samples show that the two have other bytes.
    pub fn differs_in_content(&self, other: &Self) -> bool {
        self.content.as_ref().zip(other.content.as_ref()).is_some_and(|(was, is)| was != is)
    }

    /// Whether the samples show that the two have the same bytes.
    pub fn agrees_in_content(&self, other: &Self) -> bool {
        self.content.is_some() && self.content == other.content
    }

    pub(super) fn is_plausible(&self) -> bool {
        self.weight.as_ref().is_none_or(|it| Weight::parse(&serde_json::json!(it)).is_ok())
    }
}

//! `exclude` and `keep`, as their user wrote them. They choose among documents that have been read,
//! so a replan may change them.

use std::path::Path;

use serde::Serialize;
use serde_json::Value;

use super::paths::{absolute, refuse_url};
use super::values::{Settings, Values, one_or_many, wrong_value};
use crate::error::{Result, fail};

/// What is said after an id that has been a float.
pub const ROUNDED_ID: &str = "has been rounded, so it is no document's id. A float cannot hold an \
    id: keep ids as int64 or as text in pandas, JavaScript and spreadsheets";

/// Users give one list. A job file's and a keyword's stay apart, so that each can grow at its end.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct ExcludeSetting {
    pub lists: Vec<ExcludeList>,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(untagged)]
pub enum ExcludeList {
    /// The absolute path of a text file with an id or a file's name on each line.
    File(String),
    /// Numbers and strings, which only the listing of the data can check.
    Items(Vec<Value>),
}

impl ExcludeSetting {
    pub fn parse(values: &Values, base: &Path) -> Result<Option<Self>> {
        let Some(given) = values.get("exclude") else { return Ok(None) };
        let lists = given.get("lists").map_or(std::slice::from_ref(given), one_or_many);
        let lists = lists.iter().map(|list| ExcludeList::parse(list, base));
        Ok(Some(Self { lists: lists.collect::<Result<_>>()? }))
    }

    pub fn add(&mut self, mut other: Self) {
        other.lists.retain(|list| !self.lists.contains(list));
        self.lists.extend(other.lists);
    }

    /// Makes the paths of the lists among `keys` start at `base`.
    pub fn anchor(keys: &mut Settings, base: &Path) -> Result<()> {
        if let Some(anchored) = Self::parse(&Values::unchecked(keys), base)? {
            keys["exclude"] = serde_json::json!(anchored);
        }
        Ok(())
    }
}

impl ExcludeList {
    fn parse(given: &Value, base: &Path) -> Result<Self> {
        // A flag can give a list or a number only as JSON.
        let decoded = given.as_str().and_then(|text| serde_json::from_str::<Value>(text).ok());
        let given = decoded.as_ref().filter(|it| it.is_array() || it.is_u64()).unwrap_or(given);
        if let Some(path) = given.as_str().filter(|path| !path.is_empty()) {
            refuse_url("exclude", path)?;
            return Ok(Self::File(absolute(path, base)?));
        }
        let is_item = |it: &&Value| it.is_u64() || it.as_str().is_some_and(|it| !it.is_empty());
        match one_or_many(given).iter().find(|it| !is_item(it)) {
            None => Ok(Self::Items(one_or_many(given).to_vec())),
            Some(wrong) if wrong.is_f64() => fail!(Settings, "exclude: {wrong} {ROUNDED_ID}"),
            Some(wrong) => {
                let wanted = "the path of a list, or a list of ids and of files' names";
                Err(wrong_value("exclude", wanted, wrong))
            }
        }
    }

    pub fn path(&self) -> Option<&str> {
        if let Self::File(path) = self { Some(path) } else { None }
    }
}

/// `keep` as text: an expression, or a number that is a chance.
pub fn parse_keep(values: &Values) -> Result<Option<String>> {
    let Some(given) = values.get("keep") else { return Ok(None) };
    let text = given.as_str().map(str::trim);
    match (given.as_f64().or_else(|| text?.parse().ok()), text) {
        (Some(chance), _) if chance > 0.0 && chance <= 1.0 => Ok(Some(chance.to_string())),
        (None, Some(expression)) if !expression.is_empty() => Ok(Some(expression.into())),
        _ => {
            let wanted = r#"a chance above 0 and up to 1, or an expression such as "score / 5""#;
            Err(wrong_value("keep", wanted, given))
        }
    }
}

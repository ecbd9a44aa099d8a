//! `exclude` and `keep`, as their user wrote them. They choose among documents that have been read,
//! so a replan may change them.

use std::path::Path;

use serde::Serialize;
use serde_json::Value;

use super::paths::{absolute, refuse_url};
use super::values::{Settings, Values, one_or_many, wrong_value};
use crate::error::Result;

#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(untagged)]
pub enum ExcludeSetting {
    /// The absolute path of a text file with an id or a file's name on each line.
    File(String),
    /// Numbers and strings, which only the listing of the data can check.
    List(Vec<Value>),
}

impl ExcludeSetting {
    pub fn parse(values: &Values, base: &Path) -> Result<Option<Self>> {
        let Some(given) = values.get("exclude") else { return Ok(None) };
        // A flag can give a list or a number only as JSON.
        let decoded = given.as_str().and_then(|text| serde_json::from_str::<Value>(text).ok());
        let given = decoded.as_ref().filter(|it| it.is_array() || it.is_u64()).unwrap_or(given);
        if let Some(path) = given.as_str().filter(|path| !path.is_empty()) {
            refuse_url("exclude", path)?;
            return Ok(Some(Self::File(absolute(path, base)?)));
        }
        let is_item = |it: &&Value| it.is_u64() || it.as_str().is_some_and(|it| !it.is_empty());
        match one_or_many(given).iter().find(|it| !is_item(it)) {
            None => Ok(Some(Self::List(one_or_many(given).to_vec()))),
            Some(wrong) => {
                let wanted = "the path of a list, or a list of ids and of files' names";
                Err(wrong_value("exclude", wanted, wrong))
            }
        }
    }

    /// Makes the path of a list among `keys` start at `base`.
    pub fn anchor(keys: &mut Settings, base: &Path) -> Result<()> {
        if let Some(Self::File(path)) = Self::parse(&Values::unchecked(keys), base)? {
            keys["exclude"] = path.into();
        }
        Ok(())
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

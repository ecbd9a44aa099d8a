//! The fields that a step of a recipe names. Only those are built from a record's JSON.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use minijinja::Value;
use minijinja::value::ValueKind;
use serde::de::{DeserializeSeed, Deserializer, IgnoredAny, MapAccess, Visitor};

use crate::record::error::{RecordError, syntax_error};
use crate::record::example::{field, look_up, pairs};
use crate::record::repair::to_json_with_nulls;
use crate::text::quoted_list;

/// The name of the whole record, for fields whose names are not identifiers: `record["first
/// name"]`.
pub const WHOLE: &str = "record";

pub struct Fields {
    /// The paths that the step uses, such as `meta.lang`. The last part may turn out to be a
    /// method.
    paths: BTreeSet<String>,
    /// The first part of each path.
    names: BTreeSet<String>,
    /// Whether the step tests for missing fields, so that a record may lack some.
    may_lack: bool,
}

impl Fields {
    pub fn new(paths: BTreeSet<String>, may_lack: bool) -> Self {
        let first = |path: &String| path.split('.').next().unwrap_or_default().to_owned();
        Self { names: paths.iter().map(first).collect(), paths, may_lack }
    }

    /// Whether the top-level field or the column `name` is read.
    pub fn reads(&self, name: &str) -> bool {
        self.names.contains(name) || self.names.contains(WHOLE)
    }

    /// A field that the step needs, and that a table with these `columns` lacks.
    pub fn missing_from(&self, columns: &[&str]) -> Option<&str> {
        let is_excused = self.may_lack && columns.iter().any(|name| self.reads(name));
        let is_missing = |name: &&str| *name != WHOLE && !columns.contains(name) && !is_excused;
        self.names.iter().map(String::as_str).find(is_missing)
    }

    /// Parses the named fields of a JSON object, or says why the record is bad.
    pub fn pick(&self, json: &str) -> Result<Value, RecordError> {
        let pick = |json: &str| {
            let mut parser = serde_json::Deserializer::from_str(json);
            let picked = parser.deserialize_map(self)?;
            parser.end().map(|()| picked)
        };
        let picked = pick(json).or_else(|_| pick(&to_json_with_nulls(json)));
        picked.map(|it| self.with_whole(it)).map_err(|it| syntax_error(&it))
    }

    /// The fields of a record that is one value, such as a line of text.
    pub fn of_value(&self, name: &str, value: impl Into<Value>) -> Value {
        self.with_whole(vec![(name.into(), value.into())])
    }

    fn with_whole(&self, mut fields: Vec<(Value, Value)>) -> Value {
        if self.names.contains(WHOLE) {
            fields.insert(0, (WHOLE.into(), Value::from_pairs(fields.clone())));
        }
        Value::from_pairs(fields)
    }

    pub fn paths(&self) -> impl Iterator<Item = &str> {
        self.paths.iter().map(String::as_str)
    }

    /// Why a step has met an undefined value in `record`. `json` is the record's text, unless the
    /// record is plain text or ids.
    pub fn explain_undefined(&self, record: &Value, json: Option<&str>) -> String {
        let Some((path, parent)) = self.paths().find_map(|it| Some((it, lacking(record, it)?)))
        else {
            let is_null = |path: &&str| look_up(record, path).is_none_or(|it| it == "".into());
            let path = self.paths().find(is_null).map_or("a value".into(), |it| format!("{it:?}"));
            return format!("{path} is null or missing");
        };
        let all = json.filter(|_| parent == *record).map(serde_json::from_str);
        let keys: Vec<String> = match all.and_then(Result::ok) {
            Some(all) => BTreeMap::<String, IgnoredAny>::into_keys(all).collect(),
            None => pairs(&parent).map(|(key, _)| key.to_string()).collect(),
        };
        format!("this record has no field {path:?}; beside it are {}", quoted_list(keys))
    }
}

/// If `record` has nothing at `path`, the object that lacks the next key.
pub fn lacking(record: &Value, path: &str) -> Option<Value> {
    let mut value = record.clone();
    for key in path.split('.') {
        let is_method = ["get", "items", "keys", "values"].contains(&key) && value != *record;
        match field(&value, key) {
            _ if value.kind() != ValueKind::Map || is_method => return None,
            Some(inner) => value = inner,
            None => return value.get_attr(key).is_ok_and(|it| it.is_undefined()).then_some(value),
        }
    }
    None
}

impl<'de> Visitor<'de> for &Fields {
    type Value = Vec<(Value, Value)>;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an object, whose fields a recipe could read")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut object: A) -> Result<Self::Value, A::Error> {
        let mut picked = Vec::with_capacity(self.names.len());
        while let Some(name) = object.next_key_seed(NameIfRead(self))? {
            match name {
                Some(name) => picked.push((name, object.next_value()?)),
                None => drop(object.next_value::<IgnoredAny>()?),
            }
        }
        Ok(picked)
    }
}

struct NameIfRead<'a>(&'a Fields);

impl<'de> DeserializeSeed<'de> for NameIfRead<'_> {
    type Value = Option<Value>;

    fn deserialize<D: Deserializer<'de>>(self, parser: D) -> Result<Self::Value, D::Error> {
        parser.deserialize_str(self)
    }
}

impl Visitor<'_> for NameIfRead<'_> {
    type Value = Option<Value>;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a key")
    }

    fn visit_str<E>(self, name: &str) -> Result<Self::Value, E> {
        Ok(self.0.reads(name).then(|| name.into()))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn the_named_fields_are_those_of_a_whole_parse(
            record in prop::collection::btree_map("[abc\"]", any::<String>(), 0..4),
            names in prop::collection::btree_set("[abc]", 0..3),
        ) {
            let picked = Fields::new(names.clone(), false).pick(&serde_json::json!(record).to_string());
            let expected = record.into_iter().filter(|(name, _)| names.contains(name));
            prop_assert_eq!(picked.unwrap(), Value::from_pairs(expected));
        }
    }
}

//! The fields that a step of a recipe names. Only those are built from a record's JSON.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use minijinja::Value;
use minijinja::value::ValueKind;
use serde::de::{DeserializeSeed, Deserializer, IgnoredAny, MapAccess, Visitor};

use crate::job::TEXT_KEY;
use crate::record::error::{RecordError, syntax_error};
use crate::record::example::pairs;
use crate::record::ids::IDS_KEY;
use crate::record::repair::to_json_with_nulls;
use crate::text::quoted_list;

/// The name of the whole record, for fields whose names are not identifiers: `record["first
/// name"]`.
pub const WHOLE: &str = "record";

/// Stands for an index into a list, where keys lead through one. No field has this name.
pub const ITEM: &str = "\0";

/// The keys that lead to a field.
pub type FieldPath = Vec<String>;

/// A record, before the fields of a step are picked from it.
pub enum RawFields<'a> {
    Json(&'a str),
    /// A row of CSV as JSON. Every value is a string, whatever it stands for.
    Cells(&'a str),
    /// A text or ids alone are the record's one field.
    Text(&'a str),
    Ids(&'a [i64]),
}

impl RawFields<'_> {
    pub fn size(&self) -> usize {
        match self {
            Self::Json(text) | Self::Cells(text) | Self::Text(text) => text.len(),
            Self::Ids(ids) => ids.len(),
        }
    }
}

pub struct Fields {
    /// The name of the step's setting.
    pub setting: &'static str,
    paths: BTreeSet<FieldPath>,
    /// The first part of each path.
    names: BTreeSet<String>,
    /// Whether the step tests for missing fields, so that a record may lack some.
    may_lack: bool,
    /// The keys that it takes from the items of lists.
    pub item_keys: BTreeSet<String>,
}

impl Fields {
    /// The fields at `paths`, which the Jinja `source` reads.
    pub fn new(setting: &'static str, paths: BTreeSet<FieldPath>, source: &str) -> Self {
        let may_lack = ["defined", "none", "default"].iter().any(|test| source.contains(test));
        let names = paths.iter().map(|it| it[0].clone()).collect();
        Self { setting, names, paths, may_lack, item_keys: BTreeSet::new() }
    }

    /// The field at `key`, in which a dot leads into a nested object or is part of a name.
    pub fn of_key(setting: &'static str, key: &str) -> Self {
        Self::of_keys(setting, &[key.into()])
    }

    pub fn of_keys(setting: &'static str, keys: &[String]) -> Self {
        let paths = keys.iter().map(|key| key.split('.').map(String::from).collect());
        let mut fields = Self::new(setting, paths.collect(), "");
        for key in keys {
            fields.may_lack |= fields.names.insert(key.clone());
        }
        fields
    }

    /// The top-level fields that it names, also as members of the whole record.
    pub fn names(&self) -> impl Iterator<Item = &String> {
        self.paths().filter_map(|path| path.get(usize::from(path[0] == WHOLE)))
    }

    pub fn all() -> Self {
        Self::new("", [vec![WHOLE.to_owned()]].into(), "")
    }

    /// Whether the top-level field or the column `name` is read.
    pub fn reads(&self, name: &str) -> bool {
        self.names.contains(name) || self.names.contains(WHOLE)
    }

    /// A field that the step needs or has misspelt, and that a table with these `columns` lacks.
    pub fn missing_from(&self, columns: &[&str]) -> Option<&str> {
        let may_lack = self.may_lack && columns.iter().any(|name| self.reads(name));
        let is_excused = |name| may_lack && !columns.iter().any(|it| self.may_mean(name, it));
        let mut names = self.names.iter().map(String::as_str);
        names.find(|name| *name != WHOLE && !columns.contains(name) && !is_excused(name))
    }

    /// Whether the step's `name` looks like a misspelling of `other`, or like a shorter or longer
    /// name for it. It does not if the step names both, or if the two are numbered.
    pub fn may_mean(&self, name: &str, other: &str) -> bool {
        let only = |text: &str, is_kept: fn(char) -> bool| -> String {
            text.chars().filter(|&c| is_kept(c)).flat_map(char::to_lowercase).collect()
        };
        let [letters, others] = [name, other].map(|it| only(it, char::is_alphabetic));
        let slips = match letters.chars().count().max(others.chars().count()) {
            0..4 => 0,
            4..9 => 1,
            _ => 2,
        };
        // Many fields are named after the text, which every record has.
        let is_within = |part: &str, whole: &str| {
            part.len() >= 4
                && part != TEXT_KEY
                && (whole.starts_with(part) || whole.ends_with(part))
        };
        other != WHOLE
            && !self.paths.iter().flatten().any(|key| key == other)
            && only(name, char::is_numeric) == only(other, char::is_numeric)
            && (strsim::osa_distance(&letters, &others) <= slips
                || is_within(&letters, &others)
                || is_within(&others, &letters))
    }

    /// Builds the named fields of a record, or says why the record is bad.
    pub fn pick(&self, raw: &RawFields) -> Result<Value, RecordError> {
        let parse = |json: &str| {
            let mut parser = serde_json::Deserializer::from_str(json);
            let picked = parser.deserialize_map(self)?;
            parser.end().map(|()| picked)
        };
        let mut fields = match *raw {
            RawFields::Json(json) | RawFields::Cells(json) => parse(json)
                .or_else(|_| parse(&to_json_with_nulls(json)))
                .map_err(|it| syntax_error(&it))?,
            RawFields::Text(text) => vec![(TEXT_KEY.into(), text.into())],
            RawFields::Ids(ids) => vec![(IDS_KEY.into(), ids.to_vec().into())],
        };
        if self.names.contains(WHOLE) {
            fields.insert(0, (WHOLE.into(), Value::from_pairs(fields.clone())));
        }
        Ok(Value::from_pairs(fields))
    }

    pub fn paths(&self) -> impl Iterator<Item = &FieldPath> {
        self.paths.iter()
    }

    /// The value of each field in a picked `record`, by the order of their names.
    pub fn values(&self, record: &Value) -> impl Iterator<Item = Value> {
        let named = self.paths().map(|path| {
            (path.strip_prefix(&[WHOLE.to_owned()]).unwrap_or(path), value_at(record, path))
        });
        BTreeMap::from_iter(named).into_values()
    }

    /// Why a step has met an undefined value in the `record` that it picked from `raw`.
    pub fn explain_undefined(&self, record: &Value, raw: &RawFields) -> String {
        let all = Self::all().pick(raw).unwrap_or_default();
        let Some((path, (parent, _))) = self.paths().find_map(|it| Some((it, lacking(&all, it)?)))
        else {
            let is_null = |path: &&FieldPath| {
                let value = value_at(record, path);
                value.is_undefined() || value.is_none()
            };
            let path = self.paths().find(is_null).map(|it| format!("{:?}", it.join(".")));
            return format!("{} is null or missing", path.unwrap_or("a value".into()));
        };
        let keys = pairs(&parent).map(|(key, _)| key.to_string()).filter(|key| key != WHOLE);
        let (path, keys) = (path.join("."), quoted_list(BTreeSet::from_iter(keys)));
        format!("this record has no field {path:?}; beside it are {keys}")
    }
}

pub fn value_at(record: &Value, path: &[String]) -> Value {
    path.iter().fold(record.clone(), |value, key| value.get_attr(key).unwrap_or_default())
}

/// If `record` has nothing at `path`, the object that lacks the next key, and that key.
pub fn lacking<'a>(record: &Value, path: &'a [String]) -> Option<(Value, &'a str)> {
    let mut value = record.clone();
    for key in path {
        match value.get_attr(key).ok().filter(|_| value.kind() == ValueKind::Map)? {
            inner if inner.is_undefined() => return Some((value, key)),
            inner => value = inner,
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
            let fields = Fields::new("", names.iter().map(|name| vec![name.clone()]).collect(), "");
            let picked = fields.pick(&RawFields::Json(&serde_json::json!(record).to_string()));
            let expected = record.into_iter().filter(|(name, _)| names.contains(name));
            prop_assert_eq!(picked.unwrap(), Value::from_pairs(expected));
        }
    }
}

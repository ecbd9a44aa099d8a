//! Fields that a recipe names behind a guard, and that no record seems to have.
//!
//! `toxc is none` is true of every record, so only a look at many records can tell the mistake.

use std::collections::{BTreeMap, BTreeSet};

use minijinja::Value;
use minijinja::value::ValueKind;

use super::fields::{FieldPath, Fields, ITEM, RawFields, WHOLE, lacking, value_at};
use crate::record::example::{items, pairs};

/// Of a map whose keys differ from record to record, no more names are kept.
const MAX_NAMES: usize = 1000;

/// What some records have shown of the fields that recipes name.
#[derive(Default)]
pub struct FieldsSeen {
    /// For each setting's field, what the records have in its place, or `None` once one has had it.
    by_path: BTreeMap<(&'static str, FieldPath), Option<Instead>>,
}

#[derive(Default)]
struct Instead {
    names: BTreeSet<String>,
    /// A name that was probably meant.
    near: Option<String>,
}

/// A field that no record has had.
pub struct AbsentField<'a> {
    pub setting: &'static str,
    pub path: String,
    pub near: Option<&'a str>,
}

impl FieldsSeen {
    pub fn add(&mut self, fields: &Fields, json: &str) {
        let mut record = None;
        for path in fields.paths() {
            let seen = self.by_path.entry((fields.setting, path.clone()));
            let seen = seen.or_insert_with(|| Some(Instead::default()));
            let Some(instead) = seen else { continue };
            let record = record.get_or_insert_with(|| Fields::all().pick(&RawFields::Json(json)));
            // A record whose `meta` is null says nothing of `meta.lang`.
            let parent = &path[..path.len() - 1];
            let has_parent = record.as_ref().is_ok_and(|it| !value_at(it, parent).is_none());
            let Ok(record) = record else { continue };
            match lacking(record, path) {
                Some((parent, key)) => {
                    instead.add(fields, &parent, key);
                    instead.near = instead.near.take().or_else(|| elsewhere(fields, record, path));
                }
                None if has_parent => *seen = None,
                None => {}
            }
        }
        for key in &fields.item_keys {
            let seen = self.by_path.entry((fields.setting, vec![ITEM.into(), key.clone()]));
            let seen = seen.or_insert_with(|| Some(Instead::default()));
            if seen.is_some()
                && fields.pick(&RawFields::Json(json)).is_ok_and(|it| has_key(&it, key))
            {
                *seen = None;
            }
        }
    }

    /// Whether a record has had the `field` that other records lack.
    pub fn has(&self, field: &AbsentField) -> bool {
        let mut had = self.by_path.iter().filter(|(_, instead)| instead.is_none());
        had.any(|((_, path), _)| name_of(path) == field.path)
    }

    pub fn absent(&self) -> impl Iterator<Item = AbsentField<'_>> {
        self.by_path.iter().filter_map(|((setting, path), instead)| {
            let near = instead.as_ref()?.near.as_deref();
            Some(AbsentField { setting, path: name_of(path), near })
        })
    }
}

fn name_of(path: &[String]) -> String {
    path[usize::from(path.len() > 1 && [WHOLE, ITEM].contains(&&*path[0]))..].join(".")
}

fn has_key(value: &Value, key: &str) -> bool {
    match value.kind() {
        ValueKind::Seq => items(value).any(|item| has_key(&item, key)),
        _ => pairs(value).any(|(name, member)| name.as_str() == Some(key) || has_key(&member, key)),
    }
}

impl Instead {
    fn add(&mut self, fields: &Fields, parent: &Value, key: &str) {
        for name in pairs(parent).map(|(name, _)| name.to_string()) {
            if self.near.is_none()
                && self.names.len() < MAX_NAMES
                && self.names.insert(name.clone())
            {
                self.near = fields.may_mean(key, &name).then_some(name);
            }
        }
    }
}

/// Where a `record` has the last key of `path`, at its top or one level down, unless the step names
/// that too.
fn elsewhere(fields: &Fields, record: &Value, path: &[String]) -> Option<String> {
    let key = path.last()?;
    let inner = pairs(record).map(|(name, _)| vec![name.to_string(), key.clone()]);
    let places = std::iter::once(vec![key.clone()]).chain(inner).filter(|it| it[0] != WHOLE);
    let is_named = |place: &FieldPath| {
        fields
            .paths()
            .any(|named| named.strip_prefix(&[WHOLE.to_owned()]).unwrap_or(named) == place)
    };
    let is_there = |place: &FieldPath| {
        let value = value_at(record, place);
        !value.is_undefined() && !value.is_none()
    };
    places.filter(|it| !is_named(it)).find(is_there).map(|place| place.join("."))
}

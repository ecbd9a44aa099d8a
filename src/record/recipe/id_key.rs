//! `id_key`: the field that names a document.

use minijinja::Value;
use minijinja::value::ValueKind;

use super::fields::{Fields, RawFields};
use crate::record::error::{RecordError, bad};
use crate::record::example::{describe, look_up};
use crate::record::id::DocumentId;

/// A float holds every whole number up to this one.
const EXACT_FLOATS: f64 = (1u64 << 53) as f64;

pub struct IdKey {
    key: String,
    pub fields: Fields,
}

impl IdKey {
    pub fn new(key: &str) -> Self {
        Self { key: key.into(), fields: Fields::of_key("id_key", key) }
    }

    /// A whole number counts as its digits, since a CSV file has nothing else.
    pub fn id(&self, raw: &RawFields) -> Result<DocumentId, RecordError> {
        let record = self.fields.pick(raw)?;
        let Some(value) = look_up(&record, &self.key).filter(|it| it.as_str() != Some("")) else {
            return Err(bad!("id_key: {}", self.fields.explain_undefined(&record, raw)));
        };
        let is_whole = |it: &f64| it.fract() == 0.0 && it.abs() <= EXACT_FLOATS;
        let text = match value.kind() {
            ValueKind::String => Some(value.clone()),
            ValueKind::Number if value.is_integer() => Some(value.clone()),
            ValueKind::Number => {
                f64::try_from(value.clone()).ok().filter(is_whole).map(|it| Value::from(it as i64))
            }
            _ => None,
        };
        text.map(|text| DocumentId::of_key(&text.to_string())).ok_or_else(|| {
            let (key, kind) = (&self.key, describe(&value));
            bad!("id_key {key:?} is {kind} that names no document: give a string or an integer")
        })
    }
}

//! Typed reads from a map of settings, with errors that name the setting and the value found.

use std::fmt::Display;
use std::ops::RangeInclusive;

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::known::{Scope, scope_of};
use crate::error::{Error, Result, error, fail};
use crate::text::excerpt;

/// Settings by name, not yet checked. `null` stands for the default.
pub type Settings = serde_json::Map<String, Value>;

pub struct Values<'a>(&'a Settings);

impl<'a> Values<'a> {
    /// Refuses any name that is not a setting of `scope`.
    pub fn new(settings: &'a Settings, scope: Scope) -> Result<Self> {
        for name in settings.keys() {
            match scope_of(name)? {
                found if found == scope => {}
                Scope::Job => fail!(
                    Settings,
                    "{name} is a job setting, and the daemon already has its job: \
                     give it to `batchring serve`"
                ),
                Scope::Reader => fail!(
                    Settings,
                    "{name} is a reader setting, not part of the job: give it when you attach"
                ),
            }
        }
        Ok(Self(settings))
    }

    /// The values of a nested map, whose names the caller checks.
    pub fn unchecked(settings: &'a Settings) -> Self {
        Self(settings)
    }

    pub fn get(&self, name: &str) -> Option<&'a Value> {
        self.0.get(name).filter(|value| !value.is_null())
    }

    pub fn integer<T: TryFrom<u64>>(
        &self,
        name: &str,
        range: RangeInclusive<u64>,
    ) -> Result<Option<T>> {
        let wanted = format!("a whole number from {} to {}", range.start(), range.end());
        self.read(name, wanted, |value| {
            let number = whole_number(value)?;
            T::try_from(number).ok().filter(|_| range.contains(&number))
        })
    }

    pub fn positive(&self, name: &str) -> Result<Option<f64>> {
        self.read(name, "a number above 0", |value| value.as_f64().filter(|&x| x > 0.0))
    }

    pub fn flag(&self, name: &str) -> Result<Option<bool>> {
        self.read(name, "true or false", Value::as_bool)
    }

    pub fn text(&self, name: &str) -> Result<Option<&'a str>> {
        self.read(name, "a non-empty string", |value| value.as_str().filter(|s| !s.is_empty()))
    }

    pub fn choice<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        self.text(name)?.map(|text| choose(name, text)).transpose()
    }

    fn read<T>(
        &self,
        name: &str,
        wanted: impl Display,
        convert: impl FnOnce(&'a Value) -> Option<T>,
    ) -> Result<Option<T>> {
        let checked = |value| convert(value).ok_or_else(|| wrong_value(name, wanted, value));
        self.get(name).map(checked).transpose()
    }
}

/// People write large counts as 1e9, which arrives as a float.
pub fn whole_number(value: &Value) -> Option<u64> {
    let whole = |x: &f64| x.fract() == 0.0 && (0.0..=(1u64 << 53) as f64).contains(x);
    value.as_u64().or(value.as_f64().filter(whole).map(|x| x as u64))
}

/// The variant of `T` that is spelled `text`.
pub fn choose<T: DeserializeOwned>(name: &str, text: &str) -> Result<T> {
    serde_json::from_value(Value::from(excerpt(text))).map_err(|cause| {
        let cause = cause.to_string().replace("variant", "value").replace('`', "\"");
        error!(Settings, "{name}: {cause}")
    })
}

pub fn wrong_value(name: &str, wanted: impl Display, found: &Value) -> Error {
    error!(Settings, "{name} must be {wanted}, not {}", excerpt(&found.to_string()))
}

/// The elements of a list, or a lone value as a list of one.
pub fn one_or_many(value: &Value) -> &[Value] {
    value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice)
}

pub fn to_settings(checked: &impl Serialize) -> Settings {
    match serde_json::to_value(checked) {
        Ok(Value::Object(settings)) => settings,
        _ => unreachable!("checked settings are structs of plain values"),
    }
}

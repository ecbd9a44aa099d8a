//! What is noted of an example while it is read.

use std::fmt;

use minijinja::Value;
use minijinja::value::ValueKind;

use super::literal;
use crate::job::IgnoredFields;
use crate::ledger::{Respelling, Respellings};
use crate::record::error::{RecordError, allow_loss};
use crate::record::python::printed;
use crate::record::revision::{Release, Revision, Revisions};

#[derive(Default)]
pub struct Notes {
    pub respellings: Respellings,
    pub revisions: Revisions,
    pub ignored: IgnoredFields,
}

impl Notes {
    pub fn note(&mut self, kind: Respelling) {
        self.respellings.note(kind);
    }

    pub fn note_if(&mut self, is_met: bool, kind: Respelling) {
        self.respellings.note_if(is_met, kind);
    }

    /// Notes a form that release 0.2 did not read.
    pub fn note_new(&mut self, kind: Respelling) {
        self.note(kind);
        self.revisions.note(Revision::NewForm);
    }

    /// Takes back the rules of 0.2 that were noted since `before`. They made no difference in a
    /// field that release 0.1 passed over.
    pub fn forget_since(&mut self, before: Revisions) {
        self.revisions = self.revisions.after(Release::V0_2);
        self.revisions |= before;
    }

    pub fn allow_loss(&self, name: &str, cause: fmt::Arguments) -> Result<(), RecordError> {
        allow_loss(&self.ignored, name, cause)
    }

    /// Parses a string that holds a list or an object, as JSON or as Python prints it. Tables hold
    /// values of varying shape that way.
    pub fn decoded(&mut self, value: &Value) -> Value {
        let twice = value.as_str().filter(|it| it.starts_with("\"[") || it.starts_with("\"{"));
        if let Some(once) =
            twice.and_then(|it| serde_json::from_str(it).ok()).map(|it| self.decoded(&it))
            && once.as_str().is_none()
        {
            self.revisions.note(Revision::NewForm);
            return once;
        }
        let text = value.as_str().filter(|text| text.trim_start().starts_with(['[', '{']));
        let Some(text) = text else { return value.clone() };
        let printed = || literal::parse(text).inspect(|_| self.note_new(Respelling::Printed));
        serde_json::from_str(text).ok().or_else(printed).unwrap_or_else(|| value.clone())
    }

    pub fn number_as_text(&mut self, value: Value) -> Value {
        let is_number = value.kind() == ValueKind::Number;
        self.note_if(is_number, Respelling::Number);
        if is_number { printed(&value).to_string().into() } else { value }
    }
}

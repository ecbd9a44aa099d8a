//! `template`: a text, a conversation or a completion, made from a record's fields.
//!
//! Fields are values to the engine and never its source, so nothing in the data is evaluated.

use minijinja::Value;

use super::expression::with_false_cell;
use super::fields::{FieldPath, Fields, RawFields};
use super::program::Program;
use crate::error::{Result, fail};
use crate::frozen::{TEMPLATE_FIXED_BYTES, TEMPLATE_GROWTH};
use crate::job::TemplateSetting;
use crate::record::error::{RecordError, bad};
use crate::record::example::{COMPLETION_KEY, PROMPT_KEY};
use crate::record::revision::{Revision, Revisions};

pub struct RecordTemplate {
    /// One for each of the setting's strings.
    programs: Vec<Program>,
    setting: TemplateSetting,
    pub fields: Fields,
    /// The fields that are only conditions. As text, the cells `0` and `False` would be true.
    conditions: Vec<FieldPath>,
}

pub enum Rendered {
    Text(String),
    /// A record with the usual keys of a conversation, a completion or a pair.
    Example(Value),
}

impl RecordTemplate {
    pub fn compile(setting: &TemplateSetting) -> Result<Self> {
        let compile = |source| Program::compile("template", source, false);
        let programs: Vec<_> = setting.strings().into_iter().map(compile).collect::<Result<_>>()?;
        let paths = programs.iter().flat_map(|it| it.paths.clone()).collect();
        let mut fields = Fields::new("template", paths, &setting.strings().concat());
        fields.item_keys.extend(programs.iter().flat_map(|it| it.item_keys.clone()));
        if fields.paths().next().is_none() {
            fail!(
                Settings,
                "template: it names no field: write one in double braces, as in {{{{ title }}}}"
            );
        }
        let is_value = |key: &String| programs.iter().any(|it| it.value_keys.contains(key));
        let paths = programs.iter().flat_map(|it| &it.paths);
        let conditions = paths.filter(|path| !path.last().is_some_and(is_value)).cloned().collect();
        Ok(Self { programs, setting: setting.clone(), fields, conditions })
    }

    /// `record` has the fields that were picked from `raw`, whose size bounds the result's.
    pub fn render(
        &self,
        record: &Value,
        raw: &RawFields,
        revisions: &mut Revisions,
    ) -> Result<Rendered, RecordError> {
        let mut record = record.clone();
        for path in self.conditions.iter().filter(|_| matches!(raw, RawFields::Cells(_))) {
            if let Some(changed) = with_false_cell(&record, path) {
                revisions.note(Revision::TextAsNumber);
                record = changed;
            }
        }
        let (mut programs, bytes, mut made) = (self.programs.iter(), raw.size(), 0);
        let mut render = || {
            let program = programs.next().expect("each string has one");
            let (_, text) = program.run((&self.fields, raw), &record, revisions)?;
            made += text.len();
            match made > TEMPLATE_FIXED_BYTES + TEMPLATE_GROWTH * bytes {
                true => Err(bad!("template passes its limit: {made} bytes from {bytes}").costly()),
                false => Ok(text),
            }
        };
        Ok(match &self.setting {
            TemplateSetting::Text(_) => Rendered::Text(render()?),
            turns @ TemplateSetting::Conversation(_) => {
                Rendered::Example(Value::from_pairs([("messages", fill(turns, &mut render)?)]))
            }
            other => Rendered::Example(fill(other, &mut render)?),
        })
    }
}

/// The value that has the shape of a `setting`, and what `render` gives in place of each string.
fn fill(
    setting: &TemplateSetting,
    render: &mut dyn FnMut() -> Result<String, RecordError>,
) -> Result<Value, RecordError> {
    Ok(match setting {
        TemplateSetting::Text(_) => render()?.into(),
        TemplateSetting::Completion { .. } => {
            Value::from_pairs([(PROMPT_KEY, render()?), (COMPLETION_KEY, render()?)])
        }
        TemplateSetting::Pair { prompt, .. } => Value::from_pairs([
            (PROMPT_KEY, fill(prompt, render)?),
            ("chosen", render()?.into()),
            ("rejected", render()?.into()),
        ]),
        TemplateSetting::Conversation(turns) => {
            let mut messages = Vec::new();
            for _ in turns {
                let (role, content) = (render()?, render()?);
                // An empty system message is left out, since it comes from a record without a prompt.
                if role != "system" || !content.is_empty() {
                    messages.push(Value::from_pairs([("role", role), ("content", content)]));
                }
            }
            messages.into()
        }
    })
}

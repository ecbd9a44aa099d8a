//! `template`: a text, a conversation or a completion, made from a record's fields.
//!
//! Fields are values to the engine and never its source, so nothing in the data is evaluated.

use minijinja::Value;

use super::false_cells;
use super::fields::{FieldPath, Fields, RawFields, WHOLE, value_at};
use super::operands::shown;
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
    /// The fields that one of the strings both tests and prints, as in `{{ answer or "none" }}`.
    printed_conditions: Vec<FieldPath>,
    /// The names of more such fields, which `ignore_fields` says are text. No state's fingerprint has
    /// that setting, so a run that has met a false cell can go on.
    texts: Vec<String>,
}

pub enum Rendered {
    Text(String),
    /// A record with the usual keys of a conversation, a completion or a pair.
    Example(Value),
}

impl RecordTemplate {
    pub fn compile(setting: &TemplateSetting, ignored: &[String]) -> Result<Self> {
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
        let printed_conditions = programs.iter().flat_map(|it| it.printed_conditions.clone());
        let (texts, printed_conditions): (Vec<_>, _) =
            printed_conditions.partition(|path| path.last().is_some_and(|it| ignored.contains(it)));
        let texts = texts.into_iter().filter_map(|mut path| path.pop()).collect();
        Ok(Self { programs, setting: setting.clone(), fields, printed_conditions, texts })
    }

    /// `record` has the fields that were picked from `raw`, whose size bounds the result's.
    pub fn render(
        &self,
        record: &Value,
        raw: &RawFields,
        revisions: &mut Revisions,
    ) -> Result<Rendered, RecordError> {
        if matches!(raw, RawFields::Cells(_)) {
            self.refuse_printed_false_cells(record)?;
        }
        let record = false_cells::listed(record.clone(), raw, &self.texts);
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

    /// The test may be there to leave out an empty cell, and would then lose an answer of `0`.
    fn refuse_printed_false_cells(&self, row: &Value) -> Result<(), RecordError> {
        for path in &self.printed_conditions {
            let cell = value_at(row, path);
            if false_cells::spelled(&cell).is_some() {
                let name = path.last().map_or(WHOLE, String::as_str);
                let cause = bad!(
                    "template both tests and prints {name:?}, whose cell {} may be a text or false: \
                     test it as in \"x != ''\" for a text, or as in \"x | bool\" for false. To \
                     resume a run with it as a text, add {name:?} to ignore_fields",
                    shown(&cell)
                );
                return Err(cause.by(Revision::TextAsNumber));
            }
        }
        Ok(())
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

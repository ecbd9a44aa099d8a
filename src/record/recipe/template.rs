//! `template`: a text, a conversation or a completion, made from a record's fields.
//!
//! Fields are values to the engine and never its source, so nothing in the data is evaluated.

use minijinja::{Environment, Error, ErrorKind, Value, escape_formatter};

use super::fields::Fields;
use super::program::{describe, environment, fields_among};
use crate::error::{Result, error, fail};
use crate::frozen::{TEMPLATE_FIXED_BYTES, TEMPLATE_GROWTH};
use crate::job::TemplateSetting;
use crate::record::error::{RecordError, bad};
use crate::record::example::{COMPLETION_KEY, PROMPT_KEY};
use crate::record::python::printed;

pub struct RecordTemplate {
    /// Holds each of the setting's strings as a template, named by its index.
    environment: Environment<'static>,
    setting: TemplateSetting,
    pub fields: Fields,
}

pub enum Rendered {
    Text(String),
    /// A record with the usual keys of a conversation or a completion.
    Example(Value),
}

impl RecordTemplate {
    pub fn compile(setting: &TemplateSetting) -> Result<Self> {
        let mut environment = environment();
        // Printing a null is an error, because nobody means to train on the word "None".
        environment.set_formatter(|out, state, value| match value.is_none() {
            true => Err(Error::from(ErrorKind::UndefinedError)),
            false => escape_formatter(out, state, &printed(value)),
        });
        let mut paths = Vec::new();
        for (at, source) in setting.strings().into_iter().enumerate() {
            let added = environment.add_template_owned(at.to_string(), source.to_owned());
            added.map_err(|cause| error!(Settings, "template: {}", describe(&cause)))?;
            let template = environment.get_template(&at.to_string()).expect("it was added");
            paths.extend(template.undeclared_variables(true));
        }
        let fields = fields_among(&environment, &setting.strings().concat(), paths);
        if fields.paths().next().is_none() {
            fail!(
                Settings,
                "template: it names no field: write one in double braces, as in {{{{ title }}}}"
            );
        }
        Ok(Self { environment, setting: setting.clone(), fields })
    }

    /// `bytes` is the record's size, which bounds the result's. `json` is only for error messages.
    pub fn render(
        &self,
        record: &Value,
        json: Option<&str>,
        bytes: usize,
    ) -> Result<Rendered, RecordError> {
        let (mut next, mut made) = (0.., 0);
        let mut render = || {
            let name = next.next().unwrap_or(0usize).to_string();
            let template = self.environment.get_template(&name).expect("it was added");
            let text = template.render(record.clone()).map_err(|cause| match cause.kind() {
                ErrorKind::UndefinedError => bad!(
                    "template: {}. To allow that, give a default, as in {{{{ x | default('') }}}}",
                    self.fields.explain_undefined(record, json)
                ),
                _ => bad!("template fails: {}", describe(&cause)),
            })?;
            made += text.len();
            match made > TEMPLATE_FIXED_BYTES + TEMPLATE_GROWTH * bytes {
                true => Err(bad!("template passes its limit: {made} bytes from {bytes}")),
                false => Ok(text),
            }
        };
        Ok(match &self.setting {
            TemplateSetting::Text(_) => Rendered::Text(render()?),
            TemplateSetting::Completion { .. } => Rendered::Example(Value::from_pairs([
                (PROMPT_KEY, render()?),
                (COMPLETION_KEY, render()?),
            ])),
            TemplateSetting::Conversation(turns) => {
                let mut messages = Vec::new();
                for _ in turns {
                    let (role, content) = (render()?, render()?);
                    // An empty system message is left out, since it comes from a record without a prompt.
                    if role != "system" || !content.is_empty() {
                        messages.push(Value::from_pairs([("role", role), ("content", content)]));
                    }
                }
                Rendered::Example(Value::from_pairs([("messages", Value::from(messages))]))
            }
        })
    }
}

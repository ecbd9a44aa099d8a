//! Gemini's `parts`, whose keys are in camel case over REST and in snake case from Python.

use minijinja::Value;

use super::call;
use super::notes::Notes;
use super::turn::Part;
use crate::ledger::Respelling;
use crate::record::error::RecordError;
use crate::record::example::{field, items, member};

pub fn part(part: &Value, notes: &mut Notes) -> Result<Option<Part>, RecordError> {
    let is_thought = field(part, "thought").is_some_and(|it| it == true.into());
    let found = if let Some(call) = member(part, "function_call") {
        Part::Calls(vec![call::read(&call, notes)?])
    } else if let Some(result) = member(part, "function_response") {
        let has_media = field(&result, "parts").is_some_and(|it| it.is_true());
        let Some(response) = field(&result, "response").filter(|_| !has_media) else {
            return Ok(None);
        };
        // The function's output is the whole response, unless that has the key `output`.
        let output = field(&response, "output").filter(|_| response.len() == Some(1));
        let (id, name) = (field(&result, "id"), field(&result, "name"));
        Part::Result { id, name, content: output.unwrap_or(response), is_data: true }
    } else if let Some(text) = field(part, "text").filter(|_| is_thought) {
        Part::Reasoning(text.to_string())
    } else {
        return Ok(None);
    };
    notes.note_new(Respelling::Gemini);
    Ok(Some(found))
}

/// The schemas in one entry of `tools`.
pub fn schemas(tool: &Value, notes: &mut Notes) -> Option<Vec<Value>> {
    let declarations = member(tool, "function_declarations")?;
    notes.note_new(Respelling::Gemini);
    Some(items(&declarations).collect())
}

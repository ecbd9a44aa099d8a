//! Amazon Bedrock's Converse form, in which a block's one key tells its kind.

use minijinja::Value;

use super::call;
use super::notes::Notes;
use super::turn::Part;
use crate::ledger::Respelling;
use crate::record::error::RecordError;
use crate::record::example::{field, look_up, with_field};

pub fn part(part: &Value, notes: &mut Notes) -> Result<Option<Part>, RecordError> {
    let text = |path| Some(look_up(part, path)?.as_str()?.to_owned());
    let found = if let Some(call) = field(part, "toolUse") {
        Part::Calls(vec![call::read(&call, notes)?])
    } else if let Some(result) = field(part, "toolResult") {
        let Some(content) = field(&result, "content") else { return Ok(None) };
        Part::Result { id: call::id_of(&result), name: None, content, is_data: false }
    } else if let Some(reasoning) = text("reasoningContent.reasoningText.text") {
        Part::Reasoning(reasoning)
    } else if let Some(guarded) = text("guardContent.text.text") {
        Part::Text(guarded)
    } else if let Some(data) = field(part, "json") {
        Part::Data(data)
    } else if field(part, "cachePoint").is_some() {
        Part::Nothing
    } else {
        return Ok(None);
    };
    notes.note_new(Respelling::Bedrock);
    Ok(Some(found))
}

/// The schemas in one entry of `toolConfig.tools`.
pub fn schemas(tool: &Value, notes: &mut Notes) -> Option<Vec<Value>> {
    let specification = field(tool, "toolSpec");
    specification.as_ref().or(field(tool, "cachePoint").as_ref())?;
    notes.note_new(Respelling::Bedrock);
    let unwrapped = |schema: Value| match look_up(&schema, "inputSchema.json") {
        Some(parameters) => with_field(&schema, "inputSchema", parameters),
        None => schema,
    };
    Some(Vec::from_iter(specification.map(unwrapped)))
}

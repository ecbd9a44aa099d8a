//! Reads the schemas of tools in any usual spelling.

use minijinja::Value;
use minijinja::value::ValueKind;

use super::notes::Notes;
use super::{bedrock, gemini};
use crate::ledger::Respelling;
use crate::record::example::{field, items, pairs};
use crate::record::revision::Revision;

/// The tools, each as `{"type": "function", "function": ...}`, unless they are not a list.
pub fn read(tools: &Value, notes: &mut Notes) -> Option<Value> {
    let tools = Some(notes.decoded(tools)).filter(|it| it.kind() == ValueKind::Seq)?;
    let mut found = Vec::new();
    for tool in items(&tools) {
        let tool = notes.decoded(&tool);
        let schemas = gemini::schemas(&tool, notes).or_else(|| bedrock::schemas(&tool, notes));
        found.extend(schemas.unwrap_or(vec![tool]).into_iter().map(|it| wrapped(it, notes)));
    }
    Some(found.into())
}

fn wrapped(tool: Value, notes: &mut Notes) -> Value {
    let is_bare = field(&tool, "function").is_none()
        && field(&tool, "name").is_some()
        && field(&tool, "type").is_none_or(|kind| kind.as_str() == Some("function"));
    if !is_bare {
        return tool;
    }
    notes.note(Respelling::Tools);
    notes.revisions.note(Revision::Tools);
    let schema = pairs(&tool).filter_map(|(key, value)| match key.as_str() {
        Some("type") => None,
        Some("parameters" | "input_schema") => Some(("parameters".into(), notes.decoded(&value))),
        Some("inputSchema" | "parametersJsonSchema" | "parameters_json_schema") => {
            notes.revisions.note(Revision::NewForm);
            (!value.is_none()).then(|| ("parameters".into(), notes.decoded(&value)))
        }
        _ => Some((key, value)),
    });
    let schema = Value::from_pairs(Vec::from_iter(schema));
    Value::from_pairs([("type", "function".into()), ("function", schema)])
}

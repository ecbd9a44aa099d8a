//! Parts that name their type, as in Anthropic's Messages, OpenAI's chats and transformers.

use minijinja::Value;

use super::call;
use super::notes::Notes;
use super::turn::Part;
use crate::ledger::Respelling;
use crate::record::error::{RecordError, bad};
use crate::record::example::field;

pub fn part(part: &Value, notes: &mut Notes) -> Result<Option<Part>, RecordError> {
    let Some(kind) = field(part, "type").map(|kind| kind.to_string()) else { return Ok(None) };
    let value = ["text", "value", "content", &kind].iter().find_map(|key| field(part, key));
    let mut text = || {
        let text = value.clone().map(|it| notes.number_as_text(it));
        let text = text.as_ref().and_then(Value::as_str).map(str::to_owned);
        text.ok_or_else(|| bad!("has a part of type {kind:?} with no string under \"text\""))
    };
    Ok(Some(match &*kind {
        "text" | "input_text" | "output_text" | "refusal" => Part::Text(text()?),
        "thinking" | "reasoning" | "reasoning_text" | "summary_text" => Part::Reasoning(text()?),
        "tool_call" | "tool_use" => {
            Part::Calls(call::read_all(value.as_ref().unwrap_or(part), notes)?)
        }
        "tool_result" => {
            notes.note_new(Respelling::ToolResult);
            let content =
                value.or_else(|| ["result", "output"].iter().find_map(|it| field(part, it)));
            let (id, name) = (call::id_of(part), field(part, "name"));
            Part::Result { id, name, content: content.unwrap_or("".into()), is_data: false }
        }
        _ => return Ok(None),
    }))
}

//! Rewrites tool calls and tool schemas from any usual spelling to that of transformers.

use minijinja::Value;
use minijinja::value::ValueKind;

use super::notes::Notes;
use crate::ledger::Respelling;
use crate::record::error::{RecordError, bad};
use crate::record::example::{decoded, field, items, pairs, with_field};
use crate::text::excerpt;

const ARGUMENTS_KEYS: [&str; 4] = ["arguments", "parameters", "input", "args"];
const CALL_TAGS: [&str; 2] = ["<tool_call>", "</tool_call>"];

/// The content of a message whose role says that it calls tools.
pub struct WrittenCalls {
    pub reasoning: Option<String>,
    /// What the assistant says before it calls.
    pub words: String,
    pub calls: Value,
}

impl WrittenCalls {
    pub fn read(content: &Value) -> Result<Self, RecordError> {
        let Some(text) = content.as_str().map(str::trim) else {
            return Ok(Self { reasoning: None, words: String::new(), calls: content.clone() });
        };
        let thought = text.strip_prefix("<think>").and_then(|rest| rest.split_once("</think>"));
        let (reasoning, text) = thought.map_or((None, text), |(it, rest)| (Some(it.trim()), rest));
        let start = match text.trim_start().starts_with(['{', '[']) {
            true => Some(0),
            false => text.find(CALL_TAGS[0]).or_else(|| text.find(['{', '['])),
        };
        let (words, mut rest) = text.split_at(start.ok_or(NOT_JSON)?);
        let mut calls = Vec::new();
        loop {
            for tag in [CALL_TAGS[1], CALL_TAGS[0]] {
                rest = rest.trim_start().trim_start_matches(tag);
            }
            let mut values = serde_json::Deserializer::from_str(rest).into_iter::<Value>();
            let Some(value) = values.next() else { break };
            calls.extend(one_or_many(value.map_err(|_| NOT_JSON)?));
            rest = &rest[values.byte_offset()..];
        }
        let (reasoning, words) = (reasoning.map(str::to_owned), words.trim().to_owned());
        Ok(Self { reasoning, words, calls: calls.into() })
    }
}

const NOT_JSON: &str = "is a tool call whose content is not JSON";

pub fn one_or_many(value: Value) -> Vec<Value> {
    if value.kind() == ValueKind::Seq { items(&value).collect() } else { vec![value] }
}

/// Rewrites each call as `{"type": "function", "function": {"name": ..., "arguments": {...}}}`.
pub fn clean_calls(calls: &Value, found: &mut Notes) -> Result<Vec<Value>, RecordError> {
    found.note_if(calls.kind() != ValueKind::Seq, Respelling::Call);
    one_or_many(decoded(calls)).iter().map(|call| clean_call(&decoded(call), found)).collect()
}

fn clean_call(call: &Value, found: &mut Notes) -> Result<Value, RecordError> {
    let wrapped = field(call, "function").map(|function| decoded(&function));
    let function = wrapped.as_ref().unwrap_or(call);
    let name = field(function, "name").filter(|name| name.as_str().is_some());
    let name = name.ok_or("has a tool call with no string under \"name\"")?;
    let given = ARGUMENTS_KEYS.iter().find_map(|key| field(function, key));
    let none = || Value::from_pairs(Vec::<(Value, Value)>::new());
    let mut arguments = given.unwrap_or_else(none);
    // Arguments that were encoded twice are common too.
    while let Some(json) = arguments.as_str() {
        found.note(Respelling::Arguments);
        let parsed = if json.trim().is_empty() { Ok(none()) } else { serde_json::from_str(json) };
        arguments = parsed.map_err(|_| {
            bad!("calls {name} with arguments that are not JSON: {:?}", excerpt(json))
        })?;
    }
    if let Some(function) = wrapped {
        let call = with_field(call, "function", with_field(&function, "arguments", arguments));
        // Some templates write only the calls that have a type.
        return Ok(match field(&call, "type") {
            Some(_) => call,
            None => with_field(&call, "type", "function".into()),
        });
    }
    found.note(Respelling::Call);
    let function = Value::from_pairs([("name", name), ("arguments", arguments)]);
    let id = field(call, "id").map(|id| ("id", id));
    Ok(Value::from_pairs(
        id.into_iter().chain([("type", "function".into()), ("function", function)]),
    ))
}

/// Wraps each bare schema as `{"type": "function", "function": ...}`.
pub fn clean_tools(tools: &Value, found: &mut Notes) -> Value {
    let clean = |tool: Value| {
        let tool = decoded(&tool);
        let kind = field(&tool, "type");
        let is_bare = field(&tool, "function").is_none()
            && field(&tool, "name").is_some()
            && kind.is_none_or(|kind| kind.as_str() == Some("function"));
        found.note_if(is_bare, Respelling::Tools);
        if !is_bare {
            return tool;
        }
        let schema = pairs(&tool).filter_map(|(key, value)| match key.as_str() {
            Some("type") => None,
            Some("parameters" | "input_schema") => Some(("parameters".into(), decoded(&value))),
            _ => Some((key, value)),
        });
        Value::from_pairs([("type", "function".into()), ("function", Value::from_pairs(schema))])
    };
    if tools.kind() == ValueKind::Seq { items(tools).map(clean).collect() } else { tools.clone() }
}

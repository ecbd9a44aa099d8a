//! Reads tool calls in any usual spelling.

use minijinja::Value;
use minijinja::value::ValueKind;

use super::notes::Notes;
use super::turn::ToolCall;
use super::unknown;
use crate::ledger::Respelling;
use crate::record::error::{RecordError, bad};
use crate::record::example::{field, items, member, pairs};
use crate::record::revision::Revision;
use crate::text::excerpt;

const ARGUMENTS_KEYS: [&str; 4] = ["arguments", "parameters", "input", "args"];
const ID_KEYS: [&str; 4] = ["call_id", "tool_call_id", "tool_use_id", "id"];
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

pub fn read_all(calls: &Value, notes: &mut Notes) -> Result<Vec<ToolCall>, RecordError> {
    notes.note_if(calls.kind() != ValueKind::Seq, Respelling::Call);
    one_or_many(notes.decoded(calls)).iter().map(|call| read(call, notes)).collect()
}

/// The id by which a call and its result belong together.
pub fn id_of(object: &Value) -> Option<Value> {
    ID_KEYS.iter().find_map(|key| member(object, key))
}

pub fn read(call: &Value, notes: &mut Notes) -> Result<ToolCall, RecordError> {
    let call = notes.decoded(call);
    let wrapped = field(&call, "function").map(|function| notes.decoded(&function));
    let function = wrapped.as_ref().unwrap_or(&call);
    let name = field(function, "name").filter(|name| name.as_str().is_some());
    let name = name.ok_or("has a tool call with no string under \"name\"")?;
    let none = || Value::from_pairs(Vec::<(Value, Value)>::new());
    let given = ARGUMENTS_KEYS.iter().find_map(|key| field(function, key));
    if given.is_none() {
        refuse_other_arguments(&name, function, notes)?;
    }
    unknown::refuse_other_members(function, |key| ARGUMENTS_KEYS.contains(&key), notes)?;
    let mut arguments = given.unwrap_or_else(none);
    // Arguments that were encoded twice are common too.
    while let Some(json) = arguments.as_str() {
        notes.note(Respelling::Arguments);
        let printed = || Some(notes.decoded(&arguments)).filter(|it| it.as_str().is_none());
        let parsed = serde_json::from_str(json).ok().or_else(printed);
        arguments = parsed.or_else(|| json.trim().is_empty().then(none)).ok_or_else(|| {
            bad!("calls {name} with arguments that are not JSON: {:?}", excerpt(json))
        })?;
    }
    let id = id_of(&call);
    notes.note_if(wrapped.is_none(), Respelling::Call);
    notes.revisions.note_if(wrapped.is_none() && id != field(&call, "id"), Revision::NewForm);
    Ok(ToolCall { id, name, arguments, given: wrapped.map(|function| [call, function]) })
}

/// A call without arguments under a known name must not have them under another.
fn refuse_other_arguments(name: &Value, call: &Value, notes: &Notes) -> Result<(), RecordError> {
    let is_data = |value: &Value| {
        let is_json = value.as_str().is_some_and(|text| text.starts_with("{\""));
        is_json || (value.kind() == ValueKind::Map && value.is_true())
    };
    let mut others = pairs(call).filter(|(_, it)| is_data(it)).map(|(key, _)| key.to_string());
    others.try_for_each(|key| match &*key {
        "cache_control" | "caller" => Ok(()),
        key => notes.allow_loss(
            key,
            format_args!(
                "calls {name} with {key:?}, which is not read: rename it to \"arguments\""
            ),
        ),
    })
}

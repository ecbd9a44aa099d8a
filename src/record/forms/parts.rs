//! Content that is a list of parts. Each form has a reader of its own parts, and a part that none of
//! them knows is refused.

use minijinja::Value;
use minijinja::value::ValueKind;

use super::notes::Notes;
use super::turn::{Part, Turn, TurnRole};
use super::{bedrock, gemini, typed, unknown};
use crate::ledger::Respelling;
use crate::record::error::{RecordError, bad};
use crate::record::example::{describe, field, items, pairs};
use crate::record::python::dumps;
use crate::record::revision::Revision;
use crate::text::excerpt;

pub const ONLY_TEXT: &str = "and only text can be trained on: leave such records out with where";

type PartReader = fn(&Value, &mut Notes) -> Result<Option<Part>, RecordError>;

const READERS: [PartReader; 4] = [gemini::part, typed::part, bedrock::part, bare_text];

/// Gives the `turn` its `content`. A result in it is a turn of its own, which goes to `before` with
/// whatever preceded it.
pub fn fill(
    turn: &mut Turn,
    content: Value,
    before: &mut Vec<Turn>,
    notes: &mut Notes,
) -> Result<(), RecordError> {
    let Some(parts) = listed(&content, &turn.role, notes) else {
        let content = notes.number_as_text(content);
        if content.as_str().is_none() && !turn.role.gives_results() {
            let kind = describe(&content);
            let cause = format_args!("has {kind} as its content: write it as a string");
            notes.allow_loss("content", cause)?;
        }
        turn.content = Some(content);
        return Ok(());
    };
    notes.note(Respelling::Parts);
    let (mut text, mut has_results) = (String::new(), false);
    for part in &parts {
        match read(part, notes)? {
            Part::Text(more) => text += &more,
            Part::Reasoning(more) => *turn.reasoning.get_or_insert_default() += &more,
            Part::Calls(calls) => turn.calls.extend(calls),
            Part::Data(data) if turn.role == TurnRole::Tool => text += &dumps(&data)?,
            Part::Data(_) => return Err("has a part of JSON that is no tool's result".into()),
            Part::Nothing => {}
            Part::Result { id, name, content, is_data } => {
                before.extend(said_so_far(turn, std::mem::take(&mut text)));
                let mut result = result(id, name, content, is_data, notes)?;
                if turn.role == TurnRole::Tool {
                    result.members.splice(..0, turn.members.iter().cloned());
                }
                before.push(result);
                has_results = true;
            }
        }
    }
    match has_results {
        true => {
            before.extend(said_so_far(turn, text));
            *turn = before.pop().expect("there is a result");
        }
        false => turn.content = Some(text.into()),
    }
    Ok(())
}

/// The turn of a tool. Unless it `is_data`, its content may be parts.
pub fn result(
    id: Option<Value>,
    name: Option<Value>,
    content: Value,
    is_data: bool,
    notes: &mut Notes,
) -> Result<Turn, RecordError> {
    let (mut turn, mut others) = (Turn::saying(TurnRole::Tool, content.clone()), Vec::new());
    if !is_data {
        fill(&mut turn, content, &mut others, notes)?;
    }
    if !others.is_empty() {
        return Err("has a tool's result within another".into());
    }
    let members = [("tool_call_id", id), ("name", name)].into_iter();
    turn.members = members.filter_map(|(key, value)| Some((key.into(), value?))).collect();
    Ok(turn)
}

/// The text of a value that must be text alone, such as a system prompt, if it is that.
pub fn text_of(value: &Value, notes: &mut Notes) -> Option<String> {
    if let Some(text) = value.as_str() {
        return Some(text.to_owned());
    }
    let inner = ["parts", "content"].iter().find_map(|key| field(value, key));
    if let Some(inner) = inner.filter(|_| field(value, "type").is_none()) {
        return text_of(&inner, notes);
    }
    let parts = listed(value, &TurnRole::System, notes)?;
    let text = |part| match read(part, notes).ok()? {
        Part::Text(text) | Part::Reasoning(text) => Some(text),
        Part::Nothing => Some(String::new()),
        _ => None,
    };
    parts.iter().map(text).collect()
}

/// The list that a string spells, if it has only parts, and not media alone. A table needs such
/// strings where some contents are texts and others are lists.
pub fn spelled(content: &Value) -> Option<Value> {
    content.as_str()?.strip_prefix('[').filter(|rest| rest.trim_start().starts_with('{'))?;
    let list = Some(Notes::default().decoded(content)).filter(|it| it.kind() == ValueKind::Seq)?;
    let is_part = |part: &Value| matches!(typed::part(part, &mut Notes::default()), Ok(Some(_)));
    let are_parts = items(&list).all(|it| is_part(&it) || is_typed_text(&it));
    (are_parts && items(&list).any(|it| is_part(&it))).then_some(list)
}

/// Takes what the `turn` has so far out of it, unless that is nothing.
fn said_so_far(turn: &mut Turn, text: String) -> Option<Turn> {
    let (reasoning, calls) = (turn.reasoning.take(), std::mem::take(&mut turn.calls));
    let is_empty = text.is_empty() && reasoning.is_none() && calls.is_empty();
    (!is_empty).then(|| Turn { content: Some(text.into()), reasoning, calls, ..turn.clone() })
}

/// The parts of some content, unless it is a text or data. A tool's list is data unless it is plainly
/// parts.
fn listed(content: &Value, role: &TurnRole, notes: &mut Notes) -> Option<Vec<Value>> {
    let (parts, is_sure): (Vec<_>, _) = match content.kind() {
        ValueKind::Seq => (items(content).collect(), *role != TurnRole::Tool),
        ValueKind::Map if !role.gives_results() || is_wrapper(content) => {
            (vec![content.clone()], false)
        }
        ValueKind::String if !role.gives_results() => (items(&spelled(content)?).collect(), false),
        _ => return None,
    };
    if !is_sure && parts.iter().any(is_wrapper) {
        let was_read = content.kind() == ValueKind::Seq && parts.iter().all(is_typed_text);
        notes.revisions.note_if(!was_read || *role != TurnRole::Tool, Revision::NewForm);
        return Some(parts);
    }
    let is_old = |part: &Value| match is_sure {
        true => {
            part.as_str().is_some() || ["type", "text"].iter().any(|it| field(part, it).is_some())
        }
        false => *role == TurnRole::Tool && is_typed_text(part),
    };
    if parts.iter().all(is_old) && (is_sure || !parts.is_empty()) {
        return Some(parts);
    }
    let is_known = |part: &Value| {
        let keys = || pairs(part).filter(|(_, value)| !value.is_none()).count();
        let is_plain = field(part, "type").is_some() || keys() == 1 || is_sure;
        let knows = |read: &PartReader| matches!(read(part, &mut Notes::default()), Ok(Some(_)));
        part.kind() == ValueKind::Map
            && is_plain
            && (READERS.iter().any(knows) || is_bare_medium(part))
    };
    let are_parts = match is_sure {
        true => parts.iter().any(is_known),
        false => !parts.is_empty() && parts.iter().all(|it| is_old(it) || is_known(it)),
    };
    notes.revisions.note_if(are_parts, Revision::NewForm);
    are_parts.then_some(parts)
}

fn read(part: &Value, notes: &mut Notes) -> Result<Part, RecordError> {
    for reader in READERS {
        if let Some(found) = reader(part, notes)? {
            let has_text =
                field(part, "type").is_none() && field(part, "text").is_some_and(|it| it.is_true());
            if has_text && !matches!(found, Part::Text(_) | Part::Reasoning(_)) {
                notes.allow_loss(
                    "text",
                    format_args!("has text within a part of another kind: give it its own"),
                )?;
            }
            if matches!(found, Part::Text(_)) {
                unknown::refuse_other_members(part, |_| false, notes)?;
            }
            return Ok(found);
        }
    }
    let first_key = || pairs(part).find(|(_, value)| !value.is_none()).map(|(key, _)| key);
    let kind = field(part, "type").or_else(first_key).map(|kind| excerpt(&kind.to_string()));
    let kind = kind.ok_or_else(|| bad!("has {} among the parts of its content", describe(part)))?;
    notes.allow_loss(&kind, format_args!("has a part of type {kind:?}, {ONLY_TEXT}"))?;
    notes.revisions.note(Revision::NewForm);
    Ok(Part::Nothing)
}

/// A string, or `{"text": ...}` as Gemini and Bedrock write it.
fn bare_text(part: &Value, notes: &mut Notes) -> Result<Option<Part>, RecordError> {
    let text =
        field(part, "text").filter(|_| field(part, "type").is_none() && !is_bare_medium(part));
    let text = text.map_or_else(|| part.clone(), |text| notes.number_as_text(text));
    Ok(text.as_str().map(|text| Part::Text(text.into())))
}

/// Whether an object is plainly a part and not a tool's data, although its type may be unknown.
fn is_wrapper(part: &Value) -> bool {
    let is_it = |kind: &str| {
        let is_of_tool = kind.starts_with("tool") || kind.starts_with("function");
        let is_result = ["result", "response", "output"].iter().any(|it| kind.ends_with(it));
        (is_of_tool && is_result)
            || (kind == "text" && part.len() == Some(2) && field(part, "text").is_some())
    };
    field(part, "type").is_some_and(|kind| kind.as_str().is_some_and(is_it))
}

fn is_typed_text(part: &Value) -> bool {
    let is_it = |kind: &str| kind == "text" || is_medium(kind);
    field(part, "type").is_some_and(|kind| kind.as_str().is_some_and(is_it))
}

fn is_medium(kind: &str) -> bool {
    ["image", "audio", "video"].iter().any(|medium| kind.contains(medium))
}

/// Whether a part holds a medium or a file in the way of Gemini or Bedrock.
fn is_bare_medium(part: &Value) -> bool {
    let keys = [
        "image",
        "audio",
        "video",
        "document",
        "inline_data",
        "inlineData",
        "file_data",
        "fileData",
    ];
    keys.iter().any(|key| field(part, key).is_some_and(|it| it.kind() == ValueKind::Map))
}

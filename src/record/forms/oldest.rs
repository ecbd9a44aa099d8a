//! Where a message is read otherwise than by release 0.1, whose states must know.
//!
//! That release passed on a message with a `role` as it was, and took only the words from ShareGPT's.

use minijinja::Value;
use minijinja::value::ValueKind;

use super::call;
use super::notes::Notes;
use super::turn::{Joins, ToolCall, Turn, TurnRole};
use crate::record::example::{REASONING_KEYS, field, items, pairs};
use crate::record::revision::{Revision, Revisions};

/// The names under `from` that it gave their standard role.
#[rustfmt::skip]
const SPEAKERS: [&str; 8] = [
    "human", "gpt", "chatgpt", "bot", "model", "function_call", "observation", "function_response",
];

/// Whether it found a role and some content in a message.
pub fn could_read(given: &Value) -> bool {
    let has = |key: &&str| field(given, key).is_some();
    if has(&"role") {
        return ["content", "tool_calls"].iter().chain(&REASONING_KEYS).any(has);
    }
    field(given, "from").zip(field(given, "value")).is_some_and(|(speaker, value)| {
        let kind = || Notes::default().decoded(&value).kind();
        speaker.as_str() != Some("function_call")
            || matches!(kind(), ValueKind::Map | ValueKind::Seq)
    })
}

/// Notes where the `turn` differs from what it made of the message that was `given`.
pub fn note_changes(turn: &Turn, given: &Value, revisions: &mut Revisions) {
    let had_weight = field(given, "weight").is_none_or(|weight| weight.is_true());
    let is_assistant = turn.role == TurnRole::Assistant;
    revisions.note_if(is_assistant && turn.is_answer != had_weight, Revision::LossFlag);

    let is_sharegpt = field(given, "role").is_none();
    let [name, content] = if is_sharegpt { ["from", "value"] } else { ["role", "content"] };
    let (name, content) = (field(given, name).unwrap_or_default(), field(given, content));
    let calls: Value = turn.calls.iter().map(ToolCall::value).collect();
    let is_same_content = match content {
        Some(written) if is_sharegpt && name.as_str() == Some("function_call") => {
            // Templates print the calls, so the order of their keys counts too.
            let functions: Value = items(&calls).filter_map(|it| field(&it, "function")).collect();
            let before = Value::from(call::one_or_many(Notes::default().decoded(&written)));
            turn.joins == Joins::Former && functions.to_string() == before.to_string()
        }
        Some(parts) if turn.content.as_ref().is_some_and(|text| is_only_part(&parts, text)) => {
            revisions.note(Revision::SinglePart);
            true
        }
        content => content == turn.content,
    };
    let is_same_rest = if is_sharegpt {
        let was_read =
            |key: &str| ["from", "value"].contains(&key) || REASONING_KEYS.contains(&key);
        let mut members = pairs(given).filter(|(_, value)| !value.is_none());
        let has_others = members.any(|(key, _)| !key.as_str().is_some_and(was_read));
        revisions.note_if(has_others, Revision::OtherMembers);
        field(given, "content").is_none()
    } else {
        let before = field(given, "tool_calls");
        revisions.note_if(before.is_some() && turn.calls.is_empty(), Revision::EmptyCalls);
        (turn.calls.is_empty() || before == Some(calls)) && field(given, "function_call").is_none()
    };
    let was_renamed = is_sharegpt && name.as_str().is_some_and(|it| SPEAKERS.contains(&it));
    let is_same = (name == turn.role.name() || was_renamed) && is_same_content && is_same_rest;
    revisions.note_if(!is_same, Revision::StandardSpelling);
}

/// Whether `parts` is a list that holds `text` alone, in the spelling that templates know.
fn is_only_part(parts: &Value, text: &Value) -> bool {
    let is_it = |part: Value| {
        field(&part, "type").is_some_and(|it| it.as_str() == Some("text"))
            && field(&part, "text").as_ref() == Some(text)
    };
    parts.kind() == ValueKind::Seq && parts.len() == Some(1) && items(parts).all(is_it)
}

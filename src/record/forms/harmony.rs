//! The Harmony form of gpt-oss, in which a message's channel and recipient say what its text is.

use minijinja::Value;

use super::call;
use super::notes::Notes;
use super::turn::{Turn, TurnRole};
use crate::ledger::Respelling;
use crate::record::error::{RecordError, bad};
use crate::record::example::{field, items, pairs};

const CHANNELS: [&str; 3] = ["analysis", "commentary", "final"];
/// The namespace of the tools that a conversation declares.
const FUNCTIONS: &str = "functions.";
const USUAL_IDENTITY: &str = "You are ChatGPT, a large language model trained by OpenAI.";

/// What a `turn` is that was read from the message `given` without regard to its channel.
pub fn on_channel(turn: Turn, given: &Value, notes: &mut Notes) -> Result<Turn, RecordError> {
    let text = |key| Some(field(given, key)?.as_str()?.to_owned());
    let Some(channel) = text("channel").map(|it| it.to_ascii_lowercase()) else { return Ok(turn) };
    if !CHANNELS.contains(&&*channel) {
        return Ok(turn);
    }
    let is_plain_answer = turn.role == TurnRole::Assistant && turn.calls.is_empty();
    let recipient = text("recipient").filter(|it| !["all", "user", "assistant"].contains(&&**it));
    let function = |name: Option<String>| Some(name?.strip_prefix(FUNCTIONS)?.to_owned());
    let (is_answer, reasoning) = (turn.is_answer, turn.reasoning.clone());
    let found = if let Some(recipient) = recipient.filter(|_| is_plain_answer) {
        let name = recipient.strip_prefix(FUNCTIONS).unwrap_or(&recipient);
        let call = Value::from_pairs([("name", name), ("arguments", turn.text())]);
        Turn { is_answer, reasoning, ..Turn::calling(vec![call::read(&call, notes)?]) }
    } else if turn.role == TurnRole::Assistant && channel == CHANNELS[0] {
        let thought = reasoning.unwrap_or_default() + turn.text();
        Turn { is_answer, calls: turn.calls, ..Turn::thinking(thought) }
    } else if let Some(name) = function(text("name")).or(function(text("role"))) {
        Turn { role: TurnRole::Tool, members: vec![("name".into(), name.into())], ..turn }
    } else {
        return Ok(turn);
    };
    notes.note_new(Respelling::Harmony);
    Ok(found)
}

/// The turn of a system or developer message whose `content` is an object of settings.
pub fn preamble(content: &Value, notes: &mut Notes) -> Result<Option<Turn>, RecordError> {
    let Some(part) = content.get_item_by_index(0).ok().filter(|_| content.len() == Some(1)) else {
        return Ok(None);
    };
    let namespaces = Vec::from_iter(pairs(&field(&part, "tools").unwrap_or_default()));
    let (own, builtin): (Vec<_>, Vec<_>) =
        namespaces.into_iter().partition(|(name, _)| name.as_str() == FUNCTIONS.strip_suffix('.'));
    let mut turn = match field(&part, "type").as_ref().and_then(Value::as_str) {
        Some("system_content") => Turn::new(TurnRole::System),
        Some("developer_content") => Turn::new(TurnRole::Developer),
        _ => return Ok(None),
    };
    notes.note_new(Respelling::Harmony);
    if let Some((name, _)) = builtin.iter().find(|_| turn.role == TurnRole::Developer) {
        return Err(bad!("has tools in the namespace \"{name}\": move them to \"functions\""));
    }
    let tools = own.iter().filter_map(|(_, it)| field(it, "tools")).flat_map(|it| items(&it));
    let effort = field(&part, "reasoning_effort").map(|it| it.to_string().to_lowercase().into());
    let variables = [
        ("tools", Some(tools.collect())),
        ("builtin_tools", Some(builtin.into_iter().map(|(name, _)| name).collect())),
        ("reasoning_effort", effort),
        (
            "model_identity",
            field(&part, "model_identity").filter(|it| *it != USUAL_IDENTITY.into()),
        ),
    ];
    let given =
        |(name, value): (&str, Option<Value>)| Some((name.into(), value.filter(Value::is_true)?));
    turn.variables = variables.into_iter().filter_map(given).collect();
    turn.content = field(&part, "instructions");
    Ok(Some(turn))
}

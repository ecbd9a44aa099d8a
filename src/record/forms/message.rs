//! A message with a role and a content, as OpenAI's chats, ShareGPT and most other forms have it.

use minijinja::Value;
use minijinja::value::ValueKind;

use super::flags::{self, LOSS_FLAGS};
use super::notes::Notes;
use super::turn::{Joins, Turn, TurnRole};
use super::{call, harmony, oldest, olmo, parts, responses, unknown};
use crate::ledger::Respelling;
use crate::record::error::{RecordError, bad};
use crate::record::example::{REASONING_KEYS, describe, field, is_blank, member, pairs};
use crate::record::revision::Revision;
use crate::text::is_spelling_of;

pub const ROLE_KEYS: [&str; 3] = ["role", "from", "speaker"];
/// Release 0.2 read only the first three.
pub const CONTENT_KEYS: [&str; 5] = ["content", "value", "text", "parts", "refusal"];
const CALL_KEYS: [&str; 3] = ["tool_calls", "function_call", olmo::CALLS_KEY];
const RARE_REASONING_KEYS: [&str; 5] =
    ["thought", "thoughts", "tool_plan", "thinking_blocks", "reasoning_details"];

/// Under these, LangChain, LlamaIndex and LiteLLM keep what their own messages have no member for.
const WRAPPER_KEYS: [&str; 2] = ["additional_kwargs", "provider_specific_fields"];

/// The roles of a message whose content is tool calls.
const CALL_ROLES: [&str; 3] = ["tool_call", "function_call", "tool_calls"];
/// The roles of one whose content is the reasoning of the next answer.
const REASONING_ROLES: [&str; 4] = ["reasoning", "thinking", "think", "thought"];

#[rustfmt::skip]
const ROLES: [(TurnRole, &[&str]); 5] = [
    (TurnRole::User, &["user", "human", "prompter"]),
    (TurnRole::Assistant, &["assistant", "gpt", "chatgpt", "bot", "chatbot", "model", "ai", "bard", "bing"]),
    (TurnRole::System, &["system"]),
    (TurnRole::Developer, &["developer"]),
    (TurnRole::Tool, &["tool", "observation", "function", "function_response", "tool_response", "tool_result"]),
];

pub fn is_message(value: &Value) -> bool {
    let has = |keys: &[&str]| keys.iter().any(|key| member(value, key).is_some());
    has(&ROLE_KEYS) && (has(&CONTENT_KEYS) || has(&CALL_KEYS))
}

/// Whether a key is that of reasoning, of calls or of a flag of the loss.
pub fn belongs_to_answer(name: &str) -> bool {
    answer_keys().any(|key| is_spelling_of(name, key))
}

/// Whether a message's member of this name is read.
pub fn is_known_member(name: &str) -> bool {
    ROLE_KEYS
        .into_iter()
        .chain(CONTENT_KEYS)
        .chain(answer_keys())
        .any(|it| is_spelling_of(name, it))
}

fn answer_keys() -> impl Iterator<Item = &'static str> {
    let flags = LOSS_FLAGS.into_iter().map(|it| it.0);
    CALL_KEYS.into_iter().chain(REASONING_KEYS).chain(RARE_REASONING_KEYS).chain(flags)
}

pub fn known_role(name: &str) -> Option<TurnRole> {
    let is_it = |known: &&str| known.eq_ignore_ascii_case(name.trim());
    let found = ROLES.into_iter().find(|(_, names)| names.iter().any(is_it)).map(|it| it.0);
    (found.or_else(|| CALL_ROLES.iter().any(is_it).then_some(TurnRole::Assistant)))
        .or_else(|| is_it(&"ipython").then(|| TurnRole::Other("ipython".into())))
}

/// The turns of one message. It has several if it holds the results of calls.
pub fn read(given: &Value, notes: &mut Notes) -> Result<Vec<Turn>, RecordError> {
    if given.kind() != ValueKind::Map {
        return Err(bad!("is {}, not an object with a role and a content", describe(given)));
    }
    if let Some(turn) = plainest(given) {
        return Ok(vec![turn]);
    }
    notes.revisions.note_if(!oldest::could_read(given), Revision::OtherShape);
    let turns = read_object(&with_usual_keys(given, notes)?, notes);
    let turns = turns.map_err(|it| it.by(Revision::DoubtfulExample))?;
    // The members of any other turn are looked for in what the template writes.
    if turns.iter().any(|turn| turn.joins != Joins::Nothing) {
        unknown::refuse_other_members(given, is_known_member, notes)?;
    }
    turns.iter().for_each(|turn| oldest::note_changes(turn, given, &mut notes.revisions));
    Ok(turns)
}

/// Most messages have a standard role, a text and nothing else, and are read at once.
fn plainest(given: &Value) -> Option<Turn> {
    let content = field(given, "content").filter(|_| given.len() == Some(2))?;
    content.as_str().filter(|text| !text.starts_with('['))?;
    let role = match field(given, "role")?.as_str()? {
        "user" => TurnRole::User,
        "assistant" => TurnRole::Assistant,
        "system" => TurnRole::System,
        _ => return None,
    };
    Some(Turn { members: pairs(given).collect(), ..Turn::saying(role, content) })
}

/// The message without its nulls, and with each known key at its top and in its usual letter case.
fn with_usual_keys(given: &Value, notes: &mut Notes) -> Result<Value, RecordError> {
    let is_usual = |(key, value): (Value, Value)| {
        matches!(key.as_str(), Some("role" | "content" | "from" | "value")) && !value.is_none()
    };
    if pairs(given).all(is_usual) {
        return Ok(given.clone());
    }
    let mut members = Vec::new();
    for (key, value) in pairs(given).filter(|(_, value)| !value.is_none()) {
        let name = key.as_str().unwrap_or_default();
        let mut known = ROLE_KEYS.into_iter().chain(CONTENT_KEYS).chain(answer_keys());
        let usual = known.find(|it| is_spelling_of(name, it)).filter(|it| *it != name);
        match usual.filter(|_| !is_blank(&value)).map(|usual| (usual, field(given, usual))) {
            Some((usual, None)) => {
                notes.note_new(Respelling::LetterCase);
                members.push((Value::from(usual), value));
                continue;
            }
            Some((usual, Some(other))) if other != value => refuse_second(name, usual, notes)?,
            _ => {}
        }
        members.push((key, value));
    }
    for (key, value) in
        WRAPPER_KEYS.iter().filter_map(|it| field(given, it)).flat_map(|it| pairs(&it))
    {
        let name = key.as_str().unwrap_or_default();
        let is_vacant = member(given, name).is_none_or(|it| is_blank(&it));
        if [REASONING_KEYS, CALL_KEYS].as_flattened().contains(&name)
            && is_vacant
            && !is_blank(&value)
        {
            notes.revisions.note(Revision::NewForm);
            notes.note(if CALL_KEYS.contains(&name) {
                Respelling::Call
            } else {
                Respelling::Reasoning
            });
            members.push((key, value));
        }
    }
    Ok(Value::from_pairs(members))
}

fn read_object(given: &Value, notes: &mut Notes) -> Result<Vec<Turn>, RecordError> {
    let found = |key: &&'static str| Some((*key, field(given, key)?));
    let role = ROLE_KEYS.iter().find_map(found).filter(|(_, name)| name.as_str().is_some());
    let kind = field(given, "type").filter(|_| role.is_none());
    if let Some(kind) = kind.as_ref().and_then(Value::as_str) {
        let mut turn = responses::read(given, kind, notes)?;
        if let Some(turn) = turn.as_mut().filter(|turn| turn.is_answer) {
            flags::apply(turn, given, notes)?;
        }
        return Ok(Vec::from_iter(turn));
    }
    // In Gemini's form, a message without a role is the user's.
    let role = role.or_else(|| field(given, "parts").map(|_| (ROLE_KEYS[0], "user".into())));
    let (role_key, name) = role.ok_or("has no string under \"role\" or \"from\"")?;
    let is_call = CALL_ROLES.iter().any(|it| it.eq_ignore_ascii_case(name.to_string().trim()));
    let known = name.as_str().and_then(known_role);
    let mut turn = Turn::new(known.clone().unwrap_or(TurnRole::Other(name.clone())));

    let contents = Vec::from_iter(CONTENT_KEYS.iter().filter_map(found));
    let is_text =
        |it: &&(&str, Value)| !is_blank(&it.1) && (it.1.as_str().is_some() || it.0 == "parts");
    let first = contents.first().filter(|it| !is_blank(&it.1));
    let content = first.or(contents.iter().find(is_text)).or(contents.first());
    let content_key = content.map_or(CONTENT_KEYS[0], |it| it.0);
    notes.revisions.note_if(content != contents.first(), Revision::NewForm);
    match content_key {
        "parts" => notes.note_new(Respelling::Gemini),
        "refusal" => notes.note_new(Respelling::Parts),
        _ if role_key != ROLE_KEYS[0] || content_key != CONTENT_KEYS[0] => {
            notes.note(Respelling::ShareGpt);
        }
        _ => notes.note_if(turn.role.name() != name, Respelling::Role),
    }

    if let Some(preamble) = content.map_or(Ok(None), |it| harmony::preamble(&it.1, notes))? {
        return Ok(vec![preamble]);
    }
    if turn.is_answer {
        flags::apply(&mut turn, given, notes)?;
    }
    turn.reasoning = reasoning_of(given, content.and_then(|it| it.1.as_str()), notes)?;
    turn.members = Vec::from_iter(pairs(given).filter_map(|(key, value)| match key.as_str() {
        Some("function_call") => None,
        Some(olmo::CALLS_KEY) if value.as_str().is_none() => None,
        Some(key) if key == role_key => Some(("role".into(), value)),
        Some(key) if key == content_key => Some(("content".into(), value)),
        _ => Some((key, value)),
    }));
    let mut turns = Vec::new();
    match content.map(|it| it.1.clone()) {
        Some(content) if is_call => take_written_calls(&mut turn, &content, notes)?,
        Some(content) => parts::fill(&mut turn, content, &mut turns, notes)?,
        None => {}
    }
    for (key, other) in contents.iter().filter(|it| is_text(it) && it.0 != content_key) {
        if !parts::text_of(other, notes).is_some_and(|it| turn.text().contains(it.trim())) {
            refuse_second(key, content_key, notes)?;
        }
    }
    let mut has_written_calls = false;
    for (key, calls) in CALL_KEYS.iter().filter_map(found).filter(|it| it.1.is_true()) {
        has_written_calls = key == olmo::CALLS_KEY && calls.as_str().is_some();
        notes.note_if(key != CALL_KEYS[0], Respelling::Call);
        let is_new = key == olmo::CALLS_KEY && (!has_written_calls || turn.content.is_none());
        notes.revisions.note_if(is_new, Revision::NewForm);
        if !has_written_calls {
            turn.calls.extend(call::read_all(&calls, notes)?);
        }
    }
    if turn.content.is_none()
        && turn.reasoning.is_none()
        && turn.calls.is_empty()
        && !has_written_calls
    {
        return Err(if role_key == "from" {
            "has nothing under \"value\""
        } else {
            "has no content"
        }
        .into());
    }
    if REASONING_ROLES.iter().any(|it| it.eq_ignore_ascii_case(name.to_string().trim()))
        && turn.content.as_ref().is_some_and(|it| it.as_str().is_some())
    {
        notes.note_new(Respelling::Reasoning);
        let mut thinking = Turn { calls: turn.calls.clone(), ..Turn::thinking(turn.text().into()) };
        flags::apply(&mut thinking, given, notes)?;
        turns.push(thinking);
        return Ok(turns);
    }
    let turn = harmony::on_channel(turn, given, notes)?;
    notes.note_if(known.is_none() && !turn.role.gives_results(), Respelling::UnknownRole);
    turns.push(turn);
    Ok(turns)
}

/// A switch or a setting under one of the keys of reasoning is none. Nor is a copy of the message's
/// `words`, such as agents keep under `thought`.
fn reasoning_of(
    given: &Value,
    words: Option<&str>,
    notes: &mut Notes,
) -> Result<Option<String>, RecordError> {
    let mut found: Option<(&str, String)> = None;
    for key in REASONING_KEYS.into_iter().chain(RARE_REASONING_KEYS) {
        let Some(value) = field(given, key) else { continue };
        let is_usual = REASONING_KEYS.contains(&key);
        let known = found.as_ref().filter(|it| !it.1.trim().is_empty());
        let is_setting = matches!(value.kind(), ValueKind::Bool | ValueKind::Number);
        let is_copy = || words.zip(value.as_str()).is_some_and(|(all, it)| all.contains(it.trim()));
        if is_setting || (!is_usual && (known.is_some() || is_blank(&value) || is_copy())) {
            continue;
        }
        match (parts::text_of(&value, notes), known) {
            (None, _) => {
                let kind = describe(&value);
                notes.allow_loss(
                    key,
                    format_args!("has {kind} under {key:?}: write it as a string"),
                )?;
            }
            (Some(text), Some((first, known))) if !known.contains(text.trim()) => {
                refuse_second(key, first, notes)?;
            }
            (Some(text), None) if found.is_none() || !text.trim().is_empty() => {
                if found.is_some() || !is_usual || value.as_str().is_none() {
                    notes.note_new(Respelling::Reasoning);
                }
                found = Some((key, text));
            }
            _ => {}
        }
    }
    Ok(found.map(|it| it.1))
}

fn refuse_second(key: &str, first: &str, notes: &Notes) -> Result<(), RecordError> {
    notes.allow_loss(key, format_args!("has {key:?}, which differs from its {first:?}: keep one"))
}

fn take_written_calls(
    turn: &mut Turn,
    content: &Value,
    notes: &mut Notes,
) -> Result<(), RecordError> {
    notes.note(Respelling::Call);
    let call::WrittenCalls { reasoning, words, calls } = call::WrittenCalls::read(content)?;
    turn.calls = call::read_all(&calls, notes)?;
    if turn.calls.is_empty() {
        return Err("has the role of a tool call, and no call".into());
    }
    if words.is_empty() && reasoning.is_none() && turn.reasoning.is_none() {
        turn.joins = Joins::Former;
    }
    let has_both = reasoning.is_some() && turn.reasoning.is_some();
    notes.revisions.note_if(has_both && reasoning != turn.reasoning, Revision::NewForm);
    if reasoning != turn.reasoning {
        turn.reasoning.get_or_insert_default().extend(reasoning);
    }
    turn.content = Some(words.into());
    Ok(())
}

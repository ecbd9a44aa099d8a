//! A list of messages, in each shape that it may have.

use minijinja::Value;
use minijinja::value::ValueKind;

use super::message::{self, ROLE_KEYS, known_role};
use super::notes::Notes;
use super::responses;
use super::turn::{Joins, Turn, TurnRole};
use crate::ledger::Respelling;
use crate::record::error::{RecordError, bad};
use crate::record::example::{describe, field, is_blank, items, member, pairs};
use crate::record::revision::Revision;

/// Reads the messages of a list. Errors refer to the list as `name`.
pub fn read(name: &str, list: &Value, notes: &mut Notes) -> Result<Vec<Turn>, RecordError> {
    let mut turns: Vec<Turn> = Vec::new();
    for (number, given) in (1..).zip(elements(name, &notes.decoded(list), notes)?) {
        let mut read = || {
            let given = notes.decoded(&given);
            for given in exchange(&given, notes)?.unwrap_or(vec![given]) {
                for turn in message::read(&given, notes)? {
                    let apart = match turns.last_mut() {
                        Some(last) => last.join(turn),
                        None => Some(turn),
                    };
                    notes.revisions.note_if(apart.is_none(), Revision::StandardSpelling);
                    turns.extend(apart);
                }
            }
            Ok::<_, RecordError>(())
        };
        read().map_err(|it| it.about(format_args!("message {number} of {name}")))?;
    }
    // Reasoning that was given only in encrypted form leaves nothing.
    turns.retain(|it| it.joins != Joins::Next || it.reasoning.is_some() || !it.calls.is_empty());
    Ok(turns)
}

/// Whether a value is plainly messages, or a string that spells some. Other data has roles and
/// texts too, so a role must be a known one.
pub fn is_conversation(value: &Value) -> bool {
    let is_known = |it: &Value| {
        let role = ROLE_KEYS.iter().find_map(|key| member(it, key));
        let has_role = role.is_some_and(|role| role.as_str().and_then(known_role).is_some());
        (has_role && message::is_message(it)) || responses::is_item(it)
    };
    // Many answers are JSON, which need not be parsed to tell.
    let could_be =
        |text: &str| ROLE_KEYS.iter().chain(&["Role", "type"]).any(|key| text.contains(key));
    if value
        .as_str()
        .is_some_and(|text| !text.trim_start().starts_with(['[', '{']) || !could_be(text))
    {
        return false;
    }
    let mut notes = Notes::default();
    let list = notes.decoded(value);
    match list.kind() {
        ValueKind::Seq => items(&list).any(|it| is_known(&notes.decoded(&it))),
        _ => is_known(&list) && !responses::is_item(&list),
    }
}

/// Whether a text starts as a list of messages does, although it may be cut off.
pub fn starts_like_messages(text: &str) -> bool {
    let first =
        text.trim_start().strip_prefix('[').and_then(|it| it.trim_start().strip_prefix('{'));
    let mut quoted = first.unwrap_or_default().split(['"', '\'']).skip(1).step_by(2);
    match (quoted.next(), quoted.next()) {
        (Some("role" | "from"), Some(role)) => known_role(role).is_some(),
        (Some("content"), _) => text.contains("'role': '"),
        _ => false,
    }
}

fn elements(name: &str, list: &Value, notes: &mut Notes) -> Result<Vec<Value>, RecordError> {
    let role = ROLE_KEYS.iter().find_map(|key| field(list, key));
    notes.revisions.note_if(list.kind() != ValueKind::Seq, Revision::OtherShape);
    match (list.kind(), role) {
        (ValueKind::Seq, _) => Ok(items(list).collect()),
        (ValueKind::Map, Some(roles)) if roles.kind() == ValueKind::Seq => {
            notes.note(Respelling::ObjectOfLists);
            let lists: Vec<_> = pairs(list).filter(|(_, it)| it.kind() == ValueKind::Seq).collect();
            if let Some((key, _)) = lists.iter().find(|(_, it)| it.len() != roles.len()) {
                return Err(bad!("the list \"{key}\" of {name} is not as long as its roles"));
            }
            let message = |at| {
                let member = |(key, list): &(Value, Value)| {
                    (key.clone(), list.get_item_by_index(at).unwrap_or_default())
                };
                Value::from_pairs(lists.iter().map(member))
            };
            Ok((0..roles.len().unwrap_or(0)).map(message).collect())
        }
        (ValueKind::Map, Some(_)) => Ok(vec![list.clone()]),
        _ if list.as_str().is_some_and(starts_like_messages) => Err(bad!(
            "{name} spells a list of messages that is cut off or damaged: save it as JSON"
        )),
        _ => Err(bad!("{name} is {}, not a list of messages", describe(list))),
    }
}

/// The messages of `["question", "answer"]` or of `{"human": "question", "assistant": "answer"}`.
fn exchange(given: &Value, notes: &mut Notes) -> Result<Option<Vec<Value>>, RecordError> {
    let message = |(role, content): (TurnRole, Value)| {
        vec![(Value::from("role"), role.name()), ("content".into(), content)]
    };
    let mut messages: Vec<_> = if given.kind() == ValueKind::Seq {
        if given.len() != Some(2) || items(given).any(|it| it.as_str().is_none()) {
            return Ok(None);
        }
        [TurnRole::User, TurnRole::Assistant].into_iter().zip(items(given)).map(message).collect()
    } else if ROLE_KEYS.iter().any(|key| field(given, key).is_some()) {
        return Ok(None);
    } else {
        let said_by = |role: TurnRole| {
            let is_it = |key: &Value| key.as_str().and_then(known_role).as_ref() == Some(&role);
            let said = pairs(given).find(|(key, text)| is_it(key) && !text.is_none());
            said.map(|(_, text)| (role, text))
        };
        let (Some(user), Some(assistant)) = (said_by(TurnRole::User), said_by(TurnRole::Assistant))
        else {
            return Ok(None);
        };
        said_by(TurnRole::System).into_iter().chain([user, assistant]).map(message).collect()
    };
    notes.note(Respelling::Exchanges);
    notes.revisions.note(Revision::OtherShape);
    // The reasoning, the calls and the flags of an exchange are its answer's.
    for (key, value) in pairs(given).filter(|(_, value)| !is_blank(value)) {
        let name = key.as_str().unwrap_or_default();
        if message::belongs_to_answer(name) {
            notes.revisions.note(Revision::NewForm);
            messages.last_mut().expect("there is an answer").push((key, value));
        } else if ["input", "context"].contains(&name) || known_role(name) == Some(TurnRole::Tool) {
            notes.allow_loss(
                name,
                format_args!("has {name:?}, which is not read: write it as messages"),
            )?;
        }
    }
    Ok(Some(messages.into_iter().map(Value::from_pairs).collect()))
}

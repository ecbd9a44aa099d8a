//! A list of messages, in each shape that it may have.

use minijinja::Value;
use minijinja::value::ValueKind;

use super::keys::{self, Holds, INPUT, MESSAGES_KEYS};
use super::message::{self, ROLE_KEYS, known_role};
use super::notes::Notes;
use super::responses;
use super::spelled::spells_messages;
use super::turn::{Joins, Turn, TurnRole};
use super::unknown::Beside;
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
                    refuse_spelled_answer(&turn, notes)?;
                    let weighs_otherwise = turns.last().is_some_and(|it| it.weight != turn.weight);
                    let apart = match turns.last_mut() {
                        Some(last) => last.join(turn),
                        None => Some(turn),
                    };
                    notes.revisions.note_if(apart.is_none(), Revision::StandardSpelling);
                    if apart.is_none() && weighs_otherwise {
                        let cause = format_args!(
                            "is one turn with the message before it, and has another weight: give \
                             both the same"
                        );
                        notes.allow_loss("weight", cause)?;
                    }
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

/// An answer may well be a conversation that was asked for, but hardly the answer's own message.
fn refuse_spelled_answer(turn: &Turn, notes: &Notes) -> Result<(), RecordError> {
    let Some(text) =
        turn.content.as_ref().filter(|_| turn.is_answer && spells_messages(turn.text()))
    else {
        return Ok(());
    };
    let mut own = Notes::default();
    let inner = elements("", &own.decoded(text), &mut own).unwrap_or_default();
    match &inner[..] {
        [only]
            if message::read(only, &mut own).is_ok_and(|it| it.iter().all(|it| it.is_answer)) =>
        {
            let cause =
                format_args!("spells a message in the place of its text: write the text alone");
            notes.allow_loss("content", cause)
        }
        _ => Ok(()),
    }
}

/// Whether a value is plainly messages, or a string that spells some. Other data has roles and
/// texts too, so a role must be a known one.
pub fn is_conversation(value: &Value) -> bool {
    let is_known = |it: &Value| {
        let role = ROLE_KEYS.iter().find_map(|key| member(it, key));
        let has_role = role.is_some_and(|role| role.as_str().and_then(known_role).is_some());
        (has_role && message::is_message(it)) || responses::is_item(it)
    };
    if value.as_str().is_some_and(|text| !spells_messages(text)) {
        return false;
    }
    let mut notes = Notes::default();
    let list = notes.decoded(value);
    match list.kind() {
        ValueKind::Seq => {
            has_role_pairs(&list) || items(&list).any(|it| is_known(&notes.decoded(&it)))
        }
        _ => (is_known(&list) && !responses::is_item(&list)) || wrapped_in(&list).is_some(),
    }
}

/// The messages within a request to an API or its response, and the key that they are under.
fn wrapped_in(object: &Value) -> Option<(&'static str, Value)> {
    if object.kind() != ValueKind::Map || ROLE_KEYS.iter().any(|it| member(object, it).is_some()) {
        return None;
    }
    let only_choice = |(key, inner)| {
        let choices = field(object, key).filter(|it| it.len() == Some(1))?;
        Some((key, field(&items(&choices).next()?, inner)?))
    };
    let keys = MESSAGES_KEYS.into_iter().chain([INPUT, "output", "message"]);
    let choices = [("choices", "message"), ("candidates", "content")].into_iter();
    let found = keys.filter_map(|key| Some((key, field(object, key)?)));
    found
        .chain(choices.filter_map(only_choice))
        .find(|(_, it)| it.as_str().is_none() && is_conversation(it))
}

/// Whether a list has pairs of a role and its text, as LangChain writes them, and not of a question
/// and its answer.
fn has_role_pairs(list: &Value) -> bool {
    let role = |pair: Value| {
        let is_pair = pair.kind() == ValueKind::Seq && pair.len() == Some(2);
        known_role(items(&pair).next().filter(|_| is_pair)?.as_str()?)
    };
    let roles: Option<Vec<_>> = items(list).map(role).collect();
    roles.is_some_and(|it| it.contains(&TurnRole::User))
}

fn elements(name: &str, list: &Value, notes: &mut Notes) -> Result<Vec<Value>, RecordError> {
    if let Some((key, inner)) = wrapped_in(list) {
        notes.note_new(Respelling::Printed);
        refuse_rest_of_request(list, key, notes).map_err(|it| it.about(format_args!("{name}")))?;
        return elements(name, &inner, notes);
    }
    let role = ROLE_KEYS.iter().find_map(|key| field(list, key));
    notes.revisions.note_if(list.kind() != ValueKind::Seq, Revision::OtherShape);
    match (list.kind(), role) {
        (ValueKind::Seq, _) if has_role_pairs(list) => {
            notes.note_new(Respelling::Exchanges);
            let message =
                |pair| Value::from_pairs(["role", "content"].into_iter().zip(items(&pair)));
            Ok(items(list).map(message).collect())
        }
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
        _ if list.as_str().is_some_and(spells_messages) => Err(bad!(
            "{name} spells a list of messages that is cut off or is not JSON: save it as JSON, or \
             set template to train on its text"
        )),
        _ => Err(bad!("{name} is {}, not a list of messages", describe(list))),
    }
}

/// Of a `request`, only the messages under `read` are taken.
fn refuse_rest_of_request(request: &Value, read: &str, notes: &Notes) -> Result<(), RecordError> {
    for (key, value) in pairs(request).filter(|(_, value)| !is_blank(value)) {
        let name = key.as_str().unwrap_or_default();
        let is_content = match keys::known(name) {
            Some((key, holds)) => {
                key == "tool_config" || ![Holds::Option, Holds::Reasoning].contains(&holds)
            }
            None => Beside::Whole.loses(request, (name, &value), &|_| false),
        };
        if is_content && name != read {
            let cause =
                format_args!("has {name:?} beside its messages: make both fields of the record");
            notes.allow_loss(name, cause)?;
        }
    }
    Ok(())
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
        let is_unread = match known_role(name) {
            Some(role) => role == TurnRole::Tool,
            None => {
                ["input", "context"].contains(&name)
                    || Beside::Turn.loses(given, (name, &value), &|_| false)
            }
        };
        if message::belongs_to_answer(name) {
            notes.revisions.note(Revision::NewForm);
            messages.last_mut().expect("there is an answer").push((key, value));
        } else if is_unread {
            notes.allow_loss(
                name,
                format_args!("has {name:?}, which is not read: write it as messages"),
            )?;
        }
    }
    Ok(Some(messages.into_iter().map(Value::from_pairs).collect()))
}

//! A prompt or a question beside its answer, as in Alpaca's form and in preference data.

use minijinja::Value;
use minijinja::value::ValueKind;

use super::fields::RecordFields;
use super::keys::{CHOSEN, CONTEXT_KEYS, HISTORY, INPUT, INSTRUCTION, REJECTED, SYSTEM_KEYS};
use super::turn::{Turn, TurnRole};
use super::{beside, list, parts, spelled};
use crate::ledger::Respelling;
use crate::record::error::{RecordError, bad};
use crate::record::example::{COMPLETION_KEY, describe, is_blank};
use crate::record::revision::Revision;

/// What a reader makes of a record.
pub enum Draft {
    /// A prompt and its completion, which need no template.
    Completion([Value; 2]),
    Turns(Vec<Turn>),
}

/// The prompt under `key`, with the first of the `answers` that the record has. Two strings are a
/// completion, unless the prompt `is_turn` or the record has a key for a system message.
pub fn read(
    fields: &mut RecordFields,
    key: &str,
    answers: &[&str],
    is_turn: bool,
) -> Result<Option<Draft>, RecordError> {
    // A null counts as present, so that the error can name its key.
    let null = |key| fields.record.get_attr(key).ok().filter(Value::is_none);
    let answer = (answers.iter().find_map(|&key| Some((key, fields.get_main(key)?))))
        .or_else(|| answers.iter().find_map(|&key| Some((key, null(key)?))));
    let (Some(prompt), Some((answer_key, answer))) =
        (fields.get_main(key).or_else(|| null(key)), answer)
    else {
        return Ok(None);
    };
    // In a table, the row may have its example in other columns.
    if prompt.is_none() && answer.is_none() {
        return Ok(None);
    }
    [key, answer_key].into_iter().for_each(|key| fields.set_read(key, true));
    let is_new = |part: &Value| !matches!(part.kind(), ValueKind::String | ValueKind::Seq);
    let is_new = is_turn || answer_key != answers[0] || is_new(&prompt) || is_new(&answer);
    fields.notes.revisions.note_if(is_new, Revision::OtherShape);
    let [mut prompt, answer] = [prompt, answer].map(|part| fields.notes.number_as_text(part));
    let chosen = fields.get(CHOSEN).filter(|_| fields.keys.completion_key.is_none());
    if chosen.is_some_and(|it| fields.notes.number_as_text(it) != answer) {
        return Err(two_answers(answer_key, "completion_key"));
    }
    fields.notes.note_if(answer_key == CHOSEN, Respelling::Chosen);
    if key == INSTRUCTION && !spells_messages(&prompt) {
        prompt = with_context(fields, prompt);
    }
    let has_system = has_system(fields, key == INPUT);
    let mut turns = history(fields)?;
    let are_strings = prompt.as_str().is_some() && answer.as_str().is_some();
    let is_plain = !is_turn && !has_system && turns.is_empty();
    if is_plain && are_strings {
        if is_text(&prompt) && is_text(&answer) {
            return Ok(Some(Draft::Completion([prompt, answer])));
        }
        fields.notes.revisions.note(Revision::NewForm);
    }
    let revisions = &mut fields.notes.revisions;
    revisions.note_if(are_strings || !turns.is_empty(), Revision::SideField);
    revisions.note_if(are_strings && !prompt.is_true() && !answer.is_true(), Revision::OtherShape);
    fields.notes.note_if(has_system, Respelling::System);
    let asked = part(fields, key, &prompt, TurnRole::User)?;
    fields.notes.revisions.forget(Revision::LossFlag);
    turns.extend(asked.into_iter().map(|turn| Turn { is_answer: false, ..turn }));
    answered(fields, (key, turns), answer_key, &answer).map(|it| Some(Draft::Turns(it)))
}

/// An empty or null one counts too, so that all records of a file take the same form.
pub fn has_system(fields: &mut RecordFields, is_responses: bool) -> bool {
    SYSTEM_KEYS[..2].iter().any(|key| fields.has_key(key))
        || beside::system_prompt(fields, is_responses).is_some()
}

/// The turns under `key`, with the answer that the record has beside them if they end in a question.
pub fn with_answer(
    fields: &mut RecordFields,
    key: &str,
    turns: Vec<Turn>,
) -> Result<Vec<Turn>, RecordError> {
    let last = turns.last().filter(|last| last.role == TurnRole::Assistant);
    let chosen = fields.get(CHOSEN).filter(|it| it.kind() != ValueKind::Bool && key != REJECTED);
    if let Some(chosen) = chosen.map(|it| fields.notes.number_as_text(it)) {
        let Some(last) = last else { return answered(fields, (key, turns), CHOSEN, &chosen) };
        let is_same =
            |chosen: Vec<Turn>| chosen.last().is_some_and(|it| it.content == last.content);
        return match fields.keys.is_set()
            || is_same(part(fields, CHOSEN, &chosen, TurnRole::Assistant)?)
        {
            true => Ok(turns),
            false => Err(two_answers(key, "messages_key")),
        };
    }
    // Only the first name is plain enough to continue a conversation that has answers already.
    let has_answer = turns.iter().any(|turn| turn.role == TurnRole::Assistant);
    let names =
        [fields.keys.completion_key.as_deref().unwrap_or(COMPLETION_KEY), "response", "output"];
    let is_answer =
        |it: &Value| !is_blank(it) && (it.as_str().is_some() || list::is_conversation(it));
    let mut names = names.into_iter().take(if has_answer { 1 } else { 3 });
    let answer = names.find_map(|name| Some((name, fields.get_main(name).filter(is_answer)?)));
    let Some((name, answer)) = answer.filter(|_| last.is_none() && !turns.is_empty()) else {
        return Ok(turns);
    };
    fields.set_read(name, true);
    fields.notes.note_new(Respelling::Answer);
    answered(fields, (key, turns), name, &answer)
}

/// The turns of a prompt, which come with their key, and then those of the answer under `key`.
pub fn answered(
    fields: &mut RecordFields,
    (prompt_key, mut prompt): (&str, Vec<Turn>),
    key: &str,
    given: &Value,
) -> Result<Vec<Turn>, RecordError> {
    let mut answer = part(fields, key, given, TurnRole::Assistant)?;
    let has_prompt = answer.first().is_some_and(|first| first.role != TurnRole::Assistant);
    if key != CHOSEN {
        if given.as_str().is_some() && answer.first().is_some_and(|it| it.role == TurnRole::User) {
            return Err(bad!(
                "{key:?} spells a whole conversation: set messages_key to {key:?} to train on its \
                 answers, or set template to train on its text"
            ));
        }
        prompt.append(&mut answer);
        return Ok(prompt);
    }
    fields.notes.note(Respelling::Chosen);
    let mut shared = 0;
    if has_prompt {
        // The answer repeats its prompt, which is the part that it shares with the rejected
        // conversation.
        fields.notes.revisions.note(Revision::SideField);
        let rejected = fields.get(REJECTED).and_then(|it| {
            in_side_field(fields, |fields| part(fields, REJECTED, &it, TurnRole::Assistant)).ok()
        });
        let said = |turn: &Turn| turn.clone().into_message().fields;
        let is_shared = |(ours, theirs): &(&Turn, &Turn)| said(ours) == said(theirs);
        shared = answer.iter().zip(rejected.iter().flatten()).take_while(is_shared).count();
        shared = shared.min(answer.len() - 1);
        prompt.truncate(usize::from(prompt.first().is_some_and(|it| it.role == TurnRole::System)));
        prompt.retain(|_| answer[0].role != TurnRole::System);
        [prompt_key, HISTORY]
            .into_iter()
            .chain(CONTEXT_KEYS)
            .for_each(|key| fields.set_read(key, false));
    } else if prompt.is_empty() {
        return Err(bad!(
            "{CHOSEN:?} has no prompt beside it: set prompt_key to the field that holds it, \
             or set text_key to {CHOSEN:?} to train on all of it"
        ));
    }
    prompt.iter_mut().chain(&mut answer[..shared]).for_each(|it| it.is_answer = false);
    prompt.append(&mut answer);
    Ok(prompt)
}

/// Reads a field that release 0.1 passed over, so that how it is spelled made no difference then.
pub fn in_side_field<T>(
    fields: &mut RecordFields,
    read: impl FnOnce(&mut RecordFields) -> Result<T, RecordError>,
) -> Result<T, RecordError> {
    let before = fields.notes.revisions;
    let outcome = read(fields);
    fields.notes.forget_since(before);
    outcome.map_err(|it| it.by(Revision::DoubtfulExample))
}

pub fn with_context(fields: &mut RecordFields, instruction: Value) -> Value {
    let Some(text) = instruction.as_str() else { return instruction };
    let mut texts = Vec::from_iter((!text.is_empty()).then(|| text.to_owned()));
    for key in CONTEXT_KEYS {
        let given = fields.get(key).map(|it| fields.notes.number_as_text(it));
        if let Some(text) = given.as_ref().and_then(Value::as_str).filter(|it| !it.is_empty()) {
            fields.set_read(key, true);
            fields.notes.note(Respelling::Alpaca);
            fields.notes.revisions.note(Revision::SideField);
            texts.push(text.into());
        }
    }
    texts.join("\n").into()
}

/// The exchanges before a prompt. Their answers are trained on.
pub fn history(fields: &mut RecordFields) -> Result<Vec<Turn>, RecordError> {
    let history = fields.get(HISTORY).map(|it| fields.notes.decoded(&it));
    let Some(history) = history.filter(|it| it.kind() == ValueKind::Seq) else {
        return Ok(Vec::new());
    };
    fields.set_read(HISTORY, true);
    in_side_field(fields, |fields| list::read("\"history\"", &history, &mut fields.notes))
}

/// Whether a prompt or an answer is a string that spells no messages and no parts.
pub fn is_text(part: &Value) -> bool {
    part.as_str().is_some() && !spells_messages(part) && parts::spelled(part).is_none()
}

fn spells_messages(part: &Value) -> bool {
    part.as_str().is_some_and(spelled::spells_messages)
}

/// The turns of a prompt or an answer, which is a text, a message or a list of messages.
pub fn part(
    fields: &mut RecordFields,
    key: &str,
    part: &Value,
    role: TurnRole,
) -> Result<Vec<Turn>, RecordError> {
    let (name, notes) = (format!("{key:?}"), &mut fields.notes);
    match part.kind() {
        ValueKind::String if spells_messages(part) => {
            notes.note_new(Respelling::Printed);
            let decoded = notes.decoded(part);
            if decoded.as_str().is_none() && !list::is_conversation(&decoded) {
                return Err(bad!(
                    "{name} spells JSON that has messages within it: save it as a list of them, or \
                     set template to train on its text"
                ));
            }
            list::read(&name, &decoded, notes)
        }
        ValueKind::String => {
            let (mut turn, mut turns) = (Turn::new(role), Vec::new());
            parts::fill(&mut turn, part.clone(), &mut turns, notes)?;
            turns.push(turn);
            Ok(turns)
        }
        ValueKind::Map | ValueKind::Seq => list::read(&name, part, notes),
        _ => Err(bad!("{name} is {}, not a string or a list of messages", describe(part))),
    }
}

fn two_answers(key: &str, setting: &str) -> RecordError {
    bad!("{key:?} and {CHOSEN:?} give different answers: set {setting} to the one to train on")
        .by(Revision::DoubtfulExample)
}

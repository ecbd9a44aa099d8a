//! Reads an example in any usual form; docs/internals/records.md lists the forms.
//!
//! Each form has a small reader, and all of them give `turn`s. `pair` and this file find the turns
//! in a record, `list` and `message` read them, and `parts` their content. Whatever no reader takes
//! is refused where it is met, and `fields` accounts for the rest of the record, with the help of
//! `unknown`.

mod bedrock;
mod beside;
mod call;
mod fields;
mod flags;
mod gemini;
mod harmony;
mod keys;
mod list;
mod literal;
mod message;
mod notes;
mod oldest;
pub mod olmo;
mod pair;
mod parts;
mod preference;
mod responses;
pub mod rivals;
mod shape;
mod spelled;
mod tools;
mod turn;
mod typed;
mod unknown;

use minijinja::Value;
use minijinja::value::ValueKind;

pub use keys::{ExampleColumns, holds};
pub use message::is_known_member;
pub use preference::find_pair;
pub use shape::ValueShape;
pub use spelled::spells_messages;
pub use unknown::{Beside, names_medium};

use super::error::RecordError;
use super::example::{COMPLETION_KEY, Conversation, Example, KeySet, PROMPT_KEY, field, items};
use super::revision::{Release, Revision, Revisions};
use crate::job::{ExampleKeys, IgnoredFields};
use crate::ledger::{Respelling, Respellings};
use fields::RecordFields;
use keys::{CHOSEN, INPUT, MESSAGES_KEYS, QUESTIONS};
use notes::Notes;
use pair::{Draft, in_side_field};
use turn::{Turn, TurnRole};

#[derive(PartialEq)]
pub struct CleanExample {
    pub example: Example,
    pub respellings: Respellings,
    pub revisions: Revisions,
    /// Whether the record says that its answer is a bad one.
    pub is_rejected: bool,
}

/// The example in a record of `bytes` bytes, if it has the keys of one, or why the record is bad.
pub fn find(
    record: &Value,
    keys: &ExampleKeys,
    ignored: &IgnoredFields,
    bytes: usize,
) -> Result<Option<CleanExample>, RecordError> {
    let notes = Notes { ignored: ignored.clone(), ..Notes::default() };
    let mut fields = RecordFields::new(record, keys, notes);
    let found = draft(&mut fields).and_then(|found| {
        found.map(|(key, draft)| finish(&mut fields, key, draft, bytes)).transpose()
    });
    let Notes { respellings, mut revisions, .. } = fields.notes;
    let had_keys = |set: KeySet| set.keys().iter().all(|key| field(record, key).is_some());
    let is_new = revisions.has(Revision::NewForm) && !keys.is_set();
    revisions.note_if(is_new && !KeySet::all(keys).any(had_keys), Revision::OtherShape);
    let found =
        found.map_err(|it| it.by(revisions.accepting()).by(revisions.after(Release::V0_2)))?;
    Ok(found.map(|(example, is_rejected)| CleanExample {
        example,
        respellings,
        revisions,
        is_rejected,
    }))
}

/// The example that a `template` has made. Its prompt and its completion are taken as they are.
pub fn of_template(
    record: &Value,
    ignored: &IgnoredFields,
    bytes: usize,
) -> Result<CleanExample, RecordError> {
    if let [Some(prompt), Some(completion)] =
        [PROMPT_KEY, COMPLETION_KEY].map(|key| field(record, key))
    {
        let (respellings, revisions) = Default::default();
        let example = completion_of([prompt, completion], ignored);
        return Ok(CleanExample { example, respellings, revisions, is_rejected: false });
    }
    let found = find(record, &ExampleKeys::default(), ignored, bytes)?;
    let found = found.expect("a template writes the usual keys");
    // Release 0.2 brought templates, and read their output by all of its rules.
    Ok(CleanExample { revisions: found.revisions.after(Release::V0_2), ..found })
}

/// Whether some JSON, which may be cut off, starts with a list of messages and not of records.
pub fn starts_message_list(json: &str) -> bool {
    let Some(first) = json.strip_prefix('[').map(str::trim_ascii_start) else { return false };
    match serde_json::Deserializer::from_str(first).into_iter::<Value>().next() {
        Some(Ok(first)) => {
            let is_record = |key: &&str| field(&first, key).is_some();
            let record_keys = [crate::job::TEXT_KEY, super::ids::IDS_KEY, PROMPT_KEY];
            message::is_message(&first) && !record_keys.iter().chain(&MESSAGES_KEYS).any(is_record)
        }
        _ => first.contains("\"content\"") && first.starts_with("{\"role\""),
    }
}

/// The record's own turns, and the key that they start under. They come from the first form that fits.
fn draft<'a>(fields: &mut RecordFields<'a>) -> Result<Option<(&'a str, Draft)>, RecordError> {
    let (record, keys) = (fields.record, fields.keys);
    if record.kind() == ValueKind::Seq {
        if keys.is_set() || !items(record).next().is_some_and(|it| message::is_message(&it)) {
            return Ok(None);
        }
        fields.notes.note(Respelling::BareList);
        fields.notes.revisions.note(Revision::OtherShape);
        let turns = list::read("the list", record, &mut fields.notes)?;
        return Ok(Some((MESSAGES_KEYS[0], Draft::Turns(turns))));
    }
    let usual = MESSAGES_KEYS[..3].iter().copied().filter(|_| !keys.is_set());
    let mut lists = keys.messages_key.as_deref().into_iter().chain(usual);
    let is_list = |key: &&str| match super::example::look_up(record, key) {
        Some(_) => true,
        None => fields.get(key).is_some_and(|it| list::is_conversation(&it)),
    };
    if let Some(key) = lists.find(is_list) {
        return Ok(Some((key, listed(fields, key)?)));
    }
    if let Some(KeySet::Pair([prompt, completion])) = KeySet::all(keys).last() {
        let answers = [completion, CHOSEN];
        let answers = &answers[..if keys.completion_key.is_some() { 1 } else { 2 }];
        if let Some(draft) = pair::read(fields, prompt, answers, false)? {
            return Ok(Some((prompt, draft)));
        }
    }
    if keys.is_set() {
        return Ok(None);
    }
    for (question, answers, kind) in QUESTIONS {
        if let Some(draft) = pair::read(fields, question, answers, true)? {
            fields.notes.note(kind);
            fields.notes.revisions.note_if(question == INPUT, Revision::NewForm);
            return Ok(Some((question, draft)));
        }
    }
    // Other records have these keys too, so their values must show what they are.
    let is_list = |key: &&str| fields.get(key).is_some_and(|it| list::is_conversation(&it));
    if let Some(key) = [MESSAGES_KEYS[3], INPUT].into_iter().find(is_list) {
        fields.notes.note_new(if key == INPUT { Respelling::Input } else { Respelling::Gemini });
        return Ok(Some((key, listed(fields, key)?)));
    }
    let Some(chosen) = fields.take(CHOSEN) else { return Ok(None) };
    fields.notes.revisions.note(Revision::OtherShape);
    let turns = pair::answered(fields, (PROMPT_KEY, Vec::new()), CHOSEN, &chosen)?;
    Ok(Some((CHOSEN, Draft::Turns(turns))))
}

/// The messages under `key`, with any answer that stands beside them.
fn listed(fields: &mut RecordFields, key: &str) -> Result<Draft, RecordError> {
    let given = fields.get_main(key).unwrap_or_default();
    fields.set_read(key, true);
    let read =
        |fields: &mut RecordFields| list::read(&format!("{key:?}"), &given, &mut fields.notes);
    let is_new_key = key == MESSAGES_KEYS[2] && !fields.keys.is_set();
    let has_pair =
        || [PROMPT_KEY, COMPLETION_KEY].iter().all(|it| field(fields.record, it).is_some());
    fields.notes.revisions.note_if(is_new_key && !has_pair(), Revision::OtherShape);
    fields.notes.revisions.note_if(is_new_key, Revision::StandardSpelling);
    let turns = if is_new_key { in_side_field(fields, read)? } else { read(fields)? };
    let was_empty = turns.is_empty();
    let turns = in_side_field(fields, |fields| pair::with_answer(fields, key, turns))?;
    let is_changed = fields.notes.respellings.has(Respelling::Chosen);
    fields.notes.revisions.note_if(is_changed, Revision::SideField);
    fields.notes.revisions.note_if(was_empty && is_changed, Revision::OtherShape);
    Ok(Draft::Turns(turns))
}

/// Adds what the record has beside a draft, and balances its account. Also tells whether the answer
/// is a bad one.
fn finish(
    fields: &mut RecordFields,
    key: &str,
    draft: Draft,
    bytes: usize,
) -> Result<(Example, bool), RecordError> {
    let mut turns = match draft {
        Draft::Turns(turns) => turns,
        Draft::Completion(texts) => {
            let is_rejected = fields.is_rejected()?;
            if !is_rejected {
                let texts = texts.each_ref().map(|it| it.as_str().unwrap_or_default());
                fields.check_rest(&texts, texts[0].trim(), false, false)?;
                fields.check_unknown(&texts, texts[0], key == CHOSEN)?;
            }
            return Ok((completion_of(texts, &fields.notes.ignored), is_rejected));
        }
    };
    beside::refuse_media(fields, &turns)?;
    flags::refuse_lists_of_flags(fields.record, &turns, &fields.notes)?;
    let of_turns = turns.iter_mut().flat_map(|turn| std::mem::take(&mut turn.variables)).collect();
    turns.retain(|turn| {
        turn.content.is_some() || !matches!(turn.role, TurnRole::System | TurnRole::Developer)
    });
    beside::add_system(fields, &mut turns, key == MESSAGES_KEYS[1], key == INPUT);
    let variables = beside::variables(fields, of_turns)?;
    let is_rejected = fields.is_rejected()?;
    if !is_rejected {
        let texts =
            turns.iter().flat_map(|it| [it.reasoning.as_deref().unwrap_or_default(), it.text()]);
        let question = turns.iter().find(|turn| turn.role == TurnRole::User).map_or("", Turn::text);
        let is_list =
            MESSAGES_KEYS.contains(&key) || key == CHOSEN || fields.keys.messages_key.is_some();
        let is_open = turns.last().is_some_and(|turn| turn.role == TurnRole::User);
        let texts = Vec::from_iter(texts);
        fields.check_rest(&texts, question.trim(), is_list, is_open)?;
        fields.check_unknown(&texts, question, is_list)?;
    }
    let Notes { respellings, ignored, .. } = &fields.notes;
    let conversation = Conversation {
        messages: turns.into_iter().map(Turn::into_message).collect(),
        variables,
        bytes,
        respellings: *respellings,
        ignored: ignored.clone(),
        ..Conversation::default()
    };
    Ok((Example::Conversation(conversation), is_rejected))
}

fn completion_of([prompt, completion]: [Value; 2], ignored: &IgnoredFields) -> Example {
    Example::Completion { prompt, completion, train_on: None, ignored: ignored.clone() }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;

    fn any_record() -> impl Strategy<Value = serde_json::Value> {
        let words = "user|assistant|gpt|tool_call|function_call|text|thinking|tool_result|analysis|0|false||\\{\\}|\\[\\]|\
                     <think>é|<think></think>\\{\"name\":\"f\"\\}|<tool_call>";
        let keys = "messages|role|from|content|value|type|text|tool_calls|function|function_call|\
                    name|arguments|weight|prompt|completion|chosen|rejected|history|system|tools|parts|\
                    channel|recipient|toolUse|toolResult|functionResponse|response|input|output";
        let leaf = prop_oneof![words.prop_map(|word| json!(word)), (0..2).prop_map(|it| json!(it))];
        leaf.prop_recursive(5, 60, 5, move |inner| {
            prop_oneof![
                prop::collection::vec(inner.clone(), 0..4).prop_map(|list| json!(list)),
                prop::collection::btree_map(keys, inner, 0..7).prop_map(|object| json!(object)),
            ]
        })
    }

    fn messages_of(record: &serde_json::Value) -> Option<Vec<Value>> {
        let record = serde_json::from_str(&record.to_string()).unwrap();
        match find(&record, &ExampleKeys::default(), &IgnoredFields::default(), 0).ok()??.example {
            Example::Conversation(it) => {
                Some(it.messages.into_iter().map(|it| it.fields).collect())
            }
            _ => None,
        }
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn a_clean_twin_is_its_own_twin(
            record in any_record(),
            turns in prop::collection::vec(("Human|gpt|tool_call|tool|x", any_record()), 1..4),
        ) {
            let turns = turns.iter().map(|(role, content)| json!({"role": role, "content": content}));
            for record in [record, json!({"messages": Vec::from_iter(turns)})] {
                if let Some(clean) = messages_of(&record) {
                    prop_assert_eq!(messages_of(&json!({"messages": clean})), Some(clean));
                }
            }
        }
    }
}

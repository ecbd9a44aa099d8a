//! Rewrites an example from any usual spelling to the clean one; docs/records.md lists the
//! spellings.
//!
//! This file finds a record's messages, `message` cleans each, and `call` cleans calls and tools.

mod call;
mod message;
mod notes;

use minijinja::Value;
use minijinja::value::ValueKind;

use super::example::{
    self, COMPLETION_KEY, Example, KeySet, Message, PROMPT_KEY, decoded, describe, field, items,
    look_up,
};
use super::revision::{Revision, Revisions};
use crate::job::ExampleKeys;
use crate::ledger::{Respelling, Respellings};
use crate::record::error::{RecordError, bad};
use notes::Notes;

const MESSAGES_KEYS: [&str; 3] = ["messages", "conversations", "conversation"];
const INSTRUCTION: &str = "instruction";
const CHOSEN: &str = "chosen";

/// A question's key, and those of its answer. Unlike a prompt, a question is the user's turn.
const QUESTIONS: [(&str, &[&str], Respelling); 2] = [
    (INSTRUCTION, &["output", "response", CHOSEN], Respelling::Alpaca),
    ("query", &["response", CHOSEN], Respelling::Query),
];

/// The keys of the text that an instruction refers to.
const INPUT_KEYS: [&str; 2] = ["input", "context"];
const SYSTEM_KEYS: [&str; 2] = ["system", "system_prompt"];
/// The keys under which `false` marks a bad answer.
const LABEL_KEYS: [&str; 2] = ["label", "kto_tag"];
pub const MEDIA_KEYS: [&str; 6] = ["images", "image", "videos", "video", "audios", "audio"];
const MEDIA_TAGS: [&str; 3] = ["<image>", "<video>", "<audio>"];
const OTHER_KEYS: [&str; 7] =
    [CHOSEN, "rejected", "history", "tools", "functions", "chat_template_kwargs", THINKING_SWITCH];
const THINKING_SWITCH: &str = "enable_thinking";

#[derive(PartialEq)]
pub struct CleanExample {
    pub example: Example,
    pub respellings: Respellings,
    pub revisions: Revisions,
    /// Whether the record says that its answer is a bad one.
    pub is_rejected: bool,
}

/// The keys to read from a table, or `None` if it holds no examples. `has` tells whether the table
/// has a column.
pub fn keys_read<'a>(keys: &'a ExampleKeys, has: &dyn Fn(&str) -> bool) -> Option<Vec<&'a str>> {
    let mut key_sets: Vec<Vec<&str>> = KeySet::all(keys).map(|it| it.keys().into()).collect();
    let prompt = keys.prompt_key.as_deref().unwrap_or(PROMPT_KEY);
    if keys.completion_key.is_none() && keys.messages_key.is_none() {
        key_sets.push(vec![prompt, CHOSEN]);
    }
    if !keys.is_set() {
        key_sets.extend([MESSAGES_KEYS[2], CHOSEN].map(|key| vec![key]));
        for (question, answers, _) in QUESTIONS {
            key_sets.extend(answers.iter().map(|answer| vec![question, answer]));
        }
    }
    key_sets.retain(|set| set.iter().all(|key| has(key)));
    key_sets.first()?;
    let mut read = key_sets.concat();
    read.extend(INPUT_KEYS.iter().filter(|_| key_sets.iter().any(|set| set[0] == INSTRUCTION)));
    read.extend([&SYSTEM_KEYS[..], &LABEL_KEYS, &MEDIA_KEYS, &OTHER_KEYS].concat());
    Some(read)
}

/// The example in a record of `bytes` bytes, if it has the keys of one, or why the record is bad.
pub fn find(
    record: &Value,
    keys: &ExampleKeys,
    bytes: usize,
) -> Result<Option<CleanExample>, RecordError> {
    let mut reader = ExampleReader { record, keys, bytes, notes: Notes::default() };
    let found = reader.example().map_err(|it| it.by(reader.notes.revisions.accepting()))?;
    let Some(mut example) = found else { return Ok(None) };
    let (is_rejected, Notes { respellings, revisions }) = (reader.is_rejected(), reader.notes);
    if let Example::Conversation(conversation) = &mut example {
        conversation.respellings = respellings;
    }
    Ok(Some(CleanExample { example, respellings, revisions, is_rejected }))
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

struct ExampleReader<'a> {
    record: &'a Value,
    keys: &'a ExampleKeys,
    bytes: usize,
    notes: Notes,
}

impl ExampleReader<'_> {
    fn example(&mut self) -> Result<Option<Example>, RecordError> {
        let (record, keys) = (self.record, self.keys);
        if record.kind() == ValueKind::Seq {
            if keys.is_set() || !items(record).next().is_some_and(|it| message::is_message(&it)) {
                return Ok(None);
            }
            self.notes.note(Respelling::BareList);
            self.notes.revisions.note(Revision::OtherShape);
            let messages = self.messages("the list", record)?;
            return self.conversation(messages, false).map(Some);
        }
        let usual = MESSAGES_KEYS.into_iter().filter(|_| !keys.is_set());
        let mut listed = keys.messages_key.as_deref().into_iter().chain(usual);
        if let Some((key, list)) = listed.find_map(|key| Some((key, look_up(record, key)?))) {
            let read = |this: &mut Self| this.messages(&format!("{key:?}"), &list);
            let is_new_key = key == MESSAGES_KEYS[2] && !keys.is_set();
            let has_pair =
                || [PROMPT_KEY, COMPLETION_KEY].iter().all(|it| field(record, it).is_some());
            self.notes.revisions.note_if(is_new_key && !has_pair(), Revision::OtherShape);
            self.notes.revisions.note_if(is_new_key, Revision::StandardSpelling);
            let messages = if is_new_key { self.in_side_field(read)? } else { read(self)? };
            let was_empty = messages.is_empty();
            let messages = self.in_side_field(|this| this.with_chosen(key, messages))?;
            let is_changed = self.notes.respellings.has(Respelling::Chosen);
            self.notes.revisions.note_if(is_changed, Revision::SideField);
            self.notes.revisions.note_if(was_empty && is_changed, Revision::OtherShape);
            return self.conversation(messages, key == MESSAGES_KEYS[1]).map(Some);
        }
        if let Some(KeySet::Pair(pair)) = KeySet::all(keys).last() {
            let answers = [pair[1], CHOSEN];
            let answers = &answers[..if keys.completion_key.is_some() { 1 } else { 2 }];
            if let Some(example) = self.pair(pair[0], answers, false)? {
                return Ok(Some(example));
            }
        }
        if keys.is_set() {
            return Ok(None);
        }
        for (question, answers, kind) in QUESTIONS {
            if let Some(example) = self.pair(question, answers, true)? {
                self.notes.note(kind);
                return Ok(Some(example));
            }
        }
        let Some(chosen) = field(record, CHOSEN) else { return Ok(None) };
        self.notes.revisions.note(Revision::OtherShape);
        let messages = self.answered(Vec::new(), CHOSEN, &chosen)?;
        self.conversation(messages, false).map(Some)
    }

    /// The prompt under `key`, with the first of the `answers` that the record has. Two strings are
    /// a completion, unless the prompt `is_turn` or the record has a key for a system message.
    fn pair(
        &mut self,
        key: &str,
        answers: &[&str],
        is_turn: bool,
    ) -> Result<Option<Example>, RecordError> {
        let record = self.record;
        // A null counts as present, so that the error can name its key.
        let null = |key| record.get_attr(key).ok().filter(Value::is_none);
        let answer = (answers.iter().find_map(|&key| Some((key, look_up(record, key)?))))
            .or_else(|| answers.iter().find_map(|&key| Some((key, null(key)?))));
        let (Some(prompt), Some((answer_key, answer))) =
            (look_up(record, key).or_else(|| null(key)), answer)
        else {
            return Ok(None);
        };
        // In a table, the row may have its example in other columns.
        if prompt.is_none() && answer.is_none() {
            return Ok(None);
        }
        let is_new = |part: &Value| !matches!(part.kind(), ValueKind::String | ValueKind::Seq);
        let is_new = is_turn || answer_key != answers[0] || is_new(&prompt) || is_new(&answer);
        self.notes.revisions.note_if(is_new, Revision::OtherShape);
        let [mut prompt, answer] = [prompt, answer].map(|part| self.number_as_text(part));
        let chosen = field(record, CHOSEN).filter(|_| self.keys.completion_key.is_none());
        if chosen.is_some_and(|it| self.number_as_text(it) != answer) {
            return Err(two_answers(answer_key, "completion_key"));
        }
        self.notes.note_if(answer_key == CHOSEN, Respelling::Chosen);
        if key == INSTRUCTION {
            prompt = self.with_input(prompt, answer_key);
        }
        let is_side = |side: &&str| ![key, answer_key].contains(side);
        let has = |side: &&str| record.get_attr(side).is_ok_and(|it| !it.is_undefined());
        let has_system = SYSTEM_KEYS.iter().filter(|side| is_side(side)).any(has);
        let mut messages = self.in_side_field(Self::history)?;
        self.notes.revisions.note_if(!messages.is_empty(), Revision::SideField);
        let is_plain = !is_turn && !has_system && messages.is_empty();
        let are_strings = prompt.as_str().is_some() && answer.as_str().is_some();
        if is_plain && are_strings {
            return Ok(Some(Example::Completion { prompt, completion: answer, train_on: None }));
        }
        self.notes.note_if(has_system, Respelling::System);
        self.notes.revisions.note_if(are_strings, Revision::SideField);
        let was_empty = are_strings && !prompt.is_true() && !answer.is_true();
        self.notes.revisions.note_if(was_empty, Revision::OtherShape);
        let mut asked = self.part(key, &prompt, "user")?;
        asked.iter_mut().for_each(|message| message.is_answer = false);
        self.notes.revisions.forget(Revision::LossFlag);
        messages.append(&mut asked);
        let messages = self.answered(messages, answer_key, &answer)?;
        self.conversation(messages, false).map(Some)
    }

    fn with_input(&mut self, instruction: Value, answer_key: &str) -> Value {
        let inputs = INPUT_KEYS.iter().filter(|key| **key != answer_key);
        let inputs: Vec<_> = inputs.filter_map(|key| field(self.record, key)).collect();
        let inputs: Vec<_> = inputs.into_iter().map(|it| self.number_as_text(it)).collect();
        let Some(text) = instruction.as_str() else { return instruction };
        let mut parts: Vec<_> = inputs.iter().filter_map(Value::as_str).collect();
        parts.retain(|part| !part.is_empty());
        self.notes.note_if(!parts.is_empty(), Respelling::Alpaca);
        self.notes.revisions.note_if(!parts.is_empty(), Revision::SideField);
        parts.splice(..0, (!text.is_empty()).then_some(text));
        parts.join("\n").into()
    }

    /// The exchanges before a prompt. Their answers are trained on.
    fn history(&mut self) -> Result<Vec<Message>, RecordError> {
        let history = field(self.record, "history").map(|it| decoded(&it));
        let history = history.filter(|it| it.kind() == ValueKind::Seq);
        history.map_or(Ok(Vec::new()), |list| self.messages("\"history\"", &list))
    }

    /// The messages of a prompt or an answer, which is a string, a message or a list of messages.
    fn part(&mut self, key: &str, part: &Value, role: &str) -> Result<Vec<Message>, RecordError> {
        let name = format!("{key:?}");
        match part.kind() {
            ValueKind::String => Ok(vec![Message::new(role, part.clone())]),
            ValueKind::Map | ValueKind::Seq => self.messages(&name, part),
            _ => Err(bad!("{name} is {}, not a string or a list of messages", describe(part))),
        }
    }

    /// The messages of a prompt, and then those under `key`.
    fn answered(
        &mut self,
        mut prompt: Vec<Message>,
        key: &str,
        answer: &Value,
    ) -> Result<Vec<Message>, RecordError> {
        let mut answer = self.part(key, answer, "assistant")?;
        if key != CHOSEN {
            prompt.append(&mut answer);
            return Ok(prompt);
        }
        self.notes.note(Respelling::Chosen);
        let mut shared = 0;
        if answer.first().is_some_and(|first| !first.has_role("assistant")) {
            // The answer repeats its prompt, which is the part that it shares with the rejected
            // conversation.
            self.notes.revisions.note(Revision::SideField);
            let rejected = field(self.record, "rejected");
            let rejected = rejected.and_then(|it| {
                self.in_side_field(|this| this.part("rejected", &it, "assistant")).ok()
            });
            let is_shared = |(ours, theirs): &(&Message, &Message)| ours.fields == theirs.fields;
            shared = answer.iter().zip(rejected.iter().flatten()).take_while(is_shared).count();
            shared = shared.min(answer.len() - 1);
            prompt.truncate(usize::from(prompt.first().is_some_and(|it| it.has_role("system"))));
            prompt.retain(|_| !answer[0].has_role("system"));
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

    /// The messages under `key`, with the record's chosen answer if they end in a question.
    fn with_chosen(
        &mut self,
        key: &str,
        messages: Vec<Message>,
    ) -> Result<Vec<Message>, RecordError> {
        let is_preference = ![CHOSEN, "rejected"].contains(&key);
        let chosen = field(self.record, CHOSEN).filter(|_| is_preference);
        let Some(chosen) = chosen.filter(|it| it.kind() != ValueKind::Bool) else {
            return Ok(messages);
        };
        let chosen = self.number_as_text(chosen);
        let Some(last) = messages.last().filter(|last| last.has_role("assistant")) else {
            return self.answered(messages, CHOSEN, &chosen);
        };
        let content = |message: &Message| field(&message.fields, "content");
        let is_same =
            |chosen: Vec<Message>| chosen.last().is_some_and(|it| content(it) == content(last));
        match self.keys.is_set() || is_same(self.part(CHOSEN, &chosen, "assistant")?) {
            true => Ok(messages),
            false => Err(two_answers(key, "messages_key")),
        }
    }

    /// Reads a field that release 0.1 passed over, so that how it is spelled made no difference then.
    fn in_side_field<T>(
        &mut self,
        read: impl FnOnce(&mut Self) -> Result<T, RecordError>,
    ) -> Result<T, RecordError> {
        let before = self.notes.revisions;
        let outcome = read(self);
        self.notes.revisions = before;
        outcome.map_err(|it| it.by(Revision::DoubtfulExample))
    }

    fn messages(&mut self, name: &str, list: &Value) -> Result<Vec<Message>, RecordError> {
        message::read_all(name, list, &mut self.notes)
    }

    fn number_as_text(&mut self, value: Value) -> Value {
        message::number_as_text(value, &mut self.notes)
    }

    /// Completes a conversation with what the record has beside its messages: a system prompt,
    /// tools and the template's variables. `is_sharegpt` is whether the messages are under ShareGPT's key.
    fn conversation(
        &mut self,
        mut messages: Vec<Message>,
        is_sharegpt: bool,
    ) -> Result<Example, RecordError> {
        let record = self.record;
        self.refuse_media(&messages).map_err(|it| it.by(Revision::DoubtfulExample))?;
        let is_free = |key: &&str| self.keys.prompt_key.as_deref() != Some(key);
        let mut systems =
            SYSTEM_KEYS.into_iter().filter(is_free).filter_map(|it| field(record, it));
        let system = systems.find(|text| text.as_str().is_some_and(|text| !text.is_empty()));
        let opens_with_system = |it: &Message| it.has_role("system") || it.has_role("developer");
        let system = system.filter(|_| messages.first().is_some_and(|it| !opens_with_system(it)));
        // Release 0.1 took only ShareGPT's system prompt.
        let had_room = is_sharegpt && messages.first().is_some_and(|it| !it.has_role("system"));
        let before = had_room.then(|| field(record, "system")).flatten().filter(Value::is_true);
        self.notes.revisions.note_if(system != before, Revision::SideField);
        if let Some(text) = system {
            self.notes.note(Respelling::System);
            messages.insert(0, Message::new("system", text));
        }
        let mut conversation = example::conversation(record, messages, self.bytes)?;
        let variables = &mut conversation.variables;
        if let Some(switch) = field(record, THINKING_SWITCH).as_ref().and_then(message::truth) {
            variables.insert(0, (THINKING_SWITCH.into(), switch.into()));
            self.notes.revisions.note(Revision::ThinkingSwitch);
        }
        let has_tools = variables.iter().any(|(name, _)| name.as_str() == Some("tools"));
        let functions = field(record, "functions").map(|it| decoded(&it));
        let functions = functions.filter(|it| it.kind() == ValueKind::Seq && it.is_true());
        if let Some(functions) = functions.filter(|_| !has_tools) {
            variables.push(("tools".into(), functions));
            self.notes.revisions.note(Revision::Tools);
        }
        for (_, tools) in variables.iter_mut().filter(|(name, _)| name.as_str() == Some("tools")) {
            *tools = call::clean_tools(tools, &mut self.notes);
        }
        let is_wrapped = self.notes.respellings.has(Respelling::Tools);
        self.notes.revisions.note_if(is_wrapped, Revision::Tools);
        Ok(Example::Conversation(conversation))
    }

    /// A message must refer to the medium, because a field `image` may just name a container's image.
    fn refuse_media(&self, messages: &[Message]) -> Result<(), RecordError> {
        let is_given = |key: &&str| field(self.record, key).is_some_and(|it| it.is_true());
        let has_tag = |message: &Message| {
            let content = field(&message.fields, "content").unwrap_or_default();
            content.as_str().is_some_and(|text| MEDIA_TAGS.iter().any(|tag| text.contains(tag)))
        };
        match MEDIA_KEYS.into_iter().find(is_given).filter(|_| messages.iter().any(has_tag)) {
            Some(key) => Err(bad!("its messages refer to {key:?}, {}", message::ONLY_TEXT)),
            None => Ok(()),
        }
    }

    fn is_rejected(&mut self) -> bool {
        let is_side = |key: &&str| self.keys.completion_key.as_deref() != Some(key);
        let label = LABEL_KEYS.into_iter().filter(is_side).find_map(|key| field(self.record, key));
        let label = label.or_else(|| field(self.record, CHOSEN).filter(|it| *it == false.into()));
        let Some(label) = label.filter(|it| message::truth(it) == Some(false)) else {
            return false;
        };
        let is_zero = label.is_number() || label.as_str().is_some_and(|it| it.starts_with('0'));
        self.notes.note_if(is_zero, Respelling::ZeroLabel);
        !is_zero
    }
}

fn two_answers(key: &str, setting: &str) -> RecordError {
    bad!("{key:?} and {CHOSEN:?} give different answers: set {setting} to the one to train on")
        .by(Revision::DoubtfulExample)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;

    fn any_record() -> impl Strategy<Value = serde_json::Value> {
        let words = "user|assistant|gpt|tool_call|function_call|text|thinking|0|false||\\{\\}|\\[\\]|\
                     <think>é|<think></think>\\{\"name\":\"f\"\\}|<tool_call>";
        let keys = "messages|role|from|content|value|type|text|tool_calls|function|function_call|\
                    name|arguments|weight|prompt|completion|chosen|rejected|history|system|tools";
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
        match find(&record, &ExampleKeys::default(), 0).ok()??.example {
            Example::Conversation(it) => {
                Some(it.messages.into_iter().map(|it| it.fields).collect())
            }
            Example::Completion { .. } => None,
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

//! Rewrites messages from any usual spelling to the one that transformers hands to a template.

use minijinja::Value;
use minijinja::value::ValueKind;

use super::call;
use super::notes::Notes;
use crate::ledger::Respelling;
use crate::record::error::{RecordError, bad};
use crate::record::example::{Message, REASONING_KEYS, decoded, describe, field, items, pairs};
use crate::record::python::printed;
use crate::record::revision::{Revision, Revisions};
use crate::text::excerpt;

pub const ONLY_TEXT: &str = "and only text can be trained on: leave such records out with where";

const ROLE_KEYS: [&str; 3] = ["role", "from", "speaker"];
const CONTENT_KEYS: [&str; 3] = ["content", "value", "text"];

/// The role of a message whose content is tool calls. It becomes the assistant's.
const CALL: &str = "tool_call";

/// Each role with its other names.
const ROLES: [(&str, &[&str]); 7] = [
    ("user", &["human", "prompter"]),
    ("assistant", &["gpt", "chatgpt", "bot", "chatbot", "model", "ai", "bard", "bing"]),
    ("system", &[]),
    ("developer", &[]),
    ("tool", &["observation", "function", "function_response", "tool_response", "tool_result"]),
    ("ipython", &[]),
    (CALL, &["function_call", "tool_calls"]),
];

/// The names under `from` that release 0.1 gave their standard role.
const OLDEST_SPEAKERS: [&str; 8] = [
    "human",
    "gpt",
    "chatgpt",
    "bot",
    "model",
    "function_call",
    "observation",
    "function_response",
];

/// The flags of a turn's loss, each with the value that leaves the turn out.
#[rustfmt::skip]
const LOSS_FLAGS: [(&str, bool); 10] = [
    ("weight", false), ("loss", false), ("train", false), ("training", false), ("trainable", false),
    ("loss_weight", false), ("loss_scale", false), ("loss_mask", false), ("step_loss_mask", false),
    ("masked", true),
];
const PARTIAL_LOSS_KEYS: [&str; 4] =
    ["train_detail", "train_details", "training_detail", "training_details"];

pub fn is_message(value: &Value) -> bool {
    let has = |keys: &[&str]| keys.iter().any(|key| field(value, key).is_some());
    has(&ROLE_KEYS) && has(&CONTENT_KEYS)
}

/// Reads the messages of a list. Errors refer to the list as `name`.
pub fn read_all(name: &str, list: &Value, found: &mut Notes) -> Result<Vec<Message>, RecordError> {
    let mut messages: Vec<Message> = Vec::new();
    for (number, given) in (1..).zip(elements(name, &decoded(list), found)?) {
        let given = decoded(&given);
        let exchange = exchange(&given);
        found.note_if(exchange.is_some(), Respelling::Exchanges);
        found.revisions.note_if(exchange.is_some(), Revision::OtherShape);
        for given in exchange.unwrap_or_else(|| vec![given]) {
            let turn = ParsedMessage::read(&given, found);
            let turn = turn.map_err(|it| it.about(format_args!("message {number} of {name}")))?;
            match messages.last_mut() {
                // Calls that follow the assistant's words, or each other, are one turn.
                Some(last) if turn.is_only_calls && last.has_role("assistant") => {
                    let calls = field(&last.fields, "tool_calls").unwrap_or_default();
                    let calls: Value = items(&calls).chain(turn.calls).collect();
                    last.fields = last.with("tool_calls", calls);
                    last.is_answer &= turn.is_trained;
                    found.revisions.note(Revision::StandardSpelling);
                }
                _ => messages.push(turn.into_message(&given)),
            }
        }
    }
    Ok(messages)
}

fn elements(name: &str, list: &Value, found: &mut Notes) -> Result<Vec<Value>, RecordError> {
    let role = ROLE_KEYS.iter().find_map(|key| field(list, key));
    found.revisions.note_if(list.kind() != ValueKind::Seq, Revision::OtherShape);
    match (list.kind(), role) {
        (ValueKind::Seq, _) => Ok(items(list).collect()),
        (ValueKind::Map, Some(roles)) if roles.kind() == ValueKind::Seq => {
            found.note(Respelling::ObjectOfLists);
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
        _ => Err(bad!("{name} is {}, not a list of messages", describe(list))),
    }
}

/// The messages of `["question", "answer"]` or of `{"human": "question", "assistant": "answer"}`.
fn exchange(given: &Value) -> Option<Vec<Value>> {
    let message = |(role, content): (&str, Value)| Message::new(role, content).fields;
    if given.kind() == ValueKind::Seq {
        let is_pair = given.len() == Some(2) && items(given).all(|it| it.as_str().is_some());
        return is_pair
            .then(|| ["user", "assistant"].into_iter().zip(items(given)).map(message))
            .map(Iterator::collect);
    }
    if ROLE_KEYS.iter().any(|key| field(given, key).is_some()) {
        return None;
    }
    let said_by = |role| {
        let is_it = |key: &Value| key.as_str().and_then(known_role) == Some(role);
        pairs(given).find(|(key, text)| is_it(key) && !text.is_none()).map(|(_, it)| (role, it))
    };
    let turns = [said_by("system"), Some(said_by("user")?), Some(said_by("assistant")?)];
    Some(turns.into_iter().flatten().map(message).collect())
}

fn known_role(name: &str) -> Option<&'static str> {
    let is_it = |known: &&str| known.eq_ignore_ascii_case(name.trim());
    ROLES.iter().find(|(role, others)| is_it(role) || others.iter().any(is_it)).map(|it| it.0)
}

/// What one message says.
#[derive(Default)]
struct ParsedMessage {
    role: Value,
    content: Option<Value>,
    reasoning: Option<Value>,
    calls: Vec<Value>,
    is_trained: bool,
    has_unknown_role: bool,
    is_only_calls: bool,
    /// The keys that its role and its content were found under.
    role_key: &'static str,
    content_key: &'static str,
}

impl ParsedMessage {
    fn read(given: &Value, found: &mut Notes) -> Result<Self, RecordError> {
        if given.kind() != ValueKind::Map {
            return Err(bad!("is {}, not an object with a role and a content", describe(given)));
        }
        let first = |keys: [&'static str; 3]| {
            keys.into_iter().find_map(|key| Some((key, field(given, key)?)))
        };
        let role = first(ROLE_KEYS).filter(|(_, role)| role.as_str().is_some());
        let (role_key, name) = role.ok_or("has no string under \"role\" or \"from\"")?;
        let (content_key, content) = first(CONTENT_KEYS).unzip();
        let role = name.as_str().and_then(known_role);
        let content_key = content_key.unwrap_or(CONTENT_KEYS[0]);
        let is_sharegpt = role_key != ROLE_KEYS[0] || content_key != CONTENT_KEYS[0];
        found.note_if(is_sharegpt, Respelling::ShareGpt);
        found.note_if(!is_sharegpt && role.is_some() && role != name.as_str(), Respelling::Role);
        found.note_if(role.is_none(), Respelling::UnknownRole);

        let is_assistant = matches!(role, Some("assistant" | CALL));
        let turn = Self {
            role: if is_assistant { "assistant".into() } else { role.map_or(name, Value::from) },
            reasoning: first(REASONING_KEYS).map(|(_, reasoning)| reasoning),
            is_trained: is_assistant,
            has_unknown_role: role.is_none(),
            role_key,
            content_key,
            ..Self::default()
        };
        found.revisions.note_if(!turn.had_content(given), Revision::OtherShape);
        let turn = turn.fill(given, content, role == Some(CALL), found);
        let turn = turn.map_err(|it| it.by(Revision::DoubtfulExample))?;
        turn.note_revisions(given, &mut found.revisions);
        Ok(turn)
    }

    /// Adds the loss, the content and the calls. `is_call` is whether the role says that the content is calls.
    fn fill(
        mut self,
        given: &Value,
        content: Option<Value>,
        is_call: bool,
        found: &mut Notes,
    ) -> Result<Self, RecordError> {
        self.is_trained = self.is_trained && is_trained(given, found)?;
        match content {
            Some(content) if is_call => self.take_calls(&content, found)?,
            Some(content) => self.take_content(content, found)?,
            None => {}
        }
        for key in ["tool_calls", "function_call"] {
            if let Some(calls) = field(given, key).filter(Value::is_true) {
                found.note_if(key == "function_call", Respelling::Call);
                self.calls.extend(call::clean_calls(&calls, found)?);
            }
        }
        match (&self.content, &self.reasoning) {
            (None, None) if self.calls.is_empty() && self.role_key == "from" => {
                Err("has nothing under \"value\"".into())
            }
            (None, None) if self.calls.is_empty() => Err("has no content".into()),
            _ => Ok(self),
        }
    }

    /// Whether release 0.1 found a role and some content in the message that was `given`.
    fn had_content(&self, given: &Value) -> bool {
        match self.role_key {
            "role" => {
                self.reasoning.is_some()
                    || ["content", "tool_calls"].iter().any(|key| field(given, key).is_some())
            }
            "from" => field(given, "value").is_some_and(|value| {
                let is_call =
                    field(given, "from").is_some_and(|it| it.as_str() == Some("function_call"));
                !is_call || matches!(decoded(&value).kind(), ValueKind::Map | ValueKind::Seq)
            }),
            _ => false,
        }
    }

    /// Notes where the turn differs from what release 0.1 made of the message that was `given`. That
    /// release passed on a message with a `role` as it was, and took only the words from ShareGPT's.
    fn note_revisions(&self, given: &Value, revisions: &mut Revisions) {
        let had_weight = field(given, "weight").is_none_or(|weight| weight.is_true());
        let is_assistant = self.role.as_str() == Some("assistant");
        revisions.note_if(is_assistant && self.is_trained != had_weight, Revision::LossFlag);

        let (name, is_sharegpt) =
            (field(given, self.role_key).unwrap_or_default(), self.role_key == "from");
        let content = field(given, if is_sharegpt { "value" } else { "content" });
        let is_same_content = match content {
            Some(calls) if is_sharegpt && name.as_str() == Some("function_call") => {
                // Templates print the calls, so the order of their keys counts too.
                let functions = self.calls.iter().filter_map(|call| field(call, "function"));
                let before = Value::from(call::one_or_many(decoded(&calls)));
                self.is_only_calls && functions.collect::<Value>().to_string() == before.to_string()
            }
            Some(parts) if self.content.as_ref().is_some_and(|text| is_only_part(&parts, text)) => {
                revisions.note(Revision::SinglePart);
                true
            }
            content => content == self.content,
        };
        let is_same_rest = if is_sharegpt {
            let was_read =
                |key: &str| ["from", "value"].contains(&key) || REASONING_KEYS.contains(&key);
            let mut members = pairs(given).filter(|(_, value)| !value.is_none());
            let has_others = members.any(|(key, _)| !key.as_str().is_some_and(was_read));
            revisions.note_if(has_others, Revision::OtherMembers);
            self.content_key == "value"
        } else {
            let calls = field(given, "tool_calls");
            revisions.note_if(calls.is_some() && self.calls.is_empty(), Revision::EmptyCalls);
            let has_same_calls = self.calls.is_empty() || calls == Some(self.calls.clone().into());
            has_same_calls && field(given, "function_call").is_none()
        };
        let was_renamed =
            is_sharegpt && name.as_str().is_some_and(|it| OLDEST_SPEAKERS.contains(&it));
        let is_same = (name == self.role || was_renamed) && is_same_content && is_same_rest;
        revisions.note_if(!is_same, Revision::StandardSpelling);
    }

    fn take_calls(&mut self, content: &Value, found: &mut Notes) -> Result<(), RecordError> {
        found.note(Respelling::Call);
        let call::WrittenCalls { reasoning, words, calls } = call::WrittenCalls::read(content)?;
        self.calls = call::clean_calls(&calls, found)?;
        if self.calls.is_empty() {
            return Err("has the role of a tool call, and no call".into());
        }
        self.is_only_calls = words.is_empty() && reasoning.is_none() && self.reasoning.is_none();
        self.reasoning = self.reasoning.take().or(reasoning.map(Value::from));
        self.content = Some(words.into());
        Ok(())
    }

    /// Content that is neither text nor parts is data, such as a tool's result, and stays as it is.
    fn take_content(&mut self, content: Value, found: &mut Notes) -> Result<(), RecordError> {
        let is_tool = self.role.as_str() == Some("tool");
        let is_part = |part: &Value| match field(part, "type") {
            Some(kind) if is_tool => kind.as_str().is_some_and(|it| it == "text" || is_media(it)),
            Some(kind) => kind.as_str().is_some(),
            None => !is_tool && (part.as_str().is_some() || field(part, "text").is_some()),
        };
        let is_list = content.kind() == ValueKind::Seq && (content.is_true() || !is_tool);
        if !is_list || !items(&content).all(|part| is_part(&part)) {
            self.content = Some(number_as_text(content, found));
            return Ok(());
        }
        found.note(Respelling::Parts);
        let mut joined = String::new();
        for part in items(&content) {
            let kind = field(&part, "type").map_or("text".to_owned(), |kind| kind.to_string());
            let keys = ["text", "value", "content", &kind];
            let value = keys.iter().find_map(|key| field(&part, key));
            let value = value.or_else(|| part.as_str().map(Value::from));
            let mut text = || match value.clone().map(|it| number_as_text(it, found)) {
                Some(text) if text.as_str().is_some() => Ok(text.to_string()),
                _ => Err(bad!("has a part of type {kind:?} with no string under \"text\"")),
            };
            match kind.as_str() {
                "text" | "input_text" | "output_text" | "refusal" => joined += &text()?,
                "thinking" | "reasoning" => {
                    let before = self.reasoning.take().map_or(String::new(), |it| it.to_string());
                    self.reasoning = Some((before + &text()?).into());
                }
                "tool_call" | "tool_use" => {
                    self.calls.extend(call::clean_calls(value.as_ref().unwrap_or(&part), found)?);
                }
                _ => return Err(bad!("has a part of type {:?}, {ONLY_TEXT}", excerpt(&kind))),
            }
        }
        self.content = Some(joined.into());
        Ok(())
    }

    /// The clean message. The other members of the one that was `given` are kept, in their order.
    fn into_message(self, given: &Value) -> Message {
        let renamed = |(key, value): (Value, Value)| match key.as_str() {
            _ if value.is_none() => None,
            Some("function_call") => None,
            Some(key) if key == self.role_key => Some(("role".into(), value)),
            Some(key) if key == self.content_key => Some(("content".into(), value)),
            _ => Some((key, value)),
        };
        let mut fields: Vec<(Value, Value)> = pairs(given).filter_map(renamed).collect();
        // A key that comes twice keeps its first position and takes its last value.
        fields.push(("role".into(), self.role));
        fields.extend(self.content.map(|content| ("content".into(), content)));
        match self.calls.is_empty() {
            // Some templates take any turn that has the key for a call.
            true => fields.retain(|(key, _)| key.as_str() != Some("tool_calls")),
            false => fields.push(("tool_calls".into(), self.calls.into())),
        }
        if let Some(reasoning) = self.reasoning {
            fields.insert(0, (REASONING_KEYS[1].into(), reasoning.clone()));
            fields.push((REASONING_KEYS[0].into(), reasoning));
        }
        let Self { is_trained, has_unknown_role, .. } = self;
        Message { fields: Value::from_pairs(fields), is_answer: is_trained, has_unknown_role }
    }
}

/// Whether `parts` is a list that holds `text` alone, in the spelling that templates know.
fn is_only_part(parts: &Value, text: &Value) -> bool {
    let is_it = |part: Value| {
        field(&part, "type").is_some_and(|it| it.as_str() == Some("text"))
            && field(&part, "text").as_ref() == Some(text)
    };
    parts.kind() == ValueKind::Seq && parts.len() == Some(1) && items(parts).all(is_it)
}

fn is_media(kind: &str) -> bool {
    ["image", "audio", "video"].iter().any(|medium| kind.contains(medium))
}

fn is_trained(given: &Value, found: &mut Notes) -> Result<bool, RecordError> {
    let is_given = |key: &&str| field(given, key).is_some_and(|it| it.is_true());
    if let Some(key) = PARTIAL_LOSS_KEYS.into_iter().find(is_given) {
        return Err(bad!(
            "has {key:?}, and a turn is trained on as a whole or not at all: \
             give such records as \"input_ids\" with \"labels\", or leave them out with where"
        ));
    }
    let mut is_trained = true;
    for (key, off) in LOSS_FLAGS {
        let Some(flag) = field(given, key) else { continue };
        found.note_if(truth(&flag).is_none(), Respelling::UnusedWeight);
        is_trained &= truth(&flag) != Some(off);
    }
    found.note_if(!is_trained, Respelling::LossFlag);
    Ok(is_trained)
}

/// The truth of a flag that is a boolean, a 0 or a 1, or one of those as a string.
pub fn truth(flag: &Value) -> Option<bool> {
    match flag.to_string().trim().to_ascii_lowercase().as_str() {
        "true" | "1" | "1.0" => Some(true),
        "false" | "0" | "0.0" => Some(false),
        _ => None,
    }
}

pub fn number_as_text(value: Value, found: &mut Notes) -> Value {
    let is_number = value.kind() == ValueKind::Number;
    found.note_if(is_number, Respelling::Number);
    if is_number { printed(&value).to_string().into() } else { value }
}

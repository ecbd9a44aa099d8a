//! Rewrites messages from any usual spelling to the one that transformers hands to a template.

use minijinja::Value;
use minijinja::value::ValueKind;

use super::call;
use crate::ledger::{Respelling, Respellings};
use crate::record::example::{Message, REASONING_KEYS, decoded, describe, field, items, pairs};
use crate::record::python::printed;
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
pub fn read_all(name: &str, list: &Value, found: &mut Respellings) -> Result<Vec<Message>, String> {
    let mut messages: Vec<Message> = Vec::new();
    for (number, given) in (1..).zip(elements(name, &decoded(list), found)?) {
        let given = decoded(&given);
        let exchange = exchange(&given);
        found.note_if(exchange.is_some(), Respelling::Exchanges);
        for given in exchange.unwrap_or_else(|| vec![given]) {
            let turn = Turn::read(&given, found);
            let turn = turn.map_err(|cause| format!("message {number} of {name} {cause}"))?;
            match messages.last_mut() {
                // Calls that follow the assistant's words, or each other, are one turn.
                Some(last) if turn.is_only_calls && last.has_role("assistant") => {
                    let calls = field(&last.fields, "tool_calls").unwrap_or_default();
                    let calls: Value = items(&calls).chain(turn.calls).collect();
                    last.fields = last.with("tool_calls", calls);
                    last.is_answer &= turn.is_trained;
                }
                _ => messages.push(turn.into_message(&given)),
            }
        }
    }
    Ok(messages)
}

fn elements(name: &str, list: &Value, found: &mut Respellings) -> Result<Vec<Value>, String> {
    let role = ROLE_KEYS.iter().find_map(|key| field(list, key));
    match (list.kind(), role) {
        (ValueKind::Seq, _) => Ok(items(list).collect()),
        (ValueKind::Map, Some(roles)) if roles.kind() == ValueKind::Seq => {
            found.note(Respelling::ObjectOfLists);
            let lists: Vec<_> = pairs(list).filter(|(_, it)| it.kind() == ValueKind::Seq).collect();
            if let Some((key, _)) = lists.iter().find(|(_, it)| it.len() != roles.len()) {
                return Err(format!("the list \"{key}\" of {name} is not as long as its roles"));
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
        _ => Err(format!("{name} is {}, not a list of messages", describe(list))),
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
struct Turn {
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

impl Turn {
    fn read(given: &Value, found: &mut Respellings) -> Result<Self, String> {
        if given.kind() != ValueKind::Map {
            return Err(format!("is {}, not an object with a role and a content", describe(given)));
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
        let mut turn = Self {
            role: if is_assistant { "assistant".into() } else { role.map_or(name, Value::from) },
            reasoning: first(REASONING_KEYS).map(|(_, reasoning)| reasoning),
            is_trained: is_assistant && is_trained(given, found)?,
            has_unknown_role: role.is_none(),
            role_key,
            content_key,
            ..Self::default()
        };
        match content {
            Some(content) if role == Some(CALL) => turn.take_calls(&content, found)?,
            Some(content) => turn.take_content(content, found)?,
            None => {}
        }
        for key in ["tool_calls", "function_call"] {
            if let Some(calls) = field(given, key).filter(Value::is_true) {
                found.note_if(key == "function_call", Respelling::Call);
                turn.calls.extend(call::clean_calls(&calls, found)?);
            }
        }
        match (&turn.content, &turn.reasoning) {
            (None, None) if turn.calls.is_empty() && role_key == "from" => {
                Err("has nothing under \"value\"".into())
            }
            (None, None) if turn.calls.is_empty() => Err("has no content".into()),
            _ => Ok(turn),
        }
    }

    fn take_calls(&mut self, content: &Value, found: &mut Respellings) -> Result<(), String> {
        found.note(Respelling::Call);
        let call::Written { reasoning, words, calls } = call::Written::read(content)?;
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
    fn take_content(&mut self, content: Value, found: &mut Respellings) -> Result<(), String> {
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
                _ => Err(format!("has a part of type {kind:?} with no string under \"text\"")),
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
                _ => return Err(format!("has a part of type {:?}, {ONLY_TEXT}", excerpt(&kind))),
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
        // Of equal keys, the first decides the order and the last decides the value.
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

fn is_media(kind: &str) -> bool {
    ["image", "audio", "video"].iter().any(|medium| kind.contains(medium))
}

fn is_trained(given: &Value, found: &mut Respellings) -> Result<bool, String> {
    let is_given = |key: &&str| field(given, key).is_some_and(|it| it.is_true());
    if let Some(key) = PARTIAL_LOSS_KEYS.into_iter().find(is_given) {
        return Err(format!(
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

pub fn number_as_text(value: Value, found: &mut Respellings) -> Value {
    let is_number = value.kind() == ValueKind::Number;
    found.note_if(is_number, Respelling::Number);
    if is_number { printed(&value).to_string().into() } else { value }
}

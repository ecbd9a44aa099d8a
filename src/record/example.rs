//! Records for fine-tuning: conversations, and prompts with their completions.
//!
//! They are parsed into the template engine's values, which keep an object's keys in order.
//! Templates print tools and arguments as JSON, so that order decides token ids.
//!
//! [`Example::find`] reads them as stream version 1 does. Later versions read through `normal`.

use minijinja::Value;
use minijinja::value::ValueKind;

use crate::job::{ExampleKeys, TrainOn};
use crate::ledger::Respellings;

const MESSAGES_KEYS: [&str; 2] = ["messages", "conversations"];
pub const PROMPT_KEY: &str = "prompt";
pub const COMPLETION_KEY: &str = "completion";

/// The keys that are read beside a conversation's messages.
pub const SIDE_KEYS: [&str; 3] = ["tools", "system", "chat_template_kwargs"];

/// Names for an assistant's reasoning, best first. Templates get it under the first two.
pub const REASONING_KEYS: [&str; 3] = ["reasoning_content", "thinking", "reasoning"];

/// A record of which only a part is trained on.
#[derive(Clone, Debug)]
pub enum Example {
    /// A prompt and its completion, which are both strings.
    Completion {
        prompt: Value,
        completion: Value,
        train_on: Option<TrainOn>,
    },
    Conversation(Conversation),
}

#[derive(Clone, Debug, Default)]
pub struct Conversation {
    pub messages: Vec<Message>,
    /// The tools, and whatever else the record gives its template.
    pub variables: Vec<(Value, Value)>,
    /// The size of the record, which bounds what a template may make of it.
    pub bytes: usize,
    pub respellings: Respellings,
    /// The `train_on` of the conversation's entry of `data`, which replaces the job's.
    pub train_on: Option<TrainOn>,
}

#[derive(Clone, Debug)]
pub struct Message {
    /// An object with a `role`, as transformers hands it to a template.
    pub fields: Value,
    /// Whether the message is the assistant's, and neither part of a prompt nor of weight 0.
    pub is_answer: bool,
    /// Whether the role is none of the usual ones, so that a template may well pass over the
    /// message.
    pub has_unknown_role: bool,
}

/// The keys under which a record may hold an example.
#[derive(Clone, Copy)]
pub enum KeySet<'a> {
    Messages(&'a str),
    Pair([&'a str; 2]),
}

impl<'a> KeySet<'a> {
    /// All the sets that a job looks under, best first. Keys that the user has set are the only ones.
    pub fn all(keys: &'a ExampleKeys) -> impl Iterator<Item = Self> {
        let ExampleKeys { messages_key, prompt_key, completion_key } = keys;
        let usual = MESSAGES_KEYS.into_iter().filter(|_| !keys.is_set());
        let pair = Self::Pair([
            prompt_key.as_deref().unwrap_or(PROMPT_KEY),
            completion_key.as_deref().unwrap_or(COMPLETION_KEY),
        ]);
        let has_pair = messages_key.is_none() || prompt_key.is_some() || completion_key.is_some();
        let messages = messages_key.as_deref().into_iter().chain(usual).map(Self::Messages);
        messages.chain(has_pair.then_some(pair))
    }

    pub fn keys(&self) -> &[&'a str] {
        match self {
            Self::Messages(key) => std::slice::from_ref(key),
            Self::Pair(keys) => keys,
        }
    }
}

impl Example {
    /// Gives the example the `train_on` of its entry of `data`. `None` is the job's.
    pub fn set_train_on(&mut self, of_entry: Option<TrainOn>) {
        let (Self::Completion { train_on, .. } | Self::Conversation(Conversation { train_on, .. })) =
            self;
        *train_on = of_entry;
    }

    pub fn has_answer(&self) -> bool {
        match self {
            Self::Completion { .. } => true,
            Self::Conversation(it) => it.messages.iter().any(|message| message.is_answer),
        }
    }

    /// The example in a record of `bytes` bytes, if it has the keys of one, or why the record is
    /// bad.
    pub fn find(record: &Value, keys: &ExampleKeys, bytes: usize) -> Option<Result<Self, String>> {
        KeySet::all(keys).find_map(|set| match set {
            KeySet::Messages(key) => {
                let messages = look_up(record, key)?;
                Some(read_messages(key, &messages, true).and_then(|mut messages| {
                    let system = field(record, "system").filter(|text| text.is_true());
                    if let Some(text) = system
                        && key == MESSAGES_KEYS[1]
                        && messages.first().is_some_and(|first| !first.has_role("system"))
                    {
                        messages.insert(0, Message::new("system", text));
                    }
                    conversation(record, messages, bytes).map(Self::Conversation)
                }))
            }
            KeySet::Pair(keys) => {
                // A null is found too, so that the error can name it.
                let null = |key| record.get_attr(key).ok().filter(Value::is_none);
                let [prompt, completion] =
                    keys.map(|key| look_up(record, key).or_else(|| null(key)));
                Some(read_pair(record, keys, [prompt?, completion?], bytes))
            }
        })
    }
}

impl Message {
    pub fn new(role: &str, content: impl Into<Value>) -> Self {
        let fields = Value::from_pairs([("role", role.into()), ("content", content.into())]);
        Self { fields, is_answer: role == "assistant", has_unknown_role: false }
    }

    /// The message's fields, with `key` set to `value`.
    pub fn with(&self, key: &str, value: Value) -> Value {
        with_field(&self.fields, key, value)
    }

    pub fn has_role(&self, role: &str) -> bool {
        field(&self.fields, "role").is_some_and(|found| found.as_str() == Some(role))
    }

    fn read(given: &Value, may_answer: bool) -> Result<Self, String> {
        let given = &decoded(given);
        if given.kind() != ValueKind::Map {
            return Err(format!("is {}, not an object with a role and a content", describe(given)));
        }
        let mut fields: Vec<_> = pairs(given).filter(|(_, value)| !value.is_none()).collect();
        match (field(given, "role"), field(given, "from")) {
            (Some(role), _) if role.as_str().is_some() => {}
            (None, Some(speaker)) if speaker.as_str().is_some() => {
                fields = from_sharegpt(speaker.as_str().unwrap_or_default(), given)?;
            }
            _ => return Err("has no string under \"role\" or \"from\"".to_owned()),
        }
        if let Some(reasoning) = REASONING_KEYS.iter().find_map(|key| field(given, key)) {
            // Of equal keys, the first decides the order and the last decides the value.
            fields.insert(0, (REASONING_KEYS[1].into(), reasoning.clone()));
            fields.push((REASONING_KEYS[0].into(), reasoning));
        }
        let mut message =
            Self { fields: Value::from_pairs(fields), is_answer: false, has_unknown_role: false };
        let has = |key| field(&message.fields, key).is_some();
        if !has("content") && !has("tool_calls") && !has(REASONING_KEYS[0]) {
            return Err("has no content".to_owned());
        }
        let is_left_out = field(given, "weight").is_some_and(|weight| !weight.is_true());
        message.is_answer = may_answer && !is_left_out && message.has_role("assistant");
        Ok(message)
    }
}

fn from_sharegpt(speaker: &str, given: &Value) -> Result<Vec<(Value, Value)>, String> {
    let content = field(given, "value").ok_or("has nothing under \"value\"")?;
    let role = match speaker {
        "human" => "user",
        "gpt" | "chatgpt" | "bot" | "model" | "function_call" => "assistant",
        "observation" | "function_response" => "tool",
        other => other,
    };
    let mut fields = vec![("role".into(), role.into()), ("content".into(), content.clone())];
    if speaker == "function_call" {
        let calls = decoded(&content);
        let calls = match calls.kind() {
            ValueKind::Map => vec![calls],
            ValueKind::Seq => items(&calls).collect(),
            _ => return Err("is a function_call whose value is not JSON".to_owned()),
        };
        let wrap = |call| Value::from_pairs([("type", "function".into()), ("function", call)]);
        fields[1].1 = "".into();
        fields.push(("tool_calls".into(), calls.into_iter().map(wrap).collect()));
    }
    Ok(fields)
}

fn read_messages(key: &str, given: &Value, may_answer: bool) -> Result<Vec<Message>, String> {
    let list = decoded(given);
    if list.kind() != ValueKind::Seq {
        return Err(format!("{key:?} is {}, not a list of messages", describe(&list)));
    }
    let read = |(number, message): (usize, Value)| {
        Message::read(&message, may_answer)
            .map_err(|cause| format!("message {number} of {key:?} {cause}"))
    };
    (1..).zip(items(&list)).map(read).collect()
}

fn read_pair(
    record: &Value,
    keys: [&str; 2],
    [prompt, completion]: [Value; 2],
    bytes: usize,
) -> Result<Example, String> {
    if prompt.as_str().is_some() && completion.as_str().is_some() {
        return Ok(Example::Completion { prompt, completion, train_on: None });
    }
    let read = |key, part: Value, role| match part.kind() {
        ValueKind::String => Ok(vec![Message::new(role, part)]),
        ValueKind::Seq => read_messages(key, &part, role == "assistant"),
        _ => Err(format!("{key:?} is {}, not a string or a list of messages", describe(&part))),
    };
    let parts = [read(keys[0], prompt, "user")?, read(keys[1], completion, "assistant")?];
    conversation(record, parts.concat(), bytes).map(Example::Conversation)
}

pub fn conversation(
    record: &Value,
    messages: Vec<Message>,
    bytes: usize,
) -> Result<Conversation, String> {
    let side = |key, kind, wanted| {
        let value = field(record, key).map(|value| decoded(&value)).filter(Value::is_true);
        match value {
            Some(value) if value.kind() != kind => {
                Err(format!("{key:?} is {}, not {wanted}", describe(&value)))
            }
            value => Ok(value),
        }
    };
    let more = side("chat_template_kwargs", ValueKind::Map, "an object")?;
    let mut variables: Vec<_> = more.iter().flat_map(pairs).collect();
    if let Some(tools) = side("tools", ValueKind::Seq, "a list")? {
        variables.push(("tools".into(), items(&tools).map(|tool| decoded(&tool)).collect()));
    }
    Ok(Conversation { messages, variables, bytes, ..Conversation::default() })
}

/// An object's member, unless it is missing or null.
pub fn field(object: &Value, key: &str) -> Option<Value> {
    object.get_attr(key).ok().filter(|value| !value.is_undefined() && !value.is_none())
}

/// The member at `key`, in which a dot leads into a nested object or is part of a name.
pub fn look_up(object: &Value, key: &str) -> Option<Value> {
    let within = |(at, _)| look_up(&field(object, &key[..at])?, &key[at + 1..]);
    field(object, key).or_else(|| key.match_indices('.').find_map(within))
}

/// The object with `key` set to `value`. A key that it already has keeps its position.
pub fn with_field(object: &Value, key: &str, value: Value) -> Value {
    Value::from_pairs(pairs(object).chain([(key.into(), value)]))
}

pub fn pairs(object: &Value) -> impl Iterator<Item = (Value, Value)> + use<> {
    object.as_object().and_then(|object| object.try_iter_pairs()).into_iter().flatten()
}

pub fn items(list: &Value) -> impl Iterator<Item = Value> + use<> {
    list.try_iter().into_iter().flatten()
}

/// Parses a value that is a string of JSON. Tables hold lists and objects of varying shape that
/// way.
pub fn decoded(value: &Value) -> Value {
    let json = value.as_str().filter(|text| text.trim_start().starts_with(['[', '{']));
    json.and_then(|json| serde_json::from_str(json).ok()).unwrap_or_else(|| value.clone())
}

pub fn describe(value: &Value) -> &'static str {
    match value.kind() {
        ValueKind::String => "a string",
        ValueKind::Number => "a number",
        ValueKind::Bool => "a boolean",
        ValueKind::Seq => "a list",
        ValueKind::Map => "an object",
        _ => "null",
    }
}

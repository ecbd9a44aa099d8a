//! Records for fine-tuning: conversations, and prompts with their completions.
//!
//! They are parsed into the template engine's values, which keep an object's keys in order.
//! Templates print tools and arguments as JSON, so that order decides token ids.

use minijinja::Value;
use minijinja::value::ValueKind;

use crate::job::{ExampleKeys, IgnoredFields, TrainOn};
use crate::ledger::Respellings;
use crate::text::is_spelling_of;

const MESSAGES_KEYS: [&str; 2] = ["messages", "conversations"];
pub const PROMPT_KEY: &str = "prompt";
pub const COMPLETION_KEY: &str = "completion";
pub const LABEL_KEY: &str = "label";

/// Names for an assistant's reasoning, best first. Templates get it under the first two.
pub const REASONING_KEYS: [&str; 3] = ["reasoning_content", "thinking", "reasoning"];

/// A record of which only a part is trained on.
#[derive(Clone, Debug, PartialEq)]
pub enum Example {
    /// A prompt and its completion, which are both strings.
    Completion {
        prompt: Value,
        completion: Value,
        train_on: Option<TrainOn>,
        ignored: IgnoredFields,
    },
    Conversation(Conversation),
    Pair(Box<PreferencePair>),
}

#[derive(Clone, Debug, PartialEq)]
pub struct PreferencePair {
    /// The chosen side and the rejected one, each with the prompt.
    pub sides: [Example; 2],
    /// How many of their messages are the prompt, if they are conversations.
    pub prompt_messages: usize,
    /// Whether its record has a margin that `ignore_fields` does not name.
    pub has_margin: bool,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Conversation {
    pub messages: Vec<Message>,
    /// The tools, and whatever else the record gives its template.
    pub variables: Vec<(Value, Value)>,
    /// The size of the record, which bounds what a template may make of it.
    pub bytes: usize,
    pub respellings: Respellings,
    /// The `train_on` of the conversation's entry of `data`, which replaces the job's.
    pub train_on: Option<TrainOn>,
    /// What it may lose in a chat template.
    pub ignored: IgnoredFields,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Message {
    /// An object with a `role`, as transformers hands it to a template.
    pub fields: Value,
    /// Whether the message is the assistant's, and neither part of a prompt nor of weight 0.
    pub is_answer: bool,
    /// The weight of an answer's loss.
    pub weight: f32,
}

/// The keys under which a record may hold an example.
#[derive(Clone, Copy)]
pub enum KeySet<'a> {
    Messages(&'a str),
    Pair([&'a str; 2]),
}

impl<'a> KeySet<'a> {
    /// The sets that a job tries, best first. If the user has set keys, no others are tried.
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
        match self {
            Self::Completion { train_on, .. }
            | Self::Conversation(Conversation { train_on, .. }) => *train_on = of_entry,
            // The prompt is told by its ids, so no template need show where the answers are.
            Self::Pair(it) => {
                it.sides.iter_mut().for_each(|it| it.set_train_on(Some(TrainOn::All)))
            }
        }
    }

    /// The example, if it is a conversation, or else a pair's chosen side, if that is one.
    pub fn conversation(&self) -> Option<&Conversation> {
        match self {
            Self::Completion { .. } => None,
            Self::Conversation(it) => Some(it),
            Self::Pair(it) => it.sides[0].conversation(),
        }
    }

    pub fn is_empty(&self) -> bool {
        match self {
            Self::Completion { prompt, completion, .. } => {
                !prompt.is_true() && !completion.is_true()
            }
            Self::Conversation(it) => it.messages.is_empty(),
            Self::Pair(_) => false,
        }
    }

    pub fn has_answer(&self) -> bool {
        match self {
            Self::Completion { .. } | Self::Pair(_) => true,
            Self::Conversation(it) => it.messages.iter().any(|message| message.is_answer),
        }
    }
}

impl Message {
    pub fn new(role: &str, content: impl Into<Value>) -> Self {
        let fields = Value::from_pairs([("role", role.into()), ("content", content.into())]);
        Self { fields, is_answer: role == "assistant", weight: 1.0 }
    }

    pub fn has_role(&self, role: &str) -> bool {
        field(&self.fields, "role").is_some_and(|found| found.as_str() == Some(role))
    }
}

/// An object's member, unless it is missing or null.
pub fn field(object: &Value, key: &str) -> Option<Value> {
    object.get_attr(key).ok().filter(|value| !value.is_undefined() && !value.is_none())
}

/// As `field`, under any spelling of the key, such as camel case.
pub fn member(object: &Value, key: &str) -> Option<Value> {
    let is_it = |(name, value): &(Value, Value)| {
        name.as_str().is_some_and(|name| is_spelling_of(name, key)) && !value.is_none()
    };
    pairs(object).find(is_it).map(|(_, value)| value)
}

/// Whether a value is null, white space, or an empty list or object.
pub fn is_blank(value: &Value) -> bool {
    match value.kind() {
        ValueKind::Bool | ValueKind::Number => false,
        _ => value.as_str().map_or(!value.is_true(), |text| text.trim_start().is_empty()),
    }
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

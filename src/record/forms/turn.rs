//! The conversation that every form is read into, and its spelling for a chat template.

use minijinja::Value;

use crate::record::example::{Message, REASONING_KEYS, field, with_field};

#[derive(Clone, PartialEq)]
pub enum TurnRole {
    System,
    Developer,
    User,
    Assistant,
    Tool,
    Other(Value),
}

#[derive(Clone, PartialEq)]
pub struct Turn {
    pub role: TurnRole,
    /// A string, unless it is a tool's data.
    pub content: Option<Value>,
    pub reasoning: Option<String>,
    pub calls: Vec<ToolCall>,
    /// Whether the turn is the assistant's, and gets the loss.
    pub is_answer: bool,
    pub weight: f32,
    pub joins: Joins,
    /// The other members of its message, which a template may read. They keep their order.
    pub members: Vec<(Value, Value)>,
    /// What the turn says of the whole conversation, such as its tools.
    pub variables: Vec<(Value, Value)>,
}

/// Some forms write the assistant's turn as several messages.
#[derive(Clone, Copy, PartialEq)]
pub enum Joins {
    Nothing,
    /// The message has calls alone, which belong to the assistant's words before it.
    Former,
    /// The message has reasoning alone, which belongs to what the assistant does next.
    Next,
}

#[derive(Clone, PartialEq)]
pub struct ToolCall {
    pub id: Option<Value>,
    pub name: Value,
    pub arguments: Value,
    /// The call and its function, if they had the standard shape. Their other members are kept.
    pub given: Option<[Value; 2]>,
}

/// One piece of a message's content.
pub enum Part {
    Text(String),
    Reasoning(String),
    Calls(Vec<ToolCall>),
    /// What a call gave. Its content may be parts again.
    Result {
        id: Option<Value>,
        name: Option<Value>,
        content: Value,
        is_data: bool,
    },
    /// A piece of a result that is not text.
    Data(Value),
    /// A part without content, such as a mark for a cache.
    Nothing,
}

impl TurnRole {
    pub fn name(&self) -> Value {
        match self {
            Self::System => "system".into(),
            Self::Developer => "developer".into(),
            Self::User => "user".into(),
            Self::Assistant => "assistant".into(),
            Self::Tool => "tool".into(),
            Self::Other(name) => name.clone(),
        }
    }

    /// Whether it is a tool's, under any name that a template may know.
    pub fn gives_results(&self) -> bool {
        match self {
            Self::Other(name) => matches!(name.as_str(), Some("ipython" | "environment")),
            role => *role == Self::Tool,
        }
    }
}

impl Turn {
    pub fn new(role: TurnRole) -> Self {
        Self {
            is_answer: role == TurnRole::Assistant,
            weight: 1.0,
            role,
            content: None,
            reasoning: None,
            calls: Vec::new(),
            joins: Joins::Nothing,
            members: Vec::new(),
            variables: Vec::new(),
        }
    }

    pub fn saying(role: TurnRole, content: impl Into<Value>) -> Self {
        Self { content: Some(content.into()), ..Self::new(role) }
    }

    pub fn calling(calls: Vec<ToolCall>) -> Self {
        Self { calls, joins: Joins::Former, ..Self::saying(TurnRole::Assistant, "") }
    }

    pub fn thinking(reasoning: String) -> Self {
        let reasoning = Some(reasoning).filter(|it| !it.is_empty());
        Self { reasoning, joins: Joins::Next, ..Self::saying(TurnRole::Assistant, "") }
    }

    pub fn text(&self) -> &str {
        self.content.as_ref().and_then(Value::as_str).unwrap_or_default()
    }

    /// Takes in the `next` turn if the two are one, and otherwise gives it back.
    pub fn join(&mut self, mut next: Self) -> Option<Self> {
        let are_assistants = self.role == TurnRole::Assistant && next.role == TurnRole::Assistant;
        if !are_assistants || (self.joins != Joins::Next && next.joins != Joins::Former) {
            return Some(next);
        }
        self.is_answer &= next.is_answer;
        self.calls.append(&mut next.calls);
        if self.joins == Joins::Next {
            let thoughts = Vec::from_iter(self.reasoning.take().into_iter().chain(next.reasoning));
            self.reasoning = (!thoughts.is_empty()).then(|| thoughts.join("\n\n"));
            (self.content, self.members, self.joins) = (next.content, next.members, next.joins);
        }
        None
    }

    /// The message as transformers hands it to a template.
    pub fn into_message(self) -> Message {
        let mut fields = self.members;
        // A key that comes twice keeps its first position and takes its last value.
        fields.push(("role".into(), self.role.name()));
        fields.extend(self.content.map(|content| ("content".into(), content)));
        match self.calls.is_empty() {
            // Some templates take any turn that has the key for a call.
            true => fields.retain(|(key, _)| key.as_str() != Some("tool_calls")),
            false => {
                fields.push(("tool_calls".into(), self.calls.iter().map(ToolCall::value).collect()))
            }
        }
        if let Some(reasoning) = self.reasoning.map(Value::from) {
            fields.insert(0, (REASONING_KEYS[1].into(), reasoning.clone()));
            fields.push((REASONING_KEYS[1].into(), reasoning.clone()));
            fields.push((REASONING_KEYS[0].into(), reasoning));
        }
        Message {
            fields: Value::from_pairs(fields),
            is_answer: self.is_answer,
            weight: self.weight,
        }
    }
}

impl ToolCall {
    /// The call as `{"type": "function", "function": {"name": ..., "arguments": {...}}}`.
    pub fn value(&self) -> Value {
        let (name, arguments) = (self.name.clone(), self.arguments.clone());
        let Some([call, function]) = &self.given else {
            let function = Value::from_pairs([("name", name), ("arguments", arguments)]);
            let id = self.id.clone().map(|id| ("id", id));
            let rest = [("type", "function".into()), ("function", function)];
            return Value::from_pairs(id.into_iter().chain(rest));
        };
        let call = with_field(call, "function", with_field(function, "arguments", arguments));
        // Some templates write only the calls that have a type.
        match field(&call, "type") {
            Some(_) => call,
            None => with_field(&call, "type", "function".into()),
        }
    }
}

//! What a message's text has already, and the template would write a second time.
//!
//! Data in the manner of Hermes has a tool's results between their tags. A server's log may keep an
//! answer's raw text beside the reasoning and the calls that were parsed from it.

use minijinja::Value;

use super::pieces::thought_in;
use super::search::Regions;
use crate::record::example::{Conversation, Message, REASONING_KEYS, field, items, with_field};

const CALL_TAGS: [&str; 2] = ["<tool_call>", "</tool_call>"];
pub const RESULT_TAGS: [[&str; 2]; 3] = [
    ["<tool_response>", "</tool_response>"],
    ["<tool_result>", "</tool_result>"],
    ["<observation>", "</observation>"],
];

/// What a template writes beside the text of a message.
#[derive(Clone, Copy, Default)]
pub struct Additions {
    pub reasoning: bool,
    pub calls: bool,
    /// The tags that it puts around a tool's result.
    pub result_tags: Option<[&'static str; 2]>,
}

impl Additions {
    /// The conversation without its doubles, if it has any.
    pub fn without_doubles(self, given: &Conversation) -> Option<Conversation> {
        given.messages.iter().find_map(|it| self.texts_for(it))?;
        let each = |message: &Message| {
            let with =
                |text| Message { fields: with_field(&message.fields, "content", text), ..*message };
            self.texts_for(message)
                .map_or(vec![message.clone()], |it| it.into_iter().map(with).collect())
        };
        Some(Conversation {
            messages: given.messages.iter().flat_map(each).collect(),
            ..given.clone()
        })
    }

    /// The texts of the messages that take the place of one, if it has a double.
    fn texts_for(self, message: &Message) -> Option<Vec<Value>> {
        let content = field(&message.fields, "content")?;
        let text = content.as_str()?;
        if message.has_role("tool") {
            return Some(between(self.result_tags?, text)?.into_iter().map(Value::from).collect());
        }
        let after = self.reasoning.then(|| after_reasoning(message, text)).flatten();
        let before = self.calls.then(|| before_calls(message, after.unwrap_or(text))).flatten();
        before.or(after).map(|words| vec![words.into()])
    }
}

fn after_reasoning<'a>(message: &Message, text: &'a str) -> Option<&'a str> {
    let reasoning = field(&message.fields, REASONING_KEYS[0])?;
    let (thought, rest) = thought_in(text)?;
    let is_copy =
        reasoning.as_str().is_some_and(|it| !it.is_empty() && it.trim() == text[thought].trim());
    is_copy.then(|| text[rest..].trim_start())
}

fn before_calls<'a>(message: &Message, text: &'a str) -> Option<&'a str> {
    let calls = field(&message.fields, "tool_calls")?;
    let (words, written) = text.split_at(text.find(CALL_TAGS[0])?);
    let written = between(CALL_TAGS, written).filter(|it| Some(it.len()) == calls.len())?;
    let is_copy = |(call, text): (Value, &str)| {
        let function = field(&call, "function").unwrap_or_default();
        let has = |key| {
            let piece = field(&function, key).unwrap_or_default();
            Regions { text, ranges: &[] }.anywhere(&|it| it.data(&piece, 0)).is_some()
        };
        has("name") && has("arguments")
    };
    items(&calls).zip(written).all(is_copy).then(|| words.trim_end())
}

/// What each pair of tags encloses, if the text has nothing else.
fn between<'a>([open, close]: [&str; 2], text: &'a str) -> Option<Vec<&'a str>> {
    let pieces = text.trim().strip_suffix(close)?.split(close);
    pieces.map(|it| Some(it.trim_start().strip_prefix(open)?.trim_matches('\n'))).collect()
}

//! A document's id. Users keep ids in lists and in prepared folders, so these rules never change;
//! docs/internals/stream.md specifies them.

use std::fmt;

use minijinja::Value;
use minijinja::value::ValueKind;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use super::example::{Example, REASONING_KEYS, field, items, pairs};

/// No id is below this, so a line number or a small value of `id_key` is never taken for one.
const LEAST_ID: u64 = 1 << 32;

/// It is a positive int64, and is written in decimal, as in the field `document_ids`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct DocumentId(u64);

impl DocumentId {
    /// The id with this value, if there can be one.
    pub fn new(value: u64) -> Option<Self> {
        (LEAST_ID..1 << 63).contains(&value).then_some(Self(value))
    }

    /// The id that is written as `text`.
    pub fn parse(text: &str) -> Option<Self> {
        Self::new(text.parse().ok()?)
    }

    pub fn value(self) -> u64 {
        self.0
    }

    pub fn of_bytes(bytes: &[u8]) -> Self {
        Self(xxh3_64(bytes) >> 1 | LEAST_ID)
    }

    /// A value of `id_key` that is written like an id is its own. In `exclude` it passes for one, and
    /// would otherwise leave out nothing.
    pub fn of_key(key: &str) -> Self {
        let own = Self::parse(key).filter(|_| !key.starts_with(['0', '+']));
        own.unwrap_or_else(|| Self::of_bytes(key.as_bytes()))
    }

    pub fn of_tokens(tokens: &[i64]) -> Self {
        Self::of_bytes(bytemuck::cast_slice(tokens))
    }

    pub fn of_example(example: &Example) -> Self {
        let mut bytes = Vec::new();
        write_example(example, &mut bytes);
        Self::of_bytes(&bytes)
    }
}

impl fmt::Display for DocumentId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

fn write_example(example: &Example, out: &mut Vec<u8>) {
    match example {
        Example::Completion { prompt, completion, .. } => {
            [prompt, completion].into_iter().for_each(|part| write_value(part, out));
        }
        Example::Conversation(conversation) => {
            for message in &conversation.messages {
                let parts = ["role", REASONING_KEYS[0], "content"];
                let parts = parts.into_iter().filter_map(|key| field(&message.fields, key));
                let calls = field(&message.fields, "tool_calls").unwrap_or_default();
                let calls = items(&calls).filter_map(|call| field(&call, "function"));
                parts.chain(calls).for_each(|part| write_value(&part, out));
            }
        }
        Example::Pair(pair) => pair.sides.iter().for_each(|side| write_example(side, out)),
    }
}

/// Writes what a value holds, and nothing that depends on a file's format: not the order of an
/// object's members, nor those that are null, nor whether a number is an integer.
fn write_value(value: &Value, out: &mut Vec<u8>) {
    match value.kind() {
        ValueKind::Map => {
            let mut members = Vec::from_iter(pairs(value).filter(|(_, it)| !it.is_none()));
            members.sort_by(|a, b| a.0.cmp(&b.0));
            members.iter().flat_map(|(key, it)| [key, it]).for_each(|it| write_value(it, out));
        }
        ValueKind::Seq => items(value).for_each(|item| write_value(&item, out)),
        ValueKind::Number => out.extend(f64::try_from(value.clone()).unwrap_or(0.0).to_le_bytes()),
        ValueKind::Bool => out.push(value.is_true().into()),
        _ => {
            let text = value.as_str().unwrap_or_default();
            out.extend(text.bytes().chain((!text.is_empty()).then_some(0)));
        }
    }
}

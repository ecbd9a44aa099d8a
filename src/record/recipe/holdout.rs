//! `holdout`: the side of each document, by a hash of its content. docs/records.md specifies it.

use minijinja::Value;
use sha2::{Digest, Sha256};

use crate::job::HoldoutSetting;
use crate::record::Content;
use crate::record::example::{Example, field, items};

/// Whether the content is on the side that the job reads.
pub fn keeps(holdout: HoldoutSetting, content: &Content) -> bool {
    hash(content).is_none_or(|hash| (hash < holdout.threshold) == holdout.keeps_validation)
}

/// The hash leaves out all that depends on a file's format, such as the order or the types of a
/// call's arguments.
fn hash(content: &Content) -> Option<u64> {
    let mut hash = Sha256::new();
    let mut add = |value: Option<Value>| {
        hash.update(value.as_ref().and_then(Value::as_str).unwrap_or_default());
        hash.update([0]);
    };
    match content {
        Content::Blank => return None,
        Content::Example(Example::Completion { prompt, completion, .. }) => {
            [prompt, completion].into_iter().for_each(|part| add(Some(part.clone())));
        }
        Content::Example(Example::Conversation(conversation)) => {
            for message in &conversation.messages {
                ["role", "content"].into_iter().for_each(|key| add(field(&message.fields, key)));
                for call in items(&field(&message.fields, "tool_calls").unwrap_or_default()) {
                    add(field(&call, "function").and_then(|function| field(&function, "name")));
                }
            }
        }
        Content::Text(text) => hash.update(text),
        Content::Ids(found) => hash.update(bytemuck::cast_slice::<i64, u8>(found.ids)),
    }
    hash.finalize().first_chunk().copied().map(u64::from_be_bytes)
}

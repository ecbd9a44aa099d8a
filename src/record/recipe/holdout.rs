//! `holdout`: the side of each record, by a hash. docs/internals/records.md specifies it.

use minijinja::Value;
use minijinja::value::ValueKind;
use sha2::{Digest, Sha256};

use super::expression::{Expression, Wanted};
use crate::error::Result;
use crate::job::{HoldoutBy, HoldoutSetting};
use crate::record::example::{Example, Message, field, items, pairs};
use crate::record::revision::Revision;
use crate::record::{Content, LeftOut, Record};

/// The rules of reading that change the whole content of an example.
const REWRITING: [Revision; 4] =
    [Revision::SideField, Revision::StandardSpelling, Revision::SinglePart, Revision::NanIsNull];

pub struct Holdout {
    setting: HoldoutSetting,
    /// The expression of `holdout_by`.
    pub by: Option<Expression>,
    /// Whether a document's whole content is hashed, after any template.
    is_by_content: bool,
}

impl Holdout {
    pub fn compile(setting: HoldoutSetting, by: &HoldoutBy) -> Result<Self> {
        let compile = |source| Expression::compile("holdout_by", source, Wanted::Value);
        let is_by_content = *by == HoldoutBy::Content;
        Ok(Self { setting, by: by.expression().map(compile).transpose()?, is_by_content })
    }

    /// Whether it divides examples and the output of templates otherwise than release 0.2 did.
    pub fn is_default(&self) -> bool {
        self.by.is_none() && !self.is_by_content
    }

    /// Leaves a record out if `values` put it on the other side.
    pub fn judge_by(&self, record: &mut Record, values: impl IntoIterator<Item = Value>) {
        let mut hash = Sha256::new();
        add_all(&mut hash, values.into_iter());
        self.settle(record, hash);
    }

    /// Leaves a record out if its content puts it on the other side.
    pub fn judge(&self, record: &mut Record) {
        let mut hash = Sha256::new();
        match record.content {
            Content::Blank => return,
            Content::Text(text) => hash.update(text),
            Content::Ids(found) => hash.update(bytemuck::cast_slice::<i64, u8>(found.ids)),
            Content::Example(example) => match first_prompt(example) {
                Some(prompt) if !self.is_by_content => add(&mut hash, &prompt),
                _ => {
                    add_example(&mut hash, example);
                    let is_rewritten = REWRITING.iter().any(|&rule| record.revisions.has(rule));
                    record.revisions.note_if(is_rewritten, Revision::OtherHash);
                }
            },
        }
        self.settle(record, hash);
    }

    fn settle(&self, record: &mut Record, hash: Sha256) {
        let hash = u64::from_be_bytes(*hash.finalize().first_chunk().expect("it has 32 bytes"));
        if (hash < self.setting.threshold) != self.setting.keeps_validation {
            record.left_out = Some(LeftOut::HeldOut);
            record.revisions.forget(Revision::BadAnswer);
            record.revisions.forget(Revision::Unpacked);
        }
    }
}

/// What all records of one conversation share, and all answers to one question. A system message
/// would not do, as a whole data set may share it.
fn first_prompt(example: &Example) -> Option<Value> {
    let messages = match example {
        Example::Completion { prompt, .. } => return Some(prompt.clone()).filter(Value::is_true),
        Example::Conversation(it) => &it.messages,
        Example::Pair(it) => return first_prompt(&it.sides[0]),
    };
    // Those who ask may have a role of their own, such as "customer".
    let asks =
        |it: &&Message| !["system", "developer", "assistant"].iter().any(|role| it.has_role(role));
    let prompts =
        messages.iter().filter(|it| it.has_role("user")).chain(messages.iter().filter(asks));
    prompts.filter_map(|message| field(&message.fields, "content")).find(Value::is_true)
}

/// The hash leaves out all that depends on a file's format, such as the order or the types of a
/// call's arguments.
fn add_example(hash: &mut Sha256, example: &Example) {
    let mut add = |value: Option<Value>| {
        hash.update(value.as_ref().and_then(Value::as_str).unwrap_or_default());
        hash.update([0]);
    };
    match example {
        Example::Pair(it) => it.sides.iter().for_each(|side| add_example(hash, side)),
        Example::Completion { prompt, completion, .. } => {
            [prompt, completion].into_iter().for_each(|part| add(Some(part.clone())));
        }
        Example::Conversation(conversation) => {
            for message in &conversation.messages {
                ["role", "content"].into_iter().for_each(|key| add(field(&message.fields, key)));
                for call in items(&field(&message.fields, "tool_calls").unwrap_or_default()) {
                    add(field(&call, "function").and_then(|function| field(&function, "name")));
                }
            }
        }
    }
}

/// A value hashes alike in every format: 7, 7.0 and the cell `7` agree, and so do objects whose
/// members have another order, or are null where others lack them.
fn add(hash: &mut Sha256, value: &Value) {
    match value.kind() {
        ValueKind::String => hash.update(value.as_str().unwrap_or_default()),
        ValueKind::None | ValueKind::Undefined => {}
        ValueKind::Seq | ValueKind::Iterable => add_all(hash, items(value)),
        ValueKind::Map => {
            let mut members = Vec::from_iter(pairs(value).filter(|(_, it)| !it.is_none()));
            members.sort();
            add_all(hash, members.into_iter().flat_map(<[Value; 2]>::from));
        }
        _ => {
            let text = crate::record::python::printed(value).to_string();
            hash.update(text.strip_suffix(".0").unwrap_or(&text));
        }
    }
}

fn add_all(hash: &mut Sha256, values: impl Iterator<Item = Value>) {
    for (at, value) in values.enumerate() {
        hash.update(&[0][..at.min(1)]);
        add(hash, &value);
    }
}

//! Records that can be read in two ways: as their text or their ids, and as an example.
//!
//! The first way trains on the prompt too. Plain text must stay fast, so its keys only leave a mark
//! here, and a record is looked at only if they could be an example's.

use minijinja::Value;

use super::keys::{CHOSEN, MESSAGES_KEYS, QUESTIONS};
use super::list::is_conversation;
use super::shape::ValueShape;
use crate::job::{IgnoredFields, TEXT_KEY};
use crate::record::error::{RecordError, bad};
use crate::record::example::{COMPLETION_KEY, PROMPT_KEY, field, is_blank, items};
use crate::record::ids::{IDS_KEY, LABELS_KEY, LOSS_MASK_KEYS};
use crate::record::revision::Revision;

/// The kinds of keys that a record has beside its text.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Rivals {
    messages: bool,
    question: bool,
    answer: bool,
    pub ids: bool,
}

impl Rivals {
    #[inline]
    pub fn with(self, key: &str) -> Self {
        match key {
            "messages" | "conversations" | "conversation" | "contents" => {
                Self { messages: true, ..self }
            }
            PROMPT_KEY | "instruction" | "query" | "input" => Self { question: true, ..self },
            COMPLETION_KEY | "output" | "response" | CHOSEN => Self { answer: true, ..self },
            IDS_KEY => Self { ids: true, ..self },
            _ => self,
        }
    }

    /// Whether a CSV file's column of this `name` is needed to tell.
    pub fn need(name: &str) -> bool {
        Self::default().with(name) != Self::default()
            || name == LABELS_KEY
            || LOSS_MASK_KEYS.contains(&name)
    }

    /// Whether a record that would be read from `key` needs a closer look.
    pub fn are_possible(self, key: &str) -> bool {
        self.messages || (self.question && self.answer) || (self.ids && key != IDS_KEY)
    }
}

/// Refuses a `record` that would be read from `key`, if it holds an example too.
pub fn check_record(record: &Value, key: &str, ignored: &IgnoredFields) -> Result<(), RecordError> {
    let leaves_out = |name: &str, it: Value| match name == LABELS_KEY {
        true => i64::try_from(it).is_ok_and(i64::is_negative),
        false => !it.is_true(),
    };
    check(key, ignored, &|name, wanted| {
        field(record, name).is_some_and(|value| match wanted {
            RivalKind::Messages => is_conversation(&value),
            RivalKind::Anything => !is_blank(&value),
            RivalKind::Mask => {
                let list = value.as_str().and_then(|json| serde_json::from_str(json).ok());
                items(&list.unwrap_or(value)).any(|it| leaves_out(name, it))
            }
        })
    })
}

/// The same for a table, by the `shape` of each of its columns.
pub fn check_table(
    shape: &dyn Fn(&str) -> Option<ValueShape>,
    key: &str,
    ignored: &IgnoredFields,
) -> Result<(), RecordError> {
    check(key, ignored, &|name, wanted| {
        shape(name).is_some_and(|shape| match (wanted, shape) {
            (RivalKind::Anything, _) => true,
            // Under the other keys, a string is more likely an id or a page.
            (RivalKind::Messages, ValueShape::Text | ValueShape::Bytes) => {
                MESSAGES_KEYS[..2].contains(&name)
            }
            _ => shape.is_nested(),
        })
    })
}

#[derive(Clone, Copy)]
enum RivalKind {
    Messages,
    Anything,
    /// A list that leaves some tokens out of the loss.
    Mask,
}

fn check(
    key: &str,
    ignored: &IgnoredFields,
    has: &dyn Fn(&str, RivalKind) -> bool,
) -> Result<(), RecordError> {
    let mask =
        LOSS_MASK_KEYS.iter().chain(&[LABELS_KEY]).copied().find(|it| has(it, RivalKind::Mask));
    let has = |name: &str, wanted| has(name, wanted) && !ignored.has(name);
    let mask = mask.filter(|_| has(IDS_KEY, RivalKind::Anything));
    let list = MESSAGES_KEYS.into_iter().find(|it| has(it, RivalKind::Messages));
    let pairs = QUESTIONS
        .iter()
        .map(|it| (it.0, it.1))
        .chain([(PROMPT_KEY, &[COMPLETION_KEY, CHOSEN][..])]);
    let pair = pairs
        .filter(|it| has(it.0, RivalKind::Anything))
        .flat_map(|it| it.1)
        .find(|it| has(it, RivalKind::Anything));
    let cause = match (list.or(pair.copied()), mask) {
        (_, Some(_)) if key == IDS_KEY => return Ok(()),
        (Some(rival), _) if key == IDS_KEY => bad!(
            "it has both {IDS_KEY:?} and {rival:?}, and no mask of the loss: to train on the answers, \
             set messages_key, or prompt_key and completion_key; to train on all the ids, add \
             {rival:?} to ignore_fields"
        ),
        (Some(rival), _) => {
            let setting = match list {
                Some(list) => format!("set messages_key to {list:?}"),
                None => format!("add {TEXT_KEY:?} to ignore_fields"),
            };
            bad!(
                "it has both {TEXT_KEY:?} and {rival:?}: to train on the answers, {setting}; to train \
                 on all of the text, set text_key to {TEXT_KEY:?}"
            )
        }
        (None, Some(mask)) if !ignored.has(mask) => bad!(
            "it has both {TEXT_KEY:?} and {IDS_KEY:?} with {mask:?}: to keep that loss, set text_key \
             to {IDS_KEY:?}; to train on all of the text, set it to {TEXT_KEY:?}"
        ),
        _ => return Ok(()),
    };
    Err(cause.by(Revision::Account).never_skipped())
}

//! The control tokens that a conversation only quotes, told apart from those that its template writes.
//!
//! Each gets a mark inside it before the conversation is rendered, and the marks show where they are.

use minijinja::Value;
use minijinja::value::ValueKind;

use super::template::TrainedText;
use crate::record::RecordError;
use crate::record::example::{Conversation, Message, field, items, pairs};
use crate::text::cut_at;
use crate::tokenize::controls::ControlTokens;

/// These pass through `tojson`, any quoting and a change of case, and no number has them. The first
/// does not come again, so no two marks can overlap.
const MARK: &str = "7_305918264_0139";

/// The conversation with a mark in each control token, or `None` if it spells none.
pub fn marked(conversation: &Conversation, controls: &ControlTokens) -> Option<Conversation> {
    let Conversation { messages, variables, .. } = conversation;
    let mut values = messages.iter().map(|it| &it.fields).chain(variables.iter().map(|it| &it.1));
    if !values.any(|value| spells_any(value, controls)) {
        return None;
    }
    let mut marked = conversation.clone();
    let values = marked.messages.iter_mut().map(|it| &mut it.fields);
    for value in values.chain(marked.variables.iter_mut().map(|it| &mut it.1)) {
        *value = with_marks(value, controls);
    }
    Some(marked)
}

/// Refuses a conversation whose messages already have what a template puts around them.
pub fn refuse_if_rendered(
    conversation: &Conversation,
    controls: &ControlTokens,
) -> Result<(), RecordError> {
    let check = |message: &Message| {
        let content = field(&message.fields, "content").unwrap_or_default();
        let of_part = |part: Value| field(&part, "text")?.as_str().map(str::to_owned);
        let text = content.as_str().map(str::to_owned);
        let text = text.unwrap_or_else(|| items(&content).filter_map(of_part).collect());
        match message.has_role("assistant") {
            true => controls.spelled_in(&text).refuse_if_rendered(),
            false => controls.spelled_in(&text).refuse_if_turn(),
        }
    };
    (conversation.messages.iter().zip(1..)).try_for_each(|(message, number)| {
        check(message).map_err(|cause| cause.about(format_args!("message {number}")))
    })
}

/// What a marked conversation has become, without its marks, and the offset of each.
pub fn unmarked((text, spans): TrainedText) -> (TrainedText, Vec<usize>) {
    let marks: Vec<_> = text.match_indices(MARK).map(|(at, _)| at).collect();
    let moved = |offset: usize| {
        let before = marks.partition_point(|&mark| mark + MARK.len() <= offset);
        marks.get(before).map_or(offset, |&next| next.min(offset)) - before * MARK.len()
    };
    let spans = spans.iter().map(|span| moved(span.start)..moved(span.end)).collect();
    ((text.replace(MARK, ""), spans), marks.iter().map(|&mark| moved(mark)).collect())
}

/// An error about a marked conversation, without the marks in what it quotes.
pub fn unmarked_error(error: RecordError) -> RecordError {
    // An excerpt may end within a mark.
    let without_start = |cause: String, len| cause.replace(&format!("{}...", &MARK[..len]), "...");
    error.reworded(|cause| (1..MARK.len()).rev().fold(cause.replace(MARK, ""), without_start))
}

fn spells_any(value: &Value, controls: &ControlTokens) -> bool {
    match (value.as_str(), value.kind()) {
        (Some(text), _) => !controls.spelled_in(text).offsets().is_empty(),
        (_, ValueKind::Seq) => items(value).any(|item| spells_any(&item, controls)),
        (_, ValueKind::Map) => pairs(value)
            .any(|(key, member)| spells_any(&key, controls) || spells_any(&member, controls)),
        _ => false,
    }
}

fn with_marks(value: &Value, controls: &ControlTokens) -> Value {
    let mark = |value: Value| with_marks(&value, controls);
    match (value.as_str(), value.kind()) {
        (Some(text), _) => {
            // A text that has the mark itself gets one inside that, and so keeps its own.
            let mut offsets = controls.spelled_in(text).offsets();
            offsets.extend(text.match_indices(MARK).map(|(at, _)| at + 1));
            offsets.sort_unstable();
            cut_at(text, &offsets).collect::<Vec<_>>().join(MARK).into()
        }
        (_, ValueKind::Seq) => items(value).map(mark).collect(),
        (_, ValueKind::Map) => {
            Value::from_pairs(pairs(value).map(|(key, member)| (mark(key), mark(member))))
        }
        _ => value.clone(),
    }
}

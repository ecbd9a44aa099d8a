//! The fields of a record that examples are read from, and the columns that a table needs for them.

use super::flags::may_list_flags;
use super::shape::ValueShape;
use super::unknown::{Beside, may_judge, names_medium};
use crate::job::ExampleKeys;
use crate::ledger::Respelling;
use crate::record::example::{COMPLETION_KEY, KeySet, PROMPT_KEY};
use crate::text::is_spelling_of;

/// Release 0.1 read the first two, and 0.2 the first three.
pub const MESSAGES_KEYS: [&str; 4] = ["messages", "conversations", "conversation", "contents"];
pub const INSTRUCTION: &str = "instruction";
pub const INPUT: &str = "input";
pub const CHOSEN: &str = "chosen";
pub const REJECTED: &str = "rejected";
/// The lead that a reward model is to give the chosen side.
pub const MARGIN: &str = "margin";
pub const HISTORY: &str = "history";
pub const THINKING_SWITCH: &str = "enable_thinking";

/// A question's key, and those of its answer. Unlike a prompt, a question is the user's turn.
pub const QUESTIONS: [(&str, &[&str], Respelling); 3] = [
    (INSTRUCTION, &["output", "response", CHOSEN], Respelling::Alpaca),
    ("query", &["response", CHOSEN], Respelling::Query),
    (INPUT, &["output"], Respelling::Input),
];

/// The keys of the text that an instruction refers to.
pub const CONTEXT_KEYS: [&str; 2] = [INPUT, "context"];
/// Release 0.2 read the first two.
pub const SYSTEM_KEYS: [&str; 4] =
    ["system", "system_prompt", "system_message", "system_instruction"];
pub const MEDIA_KEYS: [&str; 6] = ["images", "image", "videos", "video", "audios", "audio"];

/// What a known field holds.
#[derive(Clone, Copy, PartialEq)]
pub enum Holds {
    Messages,
    /// A system prompt, a question or its context, tools or calls.
    Prompt,
    Reasoning,
    Answer,
    /// The answer if the turns end in a question, and otherwise a reference to check theirs by.
    Reference,
    Weight,
    /// Something that is read if it is there, and is no loss if it is not read.
    Option,
}

#[rustfmt::skip]
const KNOWN: [(Holds, &[&str]); 8] = [
    (Holds::Messages, &MESSAGES_KEYS),
    (Holds::Prompt, &SYSTEM_KEYS),
    (Holds::Prompt, &[
        PROMPT_KEY, INSTRUCTION, "instructions", "query", "question", INPUT, "context", "documents",
        HISTORY, "tools", "functions", "tool_calls", "function_call", "function_calls",
        "preamble", "chat_history", "conversation_history", "passage", "choices", "options",
    ]),
    (Holds::Reasoning, &["reasoning_content", "thinking", "reasoning", "thought", "thoughts", "cot"]),
    (Holds::Answer, &[COMPLETION_KEY, "output", "response"]),
    (Holds::Reference, &["answer", "answers", "target"]),
    (Holds::Weight, &["weight", "loss_weight", "loss_scale", "sample_weight"]),
    (Holds::Option, &[
        CHOSEN, "rejected", "label", "kto_tag", "tool_config", "chat_template_kwargs", THINKING_SWITCH,
    ]),
];

/// The usual spelling of a known field's name, and what it holds.
pub fn known(name: &str) -> Option<(&'static str, Holds)> {
    let mut all = KNOWN.iter().flat_map(|&(holds, keys)| keys.iter().map(move |&key| (key, holds)));
    all.find(|(key, _)| is_spelling_of(name, key))
}

/// The columns that a table's examples are read from.
pub struct ExampleColumns<'a> {
    /// The keys that release 0.2 read.
    older: Vec<&'a str>,
    /// The columns under other names that may hold content.
    unknown: Vec<String>,
}

impl<'a> ExampleColumns<'a> {
    /// `None` if a table with columns of these `names` holds no examples.
    pub fn among(
        names: &[&str],
        keys: &'a ExampleKeys,
        shape: &dyn Fn(&str) -> Option<ValueShape>,
    ) -> Option<Self> {
        let mut sets: Vec<Vec<&str>> = KeySet::all(keys).map(|it| it.keys().into()).collect();
        if keys.completion_key.is_none() && keys.messages_key.is_none() {
            sets.push(vec![keys.prompt_key.as_deref().unwrap_or(PROMPT_KEY), CHOSEN]);
        }
        if !keys.is_set() {
            sets.extend([MESSAGES_KEYS[2], CHOSEN].map(|key| vec![key]));
            for (question, answers, _) in QUESTIONS {
                sets.extend(answers.iter().map(|answer| vec![question, answer]));
            }
        }
        let has = |key: &&str| names.iter().any(|name| holds(name, key));
        let has_any_spelling = |key: &&str| {
            has(key) || names.iter().any(|name| known(name).is_some_and(|it| it.0 == *key))
        };
        let is_list = |name: &str| shape(name).is_some_and(ValueShape::is_nested);
        let is_new_list = |name: &&str| [MESSAGES_KEYS[3], INPUT].contains(name) && is_list(name);
        let has_set = sets.iter().any(|set| set.iter().all(has_any_spelling));
        if !has_set && (keys.is_set() || !names.iter().any(is_new_list)) {
            return None;
        }
        let is_pair = |set: &Vec<&str>| set.len() == 2 && set.iter().all(has_any_spelling);
        let beside = if sets.iter().any(is_pair) { Beside::Pair } else { Beside::Whole };
        let unknown = unknown_among(names, beside, shape);
        sets.retain(|set| set[0] != INPUT || keys.is_set());
        sets.retain(|set| set.iter().all(has));
        let mut older = sets.concat();
        older.extend(CONTEXT_KEYS.iter().filter(|_| sets.iter().any(|set| set[0] == INSTRUCTION)));
        if !older.is_empty() {
            older.extend([&SYSTEM_KEYS[..2], &MEDIA_KEYS, &[CHOSEN, "rejected", HISTORY]].concat());
            older.extend([
                "label",
                "kto_tag",
                "tools",
                "functions",
                "chat_template_kwargs",
                THINKING_SWITCH,
            ]);
        }
        older.extend(keys.given());
        Some(Self { older, unknown })
    }

    /// The same for a job that reads preference pairs.
    pub fn of_pairs(
        names: &[&str],
        keys: &'a ExampleKeys,
        shape: &dyn Fn(&str) -> Option<ValueShape>,
    ) -> Option<Self> {
        let has = |key| names.iter().any(|name| is_spelling_of(name, key));
        let mut unknown = unknown_among(names, Beside::Whole, shape);
        unknown.push(MARGIN.into());
        let older = [CHOSEN, REJECTED, PROMPT_KEY].into_iter().chain(keys.given()).collect();
        (has(CHOSEN) && has(REJECTED)).then_some(Self { older, unknown })
    }

    pub fn reads(&self, name: &str) -> bool {
        known(name).is_some()
            || self.older.iter().any(|key| holds(name, key))
            || self.unknown.iter().any(|it| it == name)
    }

    /// Whether a column that is read counts towards the size of a block. Those that release 0.2 did
    /// not read must move no block's end.
    pub fn measures(&self, name: &str) -> bool {
        self.older.is_empty() || self.older.iter().any(|key| holds(name, key))
    }
}

/// The columns that the account of a record must see.
fn unknown_among(
    names: &[&str],
    beside: Beside,
    shape: &dyn Fn(&str) -> Option<ValueShape>,
) -> Vec<String> {
    let may_be_lost = |name: &&&str| match shape(name) {
        // Two columns of one name could not be read, such as a spreadsheet's spare ones.
        _ if names.iter().filter(|it| it == name).count() > 1 => false,
        Some(ValueShape::Bytes | ValueShape::NestedBytes) => names_medium(name),
        _ if names_medium(name) || may_list_flags(name) || may_judge(name, names) => true,
        None | Some(ValueShape::Text | ValueShape::NestedText) => beside.may_lose(name),
        Some(_) => false,
    };
    names.iter().filter(may_be_lost).map(|it| it.to_string()).collect()
}

/// Whether `key` is the field or the column `name`, or lies within it.
pub fn holds(name: &str, key: &str) -> bool {
    key.strip_prefix(name).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
}

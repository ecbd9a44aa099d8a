//! The pieces of a message, and the search for each in a rendered text.

use std::ops::Range;

use memchr::memmem;
use minijinja::Value;
use minijinja::value::ValueKind;

use super::search::Regions;
use super::sought::Sought;
use super::tools::find_tools;
use crate::record::Revision;
use crate::record::error::RecordError;
use crate::record::example::{Message, REASONING_KEYS, field, is_blank, items, pairs};
use crate::record::forms::{Beside, is_known_member, olmo};
use crate::text::excerpt;

/// The tags between which an answer's text may begin with its reasoning.
const THOUGHT_TAGS: [[&str; 2]; 4] = [
    ["<think>", "</think>"],
    ["[THINK]", "[/THINK]"],
    ["<|channel>", "<channel|>"],
    ["<seed:think>", "</seed:think>"],
];

/// Members with content that a template may write anywhere.
#[rustfmt::skip]
const SIDE_KEYS: [&str; 10] = [
    olmo::TOOLS_KEYS[0], olmo::TOOLS_KEYS[1], "tool_responses", "tool_results", "context", "documents",
    "images", "videos", "attachments", "toolInvocations",
];

/// Shorter reasoning could be a part of any header.
const LEAST_THOUGHT_BYTES: usize = 4;

pub struct MessagePieces<'a> {
    fields: &'a Value,
    number: usize,
    role: Value,
    content: Option<Value>,
    /// The reasoning with which the text begins, and the start of the rest.
    thought: (Range<usize>, usize),
    reasoning: Option<Value>,
    calls: Option<Value>,
    written_calls: Option<Value>,
}

/// Where the pieces of a message end.
pub struct Ends {
    /// No later message's piece lies before this.
    pub least: usize,
    /// It is `None` if none of the pieces was looked for.
    pub last: Option<usize>,
}

impl<'a> MessagePieces<'a> {
    pub fn of(Message { fields, .. }: &'a Message, number: usize) -> Self {
        let get = |key| field(fields, key).filter(|it| !is_blank(it));
        let (role, content) = (get("role").unwrap_or_default(), get("content"));
        let answer =
            content.as_ref().and_then(Value::as_str).filter(|_| role.as_str() == Some("assistant"));
        Self {
            fields,
            number,
            thought: answer.and_then(thought_in).unwrap_or_default(),
            role,
            content,
            reasoning: get(REASONING_KEYS[0]),
            calls: get("tool_calls"),
            written_calls: get(olmo::CALLS_KEY),
        }
    }

    pub fn role(&self) -> &str {
        self.role.as_str().unwrap_or_default()
    }

    fn has_calls(&self) -> bool {
        self.calls.is_some() || self.written_calls.is_some()
    }

    /// Whether it has anything but reasoning.
    pub fn says_something(&self) -> bool {
        self.has_calls() || self.has_words()
    }

    fn has_words(&self) -> bool {
        self.content.as_ref().is_some_and(|it| it.as_str().is_none()) || !self.texts()[2].is_empty()
    }

    pub fn has_reasoning(&self) -> bool {
        self.texts()[..2].iter().any(|text| !text.is_empty())
    }

    /// The reasoning under its own key, the reasoning with which the text begins, and the rest of that.
    fn texts(&self) -> [&str; 3] {
        let [reasoning, text] = [&self.reasoning, &self.content]
            .map(|it| it.as_ref().and_then(Value::as_str).unwrap_or_default());
        [reasoning, &text[self.thought.0.clone()], &text[self.thought.1..]].map(str::trim)
    }

    /// Finds the pieces from `from` on. `is_owed` tells for each of the two kinds of reasoning whether
    /// the template must write it. What the job may lose is looked for only where a stop token
    /// must follow it, as it could be found in a later message.
    pub fn find(
        &self,
        sought: Sought,
        from: usize,
        is_owed: [bool; 2],
    ) -> Result<Ends, RecordError> {
        let (role, [reasoning, thought, words]) = (self.role(), self.texts());
        let mut thought_end = None;
        for (piece, is_owed) in [reasoning, thought].into_iter().zip(is_owed) {
            if is_owed && !piece.is_empty() && !sought.ignored.has("reasoning") {
                // Reasoning that is lost must not be found in the words that repeat it.
                let search = |it: Regions| {
                    let end = it.words(piece, from)?;
                    (it.words(words, end).is_some() || it.words(words, from).is_none())
                        .then_some(end)
                };
                thought_end = thought_end.max(sought.find(
                    "reasoning",
                    &|| self.name("the reasoning"),
                    &search,
                )?);
            }
        }
        let start = thought_end.unwrap_or(from);
        let is_sought = !sought.ignored.has(role) || (sought.is_wanted && !self.has_calls());
        let words_end = match self
            .content
            .as_ref()
            .filter(|it| is_sought && (!words.is_empty() || it.as_str().is_none()))
        {
            Some(content) => {
                let is_data = content.as_str().is_none() || ["tool", "ipython"].contains(&role);
                let search = |it: Regions| {
                    if is_data { it.data(content, start) } else { it.words(words, start) }
                };
                sought.find(role, &|| self.name(&self.kind_of_words()), &search)?
            }
            None => None,
        };
        let calls_end = match sought.is_wanted || !sought.ignored.has("tool_calls") {
            true => self.find_calls(sought, start)?,
            false => None,
        };
        self.find_side_members(sought)?;
        // Some templates write a turn's words after the results of its calls.
        let least = words_end.into_iter().chain(calls_end).min().unwrap_or(start);
        Ok(Ends { least, last: thought_end.max(words_end).max(calls_end) })
    }

    /// A template may drop an earlier answer's reasoning. It may not write it into the `header`, which
    /// gets no loss and is searched from `from` on.
    pub fn check_reasoning(
        &self,
        sought: Sought,
        header: Regions,
        from: usize,
    ) -> Result<(), RecordError> {
        for piece in self.texts()[..2].iter().filter(|it| it.len() >= LEAST_THOUGHT_BYTES) {
            if header.words(piece, from).is_some() {
                sought.find("reasoning", &|| self.name("the reasoning"), &|it| {
                    it.words(piece, from)
                })?;
            }
        }
        Ok(())
    }

    fn find_calls(&self, sought: Sought, from: usize) -> Result<Option<usize>, RecordError> {
        let mut end = None;
        for function in self.calls.iter().flat_map(items).filter_map(|it| field(&it, "function")) {
            let [name, arguments] =
                ["name", "arguments"].map(|key| field(&function, key).unwrap_or_default());
            let what = || self.name(&format!("the call of {:?}", excerpt(&name.to_string())));
            let from = end.unwrap_or(from);
            let search = |it: Regions| Some(it.data(&name, from)?.max(it.data(&arguments, from)?));
            let found = sought.find("tool_calls", &what, &search).map_err(|mut error| {
                // Release 0.2 too refused an answer's call whose name is nowhere.
                if sought.is_wanted && !sought.regions.text.contains(&name.to_string()) {
                    error.revisions = Revision::Omission.into();
                }
                error
            });
            end = found?.or(end);
        }
        let Some(written) = &self.written_calls else { return Ok(end) };
        let what = || self.name(&format!("{:?}", olmo::CALLS_KEY));
        Ok(end.max(sought.find(olmo::CALLS_KEY, &what, &|it| it.data(written, from))?))
    }

    fn find_side_members(&self, sought: Sought) -> Result<(), RecordError> {
        let is_content = |it: &Value| matches!(it.kind(), ValueKind::String | ValueKind::Seq);
        if self.fields.len() <= Some(2) {
            return Ok(());
        }
        let all = 0..sought.regions.text.len();
        let regions = Regions { ranges: std::slice::from_ref(&all), ..sought.regions };
        let (sought, reasoning) = (Sought { regions, ..sought }, self.texts()[0]);
        // The turn's reasoning has its own account, which allows for dropping that of earlier turns.
        let is_kept = |piece: &Value| {
            piece.as_str().is_some_and(|it| reasoning.contains(it.trim()))
                || regions.data(piece, 0).is_some()
        };
        for (key, value) in pairs(self.fields) {
            let key = key.as_str().unwrap_or_default();
            let what = || self.name(&format!("{:?}", excerpt(key)));
            if olmo::TOOLS_KEYS.contains(&key) && value.kind() == ValueKind::Seq {
                find_tools(sought, key, &what, &value)?;
            } else if SIDE_KEYS.contains(&key) && is_content(&value) {
                sought.find(key, &what, &|it| it.data(&value, 0))?;
            } else if !is_known_member(key)
                && Beside::Turn.loses(self.fields, (key, &value), &is_kept)
            {
                sought.find(key, &what, &|_| None)?;
            }
        }
        Ok(())
    }

    fn name(&self, piece: &str) -> String {
        format!("{piece} in message {}", self.number)
    }

    fn kind_of_words(&self) -> String {
        match self.role() {
            "assistant" if self.has_calls() => "the words beside the calls".into(),
            "assistant" => "the answer".into(),
            "user" => "the question".into(),
            "system" | "developer" => "the system prompt".into(),
            "tool" => "the tool's result".into(),
            other => format!("the text of the role {:?}", excerpt(other)),
        }
    }
}

/// Where the reasoning is with which an answer's `text` begins, and where the rest starts.
pub fn thought_in(text: &str) -> Option<(Range<usize>, usize)> {
    let until = |start: usize, close: &str| {
        let end = start + memmem::find(&text.as_bytes()[start..], close.as_bytes())?;
        Some((start..end, end + close.len()))
    };
    let tagged = |&[open, close]: &[&str; 2]| {
        until(text.len() - text.trim_start().strip_prefix(open)?.len(), close)
    };
    // The opening tag is often left to the prompt. A closing one within a line is only quoted.
    let [open, close] = THOUGHT_TAGS[0];
    let ends_thought = |(thought, rest): &(Range<usize>, usize)| {
        let before = &text[..thought.end];
        (before.ends_with('\n') || text[*rest..].starts_with('\n')) && !before.contains(open)
    };
    THOUGHT_TAGS.iter().find_map(tagged).or_else(|| until(0, close).filter(ends_thought))
}

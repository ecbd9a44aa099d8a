//! The account of a record: each field with content is read, repeats what was read, or is refused.

use std::cell::LazyCell;

use minijinja::Value;
use minijinja::value::ValueKind;

use super::flags::{refuse_weight, truth};
use super::keys::{self, CHOSEN, HISTORY, Holds, INPUT};
use super::list::is_conversation;
use super::message::{CONTENT_KEYS, ROLE_KEYS};
use super::notes::Notes;
use super::unknown::{Beside, is_alternative, names_medium};
use crate::job::ExampleKeys;
use crate::ledger::Respelling;
use crate::record::error::RecordError;
use crate::record::example::{LABEL_KEY, PROMPT_KEY, field, is_blank, items, look_up, pairs};
use crate::record::revision::Revision;
use crate::text::excerpt;

/// Under a key of reasoning, these say how much of it there is.
const SWITCHES: [&str; 10] =
    ["on", "off", "true", "false", "yes", "no", "none", "low", "medium", "high"];

pub struct RecordFields<'a> {
    pub record: &'a Value,
    pub keys: &'a ExampleKeys,
    /// The known fields, but for those to which the `keys` give another purpose.
    known: Vec<KnownField>,
    pub notes: Notes,
}

struct KnownField {
    key: &'static str,
    holds: Holds,
    /// The key as the record spells it.
    name: Value,
    value: Value,
    is_read: bool,
}

impl<'a> RecordFields<'a> {
    pub fn new(record: &'a Value, keys: &'a ExampleKeys, notes: Notes) -> Self {
        let known = |(name, value): (Value, Value)| {
            let text =
                name.as_str().filter(|name| !keys.given().any(|key| keys::holds(name, key)))?;
            let (key, holds) = keys::known(text)?;
            Some(KnownField { key, holds, name, value, is_read: false })
        };
        Self { record, keys, known: pairs(record).filter_map(known).collect(), notes }
    }

    fn position(&self, key: &str) -> Option<usize> {
        let is_given = |it: &KnownField| it.key == key && !it.value.is_none();
        let exact = self.known.iter().position(|it| is_given(it) && it.name.as_str() == Some(key));
        exact.or_else(|| self.known.iter().position(|it| is_given(it) && !is_blank(&it.value)))
    }

    /// A known field's value, unless it is null.
    pub fn get(&self, key: &str) -> Option<Value> {
        self.position(key).map(|at| self.known[at].value.clone())
    }

    /// As `get`, for a key that the user may have set.
    pub fn get_main(&self, key: &str) -> Option<Value> {
        look_up(self.record, key).or_else(|| self.get(key))
    }

    /// Whether the record has this very key, if only with a null.
    pub fn has_key(&self, key: &str) -> bool {
        self.known.iter().any(|it| it.name.as_str() == Some(key))
    }

    /// Says whether the field has become part of the example.
    pub fn set_read(&mut self, key: &str, is_read: bool) {
        let Some(at) = self.position(key) else { return };
        self.known[at].is_read = is_read;
        if is_read && self.known[at].name.as_str() != Some(key) {
            self.notes.note_new(Respelling::LetterCase);
        }
    }

    pub fn take(&mut self, key: &str) -> Option<Value> {
        self.set_read(key, true);
        self.get(key)
    }

    /// Refuses a field with content that is not among the example's `texts`, and a weight.
    /// `question` is the first of the user's, and `is_open` whether the user has the last word.
    pub fn check_rest(
        &self,
        texts: &[&str],
        question: &str,
        is_list: bool,
        is_open: bool,
    ) -> Result<(), RecordError> {
        let mut joined = None;
        for KnownField { key, holds, name, value, .. } in self.known.iter().filter(|it| !it.is_read)
        {
            let (name, text) = (name.as_str().unwrap_or(key), value.as_str().map(str::trim));
            let is_scalar = matches!(value.kind(), ValueKind::Bool | ValueKind::Number);
            let is_content = match (holds, *key) {
                _ if is_blank(value) => false,
                (Holds::Weight, _) => {
                    let is_number =
                        is_scalar || text.is_some_and(|it| it.parse().is_ok_and(f64::is_finite));
                    if is_number && truth(value) != Some(true) && !self.notes.ignored.uses(name) {
                        let cure = format!("set loss_weight to {name:?}");
                        refuse_weight(name, value, &cure, &self.notes)
                            .map_err(|it| it.about(format_args!("it")))?;
                    }
                    false
                }
                (Holds::Option, _) => false,
                // Whoever has set keys has chosen among the conversations and the answers.
                (Holds::Messages, _) => !self.keys.is_set() && is_conversation(value),
                (Holds::Answer, _) => {
                    let is_data = is_scalar || value.kind() == ValueKind::Map;
                    !self.keys.is_set() && (is_open || !is_data)
                }
                (Holds::Reference, _) => is_open,
                (Holds::Reasoning, _) => match text {
                    Some(text) => !SWITCHES.iter().any(|it| it.eq_ignore_ascii_case(text)),
                    None => {
                        value.kind() == ValueKind::Seq
                            || Beside::Whole.loses(self.record, (key, value), &|_| false)
                    }
                },
                // A prompt may be the question as some template renders it, or before it was tidied.
                (_, PROMPT_KEY) => {
                    let has_question = |prompt: &str| {
                        prompt.contains(question) || letters(prompt).eq(letters(question))
                    };
                    self.keys.prompt_key.is_none()
                        && (question.is_empty() || !text.is_some_and(has_question))
                }
                // Beside messages, these are what the conversation was made from.
                (_, "question" | "query") => !is_list,
                // An API has its answer under `choices`, and its settings under `options`.
                (_, "choices") if is_open => true,
                (_, "passage" | "choices" | "options") => {
                    let is_setting =
                        |(_, it): (Value, Value)| it.is_number() || it.kind() == ValueKind::Bool;
                    let are_settings = *key == "options"
                        && pairs(&Notes::default().decoded(value)).any(is_setting);
                    !is_list && !is_scalar && !are_settings
                }
                (_, INPUT) => true,
                (Holds::Prompt, _) => !is_scalar,
            };
            if !is_content {
                continue;
            }
            let joined = joined.get_or_insert_with(|| texts.join("\n"));
            let value_of_text = || Notes::default().decoded(value);
            if !repeats(value, joined, &mut 0) && !repeats(&value_of_text(), joined, &mut 0) {
                let cure = match *key {
                    HISTORY => "make it a list of earlier messages beside a prompt",
                    _ if *holds == Holds::Reference => "set messages_key and completion_key",
                    _ => "set template to one that uses it",
                };
                self.refuse_loss(name, cure)?;
            }
        }
        Ok(())
    }

    /// The same for the fields that no form knows. The last of the `texts` is the answer.
    pub fn check_unknown(
        &self,
        texts: &[&str],
        question: &str,
        is_list: bool,
    ) -> Result<(), RecordError> {
        let is_whole = is_list || self.notes.respellings.has(Respelling::Chosen);
        let beside = if is_whole { Beside::Whole } else { Beside::Pair };
        let joined = LazyCell::new(|| texts.join("\n"));
        let ends = [question.trim().lines().next(), texts.last().map(|it| it.trim())];
        let is_rendering =
            |text: &str| ends.iter().all(|it| it.is_some_and(|it| text.contains(it)));
        let is_kept = |value: &Value| {
            repeats(value, &joined, &mut 0) || value.as_str().is_some_and(is_rendering)
        };
        for (key, value) in pairs(self.record) {
            let name = key.as_str().unwrap_or_default();
            let is_named =
                self.keys.given().any(|key| key == name) || self.notes.ignored.uses(name);
            let is_known = self.has_key(name) || is_named;
            // A count of media, as a table gives it, is no text to look for.
            let is_kept = |value: &Value| value.kind() != ValueKind::Number && is_kept(value);
            if is_known || !beside.loses(self.record, (name, &value), &is_kept) {
                continue;
            }
            let read = self.known.iter().filter(|it| it.is_read).map(|it| it.key);
            let read = Vec::from_iter(read.chain(self.keys.given()));
            if !is_alternative(name, &read, self.keys.is_set()) {
                let cure = match names_medium(name) {
                    true => "only text can be trained on, so leave such records out with where",
                    false => "set template to one that uses it",
                };
                self.refuse_loss(&excerpt(name), cure)?;
            }
        }
        Ok(())
    }

    fn refuse_loss(&self, name: &str, cure: &str) -> Result<(), RecordError> {
        let cause = format_args!("its {name:?} would not be part of the example: {cure}");
        self.notes.allow_loss(name, cause)
    }

    /// Whether the record says that its answer is a bad one. A false `label` may as well be a class.
    pub fn is_rejected(&mut self) -> Result<bool, RecordError> {
        let is_false = |key| self.get(key).filter(|it| truth(it) == Some(false));
        let is_word = |flag: &Value| !flag.to_string().starts_with('0');
        let [label, tag] = [LABEL_KEY, "kto_tag"].map(is_false);
        let chosen = self.get(CHOSEN).filter(|it| *it == false.into());
        let is_rejected = tag.is_some() || chosen.is_some();
        // Release 0.2 went by the first of the three that a record has, and took 0 for a class.
        let first =
            [LABEL_KEY, "kto_tag"].iter().filter(|it| self.has_key(it)).find_map(|it| self.get(it));
        let was_rejected =
            first.or(chosen).is_some_and(|it| truth(&it) == Some(false) && is_word(&it));
        let is_used = self.notes.ignored.uses(LABEL_KEY);
        if let Some(label) = label.filter(|_| !is_rejected && !is_used) {
            let cause = format_args!(
                "its \"label\" is {label}, which may mark a bad answer or name a class. To leave \
                 such records out, set where to \"label\"{}",
                if was_rejected { " (a run of 0.2 resumes with on_error=\"skip\")" } else { "" }
            );
            self.notes.allow_loss(LABEL_KEY, cause).map_err(|mut error| {
                if was_rejected {
                    error.revisions = Revision::BadAnswer.into();
                }
                error
            })?;
        }
        self.notes.revisions.note_if(is_rejected && !was_rejected, Revision::NewForm);
        self.notes.revisions.note_if(was_rejected && !is_rejected, Revision::FalseLabel);
        Ok(is_rejected)
    }
}

/// A text without its white space and its letter case.
fn letters(text: &str) -> impl Iterator<Item = char> {
    text.chars().filter(|it| !it.is_whitespace()).flat_map(char::to_lowercase)
}

/// Whether all the text in a value is in `text`. The search goes on from `at` where it can, so that
/// the copy of a long conversation is found in one pass.
fn repeats(value: &Value, text: &str, at: &mut usize) -> bool {
    match value.kind() {
        ValueKind::Seq => items(value).all(|item| repeats(&item, text, at)),
        ValueKind::Map => {
            let is_labelled =
                ROLE_KEYS.iter().chain(&["type"]).any(|key| field(value, key).is_some());
            match CONTENT_KEYS.iter().find_map(|key| field(value, key)).filter(|_| is_labelled) {
                Some(content) => repeats(&content, text, at),
                None => pairs(value).all(|(_, member)| repeats(&member, text, at)),
            }
        }
        ValueKind::None => true,
        _ => {
            let piece = value.to_string();
            let end =
                |from: usize| Some(from + text[from..].find(piece.trim())? + piece.trim().len());
            end(*at).or_else(|| end(0)).map(|end| *at = end).is_some()
        }
    }
}

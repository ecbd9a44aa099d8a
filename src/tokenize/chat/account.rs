//! The account of a rendered conversation. Templates pass over what they do not know, and say nothing.
//!
//! So each piece is looked for in the text, in order: an answer's within the loss, and every other
//! outside it. A stop token must follow each answer. This takes one pass, and no further render.

use std::ops::Range;

use minijinja::Value;

use super::pieces::MessagePieces;
use super::search::Regions;
use super::sought::Sought;
use super::stop::{STOP_TOKEN, Stops};
use super::tools::find_tools;
use crate::ledger::Respelling;
use crate::record::error::{RecordError, allow_loss};
use crate::record::example::{Conversation, Message, field, items};
use crate::record::python::is_space;
use crate::record::{Revision, Revisions};
use crate::text::excerpt;

/// The name by which `ignore_fields` allows an example whose answer is missing or empty.
pub const ANSWER: &str = "answer";

const KNOWN_ROLES: [&str; 7] =
    ["user", "assistant", "system", "developer", "tool", "ipython", "environment"];

pub struct Account<'a> {
    pub conversation: &'a Conversation,
    pub text: &'a str,
    /// The messages that get the loss.
    pub wanted: &'a [usize],
    /// Whether all of the text does.
    pub is_all_trained: bool,
    /// Whether the template writes any reasoning. If so, it may leave out that of earlier turns.
    pub writes_reasoning: bool,
    pub stops: Stops<'a>,
}

/// Why the account does not balance.
pub enum Imbalance {
    Piece(RecordError),
    /// The answer with this index trains no stop token.
    Stop(usize),
}

impl Account<'_> {
    /// `spans` are the trained parts of the text, in order. One that ends just before its answer's
    /// stop token is extended.
    pub fn balance(
        &self,
        spans: &mut [Range<usize>],
        revisions: &mut Revisions,
    ) -> Result<(), Imbalance> {
        self.check_answers()?;
        let (text, Conversation { messages, ignored, .. }) = (self.text, self.conversation);
        let gaps =
            if self.is_all_trained { spans.to_vec() } else { gaps_between(spans, text.len()) };
        let outside = Regions { text, ranges: &gaps };
        // How far the text has been searched, outside the loss and within it.
        let (mut reached, mut before_results, mut unstopped) = ([0; 2], 0, None);
        for (at, message) in messages.iter().enumerate() {
            let (pieces, is_wanted) =
                (MessagePieces::of(message, at + 1), self.wanted.binary_search(&at).is_ok());
            let is_inside = is_wanted && !self.is_all_trained;
            let regions = if is_inside { Regions { text, ranges: spans } } else { outside };
            let (sought, side) = (Sought { regions, is_wanted, ignored }, usize::from(is_inside));
            let is_silent = is_wanted && !pieces.says_something();
            if is_silent && !pieces.has_reasoning() {
                let number = at + 1;
                let cause = format_args!(
                    "the answer in message {number} is empty: leave such records out with where"
                );
                allow_loss(ignored, ANSWER, cause)?;
            }
            let is_owed = is_silent || at + 1 == messages.len() || pieces.role() != "assistant";
            let find =
                |from| pieces.find(sought, from, [is_owed || !self.writes_reasoning, is_owed]);
            if ["system", "developer"].contains(&pieces.role()) {
                // Some templates move these into the first or the last question.
                find(0)?;
                continue;
            }
            if is_inside && !is_owed {
                pieces.check_reasoning(sought, outside.first_after(reached[0]), reached[0])?;
            }
            let is_result = field(&message.fields, "tool_call_id").is_some();
            let ends = match find(reached[side]) {
                // Some templates put results in the order of their calls.
                Err(_) if is_result => find(before_results),
                ends => ends,
            }?;
            reached[side] = ends.least.max(reached[side]);
            before_results = if is_result { before_results } else { reached[0] };
            let Some(last) = ends.last.filter(|_| is_wanted) else { continue };
            // Some templates make one turn of several answers in a row.
            let goes_on = messages.get(at + 1).is_some_and(|next| next.has_role("assistant"));
            let stop = match goes_on {
                true => self.stop_at(last..text.len()),
                false => self.stop_after(last, spans, revisions),
            };
            match stop {
                Some(stop) if is_inside && ends.least == last => reached[side] = stop,
                None if !goes_on => unstopped = unstopped.or(Some(at)),
                _ => {}
            }
        }
        self.find_variables(Sought { regions: outside, is_wanted: false, ignored })?;
        unstopped.filter(|_| !ignored.has(STOP_TOKEN)).map_or(Ok(()), |at| Err(Imbalance::Stop(at)))
    }

    /// Refuses a conversation without an answer, and one that seems to have an answer under a role
    /// which gets no loss.
    fn check_answers(&self) -> Result<(), RecordError> {
        let Conversation { messages, respellings, ignored, .. } = self.conversation;
        if self.is_all_trained {
            return Ok(());
        }
        if self.wanted.is_empty() && !respellings.has(Respelling::LossFlag) {
            let cause = format_args!(
                "it has no answer to train on: name the role of one \"assistant\", or leave such \
                 records out with where"
            );
            return allow_loss(ignored, ANSWER, cause);
        }
        let is_question = |it: &Message| it.has_role("user");
        for at in (1..messages.len()).filter(|_| respellings.has(Respelling::UnknownRole)) {
            let role =
                excerpt(&field(&messages[at].fields, "role").unwrap_or_default().to_string());
            let answers = is_question(&messages[at - 1])
                && messages.get(at + 1).is_none_or(|it| is_question(it) || it.has_role("tool"));
            if answers && !KNOWN_ROLES.contains(&&*role) {
                let number = at + 1;
                let cause = format_args!(
                    "message {number} answers the user under the role {role:?}, which gets no loss: \
                     name the role \"assistant\""
                );
                allow_loss(ignored, &role, cause)?;
            }
        }
        Ok(())
    }

    /// The end of the stop token that is trained after an answer which ends at `end`.
    fn stop_after(
        &self,
        end: usize,
        spans: &mut [Range<usize>],
        revisions: &mut Revisions,
    ) -> Option<usize> {
        // A very short answer may have been found within the stop token of the one before it.
        let end = self.stops.specials.start_of_any_around(self.text, end);
        let at = spans.partition_point(|span| span.end < end);
        let limit = spans.get(at + 1).map_or(self.text.len(), |next| next.start);
        let span = spans.get_mut(at)?;
        if let Some(stop) = self.stops.first_in(&self.text[end..span.end]) {
            return Some(end + stop.end);
        }
        span.end = self.stop_at(span.end..limit)?;
        revisions.note(Revision::StopToken);
        Some(span.end)
    }

    /// The end of the stop token with which a `part` of the text starts, after any white space.
    fn stop_at(&self, part: Range<usize>) -> Option<usize> {
        let rest = self.text.get(part.clone())?.trim_start_matches(is_space);
        Some(part.end - rest.len() + self.stops.length_at_start(rest)?)
    }

    fn find_variables(&self, sought: Sought) -> Result<(), RecordError> {
        for (key, value) in &self.conversation.variables {
            let text = |document: Value| field(&document, "text").unwrap_or(document);
            let documents =
                |it: Regions| items(value).try_fold(0, |at, one| it.data(&text(one), at));
            let what = || format!("the template's variable \"{key}\"");
            let find_whole = |name| sought.find(name, &what, &|it| it.data(value, 0));
            match key.as_str().unwrap_or_default() {
                "tools" => {
                    find_tools(sought, "tools", &|| "the tools".into(), value).map(|()| None)
                }
                "documents" => sought.find("documents", &|| "the documents".into(), &documents),
                "model_identity" | "custom_instructions" => find_whole("system"),
                "xml_tools" | "python_tools" => find_whole("tools"),
                _ => continue,
            }?;
        }
        Ok(())
    }
}

impl From<RecordError> for Imbalance {
    fn from(error: RecordError) -> Self {
        Self::Piece(error)
    }
}

fn gaps_between(spans: &[Range<usize>], len: usize) -> Vec<Range<usize>> {
    let starts = std::iter::once(0).chain(spans.iter().map(|span| span.end));
    let ends = spans.iter().map(|span| span.start).chain([len]);
    starts.zip(ends).map(|(start, end)| start..end).filter(|gap| !gap.is_empty()).collect()
}

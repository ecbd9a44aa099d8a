//! Where the assistant's turns are in a conversation's text, for a template that does not say.
//!
//! Templates rewrite history: they drop old reasoning, or move the system prompt. So a shorter
//! conversation's text need not begin a longer one's, and lengths cannot be compared. Searching for
//! a header would be fooled by a message that quotes it.
//!
//! Instead each message gets a mark, and a second render shows where the marks land. The few
//! messages before an answer are then rendered as a prompt, and laid over the whole text at the
//! last mark: the answer starts where the two part. Its end is found likewise. The work is linear.

use std::ops::Range;

use minijinja::Value;

use super::offsets::SpecialTexts;
use super::template::ChatTemplate;
use crate::record::error::{RecordError, bad};
use crate::record::example::{Conversation, Message, field, items, with_field};
use crate::record::python::is_space;

/// A mark is this, a number, a message's index and a `Q`. Letters pass through `tojson` and any quoting.
const MARK: &str = "Zq7batchring";

/// The end of a turn with tool calls is searched for by this much of it.
const ENDING_BYTES: [usize; 4] = [256, 64, 24, 8];

pub struct Answers<'a> {
    template: &'a ChatTemplate,
    specials: &'a SpecialTexts,
    conversation: &'a Conversation,
    text: &'a str,
    /// The prefix of every mark, which is chosen so that the text does not contain it.
    stem: String,
    /// The messages with their marks, unless those change the text.
    messages: Vec<Value>,
    /// Each message's mark in `text`. Empty if there are none.
    marks: Vec<Option<usize>>,
}

/// A render without its marks, and for each mark its message and its offset in the text.
struct Render {
    text: String,
    marks: Vec<(usize, usize)>,
}

impl<'a> Answers<'a> {
    /// `text` is the whole conversation, rendered.
    pub fn new(
        template: &'a ChatTemplate,
        specials: &'a SpecialTexts,
        conversation: &'a Conversation,
        text: &'a str,
    ) -> Self {
        let mut stems = (0..).map(|number| format!("{MARK}{number}x"));
        let stem = stems.find(|stem| !text.contains(stem)).expect("a text has an end");
        let given = conversation.messages.iter().map(|message| message.fields.clone()).collect();
        let mut answers =
            Self { template, specials, conversation, text, stem, messages: given, marks: vec![] };
        // A mark in a blank message may change what the template writes, so a second try leaves those out.
        for marks_blank in [true, false] {
            let messages = answers.marked(marks_blank);
            if let Some(render) = answers.render(&messages, false).ok().filter(|it| it.text == text)
            {
                answers.marks = vec![None; messages.len()];
                render.marks.iter().for_each(|&(at, offset)| answers.marks[at] = Some(offset));
                answers.messages = messages;
                break;
            }
        }
        answers
    }

    fn marked(&self, marks_blank: bool) -> Vec<Value> {
        let mark = |(at, message): (usize, &Message)| {
            let (mark, is_answer) = (format!("{}{at}Q", self.stem), message.has_role("assistant"));
            let content = field(&message.fields, "content");
            match content.as_ref().and_then(Value::as_str) {
                Some(blank) if marks_blank && !is_answer && blank.chars().all(is_space) => {
                    with_field(&message.fields, "content", [blank, &mark].concat().into())
                }
                // Nor may words appear between a turn's reasoning and its calls.
                Some(text)
                    if !marks_blank
                        && text.trim_end().ends_with("</think>")
                        && field(&message.fields, "tool_calls").is_some() =>
                {
                    message.fields.clone()
                }
                _ => with_mark(&message.fields, &mark, is_answer),
            }
        };
        self.conversation.messages.iter().enumerate().map(mark).collect()
    }

    /// The assistant's message `at`, from after its header through its end-of-turn token.
    pub fn find(&self, at: usize) -> Result<Range<usize>, RecordError> {
        let anchor = at.checked_sub(1).and_then(|before| self.mark(before));
        let mut context = self.context(at, anchor.is_some());
        let mut prompt = self.prompt(&context, at)?;
        context.push(self.messages[at].clone());
        let mut turn = self.render(&context, false)?;
        let lost = || bad!("the chat template does not show where message {} is", at + 1);

        // The offsets from which the prompt, the turn and the text read alike.
        let from = |render: &Render| anchor.map_or(Some(0), |_| render.mark(at - 1));
        let (from_prompt, from_turn) = from(&prompt).zip(from(&turn)).ok_or_else(lost)?;
        let (prompt, origin) = (prompt.text.split_off(from_prompt), anchor.unwrap_or(0));
        self.drop_next_prompt(&mut turn, from_turn, &prompt);
        let start = origin + shared_header(&prompt, &self.text[origin..]);
        let body = &turn.text[from_turn..][shared_header(&prompt, &turn.text[from_turn..])..];
        if anchor.is_none() && at > 0 {
            let history = self.render(&context[..at], false)?;
            if !self.text.starts_with(history.text.trim_end_matches(is_space))
                && !self.text.starts_with(&prompt)
            {
                return Err(lost());
            }
        }

        let later = self.marks.iter().skip(at + 1).find_map(|&mark| mark);
        let limit = later.filter(|&mark| mark >= start).unwrap_or(self.text.len());
        let message = &self.conversation.messages[at].fields;
        let has_calls = field(message, "tool_calls").is_some_and(|calls| calls.is_true());
        let end = match (self.mark(at), turn.mark(at)) {
            (Some(here), Some(there)) if !has_calls => {
                self.close(here, here + shared_bytes(&turn.text[there..], &self.text[here..]))
            }
            (None, _) if !has_calls && !self.marks.is_empty() && self.messages[at] != *message => {
                return Err(bad!("the chat template leaves out message {}", at + 1));
            }
            // Without marks, the search could run on to the end of a later turn, so the turn must match whole.
            _ if self.marks.is_empty()
                && at + 1 < self.messages.len()
                && !self.text[start..].starts_with(body.trim_end_matches(is_space)) =>
            {
                return Err(lost());
            }
            _ => self.close(start, self.end_by_search(body, start..limit)),
        };
        // A header that only begins like the prompt's must not take half of a token with it.
        let start = self.specials.start_of_any_around(self.text, start);
        if start < end { Ok(start..end) } else { Ok(start..start) }
    }

    fn mark(&self, at: usize) -> Option<usize> {
        self.marks.get(at).copied().flatten()
    }

    /// Messages that lead up to `at` as a valid conversation. With an anchor, a few are enough: the
    /// system prompt, the last question, and the last call with its results.
    fn context(&self, at: usize, has_anchor: bool) -> Vec<Value> {
        let before = &self.conversation.messages[..at];
        let question = before.iter().rposition(|message| message.has_role("user"));
        let Some(question) = question.filter(|_| has_anchor) else {
            return self.messages[..at].to_vec();
        };
        let system = before.iter().take_while(|message| message.has_role("system")).count();
        let call = before[question..].iter().rposition(|message| message.has_role("assistant"));
        let recent = question + call.unwrap_or(1)..at;
        [&self.messages[..system], &self.messages[question..=question], &self.messages[recent]]
            .concat()
    }

    /// The text that precedes the answer `at` to `context`. A template that writes no prompts is
    /// given a stand-in for the answer, and its text is cut there.
    fn prompt(&self, context: &[Value], at: usize) -> Result<Render, RecordError> {
        let mut prompt = self.render(context, true);
        if self.template.writes_prompts && !context.is_empty() {
            return prompt;
        }
        let stand_in = format!("{}Q", self.stem);
        let content = match field(&self.messages[at], "content") {
            Some(parts) if parts.as_str().is_none() => {
                vec![Value::from_pairs([("type", "text"), ("text", &stand_in)])].into()
            }
            _ => Value::from(&stand_in),
        };
        let answered = [context, &[Message::new("assistant", content).fields]].concat();
        let answered = self.template.render(self.conversation, &answered, false)?;
        if let Some((before, _)) = answered.split_once(&stand_in) {
            // A space belongs to the word that follows it.
            prompt = Ok(self.take_marks(before.trim_end_matches(' ')));
        }
        prompt
    }

    /// Some templates end every text with a prompt, asked for or not. It is no part of the turn,
    /// whose closing token may go with it: `close` finds that again.
    fn drop_next_prompt(&self, turn: &mut Render, from: usize, prompt: &str) {
        let least = turn.marks.iter().map(|mark| mark.1).fold(from, usize::max);
        let tail = &turn.text[least..];
        let shared = tail.bytes().rev().zip(prompt.bytes().rev()).take_while(|(a, b)| a == b);
        let start = tail.ceil_char_boundary(tail.len() - shared.count());
        if (start..tail.len())
            .any(|at| self.specials.length_at_start(&tail.as_bytes()[at..]).is_some())
        {
            turn.text.truncate(least + start);
        }
    }

    /// Where `body`, which is a turn as it reads when it is the last, ends within a `region`.
    fn end_by_search(&self, body: &str, region: Range<usize>) -> usize {
        let (body, text) = (body.trim_end_matches(is_space), &self.text[region.clone()]);
        let shared = shared_bytes(body, text);
        let endings = ENDING_BYTES.iter().filter(|_| shared < body.len());
        let found = endings.into_iter().find_map(|&bytes| {
            let ending = &body[body.ceil_char_boundary(body.len().saturating_sub(bytes))..];
            Some(text.rfind(ending)? + ending.len())
        });
        region.start + found.unwrap_or(shared).max(shared)
    }

    /// Moves a turn's `end` to the end of its closing token, but not before `least`. Where the
    /// template has none, the token that opens the next turn is what stops the model.
    fn close(&self, least: usize, end: usize) -> usize {
        let end = self.specials.start_of_any_around(self.text, end).max(least);
        let end = least + self.text[least..end].trim_end_matches(is_space).len();
        if end > least && self.specials.ends(&self.text[..end]) {
            return end;
        }
        let next = self.text[end..].trim_start_matches(is_space);
        self.specials.length_at_start(next).map_or(end, |len| self.text.len() - next.len() + len)
    }

    fn render(&self, messages: &[Value], prompt: bool) -> Result<Render, RecordError> {
        Ok(self.take_marks(&self.template.render(self.conversation, messages, prompt)?))
    }

    fn take_marks(&self, marked: &str) -> Render {
        let mut pieces = marked.split(&self.stem);
        let mut render = Render { text: pieces.next().unwrap_or_default().into(), marks: vec![] };
        for piece in pieces {
            let mark = piece.split_once('Q').and_then(|(at, rest)| Some((at.parse().ok()?, rest)));
            match mark.filter(|&(at, _)| at < self.messages.len()) {
                Some((at, rest)) => {
                    render.marks.push((at, render.text.len()));
                    render.text += rest;
                }
                None => render.text.extend([&self.stem, piece]),
            }
        }
        render
    }
}

impl Render {
    fn mark(&self, message: usize) -> Option<usize> {
        self.marks.iter().rfind(|mark| mark.0 == message).map(|mark| mark.1)
    }
}

/// An answer is marked at its end. Others are marked after their first word, so that a template
/// still sees how they start and end. White space at the edges stays there, to be trimmed.
fn with_mark(message: &Value, mark: &str, at_end: bool) -> Value {
    let mark_text = |value: &Value| {
        let text = value.as_str()?;
        let end = Some(text.trim_end_matches(is_space).len()).filter(|&end| end > 0)?;
        let start = text.len() - text.trim_start_matches(is_space).len();
        let gap = if at_end { None } else { text[start..end].find(is_space) };
        let at = gap.map_or(end, |gap| start + gap);
        Some(Value::from([&text[..at], mark, &text[at..]].concat()))
    };
    let mark_parts = |content: &Value| {
        let mut parts: Vec<_> = items(content).collect();
        let mut texts = parts.iter().enumerate().rev();
        let (at, text) = texts.find_map(|(at, it)| Some((at, mark_text(&field(it, "text")?)?)))?;
        parts[at] = with_field(&parts[at], "text", text);
        Some(Value::from(parts))
    };
    let marked = field(message, "content").and_then(|content| match content.as_str() {
        Some(_) => mark_text(&content),
        None => mark_parts(&content),
    });
    marked.map_or_else(|| message.clone(), |content| with_field(message, "content", content))
}

/// How much of a `prompt` starts `text`. An answer that opens with `<answer>` shares nothing with a
/// prompt that ends in `<think>`.
fn shared_header(prompt: &str, text: &str) -> usize {
    let shared = shared_bytes(prompt, text);
    let is_cut = |&open: &usize| !prompt[open..shared].contains(|c| c == '>' || is_space(c));
    prompt[..shared].rfind('<').filter(|_| shared < prompt.len()).filter(is_cut).unwrap_or(shared)
}

/// The length of the start that two texts share.
pub fn shared_bytes(a: &str, b: &str) -> usize {
    a.floor_char_boundary(a.bytes().zip(b.bytes()).take_while(|(a, b)| a == b).count())
}

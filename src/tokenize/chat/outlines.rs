//! A short cut to the answers of a plain conversation, which is questions and answers in turn.
//!
//! Finding an answer takes renders of its own. But most templates write the same text around the
//! messages of all plain conversations of one length. So the answers are found once, in a trial of
//! that length, and lie alike in each conversation whose text is that outline around its messages.

use std::ops::Range;
use std::sync::OnceLock;

use aho_corasick::AhoCorasick;
use minijinja::Value;

use super::template::ChatTemplate;
use crate::record::example::{Conversation, Message, field};
use crate::record::python::is_space;

/// A trial's work grows with the square of its length.
const MAX_MESSAGES: usize = 64;

/// Gives a conversation's text, as a prompt or not.
pub type Renderer<'a> = &'a dyn Fn(&Conversation, bool) -> Option<String>;
/// Gives the parts of a conversation's text that are the assistant's turns.
pub type AnswerFinder<'a> = &'a dyn Fn(&Conversation, &str) -> Option<Vec<Range<usize>>>;

pub struct Outlines {
    /// By the number of messages, which is odd if there is a system prompt. An outline comes from a
    /// trial and never from data, so no record's loss depends on those that were read before it.
    by_length: [OnceLock<Option<ChatOutline>>; MAX_MESSAGES + 1],
    /// Words such as `</think>`, by which a message may change what only a prompt shows.
    tags: AhoCorasick,
}

struct ChatOutline {
    places: Vec<MessagePlace>,
    ending: String,
}

/// The place of one message.
struct MessagePlace {
    before: String,
    /// How the text goes on after `before` if the conversation stops there, as with a prompt's
    /// `<think>`. A message that starts alike moves the boundary.
    rival: Option<u8>,
    /// For an answer, the bytes before and after it that are trained on too.
    margins: Option<[usize; 2]>,
}

impl Outlines {
    pub fn of(template: &ChatTemplate) -> Self {
        let strings = template.strings.iter().map(|it| it.trim());
        let tags = strings.filter(|it| it.len() > 3 && it.starts_with(['<', '[', '/']));
        Self {
            by_length: std::array::from_fn(|_| OnceLock::new()),
            tags: AhoCorasick::new(tags).expect("a template is far below the searcher's limits"),
        }
    }

    /// The assistant's turns in `text`, if the conversation is plain and fits its outline.
    pub fn answers(
        &self,
        template: &ChatTemplate,
        Conversation { messages, variables, .. }: &Conversation,
        text: &str,
        render: Renderer,
        find: AnswerFinder,
    ) -> Option<Vec<Range<usize>>> {
        let outline = self.by_length.get(messages.len()).filter(|_| variables.is_empty())?;
        let words = |(message, role): (&Message, &str)| {
            let is_plain = message.has_role(role) && !template.reads_more_of(message);
            let content = field(&message.fields, "content").filter(|_| is_plain)?;
            let words = content.as_str()?;
            (!words.chars().all(is_space) && !self.tags.is_match(words)).then_some(content)
        };
        let contents: Vec<Value> =
            messages.iter().zip(roles(messages.len())).map(words).collect::<Option<_>>()?;
        let outline = outline.get_or_init(|| ChatOutline::try_out(messages.len(), render, find));
        outline.as_ref()?.answers(&contents, text)
    }
}

impl ChatOutline {
    fn try_out(len: usize, render: Renderer, find: AnswerFinder) -> Option<Self> {
        let words: Vec<_> = (0..len).map(|at| format!("Zq{at} says Qz")).collect();
        let first = |count| Conversation {
            messages: (roles(len).zip(&words).take(count))
                .map(|(role, words)| Message::new(role, words))
                .collect(),
            ..Conversation::default()
        };
        let text = render(&first(len), false)?;
        let mut answers = find(&first(len), &text)?.into_iter();
        let (mut places, mut end) = (Vec::new(), 0);
        for (at, role) in roles(len).enumerate() {
            let (last_end, is_answer) = (end, role == "assistant");
            let start = last_end + text[last_end..].find(&words[at])?;
            let before = &text[last_end..start];
            end = start + words[at].len();
            let (mut rival, mut margins) = (None, None);
            if is_answer || at >= 2 {
                let shorter = render(&first(at), is_answer)?;
                let (_, tail) = shorter.rsplit_once(&words[at - 1])?;
                rival = tail.strip_prefix(before).and_then(|rest| rest.bytes().next());
            }
            if is_answer {
                let next = words.get(at + 1).map_or(Some(text.len()), |it| text.find(it))?;
                // An answer that nothing closes ends with its last word, wherever that is.
                let is_around = |it: &Range<usize>| {
                    (last_end..=start).contains(&it.start) && (end + 1..=next).contains(&it.end)
                };
                let answer = answers.next().filter(is_around)?;
                margins = Some([start - answer.start, answer.end - end]);
            }
            places.push(MessagePlace { before: before.into(), rival, margins });
        }
        answers.next().is_none().then(|| Self { places, ending: text[end..].into() })
    }

    fn answers(&self, contents: &[Value], text: &str) -> Option<Vec<Range<usize>>> {
        let mut rest = text.strip_prefix(&self.places.first()?.before)?;
        let afters = self.places[1..].iter().map(|place| &place.before).chain([&self.ending]);
        let mut answers = Vec::with_capacity(contents.len() / 2);
        for ((place, after), content) in self.places.iter().zip(afters).zip(contents) {
            let (start, given) = (text.len() - rest.len(), content.as_str()?);
            if place.rival.is_some() && place.rival == rest.bytes().next() {
                return None;
            }
            // Templates write a message as it is, or trimmed.
            rest = [given, given.trim_matches(is_space)]
                .into_iter()
                .find_map(|words| rest.strip_prefix(words)?.strip_prefix(after))?;
            let end = text.len() - rest.len() - after.len();
            answers.extend(place.margins.map(|[before, after]| start - before..end + after));
        }
        rest.is_empty().then_some(answers)
    }
}

/// The roles in a plain conversation of `len` messages.
fn roles(len: usize) -> impl Iterator<Item = &'static str> {
    let system = std::iter::repeat_n("system", len % 2);
    system.chain(["user", "assistant"].into_iter().cycle()).take(len)
}

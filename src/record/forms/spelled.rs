//! Whether a text spells messages, as JSON or as Python prints them. It is not parsed, so it may be
//! cut off, or have them anywhere within.

use memchr::memmem;

use super::message::{CONTENT_KEYS, ROLE_KEYS, known_role};
use super::responses::ITEM_KINDS;

const QUOTES: [char; 3] = ['"', '\'', '\\'];
/// How LangChain prints a list of its messages.
const PRINTED_OBJECTS: [&str; 2] = ["[SystemMessage(", "[HumanMessage("];

/// Of plain text, this reads the first letter alone.
#[inline]
pub fn spells_messages(text: &str) -> bool {
    let text = text.trim_ascii_start();
    matches!(text.as_bytes().first(), Some(b'[' | b'{' | b'"')) && has_messages(text)
}

fn has_messages(text: &str) -> bool {
    let inner = text.trim_start_matches(|c: char| c.is_whitespace() || "[{(\"'\\".contains(c));
    let opening = &text[..text.len() - inner.len()];
    if !opening.ends_with(QUOTES) {
        return PRINTED_OBJECTS.iter().any(|it| text.starts_with(it));
    }
    let first = word_at(inner);
    if !opening.contains('{') {
        // These are pairs of a role and its text.
        let is_question = |it: &str| after_key(text, it).next().is_some();
        return opening.matches(['[', '(']).count() == 2
            && known_role(first).is_some()
            && ["user", "human"].into_iter().any(is_question);
    }
    let values = |key| after_key(text, key).map(word_at);
    let has_role = |key: &&'static str| values(key).any(|it| known_role(it).is_some());
    let has_text = || {
        let mut keys = CONTENT_KEYS.iter().chain(&["Content", "message", "tool_calls"]);
        (opening.contains('[') && ROLE_KEYS.contains(&first))
            || keys.any(|key| after_key(text, key).next().is_some())
    };
    (ROLE_KEYS.iter().chain(&["Role"]).any(has_role) && has_text())
        || (opening.contains('[') && values("type").any(|it| ITEM_KINDS.contains(&it)))
}

/// What follows each place where `key` stands in quotes, after any colon and quote.
fn after_key<'a>(text: &'a str, key: &'a str) -> impl Iterator<Item = &'a str> {
    memmem::find_iter(text.as_bytes(), key).filter_map(|at| {
        let rest =
            text[at + key.len()..].strip_prefix(QUOTES).filter(|_| text[..at].ends_with(QUOTES))?;
        Some(rest.trim_start_matches(|c| QUOTES.contains(&c) || ": [".contains(c)))
    })
}

/// The text up to the next quote, if that is near.
fn word_at(text: &str) -> &str {
    let near = &text[..text.floor_char_boundary(32)];
    near.split_once(QUOTES).map_or("", |it| it.0)
}

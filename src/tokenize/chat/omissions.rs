//! What a template has lost of a conversation. Templates pass over what they do not know, and say
//! nothing.
//!
//! They also trim, quote and escape, so a text is known by its last word alone.

use minijinja::Value;

use crate::record::error::{RecordError, bad};
use crate::record::example::{Conversation, Message, REASONING_KEYS, field, items, pairs};
use crate::text::excerpt;

const CURE: &str = "set chat_template to one that writes it";

/// Fails unless the words and the calls of the messages `wanted` are in the `trained` text.
pub fn check_trained(
    conversation: &Conversation,
    wanted: &[usize],
    trained: &str,
) -> Result<(), RecordError> {
    let mut rest = trained;
    for &at in wanted {
        let (message, number) = (&conversation.messages[at], at + 1);
        let calls = field(&message.fields, "tool_calls").unwrap_or_default();
        for function in items(&calls).filter_map(|call| field(&call, "function")) {
            let name = field(&function, "name").unwrap_or_default();
            let arguments = field(&function, "arguments").unwrap_or_default();
            let mut parts = pairs(&arguments).map(|(_, value)| value).chain([name.clone()]);
            // Only ASCII is compared, because the template may escape other letters.
            if !parts.all(|part| rest.contains(last_word(&part, char::is_ascii_alphanumeric))) {
                let name = excerpt(&name.to_string());
                return Err(bad!(
                    "the chat template drops or garbles the call of {name:?} in message {number}: \
                     {CURE}"
                ));
            }
        }
        // Many templates write nothing but the calls of a turn that has some.
        if !calls.is_true() {
            let word = last_word_of(message);
            let found = rest.find(&word).ok_or_else(|| {
                bad!("the chat template drops or garbles the answer in message {number}: {CURE}")
            })?;
            rest = &rest[found + word.len()..];
        }
    }
    Ok(())
}

/// Fails if the messages of unknown roles make no difference to `text`, as `render` tells.
pub fn check_roles(
    conversation: &Conversation,
    text: &str,
    render: impl Fn(&[Value]) -> Result<String, RecordError>,
) -> Result<(), RecordError> {
    let messages = &conversation.messages;
    let Some(first) = messages.iter().position(|it| it.has_unknown_role) else { return Ok(()) };
    let known = messages.iter().filter(|it| !it.has_unknown_role).map(|it| it.fields.clone());
    let are_all_dropped = render(&known.collect::<Vec<_>>()).is_ok_and(|without| without == text);
    let is_dropped = |it: &Message| it.has_unknown_role && !text.contains(&last_word_of(it));
    let Some(at) = messages.iter().position(is_dropped).or(are_all_dropped.then_some(first)) else {
        return Ok(());
    };
    Err(bad!(
        "the chat template drops message {}, whose role is {:?}: name the role \"user\", \
         \"assistant\", \"system\" or \"tool\", or {CURE}",
        at + 1,
        excerpt(&field(&messages[at].fields, "role").unwrap_or_default().to_string())
    ))
}

/// Names the first omission that the checks above allow, as a template may make it on purpose.
pub fn first_other(conversation: &Conversation, text: &str) -> Option<String> {
    let lacks = |value: &Value| !text.contains(last_word(value, |c| c.is_alphanumeric()));
    let messages = &conversation.messages;
    let is_lost = |it: &&Message| !it.has_role("assistant") && !text.contains(&last_word_of(it));
    if let Some(lost) = messages.iter().find(is_lost) {
        return Some(format!("a message of the role \"{}\"", field(&lost.fields, "role")?));
    }
    let tools = conversation.variables.iter().find(|(name, _)| name.as_str() == Some("tools"));
    let mut names = (tools.into_iter().flat_map(|(_, tools)| items(tools)))
        .filter_map(|tool| field(&field(&tool, "function")?, "name"));
    if names.any(|name| lacks(&name)) {
        return Some("the tools".into());
    }
    let reasoning = field(&messages.last()?.fields, REASONING_KEYS[0])?;
    lacks(&reasoning).then(|| "the last answer's reasoning".into())
}

/// A message's last word, ignoring any reasoning and any switch for it, since templates drop those.
fn last_word_of(message: &Message) -> String {
    let content = field(&message.fields, "content").unwrap_or_default();
    let text = content.as_str().unwrap_or_default();
    let text = text.rsplit("</think>").next().unwrap_or(text).trim_end();
    let text = ["/no_think", "/think"].iter().fold(text, |text, it| text.trim_end_matches(it));
    last_word(&text.into(), |c| c.is_alphanumeric()).to_owned()
}

/// The value's last run of letters, or "" unless it is a string with a letter in it.
fn last_word(value: &Value, is_letter: fn(&char) -> bool) -> &str {
    let mut words = value.as_str().unwrap_or_default().rsplit(|c| !is_letter(&c));
    words.find(|word| !word.is_empty()).unwrap_or_default()
}

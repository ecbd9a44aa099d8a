//! A chosen and a rejected answer to one prompt, which `objective="pairs"` trains on together.

use minijinja::Value;

use super::fields::RecordFields;
use super::keys::{CHOSEN, HISTORY, INPUT, INSTRUCTION, MARGIN, MESSAGES_KEYS, REJECTED};
use super::notes::Notes;
use super::pair::{Draft, has_system, history, is_text, part, with_context};
use super::turn::{Turn, TurnRole};
use super::{CleanExample, completion_of, finish};
use crate::job::{ExampleKeys, IgnoredFields};
use crate::record::error::{RecordError, bad};
use crate::record::example::{Conversation, Example, PROMPT_KEY, PreferencePair, field, is_blank};

/// Where a prompt may stand, best first. Under all but the first, a text is the user's turn.
const PROMPT_KEYS: [&str; 8] = {
    let [messages, conversations, conversation, _] = MESSAGES_KEYS;
    [PROMPT_KEY, INSTRUCTION, "question", "query", INPUT, messages, conversations, conversation]
};

/// The pair in a record of `bytes` bytes, unless it lacks a side.
pub fn find_pair(
    record: &Value,
    keys: &ExampleKeys,
    ignored: &IgnoredFields,
    bytes: usize,
) -> Result<Option<CleanExample>, RecordError> {
    let notes = Notes { ignored: ignored.clone(), ..Notes::default() };
    let fields = &mut RecordFields::new(record, keys, notes);
    let [chosen, rejected] = match [CHOSEN, REJECTED].map(|key| fields.take(key)) {
        [Some(chosen), Some(rejected)] => [chosen, rejected],
        [chosen, _] if fields.has_key(CHOSEN) && fields.has_key(REJECTED) => {
            let key = if chosen.is_none() { CHOSEN } else { REJECTED };
            return Err(bad!("its {key:?} is null: leave such records out with where"));
        }
        _ => return Ok(None),
    };
    let answers = [chosen, rejected].map(|it| fields.notes.number_as_text(it));
    let prompt = find_prompt(fields)?;
    let is_plain = answers.iter().chain(prompt.iter().map(|it| &it.1)).all(is_text)
        && prompt.as_ref().is_none_or(|(key, _)| *key == PROMPT_KEY || keys.prompt_key.is_some())
        && !has_system(fields, false)
        && fields.get(HISTORY).is_none_or(|it| is_blank(&it));
    let (sides, prompt_messages, is_rejected) = match is_plain {
        true => texts(fields, prompt, answers)?,
        false => conversations(fields, prompt, &answers, bytes)?,
    };
    let has_margin =
        field(record, MARGIN).is_some() && !ignored.names.iter().any(|name| name == MARGIN);
    Ok(Some(CleanExample {
        example: Example::Pair(Box::new(PreferencePair { sides, prompt_messages, has_margin })),
        respellings: fields.notes.respellings,
        // No older release read pairs.
        revisions: Default::default(),
        is_rejected,
    }))
}

/// The two sides, the messages of their prompt, and whether the record calls itself a bad one.
type ReadSides = ([Example; 2], usize, bool);

fn find_prompt<'a>(fields: &mut RecordFields<'a>) -> Result<Option<(&'a str, Value)>, RecordError> {
    let found = match fields.keys.given().next() {
        Some(key) => Some((key, fields.get_main(key).ok_or_else(|| bad!("it has no {key:?}"))?)),
        None => {
            let all = || PROMPT_KEYS.into_iter().filter_map(|key| Some((key, fields.get(key)?)));
            all().find(|it| !is_blank(&it.1)).or_else(|| all().find(|it| it.0 == PROMPT_KEY))
        }
    };
    Ok(found.map(|(key, prompt)| (key, fields.notes.number_as_text(prompt))))
}

fn texts(
    fields: &mut RecordFields,
    prompt: Option<(&str, Value)>,
    answers: [Value; 2],
) -> Result<ReadSides, RecordError> {
    let (prompt, answers) = match prompt {
        Some((key, prompt)) => {
            fields.set_read(key, true);
            (prompt, answers)
        }
        None => {
            let both = answers.each_ref().map(|it| it.as_str().unwrap_or_default());
            let len = shared_bytes(both);
            (both[0][..len].into(), both.map(|it| it[len..].into()))
        }
    };
    let sides = answers.map(|answer| [prompt.clone(), answer]);
    let (_, is_rejected) = finish(fields, CHOSEN, Draft::Completion(sides[0].clone()), 0)?;
    Ok((sides.map(|side| completion_of(side, &fields.notes.ignored)), 0, is_rejected))
}

/// The length of the prompt that two texts start with. As in TRL, a space before their first
/// difference goes to the answers, and so does the last character of a text that the other continues.
fn shared_bytes([one, other]: [&str; 2]) -> usize {
    let alike = one.bytes().zip(other.bytes()).take_while(|(a, b)| a == b).count();
    let shared = &one[..one.floor_char_boundary(alike)];
    match alike == one.len().min(other.len()) {
        true => shared.char_indices().next_back().map_or(0, |last| last.0),
        false => shared.strip_suffix(' ').unwrap_or(shared).len(),
    }
}

fn conversations(
    fields: &mut RecordFields,
    prompt: Option<(&str, Value)>,
    [chosen, rejected]: &[Value; 2],
    bytes: usize,
) -> Result<ReadSides, RecordError> {
    let mut chosen = part(fields, CHOSEN, chosen, TurnRole::Assistant)?;
    let mut rejected = part(fields, REJECTED, rejected, TurnRole::Assistant)?;
    if chosen.is_empty() || rejected.is_empty() {
        return Err(bad!("a side has no messages: leave such records out with where"));
    }
    let mut turns = asked(fields, prompt, &chosen)?;
    if turns.is_empty() {
        let alike = chosen.iter().zip(&rejected).take_while(|(a, b)| a == b).count();
        let shared = alike.min(chosen.len().min(rejected.len()) - 1);
        turns.extend(chosen.drain(..shared));
        rejected.drain(..shared);
        if turns.is_empty() && chosen[0].role == TurnRole::Assistant {
            return Err(bad!("{CHOSEN:?} has no prompt beside it: set prompt_key to its field"));
        }
    }
    let asks = |side: &[Turn]| side[0].role == TurnRole::User;
    if asks(&chosen) != asks(&rejected) || rejected.iter().any(|it| !it.variables.is_empty()) {
        return Err(bad!("{CHOSEN:?} and {REJECTED:?} do not follow the same prompt"));
    }
    turns.iter_mut().for_each(|turn| turn.is_answer = false);
    for turn in chosen.iter_mut().chain(&mut rejected).filter(|it| it.role == TurnRole::Assistant) {
        if !turn.is_answer || turn.weight != 1.0 {
            let cause = format_args!("an answer has a weight, and all of a side counts: remove it");
            fields.notes.allow_loss("weight", cause)?;
        }
        // To say nothing is an answer that people reject, so the account must not ask for its words.
        turn.is_answer = !turn.text().trim().is_empty() || !turn.calls.is_empty();
    }

    let answer_len = chosen.len();
    turns.append(&mut chosen);
    let (chosen, is_rejected) = finish(fields, CHOSEN, Draft::Turns(turns), bytes)?;
    let first = chosen.conversation().expect("turns give one");
    let prompt = &first.messages[..first.messages.len().saturating_sub(answer_len)];
    let messages = prompt.iter().cloned().chain(rejected.into_iter().map(Turn::into_message));
    let second = Conversation { messages: messages.collect(), ..first.clone() };
    let prompt_messages = prompt.len();
    Ok(([chosen, Example::Conversation(second)], prompt_messages, is_rejected))
}

/// The turns that go before both sides. There are none if the `chosen` side has the prompt in it. Then
/// the record's account checks that no more stands beside it.
fn asked(
    fields: &mut RecordFields,
    prompt: Option<(&str, Value)>,
    chosen: &[Turn],
) -> Result<Vec<Turn>, RecordError> {
    let Some((key, mut prompt)) = prompt else { return Ok(Vec::new()) };
    let opens = chosen[0].role != TurnRole::Assistant && !chosen[0].role.gives_results();
    if opens && is_text(&prompt) {
        return Ok(Vec::new());
    }
    if key == INSTRUCTION && is_text(&prompt) {
        prompt = with_context(fields, prompt);
    }
    let mut own = part(fields, key, &prompt, TurnRole::User)?;
    let is_alike = |(a, b): (&Turn, &Turn)| a.role == b.role && a.content == b.content;
    if opens && own.len() <= chosen.len() && own.iter().zip(chosen).all(is_alike) {
        return Ok(Vec::new());
    }
    // Data that serves fine-tuning too has the chosen answer among its messages.
    own.pop_if(|last| !opens && is_alike((last, &chosen[0])));
    fields.set_read(key, true);
    Ok([history(fields)?, own].concat())
}

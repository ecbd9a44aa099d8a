//! What a record has beside its turns: a system prompt, tools and the template's variables.

use minijinja::Value;
use minijinja::value::ValueKind;

use super::fields::RecordFields;
use super::flags::truth;
use super::keys::{MEDIA_KEYS, SYSTEM_KEYS, THINKING_SWITCH};
use super::turn::{Turn, TurnRole};
use super::{parts, tools};
use crate::ledger::Respelling;
use crate::record::error::{RecordError, bad};
use crate::record::example::{describe, field, member, pairs};
use crate::record::revision::Revision;

const MEDIA_TAGS: [&str; 3] = ["<image>", "<video>", "<audio>"];

/// The first system prompt that is text, with its key. `instructions` is one in OpenAI's Responses.
pub fn system_prompt(
    fields: &mut RecordFields,
    is_responses: bool,
) -> Option<(&'static str, String)> {
    SYSTEM_KEYS.into_iter().chain(is_responses.then_some("instructions")).find_map(|key| {
        let given = fields.get(key)?;
        let text = parts::text_of(&parts::spelled(&given).unwrap_or(given), &mut fields.notes);
        Some((key, text.filter(|text| !text.is_empty())?))
    })
}

/// Makes the record's system prompt the first turn, unless there is such a turn. `is_sharegpt` is
/// whether the turns are under ShareGPT's key.
pub fn add_system(
    fields: &mut RecordFields,
    turns: &mut Vec<Turn>,
    is_sharegpt: bool,
    is_responses: bool,
) {
    let first = turns.first().map(|turn| &turn.role);
    let has_room =
        first.is_some_and(|role| !matches!(role, TurnRole::System | TurnRole::Developer));
    let system = has_room.then(|| system_prompt(fields, is_responses)).flatten();
    let text = system.as_ref().map(|(_, text)| Value::from(text));
    // Release 0.1 took only ShareGPT's system prompt.
    let had_room = is_sharegpt && first.is_some_and(|role| *role != TurnRole::System);
    let before = had_room.then(|| field(fields.record, "system")).flatten().filter(Value::is_true);
    fields.notes.revisions.note_if(text != before, Revision::SideField);
    if let Some((key, system)) = system {
        let is_new = fields.take(key) != text || !SYSTEM_KEYS[..2].contains(&key);
        fields.notes.revisions.note_if(is_new, Revision::NewForm);
        fields.notes.note(Respelling::System);
        turns.insert(0, Turn::saying(TurnRole::System, system));
    }
}

/// The variables for the template, given those that the turns have set. Of two with one name, the
/// later counts.
pub fn variables(
    fields: &mut RecordFields,
    mut variables: Vec<(Value, Value)>,
) -> Result<Vec<(Value, Value)>, RecordError> {
    if let Some(switch) = fields.take(THINKING_SWITCH).as_ref().and_then(truth) {
        variables.push((THINKING_SWITCH.into(), switch.into()));
        fields.notes.revisions.note(Revision::ThinkingSwitch);
    }
    let mut side = |key, kind, wanted| match fields
        .take(key)
        .map(|value| fields.notes.decoded(&value))
        .filter(Value::is_true)
    {
        Some(value) if value.kind() != kind => {
            Err(bad!("{key:?} is {}, not {wanted}", describe(&value)))
        }
        value => Ok(value),
    };
    variables
        .extend(side("chat_template_kwargs", ValueKind::Map, "an object")?.iter().flat_map(pairs));
    variables.extend(side("tools", ValueKind::Seq, "a list")?.map(|tools| ("tools".into(), tools)));
    let is_tools = |name: &Value| name.as_str() == Some("tools");
    for (_, given) in variables.iter_mut().filter(|(name, _)| is_tools(name)) {
        *given = tools::read(given, &mut fields.notes).unwrap_or(given.clone());
    }
    let configured = fields.get("tool_config").map(|it| fields.notes.decoded(&it));
    let others = [
        ("functions", fields.get("functions")),
        ("tool_config", configured.and_then(|it| field(&it, "tools"))),
    ];
    for (key, given) in others {
        let found = given.and_then(|it| tools::read(&it, &mut fields.notes));
        let Some(found) = found else { continue };
        let known = variables.iter().rfind(|(name, _)| is_tools(name)).map(|it| it.1.clone());
        fields
            .set_read(key, !found.is_true() || known.as_ref().is_none_or(|known| *known == found));
        if known.is_none() && found.is_true() {
            variables.push(("tools".into(), found));
            fields.notes.revisions.note(Revision::Tools);
        }
    }
    Ok(variables)
}

/// Messages that refer to a medium make no sense without it, so no setting lets them pass.
pub fn refuse_media(fields: &RecordFields, turns: &[Turn]) -> Result<(), RecordError> {
    let is_given = |key: &&str| member(fields.record, key).is_some_and(|it| it.is_true());
    let has_tag = |turn: &Turn| MEDIA_TAGS.iter().any(|tag| turn.text().contains(tag));
    match turns.iter().any(has_tag).then(|| MEDIA_KEYS.into_iter().find(is_given)).flatten() {
        Some(key) => Err(bad!("its messages refer to {key:?}, {}", parts::ONLY_TEXT)
            .by(Revision::DoubtfulExample)),
        None => Ok(()),
    }
}

//! What a template expects of a message where templates differ, found by trying it.
//!
//! A clean conversation has strings as content and objects as arguments. A template that wants
//! something else fails on those, or prints them as Python would.

use std::cell::OnceCell;

use minijinja::Value;

use super::doubles::{Additions, RESULT_TAGS};
use super::template::ChatTemplate;
use crate::record::error::RecordError;
use crate::record::example::{Conversation, Message, field, items, with_field};
use crate::record::forms::olmo;
use crate::record::python::dumps;
use crate::record::{Revision, Revisions};

const WITH_WORDS: &str = r#"[
    {"role": "user", "content": "When?"}, {"role": "assistant", "content": "Brest"}]"#;
const WITH_CALL: &str = r#"[
    {"role": "user", "content": "When?"},
    {"role": "assistant", "content": "", "tool_calls": [{"id": "a1b2c3d4e", "type": "function",
        "function": {"name": "tide", "arguments": {"port": "Brest"}}}]}]"#;
const WITH_BARE_CALL: &str = r#"[
    {"role": "user", "content": "When?"},
    {"role": "assistant", "tool_calls": [{"id": "a1b2c3d4e", "type": "function",
        "function": {"name": "tide", "arguments": {"port": "Brest"}}}]}]"#;
const WITH_RESULT: &str = r#"[
    {"role": "user", "content": "When?"},
    {"role": "assistant", "content": "", "tool_calls": [{"id": "a1b2c3d4e", "type": "function",
        "function": {"name": "tide", "arguments": {}}}]},
    {"role": "tool", "name": "tide", "tool_call_id": "a1b2c3d4e", "content": {"port": "Brest"}}]"#;
const WITH_REASONING: &str = r#"[{"role": "user", "content": "When?"},
    {"role": "assistant", "content": "Now", "thinking": "Brest", "reasoning_content": "Brest"}]"#;
const WITH_DEVELOPER: &str = r#"[{"role": "developer", "content": "Brest"},
    {"role": "user", "content": "When?"}, {"role": "assistant", "content": "Now"}]"#;
const WITH_WRITTEN_CALL: &str = r#"[{"role": "user", "content": "When?"},
    {"role": "assistant", "content": "", "function_calls": "tide(port=\"Brest\")"}]"#;
/// A message's own tools, under each of `olmo::TOOLS_KEYS`.
const WITH_OWN_TOOLS: [&str; 2] = [
    r#"[{"role": "system", "content": "Be brief.", "functions": "[{\"name\": \"Brest\"}]"},
    {"role": "user", "content": "When?"}, {"role": "assistant", "content": "Now"}]"#,
    r#"[{"role": "system", "content": "Be brief.", "tools": [{"type": "function",
        "function": {"name": "Brest", "description": "", "parameters": {}}}]},
    {"role": "user", "content": "When?"}, {"role": "assistant", "content": "Now"}]"#,
];

/// Roles that only some templates know, each with the one that it stands for in the others.
const RARE_ROLES: [[&str; 2]; 3] =
    [["developer", "system"], ["ipython", "tool"], ["environment", "tool"]];

/// `PLAIN`, changed in the way that a rule of reading may change a conversation.
const VARIANTS: [(Revision, &str); 3] = [
    (
        Revision::OtherMembers,
        r#"[
        {"role": "system", "content": " Be brief. ", "port": "Brest"},
        {"role": "user", "content": " When? ", "port": "Brest"},
        {"role": "assistant", "content": " Now ", "port": "Brest"}]"#,
    ),
    (
        Revision::SinglePart,
        r#"[
        {"role": "system", "content": [{"type": "text", "text": " Be brief. "}]},
        {"role": "user", "content": [{"type": "text", "text": " When? "}]},
        {"role": "assistant", "content": [{"type": "text", "text": " Now "}]}]"#,
    ),
    (
        Revision::EmptyCalls,
        r#"[
        {"role": "system", "content": " Be brief. ", "tool_calls": []},
        {"role": "user", "content": " When? ", "tool_calls": []},
        {"role": "assistant", "content": " Now ", "tool_calls": []}]"#,
    ),
];
const PLAIN: &str = r#"[{"role": "system", "content": " Be brief. "},
    {"role": "user", "content": " When? "}, {"role": "assistant", "content": " Now "}]"#;

#[derive(Clone, Copy, Default)]
pub struct TemplateNeeds {
    wants_parts: bool,
    wants_arguments_as_json: bool,
    wants_results_as_json: bool,
    /// Whether the template needs `content` even in a turn that only calls or thinks.
    wants_content: bool,
    /// For each of the `RARE_ROLES`, whether the template needs the usual one.
    lacks_role: [bool; 3],
    reads_written_calls: bool,
    reads_own_tools: [bool; 2],
    pub writes_reasoning: bool,
    adds: Additions,
    /// The rules of reading that make no difference to the template's text.
    ignored: Revisions,
}

impl TemplateNeeds {
    /// Fails if a trial takes the template to one of its limits, after which no other is run.
    pub fn of(template: &ChatTemplate) -> Result<Self, RecordError> {
        let at_limit = OnceCell::new();
        let as_it_is = |messages: &[Value]| {
            let text = at_limit
                .get()
                .is_none()
                .then(|| template.render(&Conversation::default(), messages, false))?;
            text.map_err(|cause| cause.is_costly.then(|| at_limit.set(cause))).ok()
        };
        let parsed =
            |trial| serde_json::from_str::<Vec<Value>>(trial).expect("the trials are JSON");
        let render = |needs: Self, trial| {
            let messages: Result<Vec<_>, _> =
                parsed(trial).iter().map(|it| needs.adapt(it)).collect();
            as_it_is(&messages.ok()?)
        };
        let shows = |needs, trial| {
            render(needs, trial)
                .is_some_and(|text| text.contains("Brest") && !text.contains("'Brest'"))
        };
        let mut needs = Self::default();
        let mut try_out = |trial, change: fn(&mut Self)| {
            let mut other = needs;
            change(&mut other);
            if !shows(needs, trial) && shows(other, trial) {
                needs = other;
            }
        };
        try_out(WITH_WORDS, |it| it.wants_parts = true);
        try_out(WITH_CALL, |it| it.wants_arguments_as_json = true);
        try_out(WITH_BARE_CALL, |it| it.wants_content = true);
        try_out(WITH_RESULT, |it| it.wants_results_as_json = true);
        let names = |word: &str| template.words.contains(word);
        needs.lacks_role = RARE_ROLES.map(|[rare, usual]| names(usual) && !names(rare));
        needs.lacks_role[0] |= !shows(needs, WITH_DEVELOPER);
        needs.reads_written_calls = shows(needs, WITH_WRITTEN_CALL);
        needs.reads_own_tools = WITH_OWN_TOOLS.map(|trial| shows(needs, trial));
        needs.adds.reasoning = shows(needs, WITH_REASONING);
        needs.writes_reasoning = names("reasoning_content") || needs.adds.reasoning;
        needs.adds.calls = shows(needs, WITH_CALL);
        needs.adds.result_tags = render(needs, WITH_RESULT).and_then(|text| {
            let (before, after) = text.rsplit_once("Brest")?;
            RESULT_TAGS
                .into_iter()
                .find(|[open, close]| before.contains(open) && after.contains(close))
        });
        let plain = as_it_is(&parsed(PLAIN));
        for (rule, trial) in VARIANTS {
            needs.ignored.note_if(plain.is_some() && as_it_is(&parsed(trial)) == plain, rule);
        }
        needs.ignored.note_if(!template.words.contains("tools"), Revision::Tools);
        needs
            .ignored
            .note_if(!template.words.contains("enable_thinking"), Revision::ThinkingSwitch);
        at_limit.into_inner().map_or(Ok(needs), Err)
    }

    /// Takes back the rules of reading that make no difference to the `template`'s text.
    pub fn forget_ignored(
        self,
        template: &ChatTemplate,
        conversation: &Conversation,
        revisions: &mut Revisions,
    ) {
        let reads_others = revisions.has(Revision::OtherMembers)
            && conversation.messages.iter().any(|it| template.reads_more_of(it));
        revisions.forget(self.ignored);
        revisions.note_if(reads_others, Revision::OtherMembers);
    }

    /// The conversation with the roles, calls and tools that the template knows and with nothing twice,
    /// if that is a change.
    pub fn reword(self, given: &Conversation) -> Option<Conversation> {
        let mut changed = None::<Conversation>;
        let mut has_tools = given.variables.iter().any(|(name, _)| name.as_str() == Some("tools"));
        for (at, message) in given.messages.iter().enumerate() {
            let (mut fields, role) = (None, field(&message.fields, "role").unwrap_or_default());
            let current = |fields: &Option<Value>| fields.clone().unwrap_or(message.fields.clone());
            let mut roles = RARE_ROLES.iter().zip(self.lacks_role);
            if let Some(([_, usual], _)) =
                roles.find(|(it, lacks)| *lacks && role.as_str() == Some(it[0]))
            {
                fields = Some(with_field(&message.fields, "role", (*usual).into()));
            }
            if !self.reads_written_calls {
                fields = olmo::with_standard_calls(&current(&fields)).or(fields);
            }
            for (key, is_read) in olmo::TOOLS_KEYS.into_iter().zip(self.reads_own_tools) {
                if !is_read
                    && !has_tools
                    && let Some((rest, tools)) = olmo::take_tools(&current(&fields), key)
                {
                    changed
                        .get_or_insert_with(|| given.clone())
                        .variables
                        .push(("tools".into(), tools));
                    (fields, has_tools) = (Some(rest), true);
                }
            }
            if let Some(fields) = fields {
                changed.get_or_insert_with(|| given.clone()).messages[at].fields = fields;
            }
        }
        self.adds.without_doubles(changed.as_ref().unwrap_or(given)).or(changed)
    }

    /// The conversation as the template wants it.
    pub fn apply(self, conversation: &Conversation) -> Result<Conversation, RecordError> {
        let adapt = |it: &Message| Ok(Message { fields: self.adapt(&it.fields)?, ..*it });
        let messages =
            conversation.messages.iter().map(adapt).collect::<Result<_, RecordError>>()?;
        let (variables, ignored) = (conversation.variables.clone(), conversation.ignored.clone());
        Ok(Conversation { messages, variables, ignored, ..*conversation })
    }

    fn adapt(self, message: &Value) -> Result<Value, RecordError> {
        let mut message = message.clone();
        if self.wants_content && field(&message, "content").is_none() {
            message = with_field(&message, "content", "".into());
        }
        if let Some(content) = field(&message, "content").filter(|it| it.as_str().is_none()) {
            let is_result = field(&message, "role").is_some_and(|it| it.as_str() == Some("tool"));
            if self.wants_results_as_json || !is_result {
                message = with_field(&message, "content", dumps(&content)?.into());
            }
        }
        let text = field(&message, "content").filter(|it| it.as_str().is_some());
        if let Some(text) = text.filter(|_| self.wants_parts) {
            let part = Value::from_pairs([("type", "text".into()), ("text", text)]);
            message = with_field(&message, "content", vec![part].into());
        }
        if let Some(calls) = field(&message, "tool_calls").filter(|_| self.wants_arguments_as_json)
        {
            let adapt = |call: Value| {
                let function = field(&call, "function").unwrap_or_default();
                let json = dumps(&field(&function, "arguments").unwrap_or_default())?;
                Ok(with_field(&call, "function", with_field(&function, "arguments", json.into())))
            };
            let calls = items(&calls).map(adapt).collect::<Result<Value, RecordError>>()?;
            message = with_field(&message, "tool_calls", calls);
        }
        Ok(message)
    }
}

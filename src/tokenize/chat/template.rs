//! One Jinja template, compiled as transformers compiles it, and rendered within limits.

use std::collections::HashSet;
use std::ops::Range;

use minijinja::machinery::Instruction;
use minijinja::syntax::SyntaxConfig;
use minijinja::{Environment, ErrorKind, State, Value};

use crate::record::error::{RecordError, bad};

use crate::frozen::{TEMPLATE_FIXED_BYTES, TEMPLATE_FUEL, TEMPLATE_GROWTH};
use crate::record::example::{Conversation, Message, pairs};
use crate::record::jinja::{self, JinjaCode};
use crate::record::python;
use crate::text::excerpt;

const PROMPT: &str = "add_generation_prompt";

/// A trial has a few short messages, so a template without an end shows long before the whole budget.
const TRIAL_FUEL: u64 = TEMPLATE_FUEL / 8;

/// While this variable is set, `{% generation %}` blocks are put between the two marks.
const MARKS_BLOCKS: &str = "batchring_marks_blocks";
const OPEN: &str = "\u{fdd0}(";
const CLOSE: &str = "\u{fdd0})";

/// A text, and the parts of it to train on, in order.
pub type TrainedText = (String, Vec<Range<usize>>);

pub struct ChatTemplate {
    environment: Environment<'static>,
    /// The same with less fuel.
    for_trials: Environment<'static>,
    code: JinjaCode,
    /// Whether the template has `{% generation %}` blocks.
    pub has_tags: bool,
    /// Whether the template can be asked for the header that opens an answer.
    pub writes_prompts: bool,
    /// Every word of the template's source. It can read no variable or member by another name.
    pub words: HashSet<String>,
    /// The strings in the template's expressions.
    pub strings: Vec<String>,
}

impl ChatTemplate {
    /// `tokens` are the special tokens, under names such as `bos_token`.
    pub fn compile(source: &str, tokens: &[(String, String)]) -> Result<Self, RecordError> {
        let source = source.replace("\r\n", "\n").replace('\r', "\n");
        let with_filters = tags_to_filters(&source);
        let has_tags = with_filters != source;

        let mut environment = Environment::new();
        let syntax = SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build();
        let syntax = syntax.expect("the delimiters are the usual ones");
        environment.set_fuel(Some(TEMPLATE_FUEL));
        jinja::install(&mut environment);
        python::install(&mut environment);
        environment.add_filter("generation", |state: &State, text: String| {
            if state.lookup(MARKS_BLOCKS).is_some() { [OPEN, &text, CLOSE].concat() } else { text }
        });
        for (name, token) in tokens {
            environment.add_global(name.clone(), token.as_str());
        }
        for name in ["tools", "documents"] {
            environment.add_global(name, ());
        }
        let mut strings = Vec::new();
        let code = JinjaCode::compile(&with_filters, Some(syntax), |code| {
            strings.extend((0..).map_while(|at| code.get(at)).filter_map(|it| match it {
                Instruction::LoadConst(value) => value.as_str().map(String::from),
                _ => None,
            }));
        });
        let code = code.map_err(|cause| describe(&cause))?;
        let words =
            source.split(|c: char| !c.is_alphanumeric() && c != '_').map(String::from).collect();
        let mut for_trials = environment.clone();
        for_trials.set_fuel(Some(TRIAL_FUEL));
        Ok(Self {
            environment,
            for_trials,
            code,
            has_tags,
            writes_prompts: source.contains(PROMPT),
            words,
            strings,
        })
    }

    /// Whether the template names a member of the `message` other than its role and its content.
    pub fn reads_more_of(&self, Message { fields, .. }: &Message) -> bool {
        let is_read = |key: &str| !["role", "content"].contains(&key) && self.words.contains(key);
        pairs(fields).any(|(key, _)| key.as_str().is_some_and(is_read))
    }

    /// The text of `messages`, with the conversation's tools. A `prompt` opens the next answer.
    pub fn render(
        &self,
        conversation: &Conversation,
        messages: &[Value],
        prompt: bool,
    ) -> Result<String, RecordError> {
        self.render_with(conversation, messages, (PROMPT, prompt.into()))
    }

    /// Where the generation blocks are in `text`, if marking them changes nothing else.
    pub fn tagged(
        &self,
        conversation: &Conversation,
        messages: &[Value],
        text: &str,
    ) -> Option<Vec<Range<usize>>> {
        let marked = self.render_with(conversation, messages, (MARKS_BLOCKS, true.into())).ok()?;
        let mut pieces = marked.split(OPEN);
        let (mut rest, mut blocks) = (text.strip_prefix(pieces.next()?)?, Vec::<Range<_>>::new());
        for piece in pieces {
            let (inside, after) = piece.split_once(CLOSE)?;
            let start = text.len() - rest.len();
            rest = rest.strip_prefix(inside)?.strip_prefix(after)?;
            match blocks.last_mut() {
                _ if inside.is_empty() => {}
                Some(last) if last.end == start => last.end += inside.len(),
                _ => blocks.push(start..start + inside.len()),
            }
        }
        rest.is_empty().then_some(blocks)
    }

    fn render_with(
        &self,
        conversation: &Conversation,
        messages: &[Value],
        switch: (&str, Value),
    ) -> Result<String, RecordError> {
        let own = [("messages", messages.into()), (PROMPT, false.into()), switch];
        let own = own.map(|(name, value)| (Value::from(name), value));
        let context = Value::from_pairs(conversation.variables.iter().cloned().chain(own));
        // A trial comes from no record.
        let environment =
            if conversation.bytes == 0 { &self.for_trials } else { &self.environment };
        let (_, text) =
            self.code.run(environment, context, |_| ()).map_err(|cause| describe(&cause))?;
        if text.len() > TEMPLATE_FIXED_BYTES + TEMPLATE_GROWTH * conversation.bytes {
            let (made, given) = (text.len(), conversation.bytes);
            return Err(
                bad!("the chat template passes its limit: {made} bytes from {given}").costly()
            );
        }
        Ok(text)
    }
}

fn describe(error: &minijinja::Error) -> RecordError {
    let line = error.line().map_or(String::new(), |line| format!(" in its line {line}"));
    match (error.kind(), error.detail()) {
        (ErrorKind::OutOfFuel, _) => {
            bad!("the chat template passes its limit of work{line}").costly()
        }
        (kind, None) => bad!("the chat template fails{line}: {kind}"),
        (_, Some(detail)) => {
            let (head, tail) = detail.split_at(detail.floor_char_boundary(200));
            bad!("the chat template fails{line}: {head}{}", excerpt(tail))
        }
    }
}

/// The engine takes no new tags, so each generation block becomes a filter block.
fn tags_to_filters(source: &str) -> String {
    let rewrite = |piece: &str| {
        let tag = piece.split_once("%}").map_or("", |(tag, _)| tag);
        match tag.trim_matches(|c: char| c.is_whitespace() || c == '-' || c == '+') {
            "generation" => piece.replacen("generation", "filter generation", 1),
            "endgeneration" => piece.replacen("endgeneration", "endfilter", 1),
            _ => piece.to_owned(),
        }
    };
    source.split("{%").map(rewrite).collect::<Vec<_>>().join("{%")
}

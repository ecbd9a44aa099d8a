//! A job's chat templates, which give a conversation's text and the parts of it to train on.

use minijinja::Value;

use super::answers::Answers;
use super::jinja::Jinja;
use super::needs::TemplateNeeds;
use super::offsets::{SpecialTexts, TokenBytes};
use super::omissions;
use super::stop::Stops;
use super::template::{ChatTemplate, TrainedText};
use crate::error::{Result, error, fail};
use crate::job::{Job, TrainOn};
use crate::record::example::{Conversation, Message, field};
use crate::record::{RecordError, Revision, Revisions};
use crate::text::digest;
use crate::tokenize::config::Config;
use crate::tokenize::engine::Engine;

const TRIAL: [(&str, &str); 4] = [
    ("user", "Which river is longest?"),
    ("assistant", "Perhaps the Nile"),
    ("user", "Which lake is deepest?"),
    ("assistant", "Surely Baikal"),
];

/// What a job with examples needs beside its engine.
pub struct Chat {
    pub(super) jinja: Jinja,
    usual: Option<(ChatTemplate, TemplateNeeds)>,
    for_tools: Option<(ChatTemplate, TemplateNeeds)>,
    /// Why no conversation can be read, if there is no `usual` template.
    refusal: String,
    pub(super) train_on: TrainOn,
    pub(super) specials: SpecialTexts,
    pub(super) token_bytes: TokenBytes,
    /// A digest of all that decides an example's ids and loss, beside the tokenizer.
    pub(super) digest: String,
    pub(super) digest_without_template: String,
    /// Whether fingerprints say that the job has examples. Only those of stream version 1 may not.
    pub(super) is_declared: bool,
}

impl Chat {
    pub(super) fn build(
        job: &Job,
        engine: &Engine,
        config: &Config,
        jinja: Jinja,
        is_declared: bool,
    ) -> Result<Self> {
        let name = job.tokenizer.as_deref().unwrap_or_default();
        let tokens = config.named_tokens(engine);
        let compile = |source: &Option<String>| {
            let template =
                source.as_deref().map(|it| ChatTemplate::compile(it, &tokens)).transpose()?;
            let needs = template.as_ref().map(TemplateNeeds::of);
            Ok::<_, RecordError>(template.zip(needs))
        };
        let both = || Ok((compile(&jinja.usual)?, compile(&jinja.for_tools)?));
        let templates = both()
            .map_err(|cause: RecordError| format!("{cause}: correct it, or set chat_template"));
        let no_template = match jinja.unreached.describe(|_| true) {
            Some(cause) => format!("the chat template of {name:?} cannot be found: {cause}"),
            None => format!(
                "the tokenizer {name:?} has no chat template: set chat_template to a Jinja file, or \
                 use the tokenizer of an instruction-tuned model"
            ),
        };
        // Prompts and completions need no template, so only a conversation meets the refusal.
        let ((usual, for_tools), refusal) = match templates {
            Ok(templates) => (templates, no_template),
            Err(refusal) => ((None, None), refusal),
        };
        let digest_with = |usual, for_tools| {
            digest([serde_json::json!([usual, for_tools, tokens, job.train_on]).to_string()])
        };
        Ok(Self {
            digest: digest_with(&jinja.usual, &jinja.for_tools),
            digest_without_template: digest_with(&None, &None),
            is_declared,
            jinja,
            usual,
            for_tools,
            refusal,
            train_on: job.train_on,
            specials: SpecialTexts::of(engine),
            token_bytes: TokenBytes::of(engine),
        })
    }

    pub fn jinja(&self) -> &Jinja {
        &self.jinja
    }

    /// Refuses a template in which answers cannot be found, and returns any warning about another.
    /// If the template fails on the trial's messages, it is judged by the data's `first` conversation.
    pub(super) fn try_out(&self, first: &Conversation, stops: &Stops) -> Result<Option<String>> {
        if self.usual.is_none() {
            fail!(Settings, "the data has conversations, and {}", self.refusal);
        }
        let messages = TRIAL.map(|(role, content)| Message::new(role, content)).into();
        let trial = Conversation { messages, train_on: first.train_on, ..Conversation::default() };
        let trial = self.check(&trial, stops);
        trial.or_else(|cause| self.check(first, stops).map_err(|_| cause)).map_err(|cause| {
            error!(
                Settings,
                "{cause}. Set chat_template to one that works, with {{% generation %}} and \
                 {{% endgeneration %}} around each answer if need be"
            )
        })
    }

    fn check(
        &self,
        conversation: &Conversation,
        stops: &Stops,
    ) -> Result<Option<String>, RecordError> {
        let rendered = self.render(conversation, &mut Revisions::default())?;
        let answers = conversation.messages.iter().filter(|message| message.is_answer);
        let last_words: Vec<_> = answers.map(last_word).collect();
        let ((text, spans), word) = (&rendered, last_words.last().map_or("", String::as_str));
        match spans.iter().any(|span| text[span.clone()].contains(word)) {
            // Where an answer without a word ends cannot be told.
            true if word.is_empty() => Ok(None),
            true => Ok(stops.warning(&rendered, &last_words)),
            false => {
                Err("the assistant's answer is not in what the chat template writes for it".into())
            }
        }
    }

    fn template_for(
        &self,
        conversation: &Conversation,
    ) -> Result<&(ChatTemplate, TemplateNeeds), RecordError> {
        let has_tools =
            conversation.variables.iter().any(|(name, _)| name.as_str() == Some("tools"));
        let usual = self.usual.as_ref().ok_or_else(|| self.refusal.clone())?;
        if let Some(cause) = self.jinja.unreached.describe(|_| has_tools) {
            let cause = format!("it has tools, and {cause}. Or set chat_template");
            return Err(RecordError::from(cause).never_skipped());
        }
        Ok(self.for_tools.as_ref().filter(|_| has_tools).unwrap_or(usual))
    }

    /// The messages that get the loss.
    fn wanted(&self, Conversation { messages, train_on, .. }: &Conversation) -> Vec<usize> {
        let answers = (0..messages.len()).filter(|&at| messages[at].is_answer);
        match train_on.unwrap_or(self.train_on) {
            TrainOn::Last => answers.rev().take(1).collect(),
            TrainOn::Assistant | TrainOn::All => answers.collect(),
        }
    }

    /// Fails if the template has lost something that should be trained on.
    pub(super) fn render_checked(
        &self,
        conversation: &Conversation,
        revisions: &mut Revisions,
    ) -> Result<TrainedText, RecordError> {
        let ((template, needs), (text, mut spans)) =
            (self.template_for(conversation)?, self.render(conversation, revisions)?);
        spans.retain(|span| !span.is_empty());
        spans.sort_by_key(|span| span.start);
        let roles = omissions::check_roles(conversation, &text, |messages| {
            let fitted: Result<Vec<_>, _> = messages.iter().map(|it| needs.adapt(it)).collect();
            template.render(conversation, &fitted?, false)
        });
        let wanted = self.wanted(conversation);
        // Generation tags may leave some answers out on purpose.
        let trained: String = match template.has_tags && spans.len() < wanted.len() {
            true => text.clone(),
            false => spans.iter().map(|span| &text[span.clone()]).collect(),
        };
        let checked =
            roles.and_then(|()| omissions::check_trained(conversation, &wanted, &trained));
        checked.map_err(|it| it.by(Revision::Omission))?;
        Ok((text, spans))
    }

    /// Brings `revisions` up to date with what the template needs and what it ignores.
    pub(super) fn render(
        &self,
        given: &Conversation,
        revisions: &mut Revisions,
    ) -> Result<TrainedText, RecordError> {
        let (template, needs) = self.template_for(given)?;
        let conversation = &needs.apply(given).map_err(|it| it.by(Revision::Fitted))?;
        revisions.note_if(conversation.messages != given.messages, Revision::Fitted);
        needs.forget_ignored(template, given, revisions);
        let messages = &conversation.messages;
        let fields: Vec<Value> = messages.iter().map(|message| message.fields.clone()).collect();
        let text = template.render(conversation, &fields, false)?;

        if conversation.train_on.unwrap_or(self.train_on) == TrainOn::All {
            revisions.forget(Revision::LossFlag);
            return Ok(whole(text));
        }
        let wanted = self.wanted(conversation);
        if wanted.is_empty() {
            return Ok((text, Vec::new()));
        }
        let turns: Vec<_> =
            (0..messages.len()).filter(|&at| messages[at].has_role("assistant")).collect();
        let blocks = template.has_tags.then(|| template.tagged(conversation, &fields, &text));
        let spans = match blocks.flatten().filter(|blocks| !blocks.is_empty()) {
            Some(blocks) if wanted == turns => blocks,
            Some(blocks) if blocks.len() == turns.len() => {
                let chosen =
                    turns.iter().zip(blocks).filter(|(at, _)| wanted.binary_search(at).is_ok());
                chosen.map(|(_, block)| block).collect()
            }
            _ => {
                let answers = Answers::new(template, &self.specials, conversation, &text);
                wanted.into_iter().map(|at| answers.find(at)).collect::<Result<_, _>>()?
            }
        };
        Ok((text, spans))
    }
}

/// The message's last word, or "" unless its content is text.
fn last_word(message: &Message) -> String {
    let content = field(&message.fields, "content").unwrap_or_default();
    content.as_str().and_then(|text| text.split_whitespace().next_back()).unwrap_or("").to_owned()
}

fn whole(text: String) -> TrainedText {
    let span = 0..text.len();
    (text, vec![span])
}

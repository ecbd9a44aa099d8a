//! A job's chat templates, which give a conversation's text and the parts of it to train on.

use std::ops::Range;

use minijinja::Value;

use super::account::{Account, Imbalance};
use super::answers::Answers;
use super::jinja::Jinja;
use super::needs::TemplateNeeds;
use super::offsets::{SpecialTexts, TokenBytes};
use super::outlines::Outlines;
use super::stop::{STOP_TOKEN, Stops};
use super::template::{ChatTemplate, TrainedText};
use crate::error::{Result, error, fail};
use crate::job::{Job, TrainOn};
use crate::record::error::{allow_loss, bad};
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
    usual: Option<TriedTemplate>,
    for_tools: Option<TriedTemplate>,
    /// Why no conversation can be read, if there is no `usual` template.
    refusal: String,
    pub(super) train_on: TrainOn,
    specials: SpecialTexts,
    eos: Option<String>,
    pub(super) token_bytes: TokenBytes,
    /// A digest of all that decides an example's ids and loss, beside the tokenizer.
    pub(super) digest: String,
    pub(super) digest_without_template: String,
    /// Whether fingerprints say that the job has examples. Only those of stream version 1 may not.
    pub(super) is_declared: bool,
}

/// A template, and what trials have shown of it.
struct TriedTemplate {
    template: ChatTemplate,
    needs: TemplateNeeds,
    outlines: Outlines,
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
        let try_out = |source| {
            let template = ChatTemplate::compile(source, &tokens)?;
            let (needs, outlines) = (TemplateNeeds::of(&template)?, Outlines::of(&template));
            Ok::<_, RecordError>(TriedTemplate { template, needs, outlines })
        };
        let compile = |source| Option::as_deref(source).map(try_out).transpose();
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
            eos: tokens.iter().find(|(name, _)| name == "eos_token").map(|(_, eos)| eos.clone()),
            specials: SpecialTexts::of(engine),
            token_bytes: TokenBytes::of(engine),
        })
    }

    pub fn jinja(&self) -> &Jinja {
        &self.jinja
    }

    /// Refuses a template in which answers cannot be found. If the template fails on the trial's
    /// messages, it is judged by the data's `first` conversation.
    pub(super) fn try_out(&self, first: &Conversation) -> Result<()> {
        if self.usual.is_none() {
            fail!(Settings, "the data has conversations, and {}", self.refusal);
        }
        let trial = self.check(&trial_like(first));
        trial.or_else(|cause| self.check(first).map_err(|_| cause)).map_err(|cause| {
            error!(
                Settings,
                "{cause}. Set chat_template to one that works, with {{% generation %}} and \
                 {{% endgeneration %}} around each answer if need be"
            )
        })
    }

    fn check(&self, conversation: &Conversation) -> Result<(), RecordError> {
        let (text, spans) = self.render(conversation, &mut Revisions::default())?;
        let last = conversation.messages.iter().rfind(|message| message.is_answer);
        let word = last.map(last_word).unwrap_or_default();
        match spans.iter().any(|span| text[span.clone()].contains(&word)) {
            true => Ok(()),
            false => {
                Err("the assistant's answer is not in what the chat template writes for it".into())
            }
        }
    }

    /// Refuses a template that trains no stop token in the trial, unless it serves the data's `first`
    /// conversation. One that stops only at the very end is enough for single answers.
    pub(super) fn check_stops(&self, first: &Conversation) -> Result<()> {
        let balanced = |conversation| self.balanced(conversation, &mut Revisions::default());
        let trial = trial_like(first);
        if matches!(balanced(&trial), Err(Imbalance::Stop(_)))
            && balanced(first).is_err()
            && let Ok((text, _)) = self.render(&trial, &mut Revisions::default())
        {
            fail!(Settings, "{}", self.stops().cure(&text, [TRIAL[1].1, TRIAL[3].1]));
        }
        Ok(())
    }

    fn stops(&self) -> Stops<'_> {
        Stops { specials: &self.specials, eos: self.eos.as_deref() }
    }

    fn template_for(&self, conversation: &Conversation) -> Result<&TriedTemplate, RecordError> {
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

    /// The weight of each of a conversation's `parts` that get the loss, unless all weigh 1.
    pub(super) fn weights(
        &self,
        conversation: &Conversation,
        parts: usize,
    ) -> Result<Vec<f32>, RecordError> {
        let Conversation { messages, train_on, ignored, .. } = conversation;
        if messages.iter().all(|message| message.weight == 1.0) {
            return Ok(Vec::new());
        }
        let weights =
            Vec::from_iter(self.wanted(conversation).iter().map(|&at| messages[at].weight));
        let cause = match train_on.unwrap_or(self.train_on) {
            _ if weights.iter().all(|&weight| weight == 1.0) => return Ok(Vec::new()),
            TrainOn::All => "train_on=\"all\" does not tell its answers apart: leave that out",
            _ if weights.len() == parts => return Ok(weights),
            _ => "the chat template's tags do not mark each answer once: set chat_template",
        };
        let cause = format_args!("it has an answer with a weight, and {cause}");
        allow_loss(ignored, "weight", cause).map(|()| Vec::new())
    }

    /// Fails unless the conversation's account balances.
    pub(super) fn render_checked(
        &self,
        conversation: &Conversation,
        revisions: &mut Revisions,
    ) -> Result<TrainedText, RecordError> {
        self.balanced(conversation, revisions).map_err(|imbalance| match imbalance {
            Imbalance::Piece(error) => error,
            Imbalance::Stop(at) => bad!(
                "the chat template puts no stop token in the loss of the answer in message {}: set \
                 chat_template to one that does, or add {STOP_TOKEN:?} to ignore_fields",
                at + 1
            )
            .by(Revision::Account),
        })
    }

    /// The text of a conversation that waits for its answer.
    pub(super) fn render_prompt(&self, given: &Conversation) -> Result<String, RecordError> {
        let TriedTemplate { template, needs, .. } = self.template_for(given)?;
        let reworded = needs.reword(given);
        let conversation = reworded.as_ref().unwrap_or(given);
        (needs.apply(conversation).and_then(|it| template.render(&it, &fields_of(&it), true)))
            .or_else(|error| self.render_prompt(&without_ignored_roles(conversation).ok_or(error)?))
    }

    fn balanced(
        &self,
        given: &Conversation,
        revisions: &mut Revisions,
    ) -> Result<TrainedText, Imbalance> {
        let reworded = self.template_for(given)?.needs.reword(given);
        revisions.note_if(reworded.is_some(), Revision::Reworded);
        let conversation = reworded.as_ref().unwrap_or(given);
        let (text, mut spans) = match self.render(conversation, revisions) {
            Ok(rendered) => rendered,
            // Some templates refuse a role that others drop.
            Err(error) => {
                let fewer = without_ignored_roles(conversation).ok_or(error)?;
                revisions.note(Revision::Reworded);
                return self.balanced(&fewer, revisions);
            }
        };
        spans.retain(|span| !span.is_empty());
        spans.sort_by_key(|span| span.start);
        let account = Account {
            conversation,
            text: &text,
            wanted: &self.wanted(conversation),
            is_all_trained: conversation.train_on.unwrap_or(self.train_on) == TrainOn::All,
            writes_reasoning: self.template_for(conversation)?.needs.writes_reasoning,
            stops: self.stops(),
        };
        account.balance(&mut spans, revisions)?;
        Ok((text, spans))
    }

    /// Brings `revisions` up to date with what the template needs and what it ignores.
    fn render(
        &self,
        given: &Conversation,
        revisions: &mut Revisions,
    ) -> Result<TrainedText, RecordError> {
        let TriedTemplate { template, needs, outlines } = self.template_for(given)?;
        let conversation = &needs.apply(given).map_err(|it| it.by(Revision::Fitted))?;
        revisions.note_if(conversation.messages != given.messages, Revision::Fitted);
        needs.forget_ignored(template, given, revisions);
        let text = template.render(conversation, &fields_of(conversation), false)?;

        if conversation.train_on.unwrap_or(self.train_on) == TrainOn::All {
            revisions.forget(Revision::LossFlag);
            return Ok(whole(text));
        }
        let wanted = self.wanted(conversation);
        if wanted.is_empty() {
            return Ok((text, Vec::new()));
        }
        let render = |trial: &Conversation, prompt| {
            template.render(trial, &fields_of(&needs.apply(trial).ok()?), prompt).ok()
        };
        let find = |trial: &Conversation, text: &str| {
            self.find_answers(template, &needs.apply(trial).ok()?, text, &turns_of(trial)).ok()
        };
        let spans = match outlines.answers(template, given, &text, &render, &find) {
            Some(answers) => chosen(&turns_of(given), answers, &wanted),
            None => self.find_answers(template, conversation, &text, &wanted)?,
        };
        Ok((text, spans))
    }

    /// Where the `wanted` messages are in the conversation's `text`.
    fn find_answers(
        &self,
        template: &ChatTemplate,
        conversation: &Conversation,
        text: &str,
        wanted: &[usize],
    ) -> Result<Vec<Range<usize>>, RecordError> {
        let turns = turns_of(conversation);
        let tagged = || template.tagged(conversation, &fields_of(conversation), text);
        match template.has_tags.then(tagged).flatten().filter(|blocks| !blocks.is_empty()) {
            Some(blocks) if wanted == turns => Ok(blocks),
            Some(blocks) if blocks.len() == turns.len() => Ok(chosen(&turns, blocks, wanted)),
            _ => {
                let answers = Answers::new(template, &self.specials, conversation, text);
                wanted.iter().map(|&at| answers.find(at)).collect()
            }
        }
    }
}

fn fields_of(conversation: &Conversation) -> Vec<Value> {
    conversation.messages.iter().map(|message| message.fields.clone()).collect()
}

/// The assistant's messages.
fn turns_of(Conversation { messages, .. }: &Conversation) -> Vec<usize> {
    (0..messages.len()).filter(|&at| messages[at].has_role("assistant")).collect()
}

/// Of the `spans` of all `turns`, those of the `wanted` ones.
fn chosen(turns: &[usize], spans: Vec<Range<usize>>, wanted: &[usize]) -> Vec<Range<usize>> {
    let is_wanted = |(at, _): &(&usize, _)| wanted.binary_search(at).is_ok();
    turns.iter().zip(spans).filter(is_wanted).map(|(_, span)| span).collect()
}

/// The trial's messages, under the settings of the data's `first` conversation.
fn trial_like(first: &Conversation) -> Conversation {
    let messages = TRIAL.map(|(role, content)| Message::new(role, content)).into();
    let (train_on, ignored) = (first.train_on, first.ignored.clone());
    Conversation { messages, train_on, ignored, ..Conversation::default() }
}

/// The conversation without the messages that it may lose, if it has any. Answers stay.
fn without_ignored_roles(conversation: &Conversation) -> Option<Conversation> {
    let mut fewer = conversation.clone();
    fewer.messages.retain(|message| {
        let role = field(&message.fields, "role").unwrap_or_default();
        message.has_role("assistant")
            || !conversation.ignored.has(role.as_str().unwrap_or_default())
    });
    (fewer.messages.len() < conversation.messages.len()).then_some(fewer)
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

//! Examples to token ids, with the runs of them that get no loss; see docs/conversations.md.
//!
//! A conversation is rendered by its `template` and tokenized whole, so its ids are transformers'.
//! The template's generation tags, or else `answers`, give the text to train on, and `offsets`
//! turns that into tokens. Messages are first fitted to the template's
//! `habits`, and its text is searched for `omissions`.

mod answers;
mod habits;
mod jinja;
mod offsets;
mod omissions;
mod stop;
mod template;

use std::ops::Range;

use minijinja::Value;

use super::config::Config;
use super::engine::Engine;
use super::{Definition, Tokenizer};
use crate::error::{Result, error, fail};
use crate::job::{Job, TrainOn};
use crate::ledger::{Respelling, Respellings};

use crate::record::example::{Conversation, Example, Message, field};
use crate::record::{RecordError, Revision, Revisions};
use crate::text::digest;
use answers::Answers;
use habits::Habits;
pub use jinja::Jinja;
use offsets::{SpecialTexts, TokenBytes};
use stop::Stops;
use template::Template;

const TRIAL: [(&str, &str); 4] = [
    ("user", "Which river is longest?"),
    ("assistant", "Perhaps the Nile"),
    ("user", "Which lake is deepest?"),
    ("assistant", "Surely Baikal"),
];

/// The spellings whose records may as well be prompts and completions.
const QUESTIONS_AND_ANSWERS: [Respelling; 4] = {
    use Respelling::*;
    [Alpaca, Query, Chosen, System]
};

/// What a job with examples needs beside its engine.
pub struct Chat {
    jinja: Jinja,
    usual: Option<(Template, Habits)>,
    for_tools: Option<(Template, Habits)>,
    /// Why no conversation can be read, if there is no `usual` template.
    refusal: String,
    train_on: TrainOn,
    specials: SpecialTexts,
    token_bytes: TokenBytes,
    /// A digest of all that decides an example's ids and loss, beside the tokenizer.
    digest: String,
    digest_without_template: String,
    /// Whether fingerprints say that the job has examples. Only those of stream version 1 may not.
    is_declared: bool,
}

/// A text, and the parts of it to train on, in order.
type Spanned = (String, Vec<Range<usize>>);

impl Chat {
    fn build(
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
                source.as_deref().map(|it| Template::compile(it, &tokens)).transpose()?;
            let habits = template.as_ref().map(Habits::of);
            Ok::<_, RecordError>(template.zip(habits))
        };
        let templates = if job.split_special_tokens {
            Err("split_special_tokens would split the chat template's tokens too: leave it out"
                .to_owned())
        } else {
            let both = || Ok((compile(&jinja.usual)?, compile(&jinja.for_tools)?));
            both()
                .map_err(|cause: RecordError| format!("{cause}: correct it, or set chat_template"))
        };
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

    /// Refuses a template in which answers cannot be found, and returns any warning about another.
    /// One that wants other messages than the trial's is judged by the data's `first` conversation.
    fn try_out(&self, first: &Conversation, stops: &Stops) -> Result<Option<String>> {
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
    ) -> Result<&(Template, Habits), RecordError> {
        let has_tools =
            conversation.variables.iter().any(|(name, _)| name.as_str() == Some("tools"));
        let usual = self.usual.as_ref().ok_or_else(|| self.refusal.clone())?;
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
    fn render_checked(
        &self,
        conversation: &Conversation,
        revisions: &mut Revisions,
    ) -> Result<Spanned, RecordError> {
        let ((template, habits), (text, mut spans)) =
            (self.template_for(conversation)?, self.render(conversation, revisions)?);
        spans.retain(|span| !span.is_empty());
        spans.sort_by_key(|span| span.start);
        let roles = omissions::check_roles(conversation, &text, |messages| {
            let fitted: Result<Vec<_>, _> = messages.iter().map(|it| habits.adapt(it)).collect();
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
    fn render(
        &self,
        given: &Conversation,
        revisions: &mut Revisions,
    ) -> Result<Spanned, RecordError> {
        let (template, habits) = self.template_for(given)?;
        let conversation = &habits.apply(given).map_err(|it| it.by(Revision::Fitted))?;
        revisions.note_if(conversation.messages != given.messages, Revision::Fitted);
        habits.forget_ignored(template, given, revisions);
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

fn whole(text: String) -> Spanned {
    let span = 0..text.len();
    (text, vec![span])
}

impl Tokenizer {
    /// Readies the tokenizer for data that starts with the example `first`. Unless `is_declared`, the
    /// job's fingerprint stays that of data without examples.
    pub fn learn_examples(
        &mut self,
        job: &Job,
        Definition { config, .. }: &Definition,
        jinja: Jinja,
        first: Option<&Example>,
        is_declared: bool,
    ) -> Result<()> {
        let Some(engine) = &self.engine else { return Ok(()) };
        let mut chat = Chat::build(job, engine, config, jinja, is_declared)?;
        let tokens = config.named_tokens(engine);
        let eos = tokens.iter().find(|(name, _)| name == "eos_token").map(|(_, eos)| eos.as_str());
        let of_stops = match first {
            Some(Example::Conversation(first)) => {
                let has_fields =
                    QUESTIONS_AND_ANSWERS.iter().any(|&kind| first.respellings.has(kind));
                let stops = Stops { specials: &chat.specials, eos };
                chat.try_out(first, &stops).map_err(|refusal| match has_fields {
                    true => error!(
                        Settings,
                        "{refusal}. To train on the fields without one, set template to \
             {{\"prompt\": ..., \"completion\": ...}}"
                    ),
                    false => refusal,
                })?
            }
            _ => None,
        };
        let of_tokens = config.unreached.describe(|file| config.could_name_tokens(file, engine));
        let unreached = [of_tokens, chat.jinja.unreached.describe(|_| true)];
        for doubt in unreached.into_iter().flatten().map(super::may_differ).chain(of_stops) {
            self.warn(job.tokenizer.as_deref().unwrap_or_default(), &doubt);
        }
        chat.digest_without_template = digest([&self.digest, &chat.digest_without_template]);
        if is_declared {
            self.digest = digest([&self.digest, &chat.digest]);
        }
        self.chat = Some(Box::new(chat));
        Ok(())
    }

    /// The tokenizer's digest if the job had examples and no chat template. Release 0.1 read some
    /// records as completions that are conversations today, so its states may need a template added.
    pub fn digest_without_template(&self) -> Option<&str> {
        self.chat.as_ref().map(|chat| &*chat.digest_without_template)
    }

    pub fn reads_examples(&self) -> bool {
        self.chat.as_ref().is_some_and(|chat| chat.is_declared)
    }

    /// Whether the chat templates in use, if any, are still the job's.
    pub fn has_current_templates(&self, read: impl FnOnce() -> Result<Jinja>) -> bool {
        let is_current = |chat: &Chat| read().is_ok_and(|now| now == chat.jinja);
        self.chat.as_deref().is_none_or(is_current)
    }

    /// Names the first part of a conversation that its template leaves out, perhaps on purpose.
    pub fn first_omission(&self, conversation: &Conversation) -> Option<String> {
        omissions::first_other(
            conversation,
            &self.chat.as_ref()?.render(conversation, &mut Revisions::default()).ok()?.0,
        )
    }

    /// Appends an example's ids, and returns the runs of them that get no loss, in order. The first
    /// token is always in one, which tells examples from other documents.
    pub fn encode_example(
        &self,
        example: &Example,
        ids: &mut Vec<u32>,
        respellings: &mut Respellings,
        revisions: &mut Revisions,
    ) -> Result<Vec<Range<u32>>, RecordError> {
        let (Some(engine), Some(chat)) = (&self.engine, &self.chat) else {
            return Err("it is a conversation or a completion, but none of the files that were \
                        read at the start begins with one: put such records in files of their own, and \
                        give those as an entry of data of their own".into());
        };
        let start = ids.len();
        let trained = match example {
            Example::Conversation(conversation) if conversation.messages.is_empty() => Ok(vec![]),
            Example::Conversation(conversation) => {
                let (text, spans) = chat.render_checked(conversation, revisions)?;
                (engine.encode_rendered(&text, ids).map_err(|it| super::refused(it).into()))
                    .and_then(|()| chat.token_bytes.tokens_in(engine, &text, &ids[start..], &spans))
            }
            Example::Completion { prompt, completion, train_on } => {
                let [prompt, completion] =
                    [prompt, completion].map(|it| it.as_str().unwrap_or_default());
                let train_on = train_on.unwrap_or(chat.train_on);
                self.encode_completion(
                    engine,
                    chat,
                    [prompt, completion],
                    train_on,
                    ids,
                    respellings,
                )
            }
        };
        let trained = trained.inspect_err(|_| ids.truncate(start))?;
        Ok(complement(&trained, ids.len() - start))
    }

    /// Encodes a prompt and its completion as one text, with the special tokens of any document.
    fn encode_completion(
        &self,
        engine: &Engine,
        chat: &Chat,
        [prompt, completion]: [&str; 2],
        train_on: TrainOn,
        ids: &mut Vec<u32>,
        respellings: &mut Respellings,
    ) -> Result<Vec<Range<usize>>, RecordError> {
        let (start, text) = (ids.len(), [prompt, completion].concat());
        let body = self.encode_around(&text, ids, respellings)?;
        let first = match train_on {
            TrainOn::All => 0,
            _ if completion.is_empty() || body.is_empty() => return Ok(Vec::new()),
            _ => {
                let span = prompt.len()..text.len();
                let tokens =
                    chat.token_bytes.tokens_in(engine, &text, &ids[body.clone()], &[span])?;
                body.start - start + tokens[0].start
            }
        };
        let trained = first..ids.len() - start;
        Ok(vec![trained])
    }
}

/// The runs of `len` tokens that are not `trained`. Nothing predicts the first, so it is not.
fn complement(trained: &[Range<usize>], len: usize) -> Vec<Range<u32>> {
    let (mut untrained, mut done) = (Vec::new(), 0);
    let runs = trained.iter().map(|run| run.start.max(1)..run.end).filter(|run| !run.is_empty());
    for run in runs.chain(std::iter::once(len..len)) {
        untrained.extend((done < run.start).then_some(done as u32..run.start as u32));
        done = done.max(run.end);
    }
    untrained
}

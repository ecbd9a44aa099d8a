//! The part of the tokenizer that encodes conversations and completions.

use std::ops::Range;

use super::jinja::Jinja;
use super::omissions;
use super::render::Chat;
use super::stop::Stops;
use crate::error::{Result, error};
use crate::job::{Job, TrainOn};
use crate::ledger::{Respelling, Respellings};
use crate::record::example::{Conversation, Example};
use crate::record::{RecordError, Revisions};
use crate::text::digest;
use crate::tokenize::definition::Definition;
use crate::tokenize::engine::Engine;
use crate::tokenize::tokenizer::{Tokenizer, may_differ};

/// The spellings whose records may as well be prompts and completions.
const QUESTIONS_AND_ANSWERS: [Respelling; 4] = {
    use Respelling::*;
    [Alpaca, Query, Chosen, System]
};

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
        for doubt in unreached.into_iter().flatten().map(may_differ).chain(of_stops) {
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
                self.note_revisions(&[&text], revisions);
                (engine.encode_rendered(&text, ids).map_err(RecordError::from))
                    .and_then(|()| chat.token_bytes.tokens_in(engine, &text, &ids[start..], &spans))
            }
            Example::Completion { prompt, completion, train_on } => {
                let [prompt, completion] =
                    [prompt, completion].map(|it| it.as_str().unwrap_or_default());
                self.note_revisions(&[prompt, completion], revisions);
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

/// The runs of `len` tokens that are not `trained`. The first token never is, as nothing predicts it.
fn complement(trained: &[Range<usize>], len: usize) -> Vec<Range<u32>> {
    let (mut untrained, mut done) = (Vec::new(), 0);
    let runs = trained.iter().map(|run| run.start.max(1)..run.end).filter(|run| !run.is_empty());
    for run in runs.chain(std::iter::once(len..len)) {
        untrained.extend((done < run.start).then_some(done as u32..run.start as u32));
        done = done.max(run.end);
    }
    untrained
}

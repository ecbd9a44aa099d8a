//! The part of the tokenizer that encodes conversations and completions.

use std::ops::Range;

use super::account::ANSWER;
use super::jinja::{Jinja, TOOL_TEMPLATE_FILE};
use super::quotes;
use super::render::Chat;
use super::template::TrainedText;
use crate::error::{Result, error};
use crate::job::{Job, TrainOn};
use crate::ledger::Respelling;
use crate::record::error::allow_loss;
use crate::record::example::{Conversation, Example};
use crate::record::{MaybeValues, RecordError, Revisions};
use crate::tokenize::controls::ControlTokens;
use crate::tokenize::definition::Definition;
use crate::tokenize::engine::Engine;
use crate::tokenize::tokenizer::{ListedText, RecordNotes, Tokenizer};

/// The spellings whose records may as well be prompts and completions.
const QUESTIONS_AND_ANSWERS: [Respelling; 5] = {
    use Respelling::*;
    [Alpaca, Query, Input, Chosen, System]
};

impl Tokenizer {
    /// Readies the tokenizer for data that starts with the example `first`. Unless `is_declared`, the
    /// job's fingerprint stays that of data without examples.
    pub fn learn_examples(
        &mut self,
        job: &Job,
        definition: &Definition,
        jinja: Jinja,
        first: Option<&Example>,
        is_declared: bool,
    ) -> Result<()> {
        let Some(engine) = &self.engine else { return Ok(()) };
        let (name, config) = (&definition.name, &definition.config.merged());
        if jinja.usual.is_some() {
            config.unreached.refuse(name, |file| config.could_name_tokens(file, engine), None)?;
            // Only a conversation with tools needs their template, which few caches know about.
            let matters = |file: &str| file != TOOL_TEMPLATE_FILE;
            jinja.unreached.refuse(name, matters, Some("chat_template"))?;
        }
        let chat = Chat::build(job, engine, config, jinja, is_declared)?;
        if let Some(first) = first.and_then(Example::conversation) {
            let has_fields = QUESTIONS_AND_ANSWERS.iter().any(|&kind| first.respellings.has(kind));
            chat.try_out(first).map_err(|refusal| match has_fields {
                true => error!(
                    Settings,
                    "{refusal}. To train on the fields without one, set template to \
                     {{\"prompt\": ..., \"completion\": ...}}"
                ),
                false => refusal,
            })?;
            chat.check_stops(first)?;
        }
        let templates = [&chat.jinja.usual, &chat.jinja.for_tools].map(Option::as_deref);
        let templates = Vec::from_iter(templates.into_iter().flatten());
        self.chat_controls = ControlTokens::of(engine, &self.bounds, &templates);
        self.digests
            .add_examples(is_declared.then_some(&chat.digest), &chat.digest_without_template);
        self.chat = Some(Box::new(chat));
        Ok(())
    }

    pub fn reads_examples(&self) -> bool {
        self.chat.as_ref().is_some_and(|chat| chat.is_declared)
    }

    /// Whether the chat templates in use, if any, are still the job's.
    pub fn has_current_templates(&self, read: impl FnOnce() -> Result<Jinja>) -> bool {
        let is_current = |chat: &Chat| read().is_ok_and(|now| now == chat.jinja);
        self.chat.as_deref().is_none_or(is_current)
    }

    /// Appends an example's ids, and returns the runs of them that get no loss, in order. The first
    /// token is always in one, which tells examples from other documents.
    pub fn encode_example(
        &self,
        example: &Example,
        split_special: Option<bool>,
        ids: &mut Vec<u32>,
        notes: &mut RecordNotes,
        values: &mut MaybeValues,
    ) -> Result<Vec<Range<u32>>, RecordError> {
        let (Some(engine), Some(chat)) = (&self.engine, &self.chat) else {
            return Err("it is a conversation or a completion, but none of the files that were \
                        read at the start begins with one: put such records in files of their own, and \
                        give those as an entry of data of their own".into());
        };
        let start = ids.len();
        let trained = match example {
            Example::Pair(pair) => {
                if pair.has_margin {
                    values.get_or_insert_default().has_margin = true;
                }
                let encoded = self.encode_pair((engine, chat), pair, split_special, ids, notes);
                return encoded.inspect_err(|_| ids.truncate(start));
            }
            Example::Conversation(conversation) if conversation.messages.is_empty() => Ok(vec![]),
            Example::Conversation(conversation) => {
                let weigh = |trained: Vec<Range<usize>>| {
                    let weights = chat.weights(conversation, trained.len())?;
                    if !weights.is_empty() {
                        let starts = trained.iter().map(|run| run.start as u32);
                        values.get_or_insert_default().turn_weights = starts.zip(weights).collect();
                    }
                    Ok(trained)
                };
                self.encode_conversation(engine, chat, conversation, split_special, ids, notes)
                    .and_then(weigh)
            }
            Example::Completion { prompt, completion, train_on, ignored } => {
                let parts = [prompt, completion].map(|it| it.as_str().unwrap_or_default());
                self.note_revisions(&parts, &mut notes.revisions);
                let train_on = train_on.unwrap_or(chat.train_on);
                if parts[1].trim().is_empty() && !example.is_empty() && train_on != TrainOn::All {
                    let cause =
                        format_args!("its completion is empty: leave such records out with where");
                    allow_loss(ignored, ANSWER, cause)?;
                }
                let text = parts.concat();
                let whole = (text.as_str().into(), parts[0].len());
                self.encode_completion((engine, chat), whole, train_on, split_special, ids, notes)
            }
        };
        let trained = trained.inspect_err(|_| ids.truncate(start))?;
        Ok(complement(&trained, ids.len() - start))
    }

    /// Appends what the template writes, and returns the runs of those ids that are trained on.
    fn encode_conversation(
        &self,
        engine: &Engine,
        chat: &Chat,
        conversation: &Conversation,
        split_special: Option<bool>,
        ids: &mut Vec<u32>,
        notes: &mut RecordNotes,
    ) -> Result<Vec<Range<usize>>, RecordError> {
        let (start, render) =
            (ids.len(), |it: &_, revisions: &mut _| chat.render_checked(it, revisions));
        let ((text, spans), offsets) =
            self.encode_rendered(engine, conversation, render, split_special, ids, notes)?;
        let quotes = self.chat_controls.quotes(engine, &offsets);
        let encode = |text: &str, ids: &mut _| engine.encode_quoting(text, false, quotes, ids);
        chat.token_bytes.tokens_in(engine, encode, &text, &ids[start..], &spans)
    }

    /// Appends the ids of what `render` makes of a conversation. Returns that, and an offset in each
    /// token that it only quotes.
    pub(super) fn encode_rendered(
        &self,
        engine: &Engine,
        conversation: &Conversation,
        render: impl Fn(&Conversation, &mut Revisions) -> Result<TrainedText, RecordError>,
        split_special: Option<bool>,
        ids: &mut Vec<u32>,
        notes: &mut RecordNotes,
    ) -> Result<(TrainedText, Vec<usize>), RecordError> {
        let (controls, revisions) = (&self.chat_controls, &mut notes.revisions);
        let marked = (split_special != Some(false)).then(|| quotes::marked(conversation, controls));
        let ((text, spans), offsets) = match marked.flatten() {
            None => (render(conversation, revisions)?, Vec::new()),
            Some(marked) => {
                if split_special.is_none() {
                    quotes::refuse_if_rendered(conversation, controls)?;
                }
                let rendered = render(&marked, revisions);
                quotes::unmarked(rendered.map_err(quotes::unmarked_error)?)
            }
        };
        self.note_revisions(&[&text], revisions);
        notes.note_quotes(controls, &text, &offsets);
        engine.encode_quoting(&text, false, controls.quotes(engine, &offsets), ids)?;
        Ok(((text, spans), offsets))
    }

    /// Encodes a prompt of `prompt_bytes` and its completion as one text, with the special tokens of any
    /// document.
    pub(super) fn encode_completion(
        &self,
        (engine, chat): (&Engine, &Chat),
        (whole, prompt_bytes): (ListedText, usize),
        train_on: TrainOn,
        split_special: Option<bool>,
        ids: &mut Vec<u32>,
        notes: &mut RecordNotes,
    ) -> Result<Vec<Range<usize>>, RecordError> {
        let (start, text) = (ids.len(), whole.text);
        let (prompt, completion) = text.split_at(prompt_bytes);
        let (body, offsets) = self.encode_around(whole, split_special, ids, notes)?;
        if split_special.is_none() && !offsets.is_empty() {
            // A token between the two is there to set them apart.
            for (name, part) in [("prompt", prompt), ("completion", completion)] {
                let checked = self.controls.spelled_in(part).refuse_if_rendered();
                checked.map_err(|cause| cause.about(format_args!("the {name}")))?;
            }
        }
        let first = match train_on {
            TrainOn::All => 0,
            _ if completion.is_empty() || body.is_empty() => return Ok(Vec::new()),
            _ => {
                let span = prompt.len()..text.len();
                let encode = |head: &str, ids: &mut _| {
                    self.encode_quoting(head, split_special, &offsets, ids)
                };
                let tokens = chat.token_bytes.tokens_in(
                    engine,
                    encode,
                    text,
                    &ids[body.clone()],
                    &[span],
                )?;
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

//! A job's tokenizer, which turns a text into a document of ids.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::chat::Chat;
use super::config::{Config, Mention};
use super::controls::{Bounds, ControlTokens};
use super::definition::{Definition, Loaded, load_error};
use super::digests::Digests;
use super::engine::{Engine, IdLists};
use super::error::RefusedText;
use super::former::{self, FormerIds};
use super::mask_tokens::MaskTokens;
use super::special::{Frame, Specials};
use crate::error::{Error, Result, error, fail};
use crate::format::Endings;
use crate::format::megatron::Vocabulary;
use crate::job::{BUILTIN_TOKENIZER, Job, TokenChoice};
use crate::ledger::{Respelling, Respellings};
use crate::record::{RecordError, Revision, Revisions};
use crate::text::excerpt;

/// Ids are 32-bit and signed in C, in the kernels and in Megatron's files.
const ID_LIMIT: u32 = 1 << 31;

/// An engine, and the special tokens that go around each document.
pub struct Tokenizer {
    /// A job of token ids may have no engine, and then perhaps no vocabulary either.
    pub(super) engine: Option<Engine>,
    vocabulary: Option<Vocabulary>,
    specials: Specials,
    /// Only the tokenizer of a masked objective has them.
    mask_tokens: Option<MaskTokens>,
    /// The token that is added to a record of ids. There is one only if the `eos` setting names it.
    named_eos: Option<u32>,
    pub(super) bounds: Bounds,
    pub(super) controls: ControlTokens,
    /// Those of conversations, which include what their templates write.
    pub(super) chat_controls: ControlTokens,
    /// The chat templates, if the job's data has conversations or completions.
    pub(super) chat: Option<Box<Chat>>,
    pub(super) digests: Digests,
    former_ids: FormerIds,
}

/// What was done to a record on its way to ids.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct RecordNotes {
    pub respellings: Respellings,
    pub revisions: Revisions,
    /// The first special token that it quotes, of those that the user may have added to use them.
    pub quoted: Option<u32>,
    /// Whether it is a text that spells a list of messages.
    pub spells_messages: bool,
}

impl RecordNotes {
    /// Notes that the tokens around the `offsets` of a text are read as plain text.
    pub(super) fn note_quotes(&mut self, controls: &ControlTokens, text: &str, offsets: &[usize]) {
        if !offsets.is_empty() {
            self.revisions.note(Revision::QuotedToken);
            self.quoted = controls.spelled_in(text).first_other(offsets);
        }
    }
}

/// A text, and its list of ids if it has been encoded with others.
#[derive(Clone, Copy)]
pub struct ListedText<'a> {
    pub text: &'a str,
    list: Option<(&'a IdLists, usize)>,
}

impl<'a> From<&'a str> for ListedText<'a> {
    fn from(text: &'a str) -> Self {
        Self { text, list: None }
    }
}

impl Tokenizer {
    pub fn build(definition: &Definition, job: &Job) -> Result<Self> {
        let name = &definition.name;
        let definition = &*definition.converted().map_err(|cause| load_error(name, &cause))?;
        let config = &definition.config.merged();
        let loaded = definition.load(config).map_err(|cause| load_error(name, &cause))?;
        let Loaded { engine, frame, .. } = &loaded;
        refuse_unsettled(definition, config, &loaded, job)?;
        let usual_eos = definition.class().token("eos");
        let id_of = |mention: &Mention| mention.id(engine);
        let specials =
            Specials::choose(job, name, engine, config, frame.clone(), usual_eos, id_of)?;
        let vocabulary = Vocabulary {
            name: name.clone(),
            digest: definition.digest.clone(),
            vocab_size: engine.vocab_size(),
            bos_id: specials.named_bos,
            eos_id: specials.eos,
            pad_id: specials.pad,
        };
        let bounds = specials.bounds(engine, config, frame);
        // `compat` reads a text just as transformers does, and that knows no control tokens.
        let controls = (!job.text_only).then(|| ControlTokens::of(engine, &bounds, &[]));
        let controls = controls.unwrap_or_default();
        let unsettled = job.data.iter().filter(|entry| entry.split_special_tokens.is_none());
        for text in unsettled.flat_map(|entry| &entry.template).flat_map(|it| it.strings()) {
            let checked = controls.spelled_in(text).refuse_if_written();
            checked.map_err(|cause| error!(Settings, "template {cause}"))?;
        }
        let former = former::specials(definition, &loaded, job);
        let mask_tokens =
            job.masking().map(|_| MaskTokens::of(name, engine, config, definition.class()));
        let mask_tokens = mask_tokens.transpose()?;
        let files = mask_tokens
            .iter()
            .fold(loaded.digest(&definition.digest), |files, it| it.add_to(files));
        let digests = Digests::of(&files, &specials, job);
        Ok(Self {
            controls,
            bounds,
            mask_tokens,
            digests: digests.or_formerly(&definition.digest, former.as_ref(), job),
            former_ids: FormerIds::of(definition, &loaded, former.as_ref(), &specials),
            ..Self::assemble(Some(loaded.engine), Some(vocabulary), specials, job)
        })
    }

    /// The tokenizer of a job of token ids, which has no engine. The data may have been `prepared`
    /// with one.
    pub fn for_ids(job: &Job, prepared: Option<&Vocabulary>) -> Result<Self> {
        Ok(Self::assemble(None, prepared.cloned(), Specials::for_ids(job, prepared)?, job))
    }

    fn assemble(
        engine: Option<Engine>,
        vocabulary: Option<Vocabulary>,
        specials: Specials,
        job: &Job,
    ) -> Self {
        let files = vocabulary.as_ref().map_or("none", |vocabulary| &vocabulary.digest);
        Self {
            digests: Digests::of(files, &specials, job),
            named_eos: specials.eos.filter(|_| job.eos != TokenChoice::Auto),
            bounds: Bounds::default(),
            controls: ControlTokens::default(),
            chat_controls: ControlTokens::default(),
            chat: None,
            mask_tokens: None,
            former_ids: FormerIds::default(),
            engine,
            vocabulary,
            specials,
        }
    }

    /// Whether the tokenizer can encode text.
    pub fn has_engine(&self) -> bool {
        self.engine.is_some()
    }

    pub fn check_vocabulary(&self, given: &[i64]) -> Result<(), RecordError> {
        let limit = self.id_limit();
        let outside = given.iter().find(|id| !(0..i64::from(limit)).contains(id));
        outside.map_or(Ok(()), |&id| Err(outside_vocabulary(id, limit)))
    }

    /// Appends a document of ids that have been checked.
    pub fn accept(&self, given: &[i64], takes_eos: bool, ids: &mut Vec<u32>) {
        ids.extend(given.iter().map(|&id| id as u32));
        let is_lacking = |&eos: &u32| given.last().is_some_and(|&id| id != i64::from(eos));
        ids.extend(self.named_eos.filter(|eos| takes_eos && is_lacking(eos)));
    }

    /// Appends a document with its special tokens, or nothing if the text has no tokens. Returns
    /// where in `ids` the text's own tokens are, and an offset in each token that it only quotes.
    pub fn encode_around(
        &self,
        ListedText { text, list }: ListedText,
        split_special: Option<bool>,
        ids: &mut Vec<u32>,
        notes: &mut RecordNotes,
    ) -> Result<(Range<usize>, Vec<usize>), RecordError> {
        let mut offsets = Vec::new();
        let body = self.frame(ids, &mut notes.respellings, |ids| {
            let Some(engine) = &self.engine else { return Ok(()) };
            let start = ids.len();
            let added = match list {
                Some((lists, at)) => {
                    ids.extend_from_slice(lists.get(at));
                    lists.added_in(at).collect()
                }
                None => engine.encode(text, split_special == Some(true), ids)?,
            };
            offsets = self.quoted_in(text, split_special, added.into_iter())?;
            if !offsets.is_empty() {
                ids.truncate(start);
                self.encode_quoting(text, split_special, &offsets, ids)?;
            }
            Ok(())
        })?;
        notes.note_quotes(&self.controls, text, &offsets);
        Ok((body, offsets))
    }

    /// An offset inside each control token that a text only quotes. `added` are the added tokens
    /// that the engine has met in it, so a text without any is not searched again.
    fn quoted_in(
        &self,
        text: &str,
        split_special: Option<bool>,
        mut added: impl Iterator<Item = u32>,
    ) -> Result<Vec<usize>, RecordError> {
        if split_special == Some(false) || !added.any(|id| self.controls.has(id)) {
            return Ok(Vec::new());
        }
        let spelled = self.controls.spelled_in(text);
        if split_special.is_none() {
            if spelled.are_bounds() {
                return Ok(Vec::new());
            }
            spelled.refuse_if_rendered().map_err(|cause| cause.about(format_args!("the text")))?;
        }
        Ok(spelled.offsets())
    }

    /// Appends the ids of a text, in which the tokens around `offsets` are plain text.
    pub(super) fn encode_quoting(
        &self,
        text: &str,
        split_special: Option<bool>,
        offsets: &[usize],
        ids: &mut Vec<u32>,
    ) -> Result<(), RefusedText> {
        let Some(engine) = &self.engine else { return Ok(()) };
        let quotes = self.controls.quotes(engine, offsets);
        engine.encode_quoting(text, split_special == Some(true), quotes, ids)
    }

    /// Readies texts for [`Self::encode_around`]. Short ones go faster this way.
    pub fn encode_together<'a>(
        &self,
        texts: impl Iterator<Item = &'a str> + Clone,
        split_special: Option<bool>,
        lists: &'a mut IdLists,
    ) -> impl Iterator<Item = ListedText<'a>> {
        lists.clear();
        let encode =
            |it: &Engine| it.encode_each(texts.clone(), split_special == Some(true), lists);
        // If the tokenizer refuses any, each goes alone, which tells which one it was.
        let is_encoded = self.engine.as_ref().map(encode).is_some_and(|outcome| outcome.is_ok());
        let lists = is_encoded.then_some(&*lists);
        texts.enumerate().map(move |(at, text)| ListedText { text, list: lists.zip(Some(at)) })
    }

    /// Puts a document's special tokens around the tokens that `append` adds, if it adds any.
    /// Returns where in `ids` those are.
    fn frame(
        &self,
        ids: &mut Vec<u32>,
        respellings: &mut Respellings,
        append: impl FnOnce(&mut Vec<u32>) -> Result<(), RecordError>,
    ) -> Result<Range<usize>, RecordError> {
        let start = ids.len();
        ids.extend(&self.specials.prefix);
        let mut body = ids.len();
        let outcome = append(ids);
        if outcome.is_err() || ids.len() == body {
            ids.truncate(start);
            return outcome.map(|()| start..start);
        }
        // Any other prefix is `TokenChoice::Frame`'s, which adds just what the tokenizer's `encode` does.
        if (self.specials.eos.is_some() || self.specials.named_bos.is_some())
            && body > start
            && ids[body..].starts_with(&self.specials.prefix)
        {
            respellings.note(Respelling::Bos);
            ids.drain(start..body);
            body = start;
        }
        let body = body..ids.len();
        ids.extend(&self.specials.suffix);
        if let Some(eos) = self.specials.eos
            && ids.last() != Some(&eos)
        {
            ids.push(eos);
        }
        Ok(body)
    }

    /// Notes whether an older release may have given other ids to the text that `parts` make.
    #[inline]
    pub fn note_revisions(&self, parts: &[&str], revisions: &mut Revisions) {
        let was_misread = self.engine.as_ref().is_some_and(|engine| engine.was_misread(parts));
        revisions.note_if(was_misread || self.former_ids.differ_for(parts), Revision::ExactIds);
    }

    /// Text for people to read, with the special tokens spelled out.
    pub fn decode(&self, ids: &[u32]) -> String {
        self.engine.as_ref().map_or_else(String::new, |engine| engine.decode(ids))
    }

    pub fn vocabulary(&self) -> Option<&Vocabulary> {
        self.vocabulary.as_ref()
    }

    /// One more than the highest id, or 0 if nothing says what that is.
    pub fn vocab_size(&self) -> u32 {
        self.vocabulary().map_or(0, |vocabulary| vocabulary.vocab_size)
    }

    /// Every id that the tokenizer accepts is below this.
    pub fn id_limit(&self) -> u32 {
        self.vocabulary().map_or(ID_LIMIT, |vocabulary| vocabulary.vocab_size)
    }

    /// The token that ends a record of ids, if the `eos` setting names one.
    pub fn named_eos(&self) -> Option<u32> {
        self.named_eos
    }

    /// The token that begins each document, if the `bos` setting names one.
    pub fn named_bos(&self) -> Option<u32> {
        self.specials.named_bos
    }

    pub fn endings(&self) -> Endings {
        Endings { eos: self.specials.eos, is_named: self.named_eos.is_some() }
    }

    /// All that goes before and after a text, its EOS included.
    pub fn whole_frame(&self) -> Frame {
        let Specials { prefix, suffix, eos, .. } = &self.specials;
        Frame { prefix: prefix.clone(), suffix: suffix.iter().chain(eos).copied().collect() }
    }

    pub fn mask_tokens(&self) -> Option<&MaskTokens> {
        self.mask_tokens.as_ref()
    }

    pub fn token_id(&self, token: &str) -> Option<u32> {
        self.engine.as_ref()?.token_id(token)
    }

    /// Its name, or the error of a job that has only ids, and needs the tokenizer for a `reason`.
    pub fn name_for(&self, reason: &str) -> Result<&str> {
        let name = self.vocabulary().map(|it| it.name.as_str());
        let known = name.map_or(String::new(), |name| format!(", which was {name:?}"));
        name.filter(|_| self.has_engine()).ok_or_else(|| {
            error!(Settings, "{reason}: set tokenizer to the one that made the ids{known}")
        })
    }

    pub fn pad_id(&self) -> u32 {
        self.specials.pad
    }

    /// A digest of everything that decides the ids.
    pub fn digest(&self) -> &str {
        &self.digests.today
    }

    pub fn digests(&self) -> &Digests {
        &self.digests
    }

    /// What the cache's key needs beside the job and the tokenizer's files, as the data may have decided it.
    /// Every field is named, so that no new one is forgotten.
    pub fn reading_facts(&self) -> String {
        let Self {
            digests,
            chat,
            // These follow from the job, the files and the two above.
            engine: _,
            vocabulary: _,
            specials: _,
            mask_tokens: _,
            named_eos: _,
            bounds: _,
            controls: _,
            chat_controls: _,
            former_ids: _,
        } = self;
        format!("{:?}", (&digests.today, self.id_limit(), chat.is_some()))
    }
}

/// The error of a job that has no tokenizer and has met text. `record` names the file and the line.
pub fn missing(record: &str) -> Error {
    error!(
        Settings,
        "tokenizer is missing, and there is text in {record}: give a hub name such as \
         \"openai-community/gpt2\", a folder, a tokenizer.json, or \"{BUILTIN_TOKENIZER}\""
    )
}

pub fn outside_vocabulary(id: i64, limit: u32) -> RecordError {
    format!("the id {id} is outside the vocabulary, which is 0 to {}", limit - 1).into()
}

/// Refuses files that leave the ids open: some are out of reach, or they settle no EOS.
fn refuse_unsettled(
    definition: &Definition,
    config: &Config,
    loaded: &Loaded,
    job: &Job,
) -> Result<()> {
    let (name, unreached, engine) = (&definition.name, &config.unreached, &loaded.engine);
    let could_add = |file: &str| match file {
        "tokenizer_config.json" => true,
        "special_tokens_map.json" | "added_tokens.json" => !config.declares_added_tokens(),
        "config.json" => loaded.rests_on_model,
        _ => false,
    };
    unreached.refuse(name, could_add, None)?;
    for setting in ["eos", "pad_id"] {
        let matters =
            |file: &str| Specials::left_open_by(file, job, engine, config) == Some(setting);
        unreached.refuse(name, matters, Some(setting))?;
    }
    if let (TokenChoice::Auto, Some(Mention::Token(token))) =
        (&job.eos, config.mentions("eos").next())
        && engine.token_id(token).is_none()
    {
        let token = excerpt(token);
        fail!(Settings, "the tokenizer {name:?} names the EOS {token:?}, and lacks it: set eos");
    }
    if let (TokenChoice::Auto, Some(usual)) = (&job.eos, definition.class().token("eos"))
        && !config.has_role("eos")
        && let Some(id) =
            config.id_of("eos", engine).filter(|&id| Some(id) != engine.token_id(usual))
    {
        fail!(
            Settings,
            "the tokenizer {name:?} has the EOS {usual:?} by its class in transformers, and the id \
             {id} by its config files: set eos to the one that ends a document"
        );
    }
    if config.tokenizer_config()["split_special_tokens"] == true
        && !(definition.is_as_written || job.text_only)
        && job.data.iter().any(|entry| entry.split_special_tokens.is_none())
    {
        fail!(
            Settings,
            "the tokenizer {name:?} reads every special token as text, by its tokenizer_config.json: \
             set split_special_tokens to true for the same, or to false to read them as tokens"
        );
    }
    Ok(())
}

/// Decodes ids of the builtin tokenizer.
pub fn decode_builtin(ids: &[u32]) -> String {
    Engine::bytes().decode(ids)
}

//! A tokenizer's files, and the engine that is built from them.

use std::borrow::Cow;
use std::sync::Arc;

use serde_json::Value;

use super::added;
use super::class::{self, Class};
use super::config::Config;
use super::engine::{self, Bpe, Engine, SentencePiece};
use super::error::LoadError;
use super::json::parse_json;
use super::makers::{ConvertedFile, MakersFormat};
use super::special::Frame;
use super::unreached::Unreached;
use super::vocab_merges;
use crate::error::{Error, Result, error};
use crate::job::BUILTIN_TOKENIZER;
use crate::text::digest;

/// A tokenizer's files, read but not yet built. Reading is quick and building is not.
#[derive(Clone)]
pub struct Definition {
    pub(super) name: String,
    /// Empty for the builtin tokenizer; else `tokenizer.json`, a maker's file, or `vocab.json` and `merges.txt`.
    pub(super) contents: Vec<Vec<u8>>,
    /// The model of a converted file whose `contents` only list its pieces.
    sentencepiece: Option<Arc<SentencePiece>>,
    /// A digest of `contents`.
    pub(super) digest: String,
    pub(super) config: Config,
    /// Whether the job names the one file itself, which no class then changes.
    pub is_as_written: bool,
}

/// What a definition gives, before a job chooses its special tokens.
pub struct Loaded {
    pub engine: Engine,
    pub frame: Frame,
    /// The entries of `added_tokens` that the config files have brought or changed.
    pub changed: Vec<Value>,
    /// The stages before the model, if the class has changed them.
    pub restaged: Option<String>,
    /// Whether the ids depend on a `config.json` that the files may lack.
    pub rests_on_model: bool,
}

impl Definition {
    /// `contents` is as for [`Self::in_memory`], and `configs` has an entry for each of
    /// [`CONFIG_FILES`](super::CONFIG_FILES).
    pub fn new(
        name: &str,
        contents: Vec<Vec<u8>>,
        configs: Vec<Option<Vec<u8>>>,
        unreached: Unreached,
    ) -> Result<Self> {
        let config =
            Config::parse(configs, unreached).map_err(|cause| error!(Settings, "{cause}"))?;
        Ok(Self { config, ..Self::in_memory(name, contents) })
    }

    pub fn builtin() -> Self {
        Self { config: Config::builtin(), ..Self::in_memory(BUILTIN_TOKENIZER, Vec::new()) }
    }

    /// From the contents of `tokenizer.json`, or of `vocab.json` and `merges.txt`, with no config.
    pub fn in_memory(name: &str, contents: Vec<Vec<u8>>) -> Self {
        Self {
            name: name.to_owned(),
            digest: digest(&contents),
            contents,
            sentencepiece: None,
            config: Config::default(),
            is_as_written: false,
        }
    }

    /// A digest of all that was read, to tell whether a loaded tokenizer is still current.
    pub fn stamp(&self) -> String {
        digest([&self.digest, &self.config.to_string(), &self.is_as_written.to_string()])
    }

    /// The definition with a `tokenizer.json` in place of a maker's file.
    pub(super) fn converted(&self) -> Result<Cow<'_, Self>, LoadError> {
        let [file] = &self.contents[..] else { return Ok(Cow::Borrowed(self)) };
        let Some(maker) = MakersFormat::of(file) else { return Ok(Cow::Borrowed(self)) };
        if maker == MakersFormat::SentencePiece && !self.is_as_written {
            class::refuse_over_sentencepiece(&self.config)?;
        }
        let adds_bos = self.config.tokenizer_config()["add_bos_token"] != false;
        let ConvertedFile { json, model, roles } = maker.convert(file, adds_bos)?;
        let roles = Vec::from_iter(roles.iter().map(|(role, token)| (*role, &**token)));
        Ok(Cow::Owned(Self {
            name: self.name.clone(),
            contents: vec![json],
            sentencepiece: model,
            digest: self.digest.clone(),
            config: self.config.or_tokens(&roles),
            is_as_written: true,
        }))
    }

    /// Whether the files are `vocab.json` and `merges.txt`.
    pub(super) fn is_pair(&self) -> bool {
        self.contents.len() == 2
    }

    pub(super) fn class(&self) -> &'static Class {
        if self.is_as_written { &class::PLAIN } else { Class::of(&self.config, self.is_pair()) }
    }

    fn tokenizer_json(&self) -> Result<Cow<'_, [u8]>, LoadError> {
        let [vocab, merges] = &self.contents[..] else { return Ok(self.contents[0][..].into()) };
        vocab_merges::to_tokenizer_json(vocab, merges, self.class(), &self.config.merged())
            .map(Cow::Owned)
    }

    fn to_json(&self) -> Result<Value, LoadError> {
        parse_json("tokenizer.json", &self.tokenizer_json()?)
    }

    /// Returns `None` for a faulty file too. The library then says what is wrong with it.
    fn to_own_model(&self) -> Option<(Value, Bpe)> {
        engine::own_model(serde_json::from_slice(&self.tokenizer_json().ok()?).ok()?)
    }

    /// `config` is the definition's own, merged.
    pub(super) fn load(&self, config: &Config) -> Result<Loaded, LoadError> {
        if self.contents.is_empty() {
            return Ok(Loaded {
                engine: Engine::bytes(),
                frame: Frame::default(),
                changed: vec![],
                restaged: None,
                rests_on_model: false,
            });
        }
        if self.sentencepiece.is_none()
            && let Some((json, model)) = self.to_own_model()
            && let Some(loaded) =
                self.load_from(json, config, |json| Ok(Engine::with_own_model(&json, model)))?
        {
            return Ok(loaded);
        }
        let build = |json| match self.sentencepiece.clone() {
            Some(model) => Engine::with_sentencepiece(json, model).map(Some),
            None => Engine::load(json).map(Some),
        };
        let loaded = self.load_from(self.to_json()?, config, build)?;
        Ok(loaded.expect("the library's model takes any file that it does not refuse"))
    }

    /// Brings a `tokenizer.json` up to date with the config files, and has it built.
    fn load_from(
        &self,
        mut json: Value,
        config: &Config,
        build: impl FnOnce(Value) -> Result<Option<Engine>, LoadError>,
    ) -> Result<Option<Loaded>, LoadError> {
        let class = self.class();
        if !self.is_as_written {
            class::refuse_scripted(&json, config)?;
        }
        let rests_on_model = class::rests_on_model(&json, config, self.is_pair());
        let restaged = (class.restage(&mut json, config)?)
            .then(|| format!("{} {}", json["normalizer"], json["pre_tokenizer"]));
        let (changed, mut frame) = (added::complete(&mut json, class, config)?, Frame::of(&json)?);
        let Some(engine) = build(json)? else { return Ok(None) };
        match self.is_pair() {
            true => frame = class.frame(config, &engine)?,
            false => class.check_frame(&frame, config, &engine)?,
        }
        Ok(Some(Loaded { engine, frame, changed, restaged, rests_on_model }))
    }
}

impl Loaded {
    /// A digest of the `files` and of what the config files change. A token of the vocabulary that
    /// they only make special leaves it as it was, so that such jobs keep their fingerprints.
    pub fn digest(&self, files: &str) -> String {
        let is_only_special = |entry: &&Value| {
            let text = entry["content"].as_str().unwrap_or_default();
            entry.get("id").is_none()
                && **entry == added::entry(text, &Value::Null, true)
                && self.engine.id_in_file(text).is_some()
        };
        let changes = self.changed.iter().filter(|it| !is_only_special(it)).map(Value::to_string);
        changes
            .chain(self.restaged.clone())
            .fold(files.to_owned(), |all, change| digest([all, change]))
    }
}

pub(super) fn load_error(name: &str, cause: &LoadError) -> Error {
    error!(Settings, "cannot load the tokenizer {name:?}: {cause}")
}

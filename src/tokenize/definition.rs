//! A tokenizer's files, and the engine that is built from them.

use serde_json::Value;

use super::added;
use super::config::Config;
use super::engine::{self, Bpe, Engine};
use super::error::LoadError;
use super::json::parse_json;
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
    /// Empty for the builtin tokenizer; else `tokenizer.json`, or `vocab.json` and `merges.txt`.
    pub(super) contents: Vec<Vec<u8>>,
    /// A digest of `contents`.
    pub(super) digest: String,
    pub(super) config: Config,
}

/// What a definition gives, before a job chooses its special tokens.
pub struct Loaded {
    pub engine: Engine,
    pub frame: Frame,
    /// The entries of `added_tokens` that the config files have brought or changed.
    pub changed: Vec<Value>,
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
            config: Config::default(),
        }
    }

    /// A digest of all that was read, to tell whether a loaded tokenizer is still current.
    pub fn stamp(&self) -> String {
        digest([&self.digest, &self.config.to_string()])
    }

    /// Whether the files are `vocab.json` and `merges.txt`.
    pub(super) fn is_pair(&self) -> bool {
        self.contents.len() == 2
    }

    fn to_json(&self) -> Result<Value, LoadError> {
        match &self.contents[..] {
            [vocab, merges] => vocab_merges::to_tokenizer_json(vocab, merges, &self.config),
            contents => parse_json("tokenizer.json", &contents[0]),
        }
    }

    /// Returns `None` for a faulty file too. The library then says what is wrong with it.
    fn to_own_model(&self) -> Option<(Value, Bpe)> {
        engine::own_model(match &self.contents[..] {
            [json] => serde_json::from_slice(json).ok()?,
            _ => serde_json::from_value(self.to_json().ok()?).ok()?,
        })
    }

    /// `config` is the definition's own, merged.
    pub(super) fn load(&self, config: &Config) -> Result<Loaded, LoadError> {
        if self.contents.is_empty() {
            return Ok(Loaded {
                engine: Engine::bytes(),
                frame: Frame::default(),
                changed: vec![],
            });
        }
        let loaded = |engine, frame, changed| {
            let frame = if self.is_pair() { vocab_merges::frame(config, &engine)? } else { frame };
            Ok(Loaded { engine, frame, changed })
        };
        if let Some((mut json, model)) = self.to_own_model() {
            let changed = added::complete(&mut json, config)?;
            if let Some(engine) = Engine::with_own_model(&json, model) {
                return loaded(engine, Frame::of(&json)?, changed);
            }
        }
        let mut json = self.to_json()?;
        let (changed, frame) = (added::complete(&mut json, config)?, Frame::of(&json)?);
        loaded(Engine::load(json)?, frame, changed)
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
        changes.fold(files.to_owned(), |all, change| digest([all, change]))
    }
}

pub(super) fn load_error(name: &str, cause: &LoadError) -> Error {
    error!(Settings, "cannot load the tokenizer {name:?}: {cause}")
}

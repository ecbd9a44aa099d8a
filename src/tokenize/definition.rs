//! A tokenizer's files, and the engine that is built from them.

use serde_json::Value;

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

    pub(super) fn to_engine(&self) -> Result<(Engine, Frame), LoadError> {
        if self.contents.is_empty() {
            return Ok((Engine::bytes(), Frame::default()));
        }
        if let Some((json, model)) = self.to_own_model()
            && let Some(engine) = Engine::with_own_model(&json, model)
        {
            return Ok((engine, Frame::of(&json)?));
        }
        let json = self.to_json()?;
        let frame = Frame::of(&json)?;
        Ok((Engine::load(json)?, frame))
    }
}

pub(super) fn load_error(name: &str, cause: &LoadError) -> Error {
    error!(Settings, "cannot load the tokenizer {name:?}: {cause}")
}

//! What a model's config files say about its special tokens.

use std::collections::BTreeMap;
use std::fmt;

use serde_json::{Value, json};

use super::engine::{BUILTIN_EOS, Engine, id};
use super::files::{Files, parse_json};

/// In the order in which they are believed.
pub const CONFIG_FILES: [&str; 4] =
    ["tokenizer_config.json", "special_tokens_map.json", "config.json", "generation_config.json"];

/// One value for each of [`CONFIG_FILES`]; null where the file is missing.
#[derive(Clone, Default)]
pub struct Config([Value; 4]);

pub enum Mention<'a> {
    Token(&'a str),
    Id(u32),
}

impl Config {
    pub fn read(files: &mut Files) -> Result<Self, String> {
        let mut config = Self::default();
        for (name, value) in CONFIG_FILES.into_iter().zip(&mut config.0) {
            if let Some(bytes) = files.read(name)? {
                // Python writes Infinity into some model configs.
                let text = String::from_utf8_lossy(&bytes);
                *value = parse_json(name, crate::source::to_strict_json(&text).0.as_bytes())?;
            }
        }
        Ok(config)
    }

    pub fn builtin() -> Self {
        Self([json!({"eos_token": BUILTIN_EOS}), Value::Null, Value::Null, Value::Null])
    }

    /// Every mention of a role such as `eos` or `pad`, best first.
    pub fn mentions(&self, role: &str) -> impl Iterator<Item = Mention<'_>> {
        let (token_key, id_key) = (format!("{role}_token"), format!("{role}_token_id"));
        let sections = self.0.iter().flat_map(|file| [file, &file["text_config"]]);
        sections.filter_map(move |section| {
            let (token, ids) = (&section[&token_key], &section[&id_key]);
            let token = token.as_str().or(token["content"].as_str()).map(Mention::Token);
            // Of a list of stop ids, the first ends a document and the others end a turn.
            token.or_else(|| id(ids).or(id(&ids[0])).map(Mention::Id))
        })
    }

    /// The special tokens that a chat template can name, such as `bos_token`, in order of name.
    pub fn named_tokens(&self, engine: &Engine) -> Vec<(String, String)> {
        let files = self.0[..2].iter().rev().filter_map(Value::as_object);
        let named = files.flatten().filter(|(name, _)| name.ends_with("_token"));
        // A null counts too: the tokenizer then has no such token, whatever the model's config says.
        let mut tokens: BTreeMap<_, _> = named
            .map(|(name, token)| {
                (name.clone(), token.as_str().or(token["content"].as_str()).map(str::to_owned))
            })
            .collect();
        for role in ["bos", "eos"] {
            tokens.entry(format!("{role}_token")).or_insert_with(|| {
                match self.mentions(role).next()? {
                    Mention::Token(token) => Some(token.to_owned()),
                    Mention::Id(id) => (id < engine.vocab_size()).then(|| engine.decode(&[id])),
                }
            });
        }
        tokens.into_iter().filter_map(|(name, token)| Some((name, token?))).collect()
    }

    pub fn tokenizer_config(&self) -> &Value {
        &self.0[0]
    }
}

impl fmt::Display for Config {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|file| file.fmt(f))
    }
}

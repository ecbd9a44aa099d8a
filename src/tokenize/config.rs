//! What a model's config files say about its special tokens.

use std::collections::BTreeMap;
use std::fmt;

use serde_json::{Value, json};

use super::engine::{BUILTIN_EOS, Engine, id};
use super::error::LoadError;
use super::json::parse_json;
use super::unreached::Unreached;

/// The files beside a vocabulary that shape the tokenizer.
pub const CONFIG_FILES: [&str; 5] = [
    "tokenizer_config.json",
    "special_tokens_map.json",
    "config.json",
    "generation_config.json",
    "added_tokens.json",
];
/// Those that may name special tokens. An earlier one overrides a later one.
pub const NAMING_FILES: &[&str] = CONFIG_FILES.split_at(4).0;

/// The roles that every tokenizer has, in the order in which transformers adds their tokens.
pub const ROLES: [&str; 7] = ["bos", "eos", "unk", "sep", "pad", "cls", "mask"];

#[derive(Clone, Default)]
pub struct Config {
    /// One value for each of [`CONFIG_FILES`]; null where the file is missing.
    files: [Value; 5],
    /// The text of them all, which has the order of their keys.
    text: String,
    /// Which of the tokenizer's files, these included, the hub could not be asked for.
    pub unreached: Unreached,
}

pub enum Mention<'a> {
    Token(&'a str),
    Id(u32),
}

impl Mention<'_> {
    pub fn id(&self, engine: &Engine) -> Option<u32> {
        match *self {
            Self::Token(token) => engine.token_id(token),
            Self::Id(id) => (id < engine.vocab_size()).then_some(id),
        }
    }
}

impl Config {
    pub fn parse(files: Vec<Option<Vec<u8>>>, unreached: Unreached) -> Result<Self, LoadError> {
        let mut config = Self::default();
        for ((name, bytes), value) in CONFIG_FILES.into_iter().zip(files).zip(&mut config.files) {
            if let Some(bytes) = bytes {
                // Python writes Infinity into some model configs.
                let text = String::from_utf8_lossy(&bytes);
                *value = parse_json(name, crate::record::to_strict_json(&text).0.as_bytes())?;
                config.text += &text;
            }
        }
        Ok(Self { unreached, ..config })
    }

    pub fn builtin() -> Self {
        let mut config = Self::default();
        config.files[0] = json!({"eos_token": BUILTIN_EOS});
        config
    }

    /// Whether `tokenizer_config.json` lists the added tokens. transformers then reads neither
    /// `special_tokens_map.json` nor `added_tokens.json`.
    pub fn declares_added_tokens(&self) -> bool {
        self.files[0]["added_tokens_decoder"].is_object()
    }

    /// The config as transformers has it, for which an older model's `special_tokens_map.json`
    /// overrides its `tokenizer_config.json`.
    pub fn merged(&self) -> Self {
        let mut merged = self.clone();
        let map = self.files[1].as_object().filter(|_| !self.declares_added_tokens());
        for (key, value) in map.into_iter().flatten() {
            match (&**key, &mut merged.files[0][key], value) {
                ("additional_special_tokens", Value::Array(_), _) => {}
                ("extra_special_tokens", Value::Array(own), Value::Array(more)) => {
                    own.extend_from_slice(more)
                }
                (_, own, _) => *own = value.clone(),
            }
        }
        merged
    }

    /// The config with a class's `tokens` in the roles that it does not speak of.
    pub fn or_tokens(&self, tokens: &[(&str, &str)]) -> Self {
        let mut filled = self.clone();
        for (role, token) in tokens.iter().filter(|(role, _)| !self.has_role(role)) {
            filled.files[0][format!("{role}_token")] = (*token).into();
        }
        filled
    }

    /// Whether `tokenizer_config.json` names a token for a role, or says that there is none.
    pub fn has_role(&self, role: &str) -> bool {
        self.files[0].get(format!("{role}_token")).is_some()
    }

    /// The tokens that `tokenizer_config.json` names or lists as special, in transformers' order.
    pub fn special_tokens(&self) -> Vec<&Value> {
        let (file, usual) = (&self.files[0], ROLES.map(|role| format!("{role}_token")));
        let extra = &file["extra_special_tokens"];
        let own_roles = [file, extra].into_iter().flat_map(|section| {
            let is_role = |key: &String| {
                !std::ptr::eq(section, file) || (key.ends_with("_token") && !usual.contains(key))
            };
            let members = section.as_object().into_iter().flatten();
            let mut roles: Vec<_> = members.filter(|(key, _)| is_role(key)).collect();
            roles.sort_by_cached_key(|(key, _)| self.text.find(&format!("\"{key}\"")));
            roles.into_iter().map(|(_, token)| token)
        });
        let listed = extra.as_array().filter(|tokens| !tokens.is_empty());
        let listed = listed.or(file["additional_special_tokens"].as_array()).into_iter().flatten();
        let all = usual.iter().map(|key| &file[key]).chain(own_roles).chain(listed);
        all.filter(|token| content(token).is_some()).collect()
    }

    /// Every mention of a role such as `eos` or `pad`, best first.
    pub fn mentions(&self, role: &str) -> impl Iterator<Item = Mention<'_>> {
        self.files[..NAMING_FILES.len()].iter().flat_map(move |file| mentions_in(file, role))
    }

    /// The id of the best mention of a role that is in the vocabulary.
    pub fn id_of(&self, role: &str, engine: &Engine) -> Option<u32> {
        self.ids_of(role, engine).next()
    }

    pub fn ids_of(&self, role: &str, engine: &Engine) -> impl Iterator<Item = u32> {
        self.mentions(role).filter_map(|mention| mention.id(engine))
    }

    /// The files that would be believed about a role before the first that settles it.
    pub fn files_before(&self, role: &str, engine: &Engine) -> &'static [&'static str] {
        let settles = |file| mentions_in(file, role).any(|it| it.id(engine).is_some());
        let files = &self.files[..NAMING_FILES.len()];
        &NAMING_FILES[..files.iter().position(settles).unwrap_or(files.len())]
    }

    /// Whether what a file holds could change [`Self::named_tokens`].
    pub fn could_name_tokens(&self, file: &str, engine: &Engine) -> bool {
        let is_open = |role: &str| {
            self.files[..2].iter().all(|it| it.get(format!("{role}_token")).is_none())
                && self.files_before(role, engine).contains(&file)
        };
        CONFIG_FILES[..2].contains(&file) || is_open("bos") || is_open("eos")
    }

    /// The special tokens that a chat template can name, such as `bos_token`, in order of name.
    pub fn named_tokens(&self, engine: &Engine) -> Vec<(String, String)> {
        let files = self.files[..2].iter().rev().filter_map(Value::as_object);
        let named = files.flatten().filter(|(name, _)| name.ends_with("_token"));
        // A null counts too: the tokenizer then has no such token, whatever the model's config says.
        let mut tokens: BTreeMap<_, _> =
            named.map(|(name, token)| (name.clone(), content(token).map(str::to_owned))).collect();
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
        &self.files[0]
    }

    pub fn model_config(&self) -> &Value {
        &self.files[2]
    }

    pub fn added_tokens_file(&self) -> &Value {
        &self.files[4]
    }
}

/// The text of a token, which a file gives alone or with its flags.
pub fn content(token: &Value) -> Option<&str> {
    token.as_str().or(token["content"].as_str())
}

fn mentions_in<'a>(file: &'a Value, role: &str) -> impl Iterator<Item = Mention<'a>> + use<'a> {
    let (token_key, id_key) = (format!("{role}_token"), format!("{role}_token_id"));
    [file, &file["text_config"]].into_iter().filter_map(move |section| {
        let (token, ids) = (&section[&token_key], &section[&id_key]);
        let token = content(token).map(Mention::Token);
        // Of a list of stop ids, the first ends a document and the others end a turn.
        token.or_else(|| id(ids).or(id(&ids[0])).map(Mention::Id))
    })
}

impl fmt::Display for Config {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.files.iter().try_for_each(|file| file.fmt(f))
    }
}

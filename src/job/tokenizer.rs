//! `tokenizer`, `chat_template`, `bos` and `eos`, as far as they can be checked without any file.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::paths;
use super::values::Values;
use crate::error::Result;

/// The name of the tokenizer that needs no files.
pub const BUILTIN_TOKENIZER: &str = "builtin";

pub const MAX_TOKEN_ID: u64 = i32::MAX as u64;

/// A tokenizer that lives in a trainer's memory. It travels in the job, so that no file is left.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct InlineTokenizer {
    /// The tokenizer's name in messages.
    pub name: String,
    /// The text of each file that the tokenizer's folder would have.
    pub files: BTreeMap<String, String>,
}

/// What begins or ends a document.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum TokenChoice {
    Auto,
    None,
    /// The tokenizer's own prefix and suffix, and no EOS besides. No setting parses to it.
    Frame,
    #[serde(untagged)]
    Token(String),
    #[serde(untagged)]
    Id(u32),
}

impl TokenChoice {
    pub fn is_auto(&self) -> bool {
        *self == Self::Auto
    }
}

/// As in transformers, a name is a path if it exists or is written like one, else a hub name.
pub fn locate_tokenizer(name: &str, base: &Path) -> Result<String> {
    paths::refuse_url("tokenizer", name)?;
    let written_as_path = name.starts_with(['/', '.', '~']) || name.ends_with(".json");
    if name != BUILTIN_TOKENIZER && (written_as_path || base.join(name).exists()) {
        return paths::absolute(name, base);
    }
    Ok(name.to_owned())
}

pub fn parse_tokenizer(
    values: &Values,
    base: &Path,
) -> Result<(Option<String>, Option<Arc<InlineTokenizer>>)> {
    if let Some(Ok(inline)) = values.get("tokenizer").map(InlineTokenizer::deserialize) {
        return Ok((Some(inline.name.clone()), Some(Arc::new(inline))));
    }
    Ok((values.text("tokenizer")?.map(|name| locate_tokenizer(name, base)).transpose()?, None))
}

/// Whether a `chat_template` is the template itself, and not its path.
pub fn is_template_text(setting: &str) -> bool {
    setting.contains("{{") || setting.contains("{%")
}

pub fn parse_template(values: &Values, base: &Path) -> Result<Option<String>> {
    match values.text("chat_template")? {
        Some(path) if !is_template_text(path) => {
            paths::refuse_url("chat_template", path)?;
            paths::absolute(path, base).map(Some)
        }
        text => Ok(text.map(str::to_owned)),
    }
}

pub fn parse_token(values: &Values, name: &str) -> Result<TokenChoice> {
    if let Some(Value::Number(_)) = values.get(name) {
        return Ok(values
            .integer(name, 0..=MAX_TOKEN_ID)?
            .map_or(TokenChoice::Auto, TokenChoice::Id));
    }
    Ok(match values.text(name)? {
        None | Some("auto") => TokenChoice::Auto,
        Some("none") => TokenChoice::None,
        Some(token) => TokenChoice::Token(token.to_owned()),
    })
}

//! Where a job's chat templates come from, by the rules of transformers.

use serde_json::Value;

use crate::error::{Result, error};
use crate::text::without_bom;
use crate::tokenize::json::parse_json;
use crate::tokenize::unreached::Unreached;

const TEMPLATE_FILE: &str = "chat_template.jinja";
pub const TOOL_TEMPLATE_FILE: &str = "additional_chat_templates/tool_use.jinja";
/// Older models have their template in one of these files, under `chat_template`.
const JSON_FILES: [&str; 2] = ["tokenizer_config.json", "chat_template.json"];

/// The text of the templates.
#[derive(Debug, Default, PartialEq)]
pub struct Jinja {
    pub usual: Option<String>,
    /// The template for conversations with tools, if the model has a separate one.
    pub for_tools: Option<String>,
    /// The files that could have held other templates.
    pub unreached: Unreached,
}

impl Jinja {
    pub fn of_text(text: String) -> Self {
        Self { usual: Some(text), ..Self::default() }
    }

    pub fn of_file(name: &str, bytes: Vec<u8>) -> Result<Self> {
        to_text(name, bytes).map(Self::of_text)
    }

    /// `file` gives the contents of one of the model's files, if the model has it.
    pub fn of_model(mut file: impl FnMut(&str) -> Result<Option<Vec<u8>>>) -> Result<Self> {
        // This is read first, because a file found in the hub's cache lets the others be missing offline.
        let config = file(JSON_FILES[0])?;
        let mut read = |name| file(name)?.map(|bytes| to_text(name, bytes)).transpose();
        if let usual @ Some(_) = read(TEMPLATE_FILE)? {
            return Ok(Self { usual, for_tools: read(TOOL_TEMPLATE_FILE)?, ..Self::default() });
        }
        match Self::in_json(JSON_FILES[0], config)? {
            Self { usual: None, .. } => Self::in_json(JSON_FILES[1], file(JSON_FILES[1])?),
            found => Ok(found),
        }
    }

    fn in_json(name: &str, bytes: Option<Vec<u8>>) -> Result<Self> {
        let Some(bytes) = bytes else { return Ok(Self::default()) };
        let json = crate::record::to_strict_json(&String::from_utf8_lossy(&bytes)).0;
        let given = &parse_json(name, json.as_bytes())
            .map_err(|cause| error!(Settings, "{cause}"))?["chat_template"];
        let named = |name: &str| {
            let listed = given.as_array().and_then(|all| all.iter().find(|it| it["name"] == name));
            listed.map_or(&given[name], |entry| &entry["template"])
        };
        let text = |value: &Value| value.as_str().map(str::to_owned);
        Ok(Self {
            usual: text(given).or(text(named("default"))),
            for_tools: text(named("tool_use")),
            ..Self::default()
        })
    }
}

fn to_text(name: &str, bytes: Vec<u8>) -> Result<String> {
    let text = String::from_utf8(bytes).map_err(|_| error!(Settings, "{name} is not UTF-8"))?;
    Ok(without_bom(&text).to_owned())
}

//! Where a job's chat templates come from, by the rules of transformers.

use std::path::Path;

use serde_json::Value;

use crate::job::{Job, is_template_text};
use crate::text::without_bom;
use crate::tokenize::files::{Files, parse_json, read_local};
use crate::tokenize::hub::Unreached;

const TEMPLATE_FILE: &str = "chat_template.jinja";
const TOOL_TEMPLATE_FILE: &str = "additional_chat_templates/tool_use.jinja";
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
    /// Only jobs with conversations call this, so no other makes these requests to the hub.
    pub fn read(job: &Job) -> Result<Self, String> {
        let usual = match (job.chat_template.as_deref(), job.tokenizer.as_deref()) {
            (Some(text), _) if is_template_text(text) => text.to_owned(),
            (Some(path), _) => {
                let missing = || format!("{path} does not exist, and is not Jinja text either");
                to_text(path, read_local(Path::new(path))?.ok_or_else(missing)?)?
            }
            (None, None) => return Ok(Self::default()),
            (None, Some(name)) => {
                let Some(mut files) = Files::of_job(name, job)? else { return Ok(Self::default()) };
                let found = Self::of_model(&mut files)?;
                return Ok(Self { unreached: files.unreached(), ..found });
            }
        };
        Ok(Self { usual: Some(usual), ..Self::default() })
    }

    fn of_model(files: &mut Files) -> Result<Self, String> {
        // First, because a file found in the hub's cache lets the others be missing offline.
        let config = files.read(JSON_FILES[0])?;
        let mut read = |name| files.read(name)?.map(|bytes| to_text(name, bytes)).transpose();
        if let usual @ Some(_) = read(TEMPLATE_FILE)? {
            return Ok(Self { usual, for_tools: read(TOOL_TEMPLATE_FILE)?, ..Self::default() });
        }
        match Self::in_json(JSON_FILES[0], config)? {
            Self { usual: None, .. } => Self::in_json(JSON_FILES[1], files.read(JSON_FILES[1])?),
            found => Ok(found),
        }
    }

    fn in_json(name: &str, bytes: Option<Vec<u8>>) -> Result<Self, String> {
        let Some(bytes) = bytes else { return Ok(Self::default()) };
        let json = crate::record::to_strict_json(&String::from_utf8_lossy(&bytes)).0;
        let given = &parse_json(name, json.as_bytes())?["chat_template"];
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

/// The job's templates as text, unless reading them would take requests to the hub.
pub fn local_templates(job: &Job) -> Option<String> {
    let is_local = job.chat_template.is_some() || Path::new(job.tokenizer.as_ref()?).is_absolute();
    is_local.then(|| format!("{:?}", Jinja::read(job)))
}

fn to_text(name: &str, bytes: Vec<u8>) -> Result<String, String> {
    let text = String::from_utf8(bytes).map_err(|_| format!("{name} is not UTF-8"))?;
    Ok(without_bom(&text).to_owned())
}

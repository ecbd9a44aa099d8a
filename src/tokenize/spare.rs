//! A second spelling of a tokenizer, for texts that the first refuses.
//!
//! Where a `ByteLevel` step follows others, as in SmolLM2 and StarCoder, fastokens runs GPT-2's
//! pattern on a regex engine that gives up at a million spaces. Written as a `Split` step, the same
//! pattern goes to PCRE2, which does not. That is only the spare, as PCRE2 may be the machine's own.

use std::sync::OnceLock;

use serde_json::{Value, json};

const GPT2_PATTERN: &str =
    r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+";

pub struct Spare {
    json: String,
    built: OnceLock<Option<fastokens::Tokenizer>>,
}

impl Spare {
    pub fn of(json: &Value) -> Option<Self> {
        let (last, before) = json["pre_tokenizer"]["pretokenizers"].as_array()?.split_last()?;
        if last["type"] != "ByteLevel"
            || last["use_regex"] == false
            || last["add_prefix_space"] != false
        {
            return None;
        }
        let split = json!({"type": "Split", "pattern": {"Regex": GPT2_PATTERN}, "behavior": "Isolated", "invert": false});
        let mut bytes_only = last.clone();
        bytes_only["use_regex"] = false.into();
        let mut json = json.clone();
        json["pre_tokenizer"]["pretokenizers"] = [before, &[split, bytes_only]].concat().into();
        Some(Self { json: json.to_string(), built: OnceLock::new() })
    }

    /// It is built when it is first needed.
    pub fn get(&self) -> Option<&fastokens::Tokenizer> {
        let build = || fastokens::Tokenizer::from_json(self.json.parse().ok()?).ok();
        self.built.get_or_init(build).as_ref()
    }
}

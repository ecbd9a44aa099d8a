//! GPT-2's older pair of files, rewritten as the `tokenizer.json` that the engines read.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::config::{Config, Mention};
use super::engine::id;
use super::error::LoadError;
use super::json::parse_json;
use crate::text::without_bom;

pub const END_OF_TEXT: &str = "<|endoftext|>";

/// The pair does not say how text is cut into words. These classes cut it as GPT-2 does.
const GPT2_LIKE_CLASSES: [&str; 4] = ["GPT2", "Roberta", "Bart", "CodeGen"];

const ROLES: [&str; 7] = ["bos", "eos", "unk", "pad", "sep", "cls", "mask"];

pub fn to_tokenizer_json(vocab: &[u8], merges: &[u8], config: &Config) -> Result<Value, LoadError> {
    let vocab = parse_json("vocab.json", vocab)?;
    let merges =
        std::str::from_utf8(merges).map_err(|_| LoadError::new("merges.txt is not UTF-8"))?;
    let merges: Vec<&str> = (without_bom(merges).lines())
        .filter(|line| !line.is_empty() && !line.starts_with("#version"))
        .collect();

    let class = config.tokenizer_config()["tokenizer_class"].as_str().unwrap_or("GPT2");
    let marks_word_ends = merges.iter().any(|merge| merge.ends_with("</w>"));
    let has_byte_alphabet = vocab.get("Ġ").is_some() && !marks_word_ends;
    if !has_byte_alphabet || !GPT2_LIKE_CLASSES.iter().any(|known| class.starts_with(known)) {
        return Err(LoadError::new(
            "vocab.json with merges.txt is read as GPT-2's byte-level BPE, which this \
                    tokenizer is not: give its tokenizer.json",
        ));
    }
    let byte_level = json!({
        "type": "ByteLevel",
        "add_prefix_space": config.tokenizer_config()["add_prefix_space"] == true,
        "trim_offsets": true,
        "use_regex": true,
    });
    Ok(json!({
        "added_tokens": added_tokens(&vocab, config),
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": vocab, "merges": merges},
    }))
}

fn added_tokens(vocab: &Value, config: &Config) -> Vec<Value> {
    let entry = |id: u32, content: &str, flags: &Value| {
        let mut entry = json!({"id": id, "content": content, "special": flags["special"] != false});
        for flag in ["single_word", "lstrip", "rstrip", "normalized"] {
            entry[flag] = (flags[flag] == true).into();
        }
        (id, entry)
    };
    let named = ROLES.iter().flat_map(|role| config.mentions(role)).filter_map(|m| match m {
        Mention::Token(token) => Some(token),
        Mention::Id(_) => None,
    });
    let special = named.chain([END_OF_TEXT]);
    let mut by_id: BTreeMap<_, _> =
        special.filter_map(|token| Some(entry(id(&vocab[token])?, token, &Value::Null))).collect();

    let declared = config.tokenizer_config()["added_tokens_decoder"].as_object();
    by_id.extend(declared.into_iter().flatten().filter_map(|(id, flags)| {
        Some(entry(id.parse().ok()?, flags["content"].as_str()?, flags))
    }));
    by_id.into_values().collect()
}

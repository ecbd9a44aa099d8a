//! GPT-2's older pair of files, rewritten as the `tokenizer.json` that the engines read.

use std::collections::{BTreeMap, HashMap};

use serde::Serialize;
use serde_json::{Value, json};

use super::added;
use super::class::Class;
use super::config::{Config, content};
use super::engine::id;
use super::error::LoadError;
use super::json::parse_json;
use crate::text::without_bom;

/// As one JSON value, the vocabulary and the merges would take most of the time of a start.
#[derive(Serialize)]
struct TokenizerFile<'a> {
    model: Model<'a>,
    #[serde(flatten)]
    other_sections: Value,
}

#[derive(Serialize)]
#[serde(tag = "type", rename = "BPE")]
struct Model<'a> {
    vocab: IdsByToken,
    merges: Vec<&'a str>,
}

type IdsByToken = HashMap<String, Value, ahash::RandomState>;

pub fn to_tokenizer_json(
    vocab: &[u8],
    merges: &[u8],
    class: &Class,
    config: &Config,
) -> Result<Vec<u8>, LoadError> {
    let vocab: IdsByToken = match serde_json::from_slice(vocab) {
        Ok(vocab) => vocab,
        // This takes a byte-order mark, and says what else is wrong.
        Err(_) => {
            serde_json::from_value(parse_json("vocab.json", vocab)?).expect("it is an object")
        }
    };
    let merges =
        std::str::from_utf8(merges).map_err(|_| LoadError::new("merges.txt is not UTF-8"))?;
    let merges: Vec<&str> = (without_bom(merges).lines())
        .filter(|line| !line.is_empty() && !line.starts_with("#version"))
        .collect();

    let marks_word_ends = merges.iter().any(|merge| merge.ends_with("</w>"));
    let has_byte_alphabet = vocab.contains_key("Ġ") && !marks_word_ends;
    if !has_byte_alphabet || !class.reads_pairs() {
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
    let other_sections = json!({
        "added_tokens": added_tokens(&vocab, class, config),
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
    });
    let file = TokenizerFile { model: Model { vocab, merges }, other_sections };
    Ok(serde_json::to_vec(&file).expect("it is plain JSON"))
}

/// The tokens that the class has, and those of `added_tokens_decoder`, which stand in for the list
/// of a `tokenizer.json`. The config files add others later, as they do to any tokenizer.
fn added_tokens(vocab: &IdsByToken, class: &Class, config: &Config) -> Vec<Value> {
    let filled = config.or_tokens(class.tokens);
    let is_plain = |token: &&Value| added::FLAGS[..3].iter().all(|flag| token[flag] != true);
    let named = filled.special_tokens().into_iter().filter(is_plain).filter_map(content);
    let usual = named.filter(|text| class.tokens.iter().any(|it| it.1 == *text));
    let usual = usual.filter_map(|text| Some((id(vocab.get(text)?)?, text, &Value::Null)));
    let declared = config.tokenizer_config()["added_tokens_decoder"].as_object();
    let declared = (declared.into_iter().flatten())
        .filter_map(|(id, token)| Some((id.parse().ok()?, content(token)?, token)));
    let entry = |(id, text, flags): (u32, &str, &Value)| {
        let mut entry = added::entry(text, flags, flags.is_null());
        entry["id"] = id.into();
        (id, entry)
    };
    BTreeMap::from_iter(usual.chain(declared).map(entry)).into_values().collect()
}

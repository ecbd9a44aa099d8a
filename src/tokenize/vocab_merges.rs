//! GPT-2's older pair of files, rewritten as the `tokenizer.json` that the engines read.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::added;
use super::config::{Config, content};
use super::engine::{Engine, id};
use super::error::LoadError;
use super::json::parse_json;
use super::special::Frame;
use crate::text::without_bom;

pub const END_OF_TEXT: &str = "<|endoftext|>";

/// The pair does not say how text is cut into words. These classes cut it as GPT-2 does, and the
/// second kind puts RoBERTa's tokens around it. A model that names no class has that of its type.
const GPT2_CLASSES: [&str; 2] = ["GPT2", "CodeGen"];
const GPT2_MODELS: [&str; 7] = ["gpt2", "gpt_neo", "gptj", "opt", "codegen", "phi", "starcoder2"];
const ROBERTA_CLASSES: [&str; 2] = ["Roberta", "Bart"];
const ROBERTA_MODELS: [&str; 3] = ["roberta", "bart", "longformer"];
const ROBERTA_TOKENS: [&str; 5] = ["<s>", "</s>", "<unk>", "<pad>", "<mask>"];

#[derive(PartialEq)]
enum PairClass {
    Gpt2,
    Roberta,
}

fn class_of(config: &Config) -> Option<PairClass> {
    let (own, model) = (config.tokenizer_config(), config.model_config());
    let class = own["tokenizer_class"].as_str().or(model["tokenizer_class"].as_str());
    let is_of = |classes: &[&str], models: &[&str]| match class {
        Some(class) => classes.iter().any(|known| class.starts_with(known)),
        None => models.contains(&model["model_type"].as_str().unwrap_or("gpt2")),
    };
    (is_of(&GPT2_CLASSES, &GPT2_MODELS).then_some(PairClass::Gpt2)).or(is_of(
        &ROBERTA_CLASSES,
        &ROBERTA_MODELS,
    )
    .then_some(PairClass::Roberta))
}

/// The ending that the pair's class has, if the files name none.
pub fn usual_eos(config: &Config) -> &'static str {
    if class_of(config) == Some(PairClass::Roberta) { "</s>" } else { END_OF_TEXT }
}

/// What the pair's class puts around a text.
pub fn frame(config: &Config, engine: &Engine) -> Result<Frame, LoadError> {
    let own = config.tokenizer_config();
    let id_of = |role: &str, usual| {
        let token = own.get(format!("{role}_token")).map_or(Some(usual), content);
        let lacking =
            |token| LoadError::new(format!("vocab.json lacks {token:?}, its {role}_token"));
        let id = token.map(|token| engine.token_id(token).ok_or_else(|| lacking(token)));
        id.transpose().map(Vec::from_iter)
    };
    let if_asked = |role: &str| match own[format!("add_{role}_token")] == true {
        true => id_of(role, END_OF_TEXT),
        false => Ok(Vec::new()),
    };
    Ok(match class_of(config) {
        Some(PairClass::Roberta) => {
            Frame { prefix: id_of("cls", "<s>")?, suffix: id_of("sep", "</s>")? }
        }
        _ => Frame { prefix: if_asked("bos")?, suffix: if_asked("eos")? },
    })
}

pub fn to_tokenizer_json(vocab: &[u8], merges: &[u8], config: &Config) -> Result<Value, LoadError> {
    let vocab = parse_json("vocab.json", vocab)?;
    let merges =
        std::str::from_utf8(merges).map_err(|_| LoadError::new("merges.txt is not UTF-8"))?;
    let merges: Vec<&str> = (without_bom(merges).lines())
        .filter(|line| !line.is_empty() && !line.starts_with("#version"))
        .collect();

    let marks_word_ends = merges.iter().any(|merge| merge.ends_with("</w>"));
    let has_byte_alphabet = vocab.get("Ġ").is_some() && !marks_word_ends;
    if !has_byte_alphabet || class_of(config).is_none() {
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

/// The tokens that the class has, and those of `added_tokens_decoder`, which stand in for the list
/// of a `tokenizer.json`. The config files add others later, as they do to any tokenizer.
fn added_tokens(vocab: &Value, config: &Config) -> Vec<Value> {
    let usual = match class_of(config) {
        Some(PairClass::Roberta) => &ROBERTA_TOKENS[..],
        _ => &[END_OF_TEXT],
    };
    let usual = usual.iter().filter_map(|&text| Some((id(&vocab[text])?, text, &Value::Null)));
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

//! A `tokenizer.json` as the parts of `tokenizers`.
//!
//! The *front* is a tokenizer of the library that has all the stages before the model: added
//! tokens, normalizers and the pre-tokenizer. The library parses only strings, and a large BPE
//! model in one would double the time to the first batch. So the front is parsed without the model,
//! which is built from the JSON that we have parsed already.

use serde_json::{Map, Value, json};
use tokenizers::Result;
use tokenizers::models::bpe::{BPE, BpeConfig, Merges, Vocab};
use tokenizers::pipeline::{Model, PreTokenizer, Tokenizer};

use super::alphabet;
use super::cuts::Cuts;
use super::library_model::LibraryModel;
use super::model::WordModel;
use super::sections::id;
use super::unigram::ListedUnigram;

/// The format that `tokenizers` 1.0 writes. It says in the model whether that is byte-level.
const CANONICAL_VERSION: &str = "2.0";

/// Builds the front and the model, which is the library's unless it is a usual Unigram.
pub fn front_and_model(mut json: Value) -> Result<(Tokenizer, WordModel)> {
    let merges = json["model"].get_mut("merges").map(Value::take);
    let later_steps = take_steps_after_byte_level(&mut json);
    canonicalize(&mut json)?;
    if let Some(model) = ListedUnigram::of(&json["model"]) {
        return Ok((front(json)?, WordModel::Unigram(model.into())));
    }
    if json["model"]["type"] != "BPE" {
        let tokenizer = tokenizers::from_json(&json.to_string())?;
        let model =
            LibraryModel { tokenizer, cuts: None, is_byte_level: false, after_spelling: None };
        return Ok((model.tokenizer.clone(), WordModel::Library(model.into())));
    }
    let mut bpe = bpe_config(json["model"].take(), merges.unwrap_or_default())?;
    let knows = |byte| bpe.vocab.contains_key(&alphabet::char_of(byte).to_string());
    let lacks_bytes = bpe.byte_level && !alphabet::utf8_bytes().all(knows);
    // The library wants the unknown token in the vocabulary even if no text can need it.
    let has_affix = [&bpe.continuing_subword_prefix, &bpe.end_of_word_suffix]
        .into_iter()
        .flatten()
        .any(|it| !it.is_empty());
    if (bpe.byte_level && !lacks_bytes && !has_affix) || bpe.byte_fallback {
        bpe.unk_token.take_if(|token| !bpe.vocab.contains_key(token));
    }
    let is_plain = !lacks_bytes && later_steps.is_empty();
    let cuts = is_plain.then(|| Cuts::of(&bpe)).flatten();

    // The library is faster on raw bytes, but it has been exact on them only for a model that has
    // every byte and takes whole words. Other models get each word spelled in the byte alphabet.
    let is_byte_level = bpe.byte_level;
    let is_spelled = is_byte_level && !(is_plain && bpe.ignore_merges);
    bpe.byte_level &= !is_spelled;
    let after_spelling = is_spelled.then(|| pre_tokenizer_of(later_steps)).transpose()?;

    let front = front(json)?;
    let tokenizer = Tokenizer::from_parts(
        front.get_added_vocabulary().clone(),
        Vec::new(),
        None,
        PreTokenizer::None,
        Model::BPE(BPE::from_config(bpe)?),
        Default::default(),
        front.get_decoder().cloned(),
        Default::default(),
        None,
        None,
    );
    let model = LibraryModel { tokenizer, cuts, is_byte_level, after_spelling };
    Ok((front, WordModel::Library(model.into())))
}

/// Builds the front for our own model. Returns `None` unless `json` is of a byte-level BPE that the
/// library accepts, with `ByteLevel` as the last step of its pre-tokenizer.
pub fn front_for(mut json: Value) -> Option<Tokenizer> {
    canonicalize(&mut json).ok()?;
    let is_ours = json["model"]["type"] == "BPE" && json["model"]["byte_level"] == true;
    is_ours.then(|| front(json).ok())?
}

/// Builds a front that only finds the `added` tokens.
pub fn front_of_added(added: Value) -> Result<Tokenizer> {
    let mut json = json!({"added_tokens": added, "model": stand_in_model(Map::new())});
    canonicalize(&mut json)?;
    front(json)
}

/// Rewrites a file in the library's own format.
fn canonicalize(json: &mut Value) -> Result<()> {
    const READ: [&str; 5] = ["added_tokens", "normalizer", "pre_tokenizer", "model", "decoder"];
    if json["version"] != CANONICAL_VERSION
        && let Value::Object(sections) = json
    {
        // The library refuses a file with a key that it does not know.
        sections.retain(|key, _| READ.contains(&key.as_str()));
    }
    // The library numbers added tokens in the order of this list; see `numbering.rs`.
    if let Some(Value::Array(added)) = json.get_mut("added_tokens") {
        added.sort_by_key(|token| id(&token["id"]));
    }
    Ok(tokenizers::canonicalize_value(json)?)
}

fn front(mut json: Value) -> Result<Tokenizer> {
    json["model"] = stand_in_model(added_ids(&json));
    tokenizers::from_json(&json.to_string())
}

/// Removes and returns the pre-tokenizer's steps after `ByteLevel`. Falcon has such steps and the
/// library refuses them, so we run them ourselves.
fn take_steps_after_byte_level(json: &mut Value) -> Vec<Value> {
    let Some(Value::Array(steps)) = json.pointer_mut("/pre_tokenizer/pretokenizers") else {
        return Vec::new();
    };
    let byte_level = steps.iter().position(|step| step["type"] == "ByteLevel");
    byte_level.map_or_else(Vec::new, |at| steps.split_off(at + 1))
}

pub fn pre_tokenizer_of(steps: Vec<Value>) -> Result<PreTokenizer> {
    if steps.is_empty() {
        return Ok(PreTokenizer::None);
    }
    let steps = json!({"type": "Sequence", "pretokenizers": steps});
    Ok(with_one_section("pre_tokenizer", steps)?.get_pre_tokenizer().clone())
}

/// A tokenizer that has only one `section` of a file.
pub fn with_one_section(name: &str, section: Value) -> Result<Tokenizer> {
    let mut json = json!({name: section, "model": stand_in_model(Map::new())});
    tokenizers::canonicalize_value(&mut json)?;
    tokenizers::from_json(&json.to_string())
}

/// This model is never run. The library only looks up the ids of added tokens in it.
fn stand_in_model(vocab: Map<String, Value>) -> Value {
    json!({"type": "WordLevel", "vocab": vocab, "unk_token": ""})
}

fn bpe_config(mut model: Value, merges: Value) -> Result<BpeConfig> {
    let (Value::Object(vocab), Value::Array(merges)) = (model["vocab"].take(), merges) else {
        return Err("its BPE model lacks \"vocab\" or \"merges\"".into());
    };
    let entry = |(token, number): (String, Value)| match id(&number) {
        Some(id) => Ok((token, id)),
        None => Err(format!("the id of {token:?} is {number}")),
    };
    let is_header = |merge: &Value| merge.as_str().is_some_and(|it| it.starts_with("#version"));
    let merges = merges.into_iter().filter(|merge| !is_header(merge)).map(merge);
    let text = |key: &str| model[key].as_str().map(str::to_owned);
    let mut bpe = BpeConfig::default();
    bpe.vocab = vocab.into_iter().map(entry).collect::<std::result::Result<Vocab, _>>()?;
    bpe.merges = merges.collect::<Option<Merges>>().ok_or("a merge is not a pair of tokens")?;
    bpe.byte_level = model["byte_level"] == true;
    bpe.unk_token = text("unk_token");
    bpe.continuing_subword_prefix = text("continuing_subword_prefix");
    bpe.end_of_word_suffix = text("end_of_word_suffix");
    bpe.fuse_unk = model["fuse_unk"] == true;
    bpe.byte_fallback = model["byte_fallback"] == true;
    bpe.ignore_merges = model["ignore_merges"] == true;
    bpe.cache_capacity = 0;
    Ok(bpe)
}

/// Older files have `"a b"`, and newer ones `["a", "b"]`.
fn merge(merge: Value) -> Option<(String, String)> {
    match merge {
        Value::String(both) => {
            both.split_once(' ').map(|(left, right)| (left.into(), right.into()))
        }
        pair => serde_json::from_value(pair).ok(),
    }
}

/// The ids that `numbering.rs` has given the added tokens.
fn added_ids(json: &Value) -> Map<String, Value> {
    let added = json["added_tokens"].as_array().into_iter().flatten();
    added.filter_map(|it| Some((it["content"].as_str()?.to_owned(), it["id"].clone()))).collect()
}

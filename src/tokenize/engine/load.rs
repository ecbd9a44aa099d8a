//! A `tokenizer.json` as the parts of `tokenizers`.
//!
//! The library reads only its own JSON from a string, which for a BPE model would double the time
//! to the first batch. So it gets the rest, and the model is built from what is already parsed.

use serde_json::{Map, Value, json};
use tokenizers::Result;
use tokenizers::models::bpe::{BpeConfig, Merges, PipelineBPE, Vocab};
use tokenizers::pipeline::{PipelineModel, PipelinePreTokenizer, PipelineTokenizer};

use super::bpe::Bpe;
use super::cuts::Cuts;
use super::library_model::LibraryModel;
use super::{alphabet, id};

/// The front, which has the added tokens, normalizers and pre-tokenizer, and the library's model.
pub fn front_and_model(mut json: Value) -> Result<(PipelineTokenizer, LibraryModel)> {
    let merges = json["model"].get_mut("merges").map(Value::take);
    let later_steps = take_steps_after_byte_level(&mut json);
    tokenizers::canonicalize_value(&mut json)?;
    if json["model"]["type"] != "BPE" {
        let whole = tokenizers::from_json(&json.to_string())?;
        let model = LibraryModel { tokenizer: whole.clone(), cuts: None, after_spelling: None };
        return Ok((whole, model));
    }
    let mut bpe = bpe_config(json["model"].take(), merges.unwrap_or_default())?;
    let knows = |byte| bpe.vocab.contains_key(&alphabet::char_of(byte).to_string());
    let lacks_bytes = bpe.byte_level && !alphabet::utf8_bytes().all(knows);
    let is_plain = !lacks_bytes && later_steps.is_empty();
    let cuts = is_plain.then(|| Cuts::of(&bpe)).flatten();

    // The library is faster on raw bytes. But then it refuses a vocabulary that lacks some, and
    // takes any character that is a token for that token, merged or not.
    let is_spelled = bpe.byte_level && !(is_plain && bpe.ignore_merges);
    bpe.byte_level &= !is_spelled;
    let after_spelling = is_spelled.then(|| pre_tokenizer_of(later_steps)).transpose()?;

    let front = front(json, bpe.vocab.len(), |token| bpe.vocab.get(token).copied())?;
    let tokenizer = PipelineTokenizer::from_parts(
        front.get_added_vocabulary().clone(),
        Vec::new(),
        PipelinePreTokenizer::None,
        PipelineModel::BPE(PipelineBPE::from_config(bpe)?),
        Default::default(),
        front.get_decoder().cloned(),
        Default::default(),
        None,
        None,
    );
    Ok((front, LibraryModel { tokenizer, cuts, after_spelling }))
}

/// The front for our own model. `None` unless `json` is of a byte-level BPE that the library takes,
/// with `ByteLevel` as the last step of its pre-tokenizer.
pub fn front_for(bpe: &Bpe, mut json: Value) -> Option<PipelineTokenizer> {
    tokenizers::canonicalize_value(&mut json).ok()?;
    let is_ours = json["model"]["type"] == "BPE" && json["model"]["byte_level"] == true;
    is_ours.then(|| front(json, bpe.vocab.count(), |token| bpe.vocab.id(token)).ok())?
}

/// `id_of` looks a token up in the model's vocabulary of `token_count` tokens.
fn front(
    mut json: Value,
    token_count: usize,
    id_of: impl Fn(&str) -> Option<u32>,
) -> Result<PipelineTokenizer> {
    json["model"] = stand_in_model(added_ids(&json, token_count, id_of));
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

pub fn pre_tokenizer_of(steps: Vec<Value>) -> Result<PipelinePreTokenizer> {
    if steps.is_empty() {
        return Ok(PipelinePreTokenizer::None);
    }
    let steps = json!({"type": "Sequence", "pretokenizers": steps});
    let json =
        json!({"version": "2.0", "pre_tokenizer": steps, "model": stand_in_model(Map::new())});
    Ok(tokenizers::from_json(&json.to_string())?.get_pre_tokenizer().clone())
}

/// A model that is never run, for the library to look added tokens up in.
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
    Ok(BpeConfig {
        vocab: vocab.into_iter().map(entry).collect::<std::result::Result<Vocab, _>>()?,
        merges: merges.collect::<Option<Merges>>().ok_or("a merge is not a pair of tokens")?,
        byte_level: model["byte_level"] == true,
        unk_token: text("unk_token"),
        continuing_subword_prefix: text("continuing_subword_prefix"),
        end_of_word_suffix: text("end_of_word_suffix"),
        fuse_unk: model["fuse_unk"] == true,
        byte_fallback: model["byte_fallback"] == true,
        ignore_merges: model["ignore_merges"] == true,
        dropout: None,
        cache_capacity: 0,
    })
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

/// The added tokens as Python's `tokenizers` numbers them, whatever the file says: by the
/// vocabulary, and then on from its end.
fn added_ids(
    json: &Value,
    token_count: usize,
    id_of: impl Fn(&str) -> Option<u32>,
) -> Map<String, Value> {
    let mut added: Vec<_> = json["added_tokens"].as_array().into_iter().flatten().collect();
    added.sort_by_key(|token| id(&token["id"]));
    let (mut ids, mut next) = (Map::new(), token_count as u32);
    for content in added.iter().filter_map(|token| token["content"].as_str()) {
        ids.entry(content).or_insert_with(|| {
            let id = id_of(content).unwrap_or(next);
            next = next.max(id + u32::from(!content.is_empty()));
            id.into()
        });
    }
    ids
}

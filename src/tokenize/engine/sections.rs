//! What the choice of an engine needs to know of the sections of a `tokenizer.json`.

use serde_json::Value;

use super::patterns;

/// A token id in a JSON file.
pub fn id(value: &Value) -> Option<u32> {
    i32::try_from(value.as_u64()?).ok().map(|id| id as u32)
}

/// Leaves out what would make ids random, cut or pad documents, or add special tokens.
pub fn bare(mut json: Value) -> Value {
    json["model"].as_object_mut().and_then(|model| model.remove("dropout"));
    for section in ["truncation", "padding", "post_processor"] {
        json[section] = Value::Null;
    }
    json
}

pub fn suits_fastokens(json: &Value) -> bool {
    let steps = steps_of(&json["pre_tokenizer"]);
    let byte_level = steps.iter().position(|step| is_byte_level(step));
    byte_level.is_some_and(|at| {
        steps[at]["add_prefix_space"] == true || steps[..at].iter().any(|it| needs_regex_engine(it))
    })
}

pub fn is_byte_level(step: &Value) -> bool {
    step["type"] == "ByteLevel"
}

pub fn steps_of(pre_tokenizer: &Value) -> Vec<&Value> {
    match pre_tokenizer["pretokenizers"].as_array() {
        Some(steps) => steps.iter().flat_map(steps_of).collect(),
        None => vec![pre_tokenizer],
    }
}

/// `tokenizers` has SIMD code for the usual patterns, and any other needs a regex engine.
fn needs_regex_engine(step: &Value) -> bool {
    let is_plain = step["behavior"] == "Isolated" && step["invert"] != true;
    step["pattern"]["Regex"]
        .as_str()
        .is_some_and(|pattern| !(is_plain && patterns::is_usual(pattern)))
}

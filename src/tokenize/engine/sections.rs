//! The sections of a `tokenizer.json`, and the changes that they need before the library gets them.

use serde_json::Value;

use super::patterns;
use super::spaces::InnerPrefixSpace;

/// A token id in a JSON file.
pub fn id(value: &Value) -> Option<u32> {
    i32::try_from(value.as_u64()?).ok().map(|id| id as u32)
}

/// Returns a file as the library should run it, and a step of it that the library cannot run.
pub fn for_library(mut json: Value) -> (Value, Option<InnerPrefixSpace>) {
    // These would make ids random, cut or pad documents, or add special tokens.
    json["model"].as_object_mut().and_then(|model| model.remove("dropout"));
    for section in ["truncation", "padding", "post_processor"] {
        json[section] = Value::Null;
    }
    // The library does not find `ByteLevel` in a sequence within a sequence.
    let mut steps: Vec<_> = steps_of(&json["pre_tokenizer"]).into_iter().cloned().collect();
    for regex in steps.iter_mut().filter_map(|step| step.pointer_mut("/pattern/Regex")) {
        let regex = if regex.is_object() { &mut regex["pattern"] } else { regex };
        if let Some(grouped) = regex.as_str().and_then(patterns::grouped) {
            *regex = grouped.into();
        }
    }
    let has_space = |step: &&mut Value| is_byte_level(step) && step["add_prefix_space"] == true;
    let inner_space = steps.iter_mut().skip(1).find(has_space).map(|step| {
        let uses_regex = step["use_regex"] != false;
        (step["add_prefix_space"], step["use_regex"]) = (false.into(), false.into());
        InnerPrefixSpace { uses_regex }
    });
    match json["pre_tokenizer"]["pretokenizers"].is_array() {
        true => json["pre_tokenizer"]["pretokenizers"] = steps.into(),
        false => json["pre_tokenizer"] = steps.remove(0),
    }
    (json, inner_space)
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

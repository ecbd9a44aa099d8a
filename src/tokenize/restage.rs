//! The stages of a `tokenizer.json` that a class of transformers changes.
//!
//! Each function takes the file and the options in `tokenizer_config.json`. transformers 5 also puts
//! a class's own stages in place of those that no option speaks of. Models were trained on the
//! file's, so these stay.

use serde_json::{Value, json};

use super::engine::{is_byte_level, steps_of};

pub enum Restaged {
    No,
    /// The stages now follow this option.
    By(&'static str),
    /// They now follow the SentencePiece model that the file was converted from.
    AsOriginal,
    /// The file differs from this option's default, or transformers 4 and 5 differ on the option.
    Open(&'static str),
}

const PREFIX: &str = "add_prefix_space";

pub fn byte_level(json: &mut Value, options: &Value) -> Restaged {
    let (stage, asked) = (&mut json["pre_tokenizer"], options[PREFIX].as_bool());
    let step = steps_of(stage).into_iter().find(|step| is_byte_level(step));
    match (step.map(|step| step[PREFIX] == true), asked, is_byte_level(stage)) {
        (Some(has), Some(asked), true) if has != asked => {
            stage[PREFIX] = asked.into();
            Restaged::By(PREFIX)
        }
        (Some(true), None, true) | (Some(false), Some(true), false) => Restaged::Open(PREFIX),
        _ => Restaged::No,
    }
}

pub fn bert(json: &mut Value, options: &Value) -> Restaged {
    const KEYS: [&str; 3] = ["lowercase", "strip_accents", "handle_chinese_chars"];
    const OPTIONS: [&str; 3] = ["do_lower_case", "strip_accents", "tokenize_chinese_chars"];
    let stage = &mut json["normalizer"];
    if stage["type"] != "BertNormalizer" {
        return Restaged::No;
    }
    let own = KEYS.map(|key| stage[key].as_bool());
    let asked_or = |other: [Option<bool>; 3]| {
        [0, 1, 2].map(|at| options.get(OPTIONS[at]).map_or(other[at], Value::as_bool))
    };
    // Accents go with the capitals, unless it is said otherwise.
    let effect = |[lower, strip, chinese]: [Option<bool>; 3]| {
        [lower, strip.or(lower), chinese].map(|it| it == Some(true))
    };
    let asked = effect(asked_or(own));
    let first_other =
        |other| (0..3).find(|&at| asked[at] != effect(other)[at]).map(|at| OPTIONS[at]);
    if let Some(option) = first_other(asked_or([Some(true), None, Some(true)])) {
        return Restaged::Open(option);
    }
    let Some(option) = first_other(own) else { return Restaged::No };
    KEYS.iter().zip(asked).for_each(|(key, value)| stage[key] = value.into());
    Restaged::By(option)
}

pub fn llama(json: &mut Value, options: &Value) -> Restaged {
    let is_of_bytes = steps_of(&json["pre_tokenizer"]).into_iter().any(is_byte_level);
    let Some(has_prefix) = options[PREFIX].as_bool().filter(|_| !is_of_bytes) else {
        return Restaged::No;
    };
    let prepends = || normalizers(json).iter().any(|step| step["type"] == "Prepend");
    let own = scheme_of(json).unwrap_or(if prepends() { "always" } else { "never" });
    let asked = match (has_prefix, own) {
        (false, _) => "never",
        // transformers writes this option also for models that never had a prefix.
        (true, "never") => return Restaged::Open(PREFIX),
        (true, _) if options["legacy"] == false => "first",
        (true, _) => own,
    };
    if asked == own {
        return Restaged::No;
    }
    (json["normalizer"], json["pre_tokenizer"]) = (Value::Null, metaspace(asked, false));
    Restaged::By(PREFIX)
}

/// SentencePiece drops the white space around a text and its special tokens. Some converted files,
/// such as Flan-T5's, make a token of it.
pub fn sentencepiece(json: &mut Value, _: &Value) -> Restaged {
    let [map, others @ ..] = normalizers(json) else { return Restaged::No };
    let is_of_spaces =
        |step: &Value| step["type"] == "Strip" || step["pattern"]["Regex"] == " {2,}";
    let is_converted = map["type"] == "Precompiled" && others.iter().all(is_of_spaces);
    if !is_converted
        || json["pre_tokenizer"]["type"] != "Metaspace"
        || scheme_of(json) != Some("always")
    {
        return Restaged::No;
    }
    json["normalizer"] = map.clone();
    let steps = [json!({"type": "WhitespaceSplit"}), metaspace("always", true)];
    json["pre_tokenizer"] = json!({"type": "Sequence", "pretokenizers": steps});
    Restaged::AsOriginal
}

fn normalizers(json: &Value) -> &[Value] {
    let stage = &json["normalizer"];
    stage["normalizers"].as_array().map_or(std::slice::from_ref(stage), Vec::as_slice)
}

/// Where a file's `Metaspace` puts a space first, if it has one.
fn scheme_of(json: &Value) -> Option<&str> {
    let step = steps_of(&json["pre_tokenizer"]).into_iter().find(|it| it["type"] == "Metaspace")?;
    Some(if step[PREFIX] == false {
        "never"
    } else {
        step["prepend_scheme"].as_str().unwrap_or("always")
    })
}

fn metaspace(scheme: &str, splits: bool) -> Value {
    json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": splits})
}

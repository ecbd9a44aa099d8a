//! The ids of added tokens. Python's `tokenizers` disregards those in a file, and so do we.

use std::collections::HashMap;

use serde_json::Value;

use super::bpe::Bpe;
use super::sections::id;

/// Gives each added token its id in the vocabulary, or else counts on from the vocabulary's size.
/// `own` is the model, if `json` is without its vocabulary. Returns the tokens that had another id or
/// none, each with that.
pub fn renumber(json: &mut Value, own: Option<&Bpe>) -> HashMap<String, Option<u32>> {
    let Some(Value::Array(mut added)) = json.get_mut("added_tokens").map(Value::take) else {
        return HashMap::new();
    };
    let content = |token: &Value| Some(token["content"].as_str()?.to_owned());
    added.retain(|token| token["content"] != "");

    let vocab = &json["model"]["vocab"];
    let id_of = |token: &str| own.map_or_else(|| id(&vocab[token]), |bpe| bpe.vocab.id(token));
    let with_id = |token: String| (token.clone(), id_of(&token));
    let mut known: HashMap<_, _> = added.iter().filter_map(content).map(with_id).collect();
    let pieces = vocab.as_array().map_or(&[][..], Vec::as_slice);
    for (at, piece) in (0..).zip(pieces) {
        if let Some(found) = piece[0].as_str().and_then(|piece| known.get_mut(piece)) {
            *found = Some(at);
        }
    }

    let listed = vocab.as_object().map_or(pieces.len(), |entries| entries.len());
    let mut next = own.map_or(listed, |bpe| bpe.vocab.count()) as u32;
    let mut renumbered = HashMap::new();
    for entry in &mut added {
        let Some(token) = content(entry) else { continue };
        let in_vocabulary = known[&token];
        let number = in_vocabulary.unwrap_or(next);
        known.insert(token.clone(), Some(number));
        next = next.max(number + 1);
        let in_file = id(&entry["id"]).or(in_vocabulary);
        renumbered.extend((in_file != Some(number)).then_some((token, in_file)));
        entry["id"] = number.into();
    }
    json["added_tokens"] = added.into();
    renumbered
}

//! Added tokens whose ids in a `tokenizer.json` are not those that Python's `tokenizers` gives them.
//!
//! That library disregards the file's numbers, and so do we in a text. EOS and padding follow the
//! file, as released streams depend on that.

use std::collections::HashMap;

use serde_json::Value;

use super::bpe::Bpe;
use super::sections::id;

pub struct TwoIds {
    pub token: String,
    pub in_file: u32,
    pub in_python: u32,
}

/// Python takes an added token's id from the vocabulary, or else counts on from the vocabulary's size.
/// `own` is the model, if `json` is without its vocabulary.
pub fn tokens_with_two_ids(json: &Value, own: Option<&Bpe>) -> Vec<TwoIds> {
    let added = json["added_tokens"].as_array().into_iter().flatten();
    let added = added.filter_map(|token| Some((token["content"].as_str()?, id(&token["id"])?)));
    let added = added.filter(|(token, _)| !token.is_empty());

    let vocab = &json["model"]["vocab"];
    let id_of = |token| own.map_or_else(|| id(&vocab[token]), |bpe| bpe.vocab.id(token));
    let mut known: HashMap<_, _> = added.clone().map(|it| (it.0, id_of(it.0))).collect();
    let pieces = vocab.as_array().map_or(&[][..], Vec::as_slice);
    for (at, piece) in (0..).zip(pieces) {
        if let Some(found) = piece[0].as_str().and_then(|piece| known.get_mut(piece)) {
            *found = Some(at);
        }
    }

    let listed = vocab.as_object().map_or(pieces.len(), |entries| entries.len());
    let mut next = own.map_or(listed, |bpe| bpe.vocab.count()) as u32;
    let compare = |(token, in_file): (&str, u32)| {
        let in_python = *known.get_mut(token)?.get_or_insert(next);
        next = next.max(in_python + 1);
        (in_python != in_file).then(|| TwoIds { token: token.to_owned(), in_file, in_python })
    };
    added.filter_map(compare).collect()
}

//! A SentencePiece model's special pieces, as the added tokens of a `tokenizer.json`.

use serde_json::json;

use super::converted::{ConvertedFile, starting_with};
use crate::tokenize::added;
use crate::tokenize::engine::SentencePiece;
use crate::tokenize::error::LoadError;

pub fn convert(file: &[u8], adds_bos: bool) -> Result<ConvertedFile, LoadError> {
    let model = SentencePiece::read(file)?;
    let added =
        model.whole_pieces().map(|(id, text, is_control)| added::numbered(id, text, is_control));
    let json = json!({
        "added_tokens": Vec::from_iter(added),
        "post_processor": starting_with(model.role("bos").filter(|_| adds_bos)),
        "model": {"type": "Unigram", "vocab": Vec::from_iter(model.texts().map(|text| (text, 0)))},
    });
    let role = |role| Some((role, model.role(role)?.0.to_owned()));
    let roles = ["bos", "eos", "pad"].into_iter().filter_map(role).collect();
    Ok(ConvertedFile { json: json.to_string().into(), roles, model: Some(model.into()) })
}

//! What a maker's file is rewritten as.

use std::sync::Arc;

use serde_json::{Value, json};

use crate::tokenize::engine::SentencePiece;

pub struct ConvertedFile {
    pub json: Vec<u8>,
    /// The model, if `json` only lists its pieces.
    pub model: Option<Arc<SentencePiece>>,
    /// The token of each role, such as `eos`, that the file has one for.
    pub roles: Vec<(&'static str, String)>,
}

/// A post-processor that puts a token before each text, or none.
pub fn starting_with(bos: Option<(&str, u32)>) -> Value {
    let Some((token, id)) = bos else { return Value::Null };
    let first = json!({"SpecialToken": {"id": token, "type_id": 0}});
    let [text, other] = ["A", "B"].map(|id| json!({"Sequence": {"id": id, "type_id": 0}}));
    json!({
        "type": "TemplateProcessing",
        "single": [first, text],
        "pair": [first, text, other],
        "special_tokens": {token: {"id": token, "ids": [id], "tokens": [token]}},
    })
}

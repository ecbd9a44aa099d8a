//! Tokenizers as their makers ship them, rewritten as the `tokenizer.json` that the engines read.
//! See "The makers' files" in docs/tokenizers.md.

mod published;
mod ranks;
mod sentencepiece;
mod tekken;

use std::sync::Arc;

use serde_json::{Value, json};

use super::engine::SentencePiece;
use super::error::LoadError;

/// What such a file is called in a folder. The first that is there is read.
pub const MAKERS_FILES: [&str; 6] = [
    "tekken.json",
    "tokenizer.model",
    "spiece.model",
    "sentencepiece.bpe.model",
    "tiktoken.model",
    // The Python client sends an `Encoding` object as this.
    "tiktoken.json",
];

#[derive(Clone, Copy, PartialEq)]
pub enum Maker {
    SentencePiece,
    Tekken,
    /// A file with a token and its rank on each line, and nothing else.
    TiktokenRanks,
    TiktokenObject,
}

pub struct Converted {
    pub json: Vec<u8>,
    /// The model, if `json` only lists its pieces.
    pub model: Option<Arc<SentencePiece>>,
    /// The token of each role, such as `eos`, that the file has one for.
    pub roles: Vec<(&'static str, String)>,
}

impl Maker {
    /// The content decides, as Llama 2 and Llama 3 give one name to two kinds of file.
    pub fn of(file: &[u8]) -> Option<Self> {
        let is_tekken = || memchr::memmem::find(file, b"\"default_num_special_tokens\"").is_some();
        match file {
            _ if file.starts_with(b"{\"pat_str\":") => Some(Self::TiktokenObject),
            _ if file.trim_ascii_start().starts_with(b"{") => is_tekken().then_some(Self::Tekken),
            // These are the tags of the first piece and of its text.
            [0x0a, _, 0x0a, ..] => Some(Self::SentencePiece),
            _ => ranks::starts_as_ranks(file).then_some(Self::TiktokenRanks),
        }
    }

    /// `adds_bos` says whether a document starts with the BOS, if there is one.
    pub fn convert(self, file: &[u8], adds_bos: bool) -> Result<Converted, LoadError> {
        match self {
            Self::SentencePiece => sentencepiece::convert(file, adds_bos),
            Self::Tekken => tekken::read(file)?.convert(adds_bos),
            Self::TiktokenRanks => published::read(file)?.convert(adds_bos),
            Self::TiktokenObject => ranks::read_object(file)?.convert(adds_bos),
        }
    }
}

/// A post-processor that puts a token before each text, or none.
fn starting_with(bos: Option<(&str, u32)>) -> Value {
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

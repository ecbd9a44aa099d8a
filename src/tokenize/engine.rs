//! The libraries that tokenize, behind one interface.
//!
//! The choice between them depends on the tokenizer's file alone, never on the machine, because
//! they can disagree on newly assigned code points.

use std::cell::RefCell;
use std::collections::HashMap;

use fastokens::AddedTokenPolicy;
use serde_json::Value;
use tokenizers::pipeline::{EncodeOptions, Override, PipelineToken, PipelineTokenizer};

use super::spare::Spare;

/// How the builtin tokenizer spells its one special token, which follows the 256 bytes.
pub const BUILTIN_EOS: &str = "<|endoftext|>";
const BUILTIN_EOS_ID: u32 = 256;

pub struct Engine {
    library: Library,
    vocab_size: u32,
    added_tokens: HashMap<String, u32>,
    /// The added tokens that are marked as special.
    special_tokens: Vec<String>,
    is_byte_level: bool,
    spare: Option<Spare>,
}

enum Library {
    Bytes,
    Fastokens(Box<fastokens::Tokenizer>),
    Tokenizers(PipelineTokenizer),
}

/// fastokens spreads long texts over a pool of its own, which would fight ours for the cores.
///
/// # Safety
/// It sets an environment variable, so no other thread may be running.
pub unsafe fn keep_engines_on_their_callers_thread() {
    // SAFETY: the caller promises that the process has one thread.
    unsafe { std::env::set_var("FASTOKENS_BPE_THREADS", "1") };
}

impl Engine {
    /// The builtin tokenizer: one token for each byte of UTF-8.
    pub fn bytes() -> Self {
        let added_tokens = HashMap::from([(BUILTIN_EOS.to_owned(), BUILTIN_EOS_ID)]);
        Self {
            library: Library::Bytes,
            vocab_size: BUILTIN_EOS_ID + 1,
            special_tokens: vec![BUILTIN_EOS.to_owned()],
            is_byte_level: false,
            added_tokens,
            spare: None,
        }
    }

    /// Builds from a `tokenizer.json`. Each library gets what the other refuses, read `again`,
    /// because keeping a copy for that rare case would slow every start.
    pub fn load(
        json: Value,
        again: impl FnOnce() -> Result<Value, String>,
    ) -> Result<Self, String> {
        if !json["model"].is_object() {
            return Err("it has no \"model\" section, so it is not a tokenizer.json".to_owned());
        }
        let added = json["added_tokens"].as_array().into_iter().flatten();
        let special = added.clone().filter(|token| token["special"] == true);
        let special_tokens =
            special.filter_map(|token| Some(token["content"].as_str()?.to_owned())).collect();
        let added_tokens: HashMap<_, _> = added
            .filter_map(|token| Some((token["content"].as_str()?.to_owned(), id(&token["id"])?)))
            .collect();
        let highest = match &json["model"]["vocab"] {
            Value::Object(vocab) => vocab.values().filter_map(id).max(),
            Value::Array(pieces) => (pieces.len() as u32).checked_sub(1),
            _ => None,
        };
        let Some(highest) = highest.max(added_tokens.values().copied().max()) else {
            return Err("its vocabulary is empty".to_owned());
        };

        let is_byte_level = is_byte_level(&json["pre_tokenizer"]);
        let [first, second] = if is_byte_level {
            [load_fastokens, load_tokenizers]
        } else {
            [load_tokenizers, load_fastokens]
        };
        let json = bare(json);
        let spare = Spare::of(&json);
        let library = first(json).or_else(|refusal| second(bare(again()?)).map_err(|_| refusal))?;
        Ok(Self {
            library,
            vocab_size: highest + 1,
            special_tokens,
            is_byte_level,
            added_tokens,
            spare,
        })
    }

    /// Appends the ids of `text`, adding no special tokens.
    pub fn encode(
        &self,
        text: &str,
        split_special: bool,
        ids: &mut Vec<u32>,
    ) -> Result<(), String> {
        match &self.library {
            Library::Bytes => ids.extend(text.bytes().map(u32::from)),
            Library::Fastokens(tokenizer) => {
                let policy = if split_special {
                    AddedTokenPolicy::SkipSpecial
                } else {
                    AddedTokenPolicy::All
                };
                let encode = |tokenizer: &fastokens::Tokenizer| -> Result<Vec<u32>, String> {
                    tokenizer.encode_unpadded(text, false, policy).map_err(|e| e.to_string())
                };
                let encoded = encode(tokenizer).or_else(|refusal| {
                    self.spare.as_ref().and_then(Spare::get).map_or(Err(refusal), encode)
                })?;
                ids.extend_from_slice(&encoded);
            }
            Library::Tokenizers(tokenizer) => {
                thread_local!(static ENCODED: RefCell<Vec<PipelineToken>> = RefCell::default());
                let options = EncodeOptions {
                    add_special_tokens: false,
                    encode_special_tokens: split_special,
                    padding: Override::Off,
                    truncation: Override::Off,
                };
                ENCODED.with_borrow_mut(|encoded| {
                    encoded.clear();
                    let outcome = tokenizer.encode_into(text, &options, encoded);
                    ids.extend_from_slice(PipelineToken::cast_slice(encoded));
                    outcome.map_err(|e| e.to_string())
                })?;
            }
        }
        Ok(())
    }

    /// Appends the ids of what a chat template wrote, in which special tokens are always meant.
    pub fn encode_rendered(&self, text: &str, ids: &mut Vec<u32>) -> Result<(), String> {
        if !matches!(self.library, Library::Bytes) {
            return self.encode(text, false, ids);
        }
        for (at, piece) in text.split(BUILTIN_EOS).enumerate() {
            ids.extend((at > 0).then_some(BUILTIN_EOS_ID));
            self.encode(piece, false, ids)?;
        }
        Ok(())
    }

    pub fn special_tokens(&self) -> &[String] {
        &self.special_tokens
    }

    /// For each id, the bytes of text that it usually stands for.
    pub fn spellings(&self) -> Vec<Box<[u8]>> {
        let spell = |id| match &self.library {
            Library::Bytes => Some(vec![id as u8]),
            Library::Fastokens(it) => it.id_to_token(id).map(|piece| self.spell(piece)),
            Library::Tokenizers(it) => {
                it.get_model().id_to_token(id).map(|piece| self.spell(&piece))
            }
        };
        let mut all: Vec<Box<_>> =
            (0..self.vocab_size).map(|id| spell(id).unwrap_or_default().into()).collect();
        for (token, &id) in &self.added_tokens {
            all[id as usize] = token.as_bytes().into();
        }
        all
    }

    fn spell(&self, piece: &str) -> Vec<u8> {
        if self.is_byte_level {
            // GPT-2's alphabet moves the bytes that do not print to U+0100 and on, in their order.
            let byte = |c: char| match u32::from(c) {
                code @ ..=0x120 => code as u8,
                code @ ..=0x142 => (code - 0x121 + 0x7f) as u8,
                _ => 0xad,
            };
            return piece.chars().map(byte).collect();
        }
        let hex = piece.strip_prefix("<0x").and_then(|rest| rest.strip_suffix('>'));
        let byte = hex.and_then(|hex| u8::from_str_radix(hex, 16).ok());
        byte.map_or_else(|| piece.replace('\u{2581}', " ").into_bytes(), |byte| vec![byte])
    }

    pub fn decode(&self, ids: &[u32]) -> String {
        let decoded = match &self.library {
            Library::Bytes => {
                let spell = |&id: &u32| u8::try_from(id).map_or(BUILTIN_EOS.into(), |b| vec![b]);
                let bytes: Vec<u8> = ids.iter().flat_map(spell).collect();
                Ok(String::from_utf8_lossy(&bytes).into_owned())
            }
            Library::Fastokens(tokenizer) => {
                tokenizer.decode(ids, false).map_err(|e| e.to_string())
            }
            Library::Tokenizers(tokenizer) => {
                tokenizer.decode(ids, false).map_err(|e| e.to_string())
            }
        };
        decoded.unwrap_or_else(|cause| format!("(cannot decode: {cause})"))
    }

    /// The id of a token as the vocabulary spells it, or of text that is exactly one token.
    pub fn token_id(&self, token: &str) -> Option<u32> {
        let in_vocabulary = || match &self.library {
            Library::Bytes => None,
            Library::Fastokens(tokenizer) => tokenizer.token_to_id(token),
            Library::Tokenizers(tokenizer) => (0..self.vocab_size)
                .find(|&id| tokenizer.get_model().id_to_token(id).as_deref() == Some(token)),
        };
        let as_text = || {
            let mut ids = Vec::new();
            self.encode(token, false, &mut ids).ok()?;
            // The round trip rules out a text that became the unknown token.
            (ids.len() == 1 && self.decode(&ids) == token).then(|| ids[0])
        };
        self.added_tokens.get(token).copied().or_else(in_vocabulary).or_else(as_text)
    }

    pub fn vocab_size(&self) -> u32 {
        self.vocab_size
    }
}

/// Leaves out what would make ids random, cut or pad documents, or add special tokens.
fn bare(mut json: Value) -> Value {
    json["model"].as_object_mut().and_then(|model| model.remove("dropout"));
    for section in ["truncation", "padding", "post_processor"] {
        json[section] = Value::Null;
    }
    json
}

fn load_fastokens(json: Value) -> Result<Library, String> {
    let tokenizer = fastokens::Tokenizer::from_json(json).map_err(|e| e.to_string())?;
    Ok(Library::Fastokens(Box::new(tokenizer)))
}

fn load_tokenizers(mut json: Value) -> Result<Library, String> {
    tokenizers::canonicalize_value(&mut json).map_err(|e| e.to_string())?;
    tokenizers::from_json(&json.to_string()).map(Library::Tokenizers).map_err(|e| e.to_string())
}

fn is_byte_level(pre_tokenizer: &Value) -> bool {
    let steps = pre_tokenizer["pretokenizers"].as_array();
    pre_tokenizer["type"] == "ByteLevel"
        || steps.is_some_and(|steps| steps.iter().any(is_byte_level))
}

/// A token id in a JSON file.
pub fn id(value: &Value) -> Option<u32> {
    i32::try_from(value.as_u64()?).ok().map(|id| id as u32)
}

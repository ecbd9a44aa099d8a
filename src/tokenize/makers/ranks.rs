//! tiktoken's kind of BPE, in which the two parts that make the token of the lowest rank merge first.

use std::collections::BTreeMap;

use ahash::AHashMap;
use base64::prelude::{BASE64_STANDARD, Engine as _};
use bitcannon::regexes::{CL100K, GPT2};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::converted::{ConvertedFile, starting_with};
use crate::text::excerpt;
use crate::tokenize::added;
use crate::tokenize::engine::alphabet;
use crate::tokenize::error::LoadError;

/// tiktoken's own spellings of two patterns that we have faster code for.
const ITS_GPT2: &str =
    r"'(?:[sdmt]|ll|ve|re)| ?\p{L}++| ?\p{N}++| ?[^\s\p{L}\p{N}]++|\s++$|\s+(?!\S)|\s";
const ITS_CL100K: &str = r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}++|\p{N}{1,3}+| ?[^\s\p{L}\p{N}]++[\r\n]*+|\s++$|\s*[\r\n]|\s+(?!\S)|\s";

/// No file says which special token has a role, so the first of these names does.
const ROLES: [(&str, &[&str]); 3] = [
    ("bos", &["<|begin_of_text|>", "<s>"]),
    ("eos", &["<|end_of_text|>", "<|endoftext|>", "</s>"]),
    ("pad", &["<|finetune_right_pad_id|>", "<|finetune_right_pad|>", "<pad>"]),
];

pub struct RankedTokens {
    pub pattern: String,
    /// The tokens by their ids, which are in the order of their ranks.
    pub tokens: BTreeMap<u32, Vec<u8>>,
    pub special_tokens: BTreeMap<u32, String>,
}

/// As JSON values, the vocabulary and the merges would take a million allocations.
#[derive(Serialize)]
struct RankedFile<'a> {
    model: RankedModel<'a>,
    #[serde(flatten)]
    other_sections: Value,
}

#[derive(Serialize)]
#[serde(tag = "type", rename = "BPE")]
struct RankedModel<'a> {
    ignore_merges: bool,
    vocab: BTreeMap<&'a str, u32>,
    merges: Vec<(&'a str, &'a str)>,
}

pub fn starts_as_ranks(file: &[u8]) -> bool {
    file.split(|&byte| byte == b'\n').next().and_then(read_line).is_some()
}

fn read_line(line: &[u8]) -> Option<(u32, Vec<u8>)> {
    let (token, rank) = str::from_utf8(line).ok()?.trim().split_once(' ')?;
    Some((rank.parse().ok()?, BASE64_STANDARD.decode(token).ok()?))
}

pub fn read_lines(file: &[u8]) -> Result<BTreeMap<u32, Vec<u8>>, LoadError> {
    let lines = (1..).zip(file.split(|&byte| byte == b'\n'));
    let faulty = |number| LoadError::new(format!("line {number} is not a token with its rank"));
    let entry = |(number, line): (usize, _)| read_line(line).ok_or_else(|| faulty(number));
    lines.filter(|(_, line)| !line.trim_ascii().is_empty()).map(entry).collect()
}

/// Reads what the Python client sends of an `Encoding`.
pub fn read_object(file: &[u8]) -> Result<RankedTokens, LoadError> {
    #[derive(Deserialize)]
    struct SentEncoding {
        pat_str: String,
        ranks: String,
        special_tokens: Vec<(u32, String)>,
    }
    let sent: SentEncoding = serde_json::from_slice(file).map_err(LoadError::new)?;
    Ok(RankedTokens {
        pattern: sent.pat_str,
        tokens: read_lines(sent.ranks.as_bytes())?,
        // Of two names for one id, the first is the one in use.
        special_tokens: sent.special_tokens.into_iter().rev().collect(),
    })
}

impl RankedTokens {
    pub fn convert(&self, adds_bos: bool) -> Result<ConvertedFile, LoadError> {
        let spell =
            |token: &Vec<u8>| String::from_iter(token.iter().map(|&it| alphabet::char_of(it)));
        let spelled = Vec::from_iter(self.tokens.values().map(spell));
        let spelled = || spelled.iter().map(String::as_str);
        let mut vocab: AHashMap<_, _> = spelled().zip(self.tokens.keys().copied()).collect();
        let lacks = |&byte: &u8| !vocab.contains_key(&*alphabet::char_of(byte).to_string());
        if let Some(byte) = alphabet::utf8_bytes().find(lacks) {
            return Err(LoadError::new(format!("it has no token for the byte {byte:#04x}")));
        }
        // Only one of a token's splits can ever arise, so their order among themselves is no matter.
        let splits = |token| str::char_indices(token).skip(1).map(|(at, _)| token.split_at(at));
        let is_merge =
            |(left, right): &(&str, &str)| vocab.contains_key(left) && vocab.contains_key(right);
        let merges = spelled().flat_map(splits).filter(is_merge).collect();

        // In the vocabulary they keep their ids, even where those have gaps.
        for (&id, token) in &self.special_tokens {
            if self.tokens.contains_key(&id) || vocab.insert(token, id).is_some() {
                let token = excerpt(token);
                return Err(LoadError::new(format!(
                    "the special token {token:?} is an ordinary one too"
                )));
            }
        }
        let id_of = |name: &str| self.special_tokens.iter().find(|it| it.1 == name).map(|it| *it.0);
        let find =
            |names: &[&'static str]| names.iter().find_map(|&name| Some((name, id_of(name)?)));
        let roles =
            ROLES.iter().filter_map(|&(role, names)| Some((role, find(names)?.0.to_owned())));
        let added = self.special_tokens.iter().map(|(&id, token)| added::numbered(id, token, true));
        let pattern =
            json!({"Regex": {"pattern": self.fastest_pattern(), "syntax": "fancy_regex"}});
        let byte_level =
            json!({"type": "ByteLevel", "add_prefix_space": false, "use_regex": false});
        let words =
            json!({"type": "Split", "pattern": pattern, "behavior": "Removed", "invert": true});
        let file = RankedFile {
            model: RankedModel { ignore_merges: true, vocab: vocab.into_iter().collect(), merges },
            other_sections: json!({
                "added_tokens": Vec::from_iter(added),
                "pre_tokenizer": {"type": "Sequence", "pretokenizers": [words, byte_level]},
                "post_processor": starting_with(find(ROLES[0].1).filter(|_| adds_bos)),
                "decoder": byte_level,
            }),
        };
        let json = serde_json::to_vec(&file).map_err(LoadError::new)?;
        Ok(ConvertedFile { json, model: None, roles: roles.collect() })
    }

    fn fastest_pattern(&self) -> &str {
        // The two differ in whether a text's last spaces join the line break before them.
        let is_break = |byte: &u8| b"\r\n".contains(byte);
        let joins =
            |token: &Vec<u8>| token.iter().any(is_break) && !token.last().is_some_and(is_break);
        match &*self.pattern {
            ITS_GPT2 => GPT2,
            ITS_CL100K if !self.tokens.values().any(joins) => CL100K,
            other => other,
        }
    }
}

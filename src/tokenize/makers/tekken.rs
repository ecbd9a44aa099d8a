//! Mistral's `tekken.json`: tiktoken's ranks, which are numbered on from the special tokens.

use base64::prelude::{BASE64_STANDARD, Engine as _};
use serde::Deserialize;

use super::ranks::RankedTokens;
use crate::tokenize::error::LoadError;

/// Files up to version 7 do not list their special tokens.
const UNLISTED: &str = "<unk> <s> </s> [INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] \
    [TOOL_RESULTS] [/TOOL_RESULTS] [TOOL_CALLS] [IMG] <pad> [IMG_BREAK] [IMG_END] [PREFIX] [MIDDLE] \
    [SUFFIX] [SYSTEM_PROMPT] [/SYSTEM_PROMPT] [TOOL_CONTENT]";

#[derive(Deserialize)]
struct TekkenFile {
    config: TekkenConfig,
    vocab: Vec<TekkenToken>,
    special_tokens: Option<Vec<TekkenSpecial>>,
}

#[derive(Deserialize)]
struct TekkenConfig {
    pattern: String,
    /// The tokens past this many are not used.
    default_vocab_size: usize,
    default_num_special_tokens: u16,
    version: String,
}

#[derive(Deserialize)]
struct TekkenToken {
    rank: u32,
    token_bytes: String,
}

#[derive(Deserialize)]
struct TekkenSpecial {
    rank: u32,
    token_str: String,
}

pub fn read(file: &[u8]) -> Result<RankedTokens, LoadError> {
    let invalid = |cause: String| LoadError::new(format!("it is not a valid tekken.json: {cause}"));
    let TekkenFile { config, vocab, special_tokens } =
        serde_json::from_slice(file).map_err(|cause| invalid(cause.to_string()))?;
    let listed: Vec<_> = match special_tokens {
        Some(listed) => listed.into_iter().map(|it| (it.rank, it.token_str)).collect(),
        None if ["v1", "v2", "v3", "v7"].contains(&&*config.version) => {
            (0..).zip(UNLISTED.split_whitespace().map(str::to_owned)).collect()
        }
        None => return Err(invalid("it lacks special_tokens".into())),
    };
    let first = u32::from(config.default_num_special_tokens);
    let used = config.default_vocab_size.checked_sub(first as usize).and_then(|it| vocab.get(..it));
    let used = used.ok_or_else(|| invalid("it has not default_vocab_size tokens".into()))?;
    let token =
        |(rank, token): (u32, &TekkenToken)| match BASE64_STANDARD.decode(&token.token_bytes) {
            Ok(bytes) if token.rank == rank => Ok((first + rank, bytes)),
            _ => Err(invalid(format!("the token of rank {rank} is damaged or out of order"))),
        };
    Ok(RankedTokens {
        pattern: config.pattern,
        tokens: (0..).zip(used).map(token).collect::<Result<_, _>>()?,
        special_tokens: (0..first)
            .map(|id| (id, format!("<SPECIAL_{id}>")))
            .chain(listed)
            .collect(),
    })
}

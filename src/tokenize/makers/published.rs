//! A file of ranks has neither a pattern nor special tokens. These are those of the published files.

use bitcannon::regexes::{CL100K, GPT2, O200K};
use sha2::{Digest, Sha256};

use super::ranks::{RankedTokens, read_lines};
use crate::tokenize::error::LoadError;

pub fn read(file: &[u8]) -> Result<RankedTokens, LoadError> {
    let tokens = read_lines(file)?;
    // The digest is that of the file as it was published, whatever its line ends have become.
    let mut hash = Sha256::new();
    for line in
        file.split(|&byte| byte == b'\n').map(<[u8]>::trim_ascii).filter(|it| !it.is_empty())
    {
        hash.update(line);
        hash.update("\n");
    }
    let (pattern, names) = match &format!("{:x}", hash.finalize())[..16] {
        // r50k_base and p50k_base.
        "306cd27f03c1a714" | "94b5ca7dff4d0076" => (GPT2, numbered(50_256, ["endoftext"])),
        "223921b76ee99bde" => {
            let first = numbered(100_257, ["endoftext", "fim_prefix", "fim_middle", "fim_suffix"]);
            (CL100K, [first, numbered(100_276, ["endofprompt"])].concat())
        }
        "446a9538cb6c348e" => {
            (O200K, [numbered(199_999, ["endoftext"]), numbered(200_018, ["endofprompt"])].concat())
        }
        "82e9d31979e92ab9" => (CL100K, numbered(128_000, llama_3())),
        "d0bdbaf59b0762c8" => (O200K, numbered(200_000, llama_4())),
        _ => {
            return Err(LoadError::new(
                "it has tiktoken's ranks, which do not say how a text is cut into words, and they are \
                 not OpenAI's or Llama's. Set tokenizer to the tiktoken.Encoding object; Kimi's \
                 tokenizer has it as .model. For a folder that the commands and C can read too, call \
                 batchring.save_tokenizer(encoding, folder)",
            ));
        }
    };
    Ok(RankedTokens {
        pattern: pattern.to_owned(),
        tokens,
        special_tokens: names.into_iter().collect(),
    })
}

fn numbered(first: u32, names: impl IntoIterator<Item: AsRef<str>>) -> Vec<(u32, String)> {
    (first..).zip(names).map(|(id, name)| (id, format!("<|{}|>", name.as_ref()))).collect()
}

fn named(names: &str) -> Vec<String> {
    names.split_whitespace().map(str::to_owned).collect()
}

fn reserved(area: &str, numbers: std::ops::Range<u32>) -> Vec<String> {
    numbers.map(|number| format!("{area}reserved_special_token_{number}")).collect()
}

fn llama_3() -> Vec<String> {
    let turns = "finetune_right_pad_id step_id start_header_id end_header_id eom_id eot_id python_tag image";
    [named("begin_of_text end_of_text"), reserved("", 0..2), named(turns), reserved("", 2..246)]
        .concat()
}

fn llama_4() -> Vec<String> {
    [
        named("begin_of_text end_of_text fim_prefix fim_middle fim_suffix"),
        named("header_start header_end eom eot step"),
        reserved("text_post_train_", 0..6),
        named("python_start python_end finetune_right_pad"),
        reserved("text_post_train_", 8..69),
        named("image_start image_end"),
        reserved("vision_", 0..2),
        named("tile_x_separator tile_y_separator"),
        reserved("vision_", 2..6),
        named("image vision_reserved_special_token_6 patch"),
        reserved("vision_", 7..1048),
        reserved("reasoning_", 0..8),
        named("reasoning_thinking_start reasoning_thinking_end"),
        reserved("", 0..904),
    ]
    .concat()
}

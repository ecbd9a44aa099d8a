//! The classes of transformers, which bring tokens and stages that a model's files do not name.
//! See "Folders and AutoTokenizer" in docs/internals/tokenizers.md.

use serde_json::Value;

use super::config::{Config, content};
use super::engine::Engine;
use super::error::LoadError;
use super::restage::{self, Restaged};
use super::special::Frame;
use crate::text::excerpt;

pub const END_OF_TEXT: &str = "<|endoftext|>";

pub struct Class {
    /// Its names, without `Tokenizer` or `TokenizerFast`.
    names: &'static [&'static str],
    /// The types of the models that have it, unless their files name another.
    models: &'static [&'static str],
    /// The token of each role that the config files leave open.
    pub tokens: &'static [(&'static str, &'static str)],
    /// The roles of the tokens that it always puts before and after a text.
    around: Option<[&'static str; 2]>,
    restage: fn(&mut Value, &Value) -> Restaged,
}

const GPT2_TOKENS: &[(&str, &str)] =
    &[("bos", END_OF_TEXT), ("eos", END_OF_TEXT), ("unk", END_OF_TEXT)];
#[rustfmt::skip]
const ROBERTA_TOKENS: &[(&str, &str)] = &[
    ("bos", "<s>"), ("eos", "</s>"), ("unk", "<unk>"), ("sep", "</s>"), ("pad", "<pad>"),
    ("cls", "<s>"), ("mask", "<mask>"),
];

/// It takes a `tokenizer.json` as it is.
pub static PLAIN: Class =
    Class { names: &[], models: &[], tokens: &[], around: None, restage: |_, _| Restaged::No };
static GPT2: Class = Class {
    names: &["GPT2", "CodeGen"],
    models: &["gpt2", "gpt_neo", "gptj", "opt", "codegen", "phi", "starcoder2"],
    tokens: GPT2_TOKENS,
    around: None,
    restage: restage::byte_level,
};
static ROBERTA: Class = Class {
    names: &["Roberta", "Bart", "Longformer"],
    models: &["roberta", "bart", "longformer"],
    tokens: ROBERTA_TOKENS,
    around: Some(["cls", "sep"]),
    restage: restage::byte_level,
};
static NEOX: Class = Class {
    names: &["GPTNeoX"],
    models: &["gpt_neox", "mpt", "olmo", "olmoe", "mamba", "mamba2", "falcon_mamba", "rwkv"],
    ..GPT2
};

#[rustfmt::skip]
static CLASSES: [&Class; 11] = [
    &GPT2,
    &ROBERTA,
    &NEOX,
    &Class { names: &["Whisper"], models: &["whisper"], ..GPT2 },
    &Class {
        names: &["Qwen2", "Qwen3_5"],
        models: &["qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "qwen3_next", "qwen3_5"],
        tokens: &[("eos", END_OF_TEXT), ("unk", END_OF_TEXT), ("pad", END_OF_TEXT)],
        ..GPT2
    },
    &Class {
        names: &["Llama", "CodeLlama"],
        tokens: ROBERTA_TOKENS.split_at(3).0,
        restage: restage::llama,
        ..PLAIN
    },
    &Class {
        names: &["Gemma"],
        models: &["gemma", "gemma2", "gemma3", "gemma3_text"],
        tokens: &[("bos", "<bos>"), ("eos", "<eos>"), ("unk", "<unk>"), ("pad", "<pad>")],
        ..PLAIN
    },
    &Class {
        names: &["T5", "MT5"],
        models: &["t5", "mt5", "switch_transformers"],
        tokens: &[("eos", "</s>"), ("unk", "<unk>"), ("pad", "<pad>")],
        restage: restage::sentencepiece,
        ..PLAIN
    },
    &Class {
        names: &["XLMRoberta"],
        models: &["xlm-roberta"],
        around: Some(["bos", "eos"]),
        restage: restage::sentencepiece,
        ..ROBERTA
    },
    &Class {
        names: &["Bert", "DistilBert", "Electra", "ConvBert", "MobileBert", "SqueezeBert"],
        models: &["bert", "distilbert", "electra", "convbert", "mobilebert", "squeezebert"],
        tokens: &[
            ("unk", "[UNK]"), ("sep", "[SEP]"), ("pad", "[PAD]"), ("cls", "[CLS]"), ("mask", "[MASK]"),
        ],
        restage: restage::bert,
        ..ROBERTA
    },
    &Class {
        names: &["MPNet"],
        models: &["mpnet"],
        tokens: &[
            ("bos", "<s>"), ("eos", "</s>"), ("unk", "[UNK]"), ("sep", "</s>"), ("pad", "<pad>"),
            ("cls", "<s>"), ("mask", "<mask>"),
        ],
        restage: restage::bert,
        ..ROBERTA
    },
];

/// These do not read a `tokenizer.json`, or put a language's token around a text.
#[rustfmt::skip]
const SCRIPTED: [&str; 26] = [
    "Bartpho", "BertGeneration", "BertJapanese", "Bertweet", "BioGpt", "BlenderbotSmall", "ByT5",
    "CpmAnt", "CTRL", "Esm", "Flaubert", "FSMT", "GPTNeoXJapanese", "GPTSw3", "M2M100", "Marian",
    "MBart", "MBart50", "Nllb", "Phobert", "PLBart", "ProphetNet", "RoCBert", "RoFormer",
    "SeamlessM4T", "XLM",
];

fn class_name(config: &Config) -> Option<&str> {
    let files = [config.tokenizer_config(), config.model_config()];
    let name = files.into_iter().find_map(|file| file["tokenizer_class"].as_str())?;
    Some(name.trim_end_matches("Fast").trim_end_matches("Tokenizer"))
}

fn model_type(config: &Config) -> Option<&str> {
    config.model_config()["model_type"].as_str()
}

impl Class {
    /// The class that the config files name, or else that of the model's type.
    pub fn of(config: &Config, is_pair: bool) -> &'static Self {
        let is_it = |class: &&Self| match (class_name(config), model_type(config)) {
            (Some(name), _) => class.names.contains(&name),
            (None, Some(model)) => class.models.contains(&model),
            (None, None) => is_pair && class.is(&GPT2),
        };
        CLASSES.into_iter().find(is_it).unwrap_or(&PLAIN)
    }

    fn is(&self, other: &Self) -> bool {
        self.names == other.names
    }

    /// Whether it cuts text into words as GPT-2 does, which a vocabulary pair does not say.
    pub fn reads_pairs(&self) -> bool {
        self.is(&GPT2) || self.is(&ROBERTA)
    }

    pub fn token(&self, role: &str) -> Option<&'static str> {
        self.tokens.iter().find(|it| it.0 == role).map(|it| it.1)
    }

    /// Gives a `tokenizer.json` the stages that the class and its options ask for. Returns whether
    /// that has changed it.
    pub fn restage(&self, json: &mut Value, config: &Config) -> Result<bool, LoadError> {
        // transformers 5 disregards the class of many models whose type has another. Llama's has none.
        let is_disregarded = |model: &&str| *model != "llama" && !self.models.contains(model);
        match ((self.restage)(json, config.tokenizer_config()), model_type(config)) {
            (Restaged::No, _) => Ok(false),
            (Restaged::Open(option), _) => Err(disagreement(option)),
            (Restaged::By(option), model) if model.filter(is_disregarded).is_some() => {
                Err(disagreement(option))
            }
            _ => Ok(true),
        }
    }

    /// What the class puts around a text.
    pub fn frame(&self, config: &Config, engine: &Engine) -> Result<Frame, LoadError> {
        let own = config.tokenizer_config();
        let id_of = |role: &str| {
            let token = own.get(format!("{role}_token")).map_or(self.token(role), content);
            let lacking =
                |token| LoadError::new(format!("its vocabulary lacks {token:?}, its {role}_token"));
            let id = token.map(|token| engine.token_id(token).ok_or_else(|| lacking(token)));
            id.transpose().map(Vec::from_iter)
        };
        let if_asked = |role: &str| match own[format!("add_{role}_token")] == true {
            true => id_of(role),
            false => Ok(Vec::new()),
        };
        Ok(match self.around {
            Some([first, last]) => Frame { prefix: id_of(first)?, suffix: id_of(last)? },
            None => Frame { prefix: if_asked("bos")?, suffix: if_asked("eos")? },
        })
    }

    /// Refuses the frame of a `tokenizer.json` if the class would put another in its place.
    pub fn check_frame(
        &self,
        own: &Frame,
        config: &Config,
        engine: &Engine,
    ) -> Result<(), LoadError> {
        // This class adds nothing in transformers 5, and what its options ask for in 4.
        let is_fixed = self.around.is_some() || (self.is(&NEOX) && !own.prefix.is_empty());
        let is_same = |it: Frame| it.prefix == own.prefix && it.suffix == own.suffix;
        match is_fixed && !self.frame(config, engine).is_ok_and(is_same) {
            true => Err(disagreement("the tokens around a text")),
            false => Ok(()),
        }
    }
}

/// Refuses a folder for which transformers runs code that we do not have.
pub fn refuse_scripted(json: &Value, config: &Config) -> Result<(), LoadError> {
    let (own, name) = (config.tokenizer_config(), class_name(config));
    let is_named = |it: &&str| match name {
        Some(name) => name == *it,
        None => model_type(config).is_some_and(|model| it.eq_ignore_ascii_case(model)),
    };
    // Of the two classes that a model may bring, only the second reads a tokenizer.json.
    let brought = own["auto_map"].get("AutoTokenizer").unwrap_or(&own["auto_map"]);
    let is_of_language =
        name == Some("Whisper") && !(own["language"].is_null() && own["task"].is_null());
    let class = (SCRIPTED.into_iter().find(is_named))
        .or(name.filter(|_| is_of_language))
        .or(brought[0].as_str().filter(|_| brought[1].is_null()));
    if let Some(class) = class {
        return Err(LoadError::new(format!(
            "transformers gives it the class {:?}, whose code may give other ids than its \
             tokenizer.json: {CHOICE}",
            excerpt(class)
        )));
    }
    let is_mistral = model_type(config).is_some_and(|it| it.contains("stral") || it == "pixtral");
    let stages = json["pre_tokenizer"].to_string();
    let is_unfixed = stages.contains("ByteLevel") && !stages.contains("p{Lu}");
    match is_mistral && own["fix_mistral_regex"] == true && is_unfixed {
        true => Err(disagreement("fix_mistral_regex")),
        false => Ok(()),
    }
}

/// Refuses a folder with only a SentencePiece model, if transformers would give that a class.
pub fn refuse_over_sentencepiece(config: &Config) -> Result<(), LoadError> {
    match class_name(config).or(model_type(config)) {
        None => Ok(()),
        Some(_) => Err(LoadError::new(
            "it has a SentencePiece model and no tokenizer.json, and transformers gives other ids for \
             that than SentencePiece does. For SentencePiece's, set tokenizer to the path of the model's \
             file. For the others, set it to the object that AutoTokenizer loads, or to a folder that \
             this object's save_pretrained has written",
        )),
    }
}

/// Whether the files name no class, and the model's type could bring one that changes the ids.
pub fn rests_on_model(json: &Value, config: &Config, is_pair: bool) -> bool {
    let stages =
        || Value::from_iter(["normalizer", "pre_tokenizer"].map(|it| (it, json[it].clone())));
    let changes = |class: &Class| matches!(class.restage(&mut stages(), config), Ok(true));
    class_name(config).is_none() && (is_pair || CLASSES.into_iter().any(changes))
}

const CHOICE: &str = "set tokenizer to the path of the tokenizer.json to take that file as it is, or \
    to the object that AutoTokenizer loads";

fn disagreement(matter: &str) -> LoadError {
    LoadError::new(format!(
        "its tokenizer.json and its class in transformers disagree on {matter}: {CHOICE}"
    ))
}

//! The special tokens around a document, and the padding id.

use serde_json::Value;

use super::config::{Config, Mention, NAMING_FILES};
use super::controls::Bounds;
use super::engine::{Engine, with_one_section};
use super::error::LoadError;
use crate::error::{Error, Result, fail};
use crate::format::megatron::Vocabulary;
use crate::job::{Job, TokenChoice};

/// Endings that a message can suggest when the config files name none.
const LIKELY_ENDINGS: [&str; 5] = ["<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[SEP]"];

/// What the tokenizer's own post-processor puts before and after a text.
#[derive(Clone, Default)]
pub struct Frame {
    pub prefix: Vec<u32>,
    pub suffix: Vec<u32>,
}

pub struct Specials {
    pub prefix: Vec<u32>,
    /// The prefix's one token, if the `bos` setting names it.
    pub named_bos: Option<u32>,
    pub suffix: Vec<u32>,
    /// This token is added unless the document already ends with it.
    pub eos: Option<u32>,
    pub pad: u32,
}

impl Frame {
    /// The frame of the tokenizer's post-processor. It is applied here and not by the engines, so
    /// that all of them have the same one.
    pub fn of(json: &Value) -> Result<Self, LoadError> {
        let tokenizer = with_one_section("post_processor", json["post_processor"].clone());
        let tokenizer = tokenizer.map_err(LoadError::new)?;
        let single = tokenizer.get_post_processor().single();
        Ok(Self {
            prefix: single.prefix.iter().map(|(token, _)| token.id()).collect(),
            suffix: single.suffix.iter().map(|(token, _)| token.id()).collect(),
        })
    }
}

impl Specials {
    /// `usual_eos` is the ending that this kind of tokenizer has when its files name none.
    pub fn choose(
        job: &Job,
        name: &str,
        engine: &Engine,
        config: &Config,
        frame: Frame,
        usual_eos: Option<&str>,
        id_of: impl Fn(&Mention) -> Option<u32>,
    ) -> Result<Self> {
        let vocab_size = engine.vocab_size();
        let configured = |role| config.mentions(role).find_map(|mention| id_of(&mention));
        let own_eos = configured("eos").or_else(|| engine.token_id(usual_eos?));
        let named = |setting: &str, choice: &TokenChoice| match choice {
            TokenChoice::Id(id) if *id < vocab_size => Ok(Some(*id)),
            TokenChoice::Id(id) => {
                fail!(Settings, "{setting} {id} is outside the {vocab_size} ids of {name:?}")
            }
            TokenChoice::Token(token) => match id_of(&Mention::Token(token)) {
                None => {
                    fail!(
                        Settings,
                        "{setting} {token:?} is not one token of the tokenizer {name:?}"
                    )
                }
                id => Ok(id),
            },
            TokenChoice::Auto | TokenChoice::None | TokenChoice::Frame => Ok::<_, Error>(None),
        };
        let eos = match &job.eos {
            // A masked model's text ends as its tokenizer ends it, whatever is called the EOS.
            TokenChoice::Auto if job.masking().is_some() => frame.suffix.last().copied(),
            TokenChoice::Auto if own_eos.is_some() => own_eos,
            TokenChoice::Auto => {
                let likely = LIKELY_ENDINGS.iter().find(|token| engine.token_id(token).is_some());
                let example = likely.map_or(String::new(), |token| format!(", such as {token:?}"));
                fail!(
                    Settings,
                    "the tokenizer {name:?} names no end-of-document token in {}: \
                     set eos to a token{example}, or to \"none\"",
                    NAMING_FILES.join(", ")
                )
            }
            choice => named("eos", choice)?,
        };
        let pad = job.pad_id.or_else(|| configured("pad")).or(eos).or(own_eos).unwrap_or(0);
        let Frame { mut prefix, mut suffix } =
            if eos.is_some() || job.eos == TokenChoice::Frame || job.masking().is_some() {
                frame
            } else {
                Frame::default()
            };
        let named_bos = named("bos", &job.bos)?;
        if !job.bos.is_auto() {
            prefix = Vec::from_iter(named_bos);
        }
        // An EOS in the suffix is left to `eos`, so that a text that ends with it does not get a
        // second.
        suffix.pop_if(|last| Some(*last) == eos);
        if let Some(id) = prefix.iter().chain(&suffix).find(|&&id| id >= vocab_size) {
            fail!(
                Settings,
                "the tokenizer {name:?} adds the id {id}, which is not in its vocabulary"
            );
        }
        Ok(Self { prefix, named_bos, suffix, eos, pad })
    }

    /// Every id that is a BOS or an EOS to the job or to the tokenizer's files.
    pub fn bounds(&self, engine: &Engine, config: &Config, frame: &Frame) -> Bounds {
        let of = |role| config.ids_of(role, engine);
        Bounds {
            bos: of("bos").chain(frame.prefix.iter().copied()).chain(self.named_bos).collect(),
            eos: of("eos").chain(frame.suffix.iter().copied()).chain(self.eos).collect(),
        }
    }

    /// The setting that the job lacks, if what a config file holds could change [`Self::choose`].
    pub fn left_open_by(
        file: &str,
        job: &Job,
        engine: &Engine,
        config: &Config,
    ) -> Option<&'static str> {
        let could_name = |role| config.files_before(role, engine).contains(&file);
        let pads_with_own_eos = || {
            matches!(job.eos, TokenChoice::None | TokenChoice::Frame)
                && config.id_of("pad", engine).is_none()
        };
        let pad_is_open = || could_name("pad") || (could_name("eos") && pads_with_own_eos());
        ((job.eos == TokenChoice::Auto && could_name("eos")).then_some("eos")).or((job
            .pad_id
            .is_none()
            && pad_is_open())
        .then_some("pad_id"))
    }

    /// The special ids of a job that has token ids and no tokenizer. The data may have been
    /// `prepared` with one.
    pub fn for_ids(job: &Job, prepared: Option<&Vocabulary>) -> Result<Self> {
        let named = |setting: &str, choice: &TokenChoice| match choice {
            TokenChoice::Token(token) => {
                fail!(Settings, "{setting} {token:?} needs a tokenizer: give its id")
            }
            TokenChoice::Id(id) => Ok(Some(*id)),
            _ => Ok::<_, Error>(None),
        };
        let (named_bos, eos) = (named("bos", &job.bos)?, named("eos", &job.eos)?);
        let pad = job.pad_id.or(prepared.map(|vocabulary| vocabulary.pad_id)).or(eos).unwrap_or(0);
        Ok(Self { prefix: Vec::new(), named_bos, suffix: Vec::new(), eos, pad })
    }

    /// The choices as text. It goes into the fingerprint, so its form never changes.
    pub fn describe(&self) -> String {
        serde_json::json!([self.prefix, self.suffix, self.eos, self.pad]).to_string()
    }
}

//! The model, which turns a word into ids, and ids into text.

use std::borrow::Cow;
use std::sync::Arc;

use tokenizers::decoders::Decode;
use tokenizers::pipeline::{DecodeOptions, Tokenizer};

use super::alphabet;
use super::bpe::Bpe;
use super::cuts::Cuts;
use super::library_model::{LibraryModel, LibraryScratch};
use super::sentencepiece::SentencePiece;
use super::unigram::{BestSplit, ListedUnigram};
use crate::tokenize::error::RefusedText;

pub enum WordModel {
    Own(Box<Bpe>),
    Unigram(Box<ListedUnigram>),
    Library(Box<LibraryModel>),
    /// It has its own normalizer too.
    SentencePiece(Arc<SentencePiece>),
}

#[derive(Default)]
pub struct WordScratch {
    best: Vec<BestSplit<f64>>,
    library: LibraryScratch,
}

impl WordModel {
    pub fn cuts(&self) -> Option<&Cuts> {
        match self {
            Self::Own(_) | Self::Unigram(_) => None,
            Self::Library(model) => model.cuts.as_ref(),
            Self::SentencePiece(model) => model.cuts.as_ref(),
        }
    }

    /// Appends the ids of one word.
    pub fn encode(
        &self,
        word: &[u8],
        scratch: &mut WordScratch,
        ids: &mut Vec<u32>,
    ) -> Result<(), RefusedText> {
        let text = || str::from_utf8(word).expect("words are cut between characters");
        match self {
            Self::Own(_) => unreachable!("it takes many words at once"),
            Self::Unigram(model) => model.encode(text(), &mut scratch.best, ids),
            Self::Library(model) => model.encode(word, &mut scratch.library, ids)?,
            Self::SentencePiece(model) => model.encode(text(), ids),
        }
        Ok(())
    }

    /// A token as the model's vocabulary spells it.
    pub fn token(&self, id: u32) -> Option<Cow<'_, str>> {
        match self {
            Self::Own(bpe) => bpe.vocab.token(id).map(Cow::from),
            Self::Unigram(model) => model.token(id).map(Cow::from),
            Self::Library(model) => model.tokenizer.id_to_token(id).map(Cow::from),
            Self::SentencePiece(model) => model.token(id).map(Cow::from),
        }
    }

    /// `front` has the added tokens and the decoder.
    pub fn decode(&self, front: &Tokenizer, ids: &[u32]) -> tokenizers::Result<String> {
        let token = |&id: &u32| self.token(id).or_else(|| front.id_to_token(id).map(Cow::from));
        match self {
            Self::Library(model) => model.tokenizer.decode(ids, &DecodeOptions::keep_specials()),
            Self::SentencePiece(_) => Ok(SentencePiece::decode(ids.iter().filter_map(token))),
            Self::Unigram(_) => {
                let tokens = Vec::from_iter(ids.iter().filter_map(token).map(Cow::into_owned));
                match front.get_decoder() {
                    Some(decoder) => decoder.decode(tokens),
                    None => Ok(tokens.join(" ")),
                }
            }
            Self::Own(_) => {
                let mut bytes = Vec::new();
                for &id in ids {
                    match (front.id_to_token(id), self.token(id)) {
                        (Some(added), _) => bytes.extend(added.bytes()),
                        (None, Some(it)) if !alphabet::can_spell(&it) => bytes.extend(it.bytes()),
                        (None, token) => {
                            bytes.extend(token.unwrap_or_default().chars().map(alphabet::byte_of))
                        }
                    }
                }
                Ok(String::from_utf8_lossy(&bytes).into_owned())
            }
        }
    }
}

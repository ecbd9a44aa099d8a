//! A model of `tokenizers`: WordPiece, and the kinds that `bpe/` and `unigram/` do not take.

use tokenizers::pipeline::{
    ModelScratch, PreTokenize, PreTokenizer, PreTokenizerScratch, Span, Token, Tokenize, Tokenizer,
};

use super::alphabet;
use super::cuts::Cuts;
use crate::tokenize::error::RefusedText;

pub struct LibraryModel {
    /// Only its model and its decoder are used.
    pub tokenizer: Tokenizer,
    pub cuts: Option<Cuts>,
    pub is_byte_level: bool,
    /// This is set if the model takes words that are spelled in the byte alphabet. It has the steps
    /// that cut a word further once it is spelled.
    pub after_spelling: Option<PreTokenizer>,
}

#[derive(Default)]
pub struct LibraryScratch {
    model: Option<ModelScratch>,
    spelled: String,
    cutting: PreTokenizerScratch,
    parts: Vec<Span>,
    tokens: Vec<Token>,
}

impl LibraryModel {
    /// Appends the ids of one word. Some models keep words in `scratch`, so it serves one model only.
    pub fn encode(
        &self,
        word: &[u8],
        LibraryScratch { model: own, spelled, cutting, parts, tokens }: &mut LibraryScratch,
        ids: &mut Vec<u32>,
    ) -> Result<(), RefusedText> {
        let model = self.tokenizer.get_model();
        let own = own.get_or_insert_with(|| model.init_scratch());
        tokens.clear();
        let outcome = match &self.after_spelling {
            None => {
                let word = str::from_utf8(word).expect("words are cut between characters");
                model.tokenize(word, own, tokens)
            }
            Some(steps) => {
                spelled.clear();
                spelled.extend(word.iter().map(|&byte| alphabet::char_of(byte)));
                parts.clear();
                steps.pre_tokenize(spelled, cutting, parts).and_then(|()| {
                    let mut parts = parts.iter().map(|part| &spelled[part.range()]);
                    parts.try_for_each(|part| model.tokenize(part, own, tokens))
                })
            }
        };
        ids.extend(tokens.iter().map(|token| token.id()));
        outcome.map_err(RefusedText::new)
    }
}

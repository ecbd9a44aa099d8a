//! Text to ids by the stages of `tokenizers`, with our own in place of some.
//!
//! The choice of stages depends on the tokenizer's file alone, never on the machine, so that
//! a fault in one cannot make two machines' streams differ.

mod added_search;
pub mod alphabet;
mod bpe;
mod cuts;
mod huge_table;
mod library_model;
mod load;
mod misread;
mod model;
mod nfc;
mod numbering;
mod patterns;
mod raw_words;
mod sections;
mod sentencepiece;
mod spaces;
mod split;
mod stages;
mod strings;
mod unicode;
mod unigram;
mod word_cache;
mod words;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use serde_json::Value;

use super::error::{LoadError, RefusedText};
use crate::text::cut_at;
pub use bpe::Bpe;
use bpe::BpeFile;
pub use load::with_one_section;
use misread::MisreadTexts;
use model::WordModel;
use sections::for_library;
pub use sections::{id, is_byte_level, steps_of};
pub use sentencepiece::SentencePiece;
use stages::{AsText, Stages};
pub use words::IdLists;

/// How the builtin tokenizer spells its one special token, which follows the 256 bytes.
pub const BUILTIN_EOS: &str = "<|endoftext|>";
const BUILTIN_EOS_ID: u32 = 256;

/// The characters for private use, of which one that a text lacks serves as a mark in it.
const MARKS: std::ops::RangeInclusive<char> = '\u{f0000}'..=char::MAX;

pub struct AddedToken {
    pub id: u32,
    pub text: String,
    pub is_special: bool,
}

/// The added tokens in a text that are only quoted, and so are plain text.
#[derive(Clone, Copy)]
pub struct Quotes<'a> {
    /// An offset inside each, in order. Those past the text's end are ignored.
    pub offsets: &'a [usize],
    /// Whether a word ends at each offset, so that the model cannot put the token together again.
    pub end_words: bool,
}

pub struct Engine {
    /// The builtin tokenizer has no stages.
    stages: Option<Box<Stages>>,
    vocab_size: u32,
    added_tokens: HashMap<String, AddedToken>,
    is_byte_level: bool,
    /// The added tokens that have another id in the file, or none.
    renumbered: HashMap<String, Option<u32>>,
    misread: Option<MisreadTexts>,
}

impl Engine {
    /// The builtin tokenizer: one token for each byte of UTF-8.
    pub fn bytes() -> Self {
        let eos = AddedToken { id: BUILTIN_EOS_ID, text: BUILTIN_EOS.into(), is_special: true };
        let added_tokens = HashMap::from([(eos.text.clone(), eos)]);
        Self {
            stages: None,
            vocab_size: BUILTIN_EOS_ID + 1,
            is_byte_level: false,
            renumbered: HashMap::new(),
            misread: None,
            added_tokens,
        }
    }

    /// Builds an engine from our own model and the `json` that it was taken out of. Returns `None`
    /// if the file is one for [`Self::load`].
    pub fn with_own_model(json: &Value, bpe: Bpe) -> Option<Self> {
        let mut json = json.clone();
        let engine = Self::describe(&mut json, Some(&bpe)).ok()?;
        let (json, inner_space) = for_library(json);
        let (front, model) = (load::front_for(json)?, WordModel::Own(bpe.into()));
        let stages = Stages::new(front, inner_space, model, engine.vocab_size).ok()?;
        Some(Self { stages: Some(stages.into()), ..engine })
    }

    /// Builds an engine from a `model`, and a `json` that lists its pieces and the added tokens.
    pub fn with_sentencepiece(
        mut json: Value,
        model: Arc<SentencePiece>,
    ) -> Result<Self, LoadError> {
        let engine = Self::describe(&mut json, None)?;
        let front = load::front_of_added(json["added_tokens"].take()).map_err(LoadError::new)?;
        let stages = Stages::new(front, None, WordModel::SentencePiece(model), engine.vocab_size)?;
        Ok(Self { stages: Some(stages.into()), ..engine })
    }

    /// Builds an engine from a `tokenizer.json` that has its whole model.
    pub fn load(mut json: Value) -> Result<Self, LoadError> {
        let engine = Self::describe(&mut json, None)?;
        let (json, inner_space) = for_library(json);
        let (front, model) = load::front_and_model(json).map_err(LoadError::new)?;
        let stages = Stages::new(front, inner_space, model, engine.vocab_size)?;
        Ok(Self { stages: Some(stages.into()), ..engine })
    }

    /// Returns an engine that knows the facts of the file, and whose stages the caller must still
    /// set. `own` is the model, if that was taken out of `json`, whose added tokens get their ids.
    fn describe(json: &mut Value, own: Option<&Bpe>) -> Result<Self, LoadError> {
        if !json["model"].is_object() {
            return Err(LoadError::new(
                "it has no \"model\" section, so it is not a tokenizer.json",
            ));
        }
        let renumbered = numbering::renumber(json, own);
        let added = json["added_tokens"].as_array().into_iter().flatten();
        let entry = |token: &Value| {
            let (id, text) = (id(&token["id"])?, token["content"].as_str()?.to_owned());
            Some((text.clone(), AddedToken { id, text, is_special: token["special"] == true }))
        };
        let added_tokens: HashMap<_, _> = added.filter_map(entry).collect();
        let highest = match (own, &json["model"]["vocab"]) {
            (Some(bpe), _) => Some(bpe.vocab.highest_id()),
            (None, Value::Object(vocab)) => vocab.values().filter_map(id).max(),
            (None, Value::Array(pieces)) => (pieces.len() as u32).checked_sub(1),
            _ => None,
        };
        let Some(highest) = highest.max(added_tokens.values().map(|it| it.id).max()) else {
            return Err(LoadError::new("its vocabulary is empty"));
        };
        Ok(Self {
            stages: None,
            vocab_size: highest + 1,
            is_byte_level: json["model"]["byte_level"] == true
                || steps_of(&json["pre_tokenizer"]).into_iter().any(is_byte_level),
            misread: MisreadTexts::of(json),
            renumbered,
            added_tokens,
        })
    }

    /// Appends the ids of `text`, adding no special tokens. Returns those that are of added tokens.
    pub fn encode(
        &self,
        text: &str,
        split_special: bool,
        ids: &mut Vec<u32>,
    ) -> Result<Vec<u32>, RefusedText> {
        self.encode_one(text, AsText { all_special: split_special, ..AsText::default() }, ids)
    }

    /// Adds a list of ids for each text, with no special tokens. Short texts go faster together.
    /// An error does not say which text was refused.
    pub fn encode_each<'a>(
        &self,
        texts: impl Iterator<Item = &'a str>,
        split_special: bool,
        lists: &mut IdLists,
    ) -> Result<(), RefusedText> {
        self.encode_all(texts, AsText { all_special: split_special, ..AsText::default() }, lists)
    }

    /// As [`Self::encode`], for a text with `quotes`. Here the builtin tokenizer reads its EOS too,
    /// as chat templates write it.
    pub fn encode_quoting(
        &self,
        text: &str,
        split_special: bool,
        Quotes { offsets, end_words }: Quotes,
        ids: &mut Vec<u32>,
    ) -> Result<(), RefusedText> {
        let offsets = &offsets[..offsets.partition_point(|&at| at < text.len())];
        if self.stages.is_none() {
            for piece in cut_at(text, offsets) {
                for (at, between) in piece.split(BUILTIN_EOS).enumerate() {
                    ids.extend((at > 0).then_some(BUILTIN_EOS_ID));
                    self.encode(between, false, ids)?;
                }
            }
            return Ok(());
        }
        if offsets.is_empty() {
            return self.encode(text, split_special, ids).map(drop);
        }
        let taken: HashSet<_> = text.chars().filter(|it| MARKS.contains(it)).collect();
        let Some(mark) = MARKS.into_iter().find(|it| !taken.contains(it)) else {
            return Err(RefusedText::new("it quotes a token, and has every private character"));
        };
        let marked = Vec::from_iter(cut_at(text, offsets)).join(&*mark.to_string());
        let as_text =
            AsText { all_special: split_special, mark: Some(mark), mark_ends_word: end_words };
        self.encode_one(&marked, as_text, ids).map(drop)
    }

    fn encode_one(
        &self,
        text: &str,
        as_text: AsText,
        ids: &mut Vec<u32>,
    ) -> Result<Vec<u32>, RefusedText> {
        let mut lists = IdLists::default();
        std::mem::swap(&mut lists.ids, ids);
        let outcome = self.encode_all(std::iter::once(text), as_text, &mut lists);
        std::mem::swap(&mut lists.ids, ids);
        outcome.map(|()| lists.added_in(0).collect())
    }

    fn encode_all<'a>(
        &self,
        texts: impl Iterator<Item = &'a str>,
        as_text: AsText,
        lists: &mut IdLists,
    ) -> Result<(), RefusedText> {
        if let Some(stages) = &self.stages {
            return stages.encode(texts, as_text, lists);
        }
        for text in texts {
            lists.ids.extend(text.bytes().map(u32::from));
            lists.end_list();
        }
        Ok(())
    }

    /// Whether releases up to 0.2 may have given other ids to the text that `parts` make together.
    #[inline]
    pub fn was_misread(&self, parts: &[&str]) -> bool {
        self.misread.as_ref().is_some_and(|texts| texts.include(&parts.concat()))
    }

    /// Whether the text on each side of a visible character and a space gets the ids that it has alone, as long
    /// as no token spans the two.
    pub fn parts_words_alike(&self) -> bool {
        self.stages.as_ref().is_none_or(|stages| stages.parts_words_alike())
    }

    /// Whether the tokens of a `text` are sure to spell it, except that bytes may be left out.
    pub fn can_only_omit(&self, text: &str) -> bool {
        self.stages.as_ref().is_none_or(|stages| stages.can_only_omit(text))
    }

    pub fn added_tokens(&self) -> impl Iterator<Item = &AddedToken> {
        self.added_tokens.values()
    }

    pub fn is_added(&self, token: &str) -> bool {
        self.added_tokens.contains_key(token)
    }

    /// The added tokens that its file numbers otherwise than Python's `tokenizers` does, or lacks.
    pub fn renumbered(&self) -> impl Iterator<Item = &str> {
        self.renumbered.keys().map(String::as_str)
    }

    /// As [`Self::token_id`], but going by the file alone.
    pub fn id_in_file(&self, token: &str) -> Option<u32> {
        self.renumbered.get(token).copied().unwrap_or_else(|| self.token_id(token))
    }

    /// For each id, the bytes of text that it usually stands for.
    pub fn spellings(&self) -> Vec<Box<[u8]>> {
        let spell = |id| match &self.stages {
            None => Some(vec![id as u8]),
            Some(stages) => stages.token(id).map(|piece| self.spell(&piece)),
        };
        let mut all: Vec<Box<_>> =
            (0..self.vocab_size).map(|id| spell(id).unwrap_or_default().into()).collect();
        for token in self.added_tokens() {
            all[token.id as usize] = token.text.as_bytes().into();
        }
        all
    }

    fn spell(&self, piece: &str) -> Vec<u8> {
        match self.is_byte_level {
            true => piece.chars().map(alphabet::byte_of).collect(),
            false => alphabet::spell_piece(piece),
        }
    }

    pub fn decode(&self, ids: &[u32]) -> String {
        if let Some(stages) = &self.stages {
            return stages.decode(ids).unwrap_or_else(|cause| format!("(cannot decode: {cause})"));
        }
        let spell = |&id: &u32| u8::try_from(id).map_or(BUILTIN_EOS.into(), |b| vec![b]);
        String::from_utf8_lossy(&Vec::from_iter(ids.iter().flat_map(spell))).into_owned()
    }

    /// The id of a token as the vocabulary spells it, or of text that is exactly one token.
    pub fn token_id(&self, token: &str) -> Option<u32> {
        let in_vocabulary = || {
            let stages = self.stages.as_ref()?;
            (0..self.vocab_size).find(|&id| stages.token(id).as_deref() == Some(token))
        };
        let as_text = || {
            let mut ids = Vec::new();
            self.encode(token, false, &mut ids).ok()?;
            // The round trip rules out a text that became the unknown token.
            (ids.len() == 1 && self.decode(&ids) == token).then(|| ids[0])
        };
        self.added_tokens.get(token).map(|it| it.id).or_else(in_vocabulary).or_else(as_text)
    }

    pub fn vocab_size(&self) -> u32 {
        self.vocab_size
    }
}

/// Returns the JSON of a file without its vocabulary and merges, and our own model of those.
/// Returns `None` if that model does not suit the file.
pub fn own_model(file: BpeFile) -> Option<(Value, Bpe)> {
    let (json, tokens, merges) = file.into_parts();
    let ends_in_bytes = json["model"]["byte_level"] == true
        || steps_of(&json["pre_tokenizer"]).pop().is_some_and(is_byte_level);
    let bpe = ends_in_bytes.then(|| Bpe::new(&json["model"], tokens, merges))??;
    Some((json, bpe))
}

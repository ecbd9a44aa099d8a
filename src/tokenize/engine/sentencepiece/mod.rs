//! A SentencePiece model, with the ids of that library.
//!
//! Converted to the stages of `tokenizers`, it would give other ids for some texts. The file of each
//! stage says for which.

mod file;
mod merges;
mod normalizer;
mod rules;

use std::collections::HashSet;

use prost::Message;

use super::alphabet;
use super::cuts::Cuts;
use super::unigram::Unigram;
use crate::tokenize::error::LoadError;
use file::{ModelProto, PieceKind, PieceProto, TrainerSpec};
use merges::ScoredMerges;
use normalizer::SentenceNormalizer;
pub use rules::NormalizerRules;

pub struct SentencePiece {
    pieces: Vec<PieceProto>,
    trainer: TrainerSpec,
    pub normalizer: SentenceNormalizer,
    pub cuts: Option<Cuts>,
    splitter: PieceSplitter,
    unknown: u32,
    /// The id of each byte, if an unknown character is spelled in those.
    bytes: Option<Vec<u32>>,
}

enum PieceSplitter {
    Bpe(ScoredMerges),
    /// Its sum goes over the whole text, so a text is not cut into words first.
    Unigram(Unigram<f32>),
}

impl SentencePiece {
    pub fn read(file: &[u8]) -> Result<Self, LoadError> {
        let damaged = |cause: &str| {
            LoadError::new(format!(
                "it is not a whole SentencePiece model: {cause}. Fetch it again"
            ))
        };
        let proto = ModelProto::decode(file).map_err(|cause| damaged(&cause.to_string()))?;
        let ModelProto { pieces, trainer: Some(trainer), normalizer: Some(rules) } = proto else {
            return Err(damaged("it ends too early"));
        };
        let mut texts = HashSet::from([""]);
        if !pieces.iter().all(|piece| texts.insert(&piece.text) && piece.score.is_finite()) {
            return Err(damaged("a piece is empty, comes twice or has no score"));
        }
        let of_kind = |kind| (0..).zip(&pieces).filter(move |(_, piece)| piece.kind() == kind);
        let (normal, defined) = (of_kind(PieceKind::Normal), of_kind(PieceKind::UserDefined));
        let (splitter, cuts) = match trainer.model_type() {
            file::UNIGRAM => {
                let rarest = normal.clone().map(|it| it.1.score).fold(f32::MAX, f32::min);
                let score = |piece: &PieceProto| match piece.kind() {
                    PieceKind::UserDefined => (0.1 * (piece.text.len() - 1) as f64) as f32,
                    _ => piece.score,
                };
                let known = normal.chain(defined.clone()).map(|(id, it)| (it.text.as_bytes(), id));
                let model =
                    Unigram::new(known.collect(), pieces.iter().map(score).collect(), rarest);
                (PieceSplitter::Unigram(model.expect("the pieces have been checked")), None)
            }
            file::BPE if of_kind(PieceKind::Unused).next().is_none() => {
                let texts = normal.clone().map(|(_, piece)| &*piece.text);
                let cuts = Cuts::around(texts, trainer.byte_fallback);
                (PieceSplitter::Bpe(ScoredMerges::new(normal)), Some(cuts))
            }
            _ => {
                return Err(LoadError::new(
                    "it is a SentencePiece model of words or characters, or BPE with unused pieces, \
                     and those are not read. Tokenize with sentencepiece, and give the ids as input_ids",
                ));
            }
        };
        let protected = Vec::from_iter(defined.map(|(_, piece)| &*piece.text));
        let normalizer =
            SentenceNormalizer::new(&rules, trainer.treat_whitespace_as_suffix, &protected);
        let id_of_byte = |byte| {
            let is_it = |(_, piece): &(u32, &PieceProto)| {
                alphabet::fallback_byte(&piece.text) == Some(byte)
            };
            of_kind(PieceKind::Byte)
                .find(is_it)
                .map(|it| it.0)
                .ok_or_else(|| damaged("it lacks a byte"))
        };
        Ok(Self {
            normalizer: normalizer.ok_or_else(|| damaged("its rules are cut off"))?,
            unknown: of_kind(PieceKind::Unknown)
                .next()
                .ok_or_else(|| damaged("it has no unknown piece"))?
                .0,
            bytes: trainer
                .byte_fallback
                .then(|| (0..=255).map(id_of_byte).collect())
                .transpose()?,
            splitter,
            cuts,
            trainer,
            pieces,
        })
    }

    pub fn texts(&self) -> impl Iterator<Item = &str> {
        self.pieces.iter().map(|piece| &*piece.text)
    }

    pub fn token(&self, id: u32) -> Option<&str> {
        self.pieces.get(id as usize).map(|piece| &*piece.text)
    }

    /// The control piece that is the `"bos"`, `"eos"` or `"pad"`, and its id.
    pub fn role(&self, role: &str) -> Option<(&str, u32)> {
        let text = match role {
            "bos" => self.trainer.bos_piece(),
            "eos" => self.trainer.eos_piece(),
            _ => self.trainer.pad_piece(),
        };
        let id =
            self.pieces.iter().position(|it| it.text == text && it.kind() == PieceKind::Control)?;
        Some((text, id as u32))
    }

    /// The pieces that are to be found before the model runs: each one's id, its text, and whether it
    /// is a control piece. Only so can a template write one, and a text quote it.
    pub fn whole_pieces(&self) -> impl Iterator<Item = (u32, &str, bool)> {
        (0..).zip(&self.pieces).filter_map(|(id, piece)| {
            let is_marker = piece.text.len() > 2 && piece.text.starts_with(['<', '[']);
            let is_control = match (piece.kind(), &self.splitter) {
                (PieceKind::Control, _) if is_marker => true,
                (PieceKind::UserDefined, PieceSplitter::Bpe(_)) => false,
                (PieceKind::UserDefined, PieceSplitter::Unigram(_)) if is_marker => false,
                _ => return None,
            };
            Some((id, &*piece.text, is_control))
        })
    }

    /// Appends the ids of a normalized text, or of a part of one that `cuts` has made.
    pub fn encode(&self, text: &str, ids: &mut Vec<u32>) {
        let mut follows_unknown = false;
        let mut emit = |part: &str, id: Option<u32>| {
            match (id, &self.bytes) {
                (Some(id), _) => ids.push(id),
                (None, Some(bytes)) => ids.extend(part.bytes().map(|it| bytes[usize::from(it)])),
                (None, None) => ids.extend((!follows_unknown).then_some(self.unknown)),
            }
            follows_unknown = id.is_none();
        };
        match &self.splitter {
            PieceSplitter::Bpe(model) => model.split(text, emit),
            PieceSplitter::Unigram(model) => {
                model.split(text, &mut Vec::new(), |part, id| emit(&text[part], id));
            }
        }
    }

    /// The text of some tokens, without the space that a text gets before it.
    pub fn decode(tokens: impl Iterator<Item: AsRef<str>>) -> String {
        let spelled =
            Vec::from_iter(tokens.flat_map(|token| alphabet::spell_piece(token.as_ref())));
        String::from_utf8_lossy(spelled.strip_prefix(b" ").unwrap_or(&spelled)).into_owned()
    }
}

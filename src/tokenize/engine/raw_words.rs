//! Words that are cut from the raw text, so that only a new one goes through the normalizers.
//!
//! That gives the same ids if the pre-tokenizer drops blanks, and no normalizer joins a blank to what
//! comes before it. So it is for BERT, T5, XLM-R and their kin.

use std::borrow::Cow;

use tokenizers::SplitDelimiterBehavior::MergedWithNext;
use tokenizers::piece_normalizers::{PrependScheme, WhitespaceMatch};
use tokenizers::pipeline::{
    Normalizer, PieceNormalizer, PreTokenize, PreTokenizer, PreTokenizerScratch, Span, Tokenizer,
    normalize_all,
};
use tokenizers::pre_tokenizers::SplitPattern;

use super::sentencepiece::NormalizerRules;
use super::split::RawCuts;
use super::unicode;
use crate::tokenize::error::RefusedText;

/// A word that starts with this byte, which no text has, has been through those stages already.
pub const IS_FINISHED: u8 = 0xff;

pub struct RawWords {
    pub cuts: RawCuts,
    front: Tokenizer,
    /// What each ASCII character becomes, if that is one such character.
    ascii: [Option<u8>; 128],
    /// The character that starts each word of the model, if there is one.
    delimiter: Option<char>,
}

#[derive(Default)]
pub struct RawScratch {
    normal: Vec<u8>,
    word: String,
    cutting: PreTokenizerScratch,
    spans: Vec<Span>,
}

impl RawWords {
    /// Returns `None` unless the ids stay the same. The caller checks that no added token is looked
    /// for in normal text.
    pub fn of(front: &Tokenizer) -> Option<Self> {
        use PreTokenizer::{Bert, Split, Whitespace, WhitespaceSplit};

        let (normalizers, step) = (front.get_normalizers(), front.get_pre_tokenizer());
        let delimiter = match (front.get_piece_normalizer(), step) {
            (None, Bert(_) | Whitespace(_) | WhitespaceSplit(_)) => None,
            (Some(PieceNormalizer::Metaspace(rule)), Split(split))
                if rule.whitespace_match() == WhitespaceMatch::AnyUnicode
                    && rule.prepend() == PrependScheme::Always
                    && split.pattern == SplitPattern::String(rule.delimiter().into())
                    && (split.behavior, split.invert) == (MergedWithNext, false) =>
            {
                Some(rule.delimiter())
            }
            _ => return None,
        };
        let normal = |text: &str| normalize_all(normalizers, text).ok().map(Cow::into_owned);
        let stays_blank = |blank: &str| {
            normal(blank)
                .is_some_and(|it| !it.is_empty() && it.bytes().all(|it| b" \t\r\n".contains(&it)))
        };
        if !part_at_blanks(normalizers)
            || ![" ", "\t", "\r", "\n", "\r\n"].into_iter().all(stays_blank)
        {
            return None;
        }
        let cuts = match (normalizers, step) {
            ([Normalizer::Bert(rules)], Bert(_)) => {
                RawCuts { at_punctuation: true, at_han: rules.handle_chinese_chars }
            }
            _ => RawCuts::default(),
        };
        let ascii = std::array::from_fn(|code| {
            match normal(&char::from(code as u8).to_string())?.as_bytes() {
                &[one] => Some(one),
                _ => None,
            }
        });
        Some(Self { cuts, front: front.clone(), ascii, delimiter })
    }

    /// Calls `model` with each word that the stages before it make of a `raw` one.
    pub fn finish(
        &self,
        raw: &[u8],
        RawScratch { normal, word, cutting, spans }: &mut RawScratch,
        mut model: impl FnMut(&[u8]) -> Result<(), RefusedText>,
    ) -> Result<(), RefusedText> {
        if let [IS_FINISHED, finished @ ..] = raw {
            return model(finished);
        }
        let as_text = |bytes| str::from_utf8(bytes).expect("words are cut between characters");
        normal.clear();
        normal.extend(raw.iter().map_while(|&byte| *self.ascii.get(usize::from(byte))?));
        let normal = match normal.len() == raw.len() {
            true => as_text(normal).into(),
            false => normalize_all(self.front.get_normalizers(), as_text(raw))
                .map_err(RefusedText::new)?,
        };
        let Some(delimiter) = self.delimiter else {
            spans.clear();
            let step = self.front.get_pre_tokenizer();
            step.pre_tokenize(&normal, cutting, spans).map_err(RefusedText::new)?;
            return spans.iter().try_for_each(|span| model(normal[span.range()].as_bytes()));
        };
        for part in normal.split_whitespace() {
            for bare in part.strip_prefix(delimiter).unwrap_or(part).split(delimiter) {
                word.clear();
                word.push(delimiter);
                word.push_str(bare);
                model(word.as_bytes())?;
            }
        }
        Ok(())
    }
}

/// Whether the text before a blank, and that from there on, each become what they do alone.
fn part_at_blanks(normalizers: &[Normalizer]) -> bool {
    use Normalizer::{Bert, Lowercase, NFC, NFD, NFKC, NFKD, Precompiled, StripAccents};

    if let [Precompiled(step)] = normalizers {
        // It goes by graphemes, and one with a space has more: marks after it, or these before it.
        let prepended = unicode::ranges_of(r"\p{Grapheme_Cluster_Break=Prepend}").into_iter();
        let mut firsts = prepended.flatten().chain([' ']).map(String::from);
        let rules = step.charsmap().and_then(NormalizerRules::read);
        return rules.is_some_and(|rules| !firsts.any(|it| rules.any_starts_with(it.as_bytes())));
    }
    normalizers.iter().all(|step| {
        matches!(
            step,
            Bert(_) | Lowercase(_) | StripAccents(_) | NFC(_) | NFD(_) | NFKC(_) | NFKD(_)
        )
    })
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::tokenize::engine::load::front_and_model;

    fn cuts_of(normalizer: Value, pre_tokenizer: Value) -> Option<RawCuts> {
        let model = json!({"type": "Unigram", "vocab": [["?", 0.0]], "unk_id": 0});
        let json =
            json!({"normalizer": normalizer, "pre_tokenizer": pre_tokenizer, "model": model});
        RawWords::of(&front_and_model(json).unwrap().0).map(|it| it.cuts)
    }

    #[test]
    fn the_usual_stages_are_recognised() {
        let bert = json!({
            "type": "BertNormalizer", "clean_text": true, "handle_chinese_chars": true,
            "strip_accents": null, "lowercase": true,
        });
        let cuts = RawCuts { at_punctuation: true, at_han: true };
        assert_eq!(cuts_of(bert, json!({"type": "BertPreTokenizer"})), Some(cuts));

        let marks = json!({"type": "Metaspace", "replacement": "▁", "add_prefix_space": true});
        let t5 = json!({"type": "Sequence", "pretokenizers": [{"type": "WhitespaceSplit"}, marks]});
        assert_eq!(cuts_of(json!({"type": "NFKC"}), t5), Some(RawCuts::default()));
        assert_eq!(cuts_of(json!({"type": "NFKC"}), marks), None);
    }
}

//! The stages of `tokenizers`, run one by one, with our cache between the words and the model.

use std::cell::RefCell;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use serde_json::Value;
use tokenizers::pipeline::{
    Model, PipelineModelScratch, PipelineNormalizer, PipelinePreTokenizer, PipelineToken,
    PipelineTokenizer, PreTokenizer, PreTokenizerScratch, Segment, Span, SpecialSegmentIterator,
    normalize_all,
};
use tokenizers::pre_tokenizers::split::SplitPattern;

use super::load::Parts;
use super::word_cache::{Table, WordCache};
use super::{alphabet, unicode};

/// After a longer text a thread gives back its buffers, which are several times the text's size.
const KEPT_TEXT_BYTES: usize = 1 << 20;

pub struct Stages {
    parts: Parts,
    cache: WordCache,
    has_pattern: bool,
    has_digits_step: bool,
    /// Tells whose a thread's scratch is, as some models keep words in it.
    serial: u64,
}

#[derive(Default)]
struct Scratch {
    owner: u64,
    cutting: PreTokenizerScratch,
    words: Vec<Span>,
    pieces: Vec<Span>,
    model: ModelScratch,
}

#[derive(Default)]
struct ModelScratch {
    own: PipelineModelScratch,
    spelled: String,
    cutting: PreTokenizerScratch,
    parts: Vec<Span>,
    tokens: Vec<PipelineToken>,
}

impl Stages {
    pub fn load(json: Value, vocab_size: u32) -> Result<Self, String> {
        static SERIALS: AtomicU64 = AtomicU64::new(1);
        let parts = Parts::load(json).map_err(|cause| cause.to_string())?;
        let steps = match parts.front.get_pre_tokenizer() {
            PipelinePreTokenizer::Sequence(steps) => steps.pre_tokenizers(),
            step => std::slice::from_ref(step),
        };
        let is_pattern = |step: &PipelinePreTokenizer| match step {
            PipelinePreTokenizer::Split(split) => matches!(split.pattern, SplitPattern::Regex(_)),
            _ => false,
        };
        Ok(Self {
            has_pattern: steps.iter().any(is_pattern),
            has_digits_step: steps.iter().any(|it| matches!(it, PipelinePreTokenizer::Digits(_))),
            cache: WordCache::new(vocab_size)?,
            serial: SERIALS.fetch_add(1, Relaxed),
            parts,
        })
    }

    /// For its vocabulary and its decoder.
    pub fn tokenizer(&self) -> &PipelineTokenizer {
        &self.parts.back
    }

    pub fn encode(
        &self,
        text: &str,
        split_special: bool,
        ids: &mut Vec<u32>,
    ) -> Result<(), String> {
        thread_local!(static SCRATCH: RefCell<Scratch> = RefCell::default());
        SCRATCH.with_borrow_mut(|scratch| {
            if scratch.owner != self.serial {
                (scratch.owner, scratch.model.own) =
                    (self.serial, self.parts.back.get_model().init_scratch());
            }
            let outcome = self.encode_with(text, split_special, scratch, ids);
            if text.len() > KEPT_TEXT_BYTES {
                *scratch = Scratch::default();
            }
            outcome
        })
    }

    fn encode_with(
        &self,
        text: &str,
        split_special: bool,
        scratch: &mut Scratch,
        ids: &mut Vec<u32>,
    ) -> Result<(), String> {
        // The library makes a normalizer of the pre-tokenizer `Metaspace`. Run with the others, it
        // would mark only the start of the text, and not that of each part between added tokens.
        let all = self.parts.front.get_normalizers();
        let marks_spaces = matches!(all.last(), Some(PipelineNormalizer::Metaspace(_)));
        let (normalizers, metaspace) = all.split_at(all.len() - usize::from(marks_spaces));
        self.around_added(text, false, split_special, ids, |text, offset, ids| {
            let normal = normalize_all(normalizers, text, offset).map_err(|it| it.to_string())?;
            self.around_added(&normal, true, split_special, ids, |text, within, ids| {
                let marked = normalize_all(metaspace, text, offset + within);
                self.encode_plain(&marked.map_err(|it| it.to_string())?, scratch, ids)
            })
        })
    }

    /// Appends the added tokens in `text`, and calls `between` with each other part and its offset.
    /// Some are looked for in the raw text, and the rest once that `is_normal`.
    fn around_added(
        &self,
        text: &str,
        is_normal: bool,
        split_special: bool,
        ids: &mut Vec<u32>,
        mut between: impl FnMut(&str, usize, &mut Vec<u32>) -> Result<(), String>,
    ) -> Result<(), String> {
        let added = self.parts.front.get_added_vocabulary();
        for segment in SpecialSegmentIterator::new(text, added, is_normal, split_special) {
            match segment {
                Segment::SpecialToken(id) => ids.push(id),
                Segment::Text { text, input_offset } => between(text, input_offset, ids)?,
            }
        }
        Ok(())
    }

    fn encode_plain(
        &self,
        text: &str,
        Scratch { cutting, words, pieces, model, .. }: &mut Scratch,
        ids: &mut Vec<u32>,
    ) -> Result<(), String> {
        if u32::try_from(text.len()).is_err() {
            return Err("it is over 4 GiB once it is normalized".to_owned());
        }
        words.clear();
        let mut cuts = self.parts.cuts.as_ref();
        let pre_tokenizer = self.parts.front.get_pre_tokenizer();
        if let Some(cuts) = cuts.take_if(|_| matches!(pre_tokenizer, PipelinePreTokenizer::None)) {
            cuts.cut(text, words);
        } else {
            let seen = match self.has_pattern {
                true => unicode::as_of_16(text, self.has_digits_step),
                false => text.into(),
            };
            pre_tokenizer.pre_tokenize(&seen, cutting, words).map_err(|it| it.to_string())?;
        }
        self.cache.visit(words, |table: &Table, words| {
            let mut run_model =
                |word: &str, ids: &mut Vec<u32>| self.run_model(word, model, ids).map(|()| true);
            // A new word's pieces are mostly known.
            table.encode(text, words, ids, &mut |word: &str, ids: &mut Vec<u32>| {
                pieces.clear();
                cuts.inspect(|cuts| cuts.cut(word, pieces));
                if pieces.len() <= 1 {
                    return run_model(word, ids);
                }
                // Indents and rules come again. Phrases in scripts without spaces would fill the table.
                table.encode(word, pieces, ids, &mut run_model).map(|()| word.is_ascii())
            })
        })
    }

    fn run_model(
        &self,
        word: &str,
        ModelScratch { own, spelled, cutting, parts, tokens }: &mut ModelScratch,
        ids: &mut Vec<u32>,
    ) -> Result<(), String> {
        let model = self.parts.back.get_model();
        tokens.clear();
        let outcome = match &self.parts.after_spelling {
            None => model.tokenize_pipeline(word, own, tokens),
            Some(steps) => {
                spelled.clear();
                spelled.extend(word.bytes().map(alphabet::char_of));
                parts.clear();
                steps.pre_tokenize(spelled, cutting, parts).and_then(|()| {
                    let mut parts = parts.iter().map(|part| &spelled[part.range()]);
                    parts.try_for_each(|part| model.tokenize_pipeline(part, own, tokens))
                })
            }
        };
        ids.extend_from_slice(PipelineToken::cast_slice(tokens));
        outcome.map_err(|cause| cause.to_string())
    }
}

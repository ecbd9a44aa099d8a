//! Texts to ids, stage by stage: added tokens, normalizers, words, the word cache, and the model.
//!
//! Several texts go through each stage together, so that short ones fill the cache's batches too.

use std::borrow::Cow;
use std::cell::RefCell;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use tokenizers::pipeline::{
    Normalizer, PreTokenize, PreTokenizer, PreTokenizerScratch, Segment, Span,
    SpecialSegmentIterator, Tokenizer, normalize_all,
};

use super::added_search::AddedSearch;
use super::bpe::BpeScratch;
use super::model::{WordModel, WordScratch};
use super::raw_words::{IS_FINISHED, RawScratch, RawWords};
use super::spaces::{InnerPrefixSpace, LateMarks};
use super::split::{Pattern, Starts};
use super::word_cache::{Lookups, WORDS_A_BATCH, WordCache};
use super::words::{IdLists, Words};
use super::{nfc, patterns, spaces, unicode};
use crate::tokenize::error::{LoadError, RefusedText};

/// After a call with more text than this, a thread frees its buffers, which are several times as
/// large as the text.
const KEPT_TEXT_BYTES: usize = 1 << 20;
/// A thread keeps the scratch of this many tokenizers, because one of `compat` may use several in
/// turn.
const KEPT_SCRATCHES: usize = 4;
/// A longer word is cut into pieces where its model allows, because pieces come again more often.
const UNCUT_WORD_BYTES: usize = 15;

/// Which of the added tokens that a text spells are plain text.
#[derive(Clone, Copy, Default)]
pub struct AsText {
    pub all_special: bool,
    /// A character that has been put inside tokens to hide them. It is taken out after the search.
    pub mark: Option<char>,
    pub mark_ends_word: bool,
}

pub struct Stages {
    /// Only its added tokens, normalizers and pre-tokenizer are used.
    front: Tokenizer,
    added: AddedSearch,
    /// With either of these the cache has words as the text spells them, which saves rewriting it.
    raw_words: Option<RawWords>,
    late_marks: Option<LateMarks>,
    /// Our own splitter replaces the pre-tokenizer, if it knows that one's pattern.
    own_pattern: Option<Pattern>,
    inner_space: Option<InnerPrefixSpace>,
    has_pattern: bool,
    has_usual_pattern: bool,
    has_digits_step: bool,
    cache: WordCache,
    model: WordModel,
    /// This number tells which tokenizer's words a thread's scratch holds.
    serial: u64,
}

#[derive(Default)]
struct ThreadScratch {
    owner: u64,
    lookups: Lookups,
    buffers: StageBuffers,
}

#[derive(Default)]
struct StageBuffers {
    words: Words,
    /// The added tokens and the ends of texts, each with the number of words that come before it.
    non_words: Vec<(usize, NonWord)>,
    starts: Starts,
    cutting: PreTokenizerScratch,
    spans: Vec<Span>,
    pieces: Vec<Span>,
    own_model: BpeScratch,
    other_model: WordScratch,
    raw: RawScratch,
    rewritten: Vec<u8>,
}

#[derive(Clone, Copy)]
enum NonWord {
    AddedToken(u32),
    EndOfText,
}

impl Stages {
    pub fn new(
        front: Tokenizer,
        inner_space: Option<InnerPrefixSpace>,
        model: WordModel,
        vocab_size: u32,
    ) -> Result<Self, LoadError> {
        static SERIALS: AtomicU64 = AtomicU64::new(1);
        let steps = match front.get_pre_tokenizer() {
            PreTokenizer::Sequence(steps) => steps.pre_tokenizers(),
            step => std::slice::from_ref(step),
        };
        let added = AddedSearch::new(&front);
        // Only the models of a `tokenizer.json` that is not byte-level have stages to put off.
        let takes_text = match &model {
            WordModel::Library(model) => !model.is_byte_level,
            other => matches!(other, WordModel::Unigram(_)),
        };
        let may_put_off = takes_text && !added.looks_in_normal_text();
        let raw_words = may_put_off.then(|| RawWords::of(&front)).flatten();
        let has_only_merges = takes_text && model.cuts().is_some() && raw_words.is_none();
        Ok(Self {
            late_marks: has_only_merges.then(|| LateMarks::of(&front, may_put_off)).flatten(),
            raw_words,
            added,
            own_pattern: Pattern::of(steps).filter(|_| inner_space.is_none()),
            inner_space,
            has_pattern: steps.iter().any(|step| patterns::regex_of(step).is_some()),
            has_usual_pattern: steps
                .iter()
                .filter_map(patterns::regex_of_words)
                .any(patterns::is_usual),
            has_digits_step: steps.iter().any(|it| matches!(it, PreTokenizer::Digits(_))),
            cache: WordCache::new(vocab_size)?,
            serial: SERIALS.fetch_add(1, Relaxed),
            front,
            model,
        })
    }

    /// Our own patterns end a word before a space, and without a pattern only merges join anything.
    pub fn parts_words_alike(&self) -> bool {
        let only_merges = matches!(&self.model, WordModel::Library(model) if model.cuts.is_some());
        self.own_pattern.is_some()
            || (only_merges && !self.has_pattern && self.inner_space.is_none())
    }

    pub fn can_only_omit(&self, text: &str) -> bool {
        let adds_spaces = self.inner_space.is_some() || self.front.get_piece_normalizer().is_some();
        matches!(self.model, WordModel::Own(_))
            && !adds_spaces
            && is_surely_normal(self.front.get_normalizers(), text)
    }

    /// A token as the model's vocabulary spells it.
    pub fn token(&self, id: u32) -> Option<Cow<'_, str>> {
        self.model.token(id)
    }

    pub fn decode(&self, ids: &[u32]) -> tokenizers::Result<String> {
        self.model.decode(&self.front, ids)
    }

    /// Adds a list of ids for each text.
    pub fn encode<'a>(
        &self,
        texts: impl Iterator<Item = &'a str>,
        as_text: AsText,
        lists: &mut IdLists,
    ) -> Result<(), RefusedText> {
        thread_local!(static KEPT: RefCell<Vec<ThreadScratch>> = const { RefCell::new(Vec::new()) });
        // The scratch is taken out, so that an error or a panic drops one that is half changed.
        let ours = |kept: &mut Vec<ThreadScratch>| {
            kept.extract_if(.., |it| it.owner == self.serial).next()
        };
        let new = || ThreadScratch { owner: self.serial, ..ThreadScratch::default() };
        let mut scratch = KEPT.with_borrow_mut(ours).unwrap_or_else(new);
        let (buffers, mut bytes) = (&mut scratch.buffers, 0);
        buffers.words.clear();
        buffers.non_words.clear();
        for text in texts {
            self.find_words(text, as_text, buffers)?;
            buffers.non_words.push((buffers.words.count(), NonWord::EndOfText));
            bytes += text.len();
        }
        self.find_ids(&mut scratch, lists)?;
        if bytes > KEPT_TEXT_BYTES {
            scratch.buffers = StageBuffers::default();
            scratch.lookups.shrink();
        }
        KEPT.with_borrow_mut(|kept| {
            kept.truncate(KEPT_SCRATCHES - 1);
            kept.insert(0, scratch);
        });
        Ok(())
    }

    fn find_words(
        &self,
        text: &str,
        AsText { all_special: split_special, mark, mark_ends_word }: AsText,
        to: &mut StageBuffers,
    ) -> Result<(), RefusedText> {
        let (normalizers, spaces) =
            (self.front.get_normalizers(), self.front.get_piece_normalizer());
        let normalizers = self.late_marks.map_or(normalizers, |it| &normalizers[..it.normalizers]);
        self.around_added(text, false, split_special, to, |text, offset, to| {
            if let (Some(raw), None) = (&self.raw_words, mark) {
                check_size(&to.words, text)?;
                raw.cuts.split(text, &mut to.starts, &mut to.words);
                return Ok(());
            }
            let normal = match &self.model {
                WordModel::SentencePiece(model) => model.normalizer.normalize(text).into(),
                _ => normalized(normalizers, text)?,
            };
            self.around_added(&normal, true, split_special, to, |text, within, to| {
                let text = spaces::rewritten(spaces, text, offset + within == 0, self.late_marks);
                match mark {
                    None => self.split(&text, to),
                    Some(mark) if mark_ends_word => {
                        text.split(mark).try_for_each(|piece| self.split(piece, to))
                    }
                    Some(mark) => self.split(&text.replace(mark, ""), to),
                }
            })
        })
    }

    /// Notes the added tokens in `text`, and calls `between` with each other part and its offset.
    /// Some added tokens are looked for in the raw text, and the rest in text that `is_normal`.
    fn around_added(
        &self,
        text: &str,
        is_normal: bool,
        split_special: bool,
        to: &mut StageBuffers,
        mut between: impl FnMut(&str, usize, &mut StageBuffers) -> Result<(), RefusedText>,
    ) -> Result<(), RefusedText> {
        for segment in SpecialSegmentIterator::new(text, &self.added, is_normal, split_special) {
            match segment {
                Segment::SpecialToken(id) => {
                    to.non_words.push((to.words.count(), NonWord::AddedToken(id)))
                }
                Segment::Text { text, input_offset } => between(text, input_offset, to)?,
            }
        }
        Ok(())
    }

    fn split(&self, text: &str, to: &mut StageBuffers) -> Result<(), RefusedText> {
        let StageBuffers { words, starts, cutting, spans, pieces, .. } = to;
        check_size(words, text)?;
        if let Some(pattern) = self.own_pattern {
            pattern.split(text, starts, words);
            return Ok(());
        }
        let seen = match self.has_pattern {
            true => unicode::as_of_16(text, self.has_digits_step),
            false => text.into(),
        };
        let seen = if self.has_usual_pattern { unicode::without_long_s(seen) } else { seen };
        spans.clear();
        let pre_tokenizer = if self.late_marks.is_some() {
            &PreTokenizer::None
        } else {
            self.front.get_pre_tokenizer()
        };
        pre_tokenizer.pre_tokenize(&seen, cutting, spans).map_err(RefusedText::new)?;
        if let Some(InnerPrefixSpace { uses_regex }) = self.inner_space {
            for word in spans.iter().map(|span| spaces::with_prefix_space(&text[span.range()])) {
                match uses_regex {
                    true => Pattern::Gpt2.split(&word, starts, words),
                    false => words.push(word.as_bytes()),
                }
            }
            return Ok(());
        }
        if self.raw_words.is_some() {
            for word in spans.iter().map(|span| &text.as_bytes()[span.range()]) {
                words.push(&[&[IS_FINISHED], word].concat());
            }
            return Ok(());
        }
        if let Some(cuts) = self.model.cuts() {
            pieces.clear();
            for &word in spans.iter() {
                match word.range().len() <= UNCUT_WORD_BYTES {
                    true => pieces.push(word),
                    false => cuts.cut(text, word, pieces),
                }
            }
            std::mem::swap(spans, pieces);
        }
        words.push_spans(text, spans);
        Ok(())
    }

    fn find_ids(
        &self,
        scratch: &mut ThreadScratch,
        lists: &mut IdLists,
    ) -> Result<(), RefusedText> {
        let ThreadScratch { lookups, buffers, .. } = scratch;
        let StageBuffers { words, non_words, own_model, other_model, raw, rewritten, .. } = buffers;
        let mut run_model = |indices: &[u32], lists: &mut IdLists| {
            if let WordModel::Own(bpe) = &self.model {
                bpe.encode(words, indices, own_model, lists);
                return Ok(());
            }
            for word in indices.iter().map(|&index| words.word(index as usize)) {
                let mut encode = |word: &[u8]| self.model.encode(word, other_model, &mut lists.ids);
                match (&self.raw_words, self.late_marks) {
                    (Some(stages), _) => stages.finish(word, raw, encode)?,
                    (None, Some(_)) => encode(LateMarks::marked(word, rewritten))?,
                    (None, None) => encode(word)?,
                }
                lists.end_list();
            }
            Ok(())
        };
        let (mut batch, mut next) = (0..0, 0);
        for &(words_before, mark) in non_words.iter() {
            while next < words_before {
                if next == batch.end {
                    // The batches get equal sizes, because a small last one would hide less of the
                    // wait for memory.
                    let left = words.count() - next;
                    batch = next..next + left.div_ceil(left.div_ceil(WORDS_A_BATCH));
                    self.cache.look_up(words, batch.clone(), lookups, &mut run_model)?;
                }
                let end = words_before.min(batch.end);
                self.cache.append(lookups, next - batch.start..end - batch.start, &mut lists.ids);
                next = end;
            }
            match mark {
                NonWord::AddedToken(id) => lists.push_added(id),
                NonWord::EndOfText => lists.end_list(),
            }
        }
        Ok(())
    }
}

#[inline(always)]
fn check_size(words: &Words, text: &str) -> Result<(), RefusedText> {
    match u32::try_from(words.byte_count() + text.len()) {
        Ok(_) => Ok(()),
        Err(_) => Err(RefusedText::new("it is over 4 GiB once it is normalized")),
    }
}

#[inline(always)]
fn normalized<'a>(normalizers: &[Normalizer], text: &'a str) -> Result<Cow<'a, str>, RefusedText> {
    match is_surely_normal(normalizers, text) {
        true => Ok(text.into()),
        false => normalize_all(normalizers, text).map_err(RefusedText::new),
    }
}

#[inline(always)]
fn is_surely_normal(normalizers: &[Normalizer], text: &str) -> bool {
    normalizers.is_empty() || (matches!(normalizers, [Normalizer::NFC(_)]) && nfc::is_normal(text))
}

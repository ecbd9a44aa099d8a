//! The pre-tokenizers that rewrite spaces: SentencePiece's `Metaspace`, and a prefix space.
//!
//! `tokenizers` reads their settings, but runs them only as part of a whole encoding.

use std::borrow::Cow;

use tokenizers::normalizers::ReplacePattern;
use tokenizers::piece_normalizers::{Metaspace, PrependScheme, WhitespaceMatch};
use tokenizers::pipeline::{Normalizer, PieceNormalizer, PreTokenizer, Tokenizer};
use tokenizers::pre_tokenizers::SplitPattern;

/// What SentencePiece writes for a space.
pub const SPACE_MARK: &str = "\u{2581}";

/// Where a whole text is one word, as for Llama 2, Mistral and Gemma, its spaces stay until a new part
/// of it gets to the model. The parts are then shorter, and more cuts are seen to be safe.
#[derive(Clone, Copy)]
pub struct LateMarks {
    /// The number of normalizers that still run on the whole text.
    pub normalizers: usize,
}

impl LateMarks {
    /// A normalizer can be put off only if no added token is looked for in what it writes.
    pub fn of(front: &Tokenizer, may_put_off_normalizer: bool) -> Option<Self> {
        let all = front.get_normalizers();
        let normalizers = match (all, front.get_piece_normalizer()) {
            (_, Some(PieceNormalizer::Metaspace(rule)))
                if rule.whitespace_match() == WhitespaceMatch::OnlySpace
                    && SPACE_MARK.starts_with(rule.delimiter()) =>
            {
                all.len()
            }
            ([others @ .., Normalizer::Replace(last)], None)
                if may_put_off_normalizer
                    && *last.pattern() == ReplacePattern::String(" ".into())
                    && last.content == SPACE_MARK =>
            {
                others.len()
            }
            _ => return None,
        };
        let cuts_nothing = match front.get_pre_tokenizer() {
            // Gemma's looks for the spaces when they are gone.
            PreTokenizer::Split(it) => it.pattern == SplitPattern::String(" ".into()) && !it.invert,
            step => *step == PreTokenizer::None,
        };
        cuts_nothing.then_some(Self { normalizers })
    }

    pub fn marked<'a>(word: &[u8], buffer: &'a mut Vec<u8>) -> &'a [u8] {
        buffer.clear();
        for &byte in word {
            match byte {
                b' ' => buffer.extend_from_slice(SPACE_MARK.as_bytes()),
                _ => buffer.push(byte),
            }
        }
        buffer
    }
}

/// A `ByteLevel` step that adds a space to each word of the steps before it. The library refuses that.
#[derive(Clone, Copy)]
pub struct InnerPrefixSpace {
    /// Whether the step then cuts the word by GPT-2's pattern.
    pub uses_regex: bool,
}

/// Rewrites a `part` of a text that lies between added tokens. It is not empty.
#[inline(always)]
pub fn rewritten<'a>(
    rule: Option<&PieceNormalizer>,
    part: &'a str,
    is_first: bool,
    late_marks: Option<LateMarks>,
) -> Cow<'a, str> {
    match rule {
        None => part.into(),
        Some(PieceNormalizer::Metaspace(rule)) => {
            let marks_start = match rule.prepend() {
                PrependScheme::First => is_first,
                scheme => scheme == PrependScheme::Always,
            };
            match late_marks {
                None => with_marks(rule, part, marks_start).into(),
                Some(_) if marks_start && !part.starts_with(SPACE_MARK) => with_prefix_space(part),
                Some(_) => part.into(),
            }
        }
        Some(PieceNormalizer::PrefixSpace(_)) => with_prefix_space(part),
        Some(other) => unreachable!("the pinned version has no {other:?}"),
    }
}

pub fn with_prefix_space(part: &str) -> Cow<'_, str> {
    if part.starts_with(' ') { part.into() } else { [" ", part].concat().into() }
}

fn with_marks(rule: &Metaspace, part: &str, marks_start: bool) -> String {
    let (mark, mut marked) = (rule.delimiter(), String::with_capacity(part.len() * 3 / 2));
    if rule.whitespace_match() == WhitespaceMatch::AnyUnicode {
        for (at, word) in part.split_whitespace().enumerate() {
            marked.extend(((at > 0 || marks_start) && !word.starts_with(mark)).then_some(mark));
            marked.push_str(word);
        }
        return marked;
    }
    marked.extend((marks_start && !part.starts_with([' ', mark])).then_some(mark));
    let mut start = 0;
    for space in memchr::memchr_iter(b' ', part.as_bytes()) {
        marked.push_str(&part[start..space]);
        marked.push(mark);
        start = space + 1;
    }
    marked + &part[start..]
}

//! The pre-tokenizers that rewrite spaces: SentencePiece's `Metaspace`, and a prefix space.
//!
//! `tokenizers` reads their settings, but runs them only as part of a whole encoding.

use std::borrow::Cow;

use tokenizers::piece_normalizers::{Metaspace, PrependScheme, WhitespaceMatch};
use tokenizers::pipeline::PieceNormalizer;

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
) -> Cow<'a, str> {
    match rule {
        None => part.into(),
        Some(PieceNormalizer::Metaspace(rule)) => with_marks(rule, part, is_first).into(),
        Some(PieceNormalizer::PrefixSpace(_)) => with_prefix_space(part),
        Some(other) => unreachable!("the pinned version has no {other:?}"),
    }
}

pub fn with_prefix_space(part: &str) -> Cow<'_, str> {
    if part.starts_with(' ') { part.into() } else { [" ", part].concat().into() }
}

fn with_marks(rule: &Metaspace, part: &str, is_first: bool) -> String {
    let (mark, mut marked) = (rule.delimiter(), String::with_capacity(part.len() * 3 / 2));
    let marks_start = match rule.prepend() {
        PrependScheme::First => is_first,
        scheme => scheme == PrependScheme::Always,
    };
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

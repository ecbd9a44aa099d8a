//! Which tokens lie in a range of text. The engines give no offsets, so the tokens' bytes tell.

use std::collections::BTreeSet;
use std::ops::Range;

use ahash::HashSet;

use crate::record::error::RecordError;
use crate::tokenize::engine::Engine;
use crate::tokenize::error::RefusedText;
use crate::tokenize::sums::SizeSums;

/// The special tokens, as text.
pub struct SpecialTexts {
    tokens: HashSet<Box<[u8]>>,
    /// The tokens' distinct lengths in bytes, longest first.
    lengths: Vec<usize>,
    first_bytes: [bool; 256],
}

impl SpecialTexts {
    pub fn of(engine: &Engine) -> Self {
        let tokens = engine.added_tokens().filter(|token| token.is_special).map(|it| &it.text);
        let tokens = tokens.filter(|token| !token.trim().is_empty());
        let tokens: HashSet<Box<[u8]>> = tokens.map(|token| token.as_bytes().into()).collect();
        let lengths: BTreeSet<_> = tokens.iter().map(|token| token.len()).collect();
        let mut first_bytes = [false; 256];
        tokens.iter().for_each(|token| first_bytes[usize::from(token[0])] = true);
        Self { tokens, lengths: lengths.into_iter().rev().collect(), first_bytes }
    }

    /// The length of the special token that `text` starts with.
    pub fn length_at_start(&self, text: &(impl AsRef<[u8]> + ?Sized)) -> Option<usize> {
        let text = text.as_ref();
        text.first().filter(|&&byte| self.first_bytes[usize::from(byte)])?;
        let is_token = |len: &usize| text.get(..*len).is_some_and(|it| self.tokens.contains(it));
        self.lengths.iter().copied().find(is_token)
    }

    /// Whether `text` ends with a special token.
    pub fn ends(&self, text: &str) -> bool {
        let starts = self.lengths.iter().filter_map(|&len| text.len().checked_sub(len));
        starts.into_iter().any(|start| self.tokens.contains(&text.as_bytes()[start..]))
    }

    /// The start of a special token that the offset `at` would cut in two, or else `at`.
    pub fn start_of_any_around(&self, text: &str, at: usize) -> usize {
        let earliest = at.saturating_sub(self.lengths.first().copied().unwrap_or(0));
        let reaches = |start: &usize| {
            self.length_at_start(&text.as_bytes()[*start..]).is_some_and(|len| start + len > at)
        };
        (earliest..at).find(reaches).unwrap_or(at)
    }
}

/// The bytes that each id stands for.
pub struct TokenBytes {
    spellings: Vec<Box<[u8]>>,
    /// Their lengths up to 255, in a table that is small enough for the processor's cache.
    lengths: Vec<u8>,
}

impl TokenBytes {
    pub fn of(engine: &Engine) -> Self {
        let spellings = engine.spellings();
        let lengths = spellings.iter().map(|it| it.len().try_into().unwrap_or(u8::MAX)).collect();
        Self { spellings, lengths }
    }

    /// For each of `spans`, the tokens that have some of it. `ids` are those of all of `text`, and
    /// `encode` appends those of a start of it.
    pub fn tokens_in(
        &self,
        engine: &Engine,
        encode: impl Fn(&str, &mut Vec<u32>) -> Result<(), RefusedText>,
        text: &str,
        ids: &[u32],
        spans: &[Range<usize>],
    ) -> Result<Vec<Range<usize>>, RecordError> {
        // `ending_before` counts the tokens that end before an offset.
        let tokens_by = |ending_before: &dyn Fn(usize) -> usize| {
            let tokens = |span: &Range<usize>| {
                ending_before(span.start + 1)..ids.len().min(ending_before(span.end) + 1)
            };
            Ok(spans.iter().map(tokens).collect())
        };
        let sums = engine.can_only_omit(text).then(|| SizeSums::new(ids, &self.lengths));
        if let Some(sums) = sums.filter(|sums| sums.total() == text.len()) {
            return tokens_by(&|offset| sums.before(offset).0);
        }
        if let Some(ends) = self.ends(text, ids) {
            return tokens_by(&|offset| ends.partition_point(|&end| end < offset));
        }
        // The tokenizer has changed or lost characters. The text up to an offset has the ids of the
        // whole but for its last few, and the lengths of those tell where the offset is among them.
        let (mut head, width) = (Vec::new(), |id: &u32| self.spellings[*id as usize].len());
        let mut before = |offset: usize| {
            head.clear();
            encode(&text[..offset], &mut head)?;
            let mut whole = head.iter().zip(ids).take_while(|(a, b)| a == b).count();
            let mut bytes: usize = head[whole..].iter().map(width).sum();
            while let Some(next) =
                ids.get(whole).map(width).filter(|next| (1..=bytes).contains(next))
            {
                (whole, bytes) = (whole + 1, bytes - next);
            }
            Ok::<_, RecordError>((whole, bytes > 0))
        };
        let tokens = |span: &Range<usize>| {
            let ((first, _), (whole, has_part)) = (before(span.start)?, before(span.end)?);
            Ok(first..ids.len().min(whole + usize::from(has_part)))
        };
        spans.iter().map(tokens).collect()
    }

    /// Where each token ends, if together they spell the text. A tokenizer may add a space before a
    /// word, and may swallow white space.
    fn ends(&self, text: &str, ids: &[u32]) -> Option<Vec<usize>> {
        let (mut rest, mut ends) = (text.as_bytes(), Vec::with_capacity(ids.len()));
        for &id in ids {
            let token = &**self.spellings.get(id as usize)?;
            let word = token.strip_prefix(b" ").unwrap_or(token);
            rest = (rest.strip_prefix(token).or_else(|| rest.strip_prefix(word)))
                .or_else(|| rest.trim_ascii_start().strip_prefix(word))?;
            ends.push(text.len() - rest.len());
        }
        rest.trim_ascii().is_empty().then_some(ends)
    }
}

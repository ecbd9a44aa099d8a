//! The search for added tokens. Some are looked for in the raw text, and the rest once it is normal.

use aho_corasick::{AhoCorasick, AhoCorasickKind, Anchored, Input, MatchKind, StartKind, packed};
use tokenizers::pipeline::{PatternMatcher, Tokenizer, normalize_all};

pub struct AddedSearch {
    front: Tokenizer,
    /// For the raw text and for the normal one.
    shortcuts: [Shortcut; 2],
}

enum Shortcut {
    NoTokens,
    /// Every token starts with this byte. The library sets up a new search for each text, which takes
    /// longer than a short one does.
    FirstByte(u8),
    Indents(Box<IndentSearch>),
    None,
}

/// For tokens without options, of which some are runs of spaces, as in GPT-NeoX and ModernBERT. At each
/// indent the library would hash every length in turn.
struct IndentSearch {
    /// It finds the first two bytes of any token.
    starts: packed::Searcher,
    tokens: AhoCorasick,
    ids: Vec<u32>,
}

impl AddedSearch {
    pub fn new(front: &Tokenizer) -> Self {
        let shortcuts = [false, true].map(|it| Shortcut::of(front, it).unwrap_or(Shortcut::None));
        Self { front: front.clone(), shortcuts }
    }

    pub fn looks_in_normal_text(&self) -> bool {
        !matches!(self.shortcuts[1], Shortcut::NoTokens)
    }
}

impl PatternMatcher for AddedSearch {
    #[inline]
    fn extract_next(
        &self,
        text: &str,
        from: usize,
        is_normal: bool,
        split_special: bool,
    ) -> Option<((usize, usize), u32)> {
        let from = match &self.shortcuts[usize::from(is_normal)] {
            Shortcut::NoTokens => None,
            Shortcut::FirstByte(byte) => {
                memchr::memchr(*byte, &text.as_bytes()[from..]).and(Some(from))
            }
            Shortcut::Indents(search) => return search.next(text, from),
            Shortcut::None => Some(from),
        };
        self.front.get_added_vocabulary().extract_next(text, from?, is_normal, split_special)
    }
}

impl Shortcut {
    fn of(front: &Tokenizer, is_normal: bool) -> Option<Self> {
        let normalizers = if is_normal { front.get_normalizers() } else { &[] };
        let (mut ids, mut texts, mut has_options) = (Vec::new(), Vec::new(), false);
        let all = front.get_added_vocabulary().get_added_tokens_decoder();
        for (id, token) in all.filter(|(_, token)| token.normalized == is_normal) {
            let text = normalize_all(normalizers, &token.content).ok()?;
            has_options |= token.special || token.single_word || token.lstrip || token.rstrip;
            // Two such tokens may become the same.
            has_options |= text != token.content;
            ids.push(id);
            texts.push(text.into_owned().into_bytes());
        }
        let Some(first) = texts.first() else { return Some(Self::NoTokens) };
        if !has_options && texts.iter().any(|text| text.starts_with(b"  ")) {
            return IndentSearch::new(&texts, ids).map(|it| Self::Indents(it.into()));
        }
        let byte = first.first()?;
        texts.iter().all(|text| text.first() == Some(byte)).then_some(Self::FirstByte(*byte))
    }
}

impl IndentSearch {
    fn new(texts: &[Vec<u8>], ids: Vec<u32>) -> Option<Self> {
        let mut starts = Vec::from_iter(texts.iter().map(|text| text.get(..2).unwrap_or(text)));
        starts.sort_unstable();
        starts.dedup();
        let mut tokens = AhoCorasick::builder();
        tokens.match_kind(MatchKind::LeftmostLongest).start_kind(StartKind::Anchored);
        let tokens = tokens.kind(Some(AhoCorasickKind::DFA)).prefilter(false).build(texts).ok()?;
        Some(Self { starts: packed::Searcher::new(starts)?, tokens, ids })
    }

    fn next(&self, text: &str, mut from: usize) -> Option<((usize, usize), u32)> {
        loop {
            let start = self.starts.find_in(text, (from..text.len()).into())?.start();
            let rest = Input::new(text).range(start..).anchored(Anchored::Yes);
            if let Some(token) = self.tokens.find(rest) {
                return Some(((start, token.end()), self.ids[token.pattern().as_usize()]));
            }
            from = start + 1;
        }
    }
}

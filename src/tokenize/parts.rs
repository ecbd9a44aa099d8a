//! The ids that a part of a document's text has by itself, found from the whole document's ids.
//!
//! Working from ids serves raw, cached and prepared documents alike. It is also quick, as most
//! tokenizers start afresh at each word: only the words at a part's two ends are tokenized again.

use std::ops::Range;
use std::sync::Arc;

use super::engine::Engine;
use super::sums::SizeSums;
use super::tokenizer::Tokenizer;

/// A tokenizer that does not give this text back has lost case or white space.
const SAMPLE: &str = "def f(X):\n\treturn  X + 12 \n";

/// A character for private use, which no token joins with the next.
const LEAD: &str = "\u{e000}";

pub struct PartEncoder {
    tokenizer: Arc<Tokenizer>,
    spellings: Vec<Box<[u8]>>,
    shapes: Vec<TokenShape>,
    /// The characters that start in each token.
    characters: Vec<u16>,
    /// The ids of [`LEAD`], if the tokenizer puts a space before a text. A part then goes behind that
    /// character, since a space in the middle of a word or before an indent would change the text.
    lead: Vec<u32>,
}

#[derive(Clone, Copy)]
struct TokenShape {
    /// A special token counts as one character, and is never cut.
    is_special: bool,
    /// The text on each side of it and a space is tokenized as if the other were not there.
    ends_word: bool,
    starts_word: bool,
    starts_character: bool,
}

/// A place in a text: so many bytes into one of its tokens.
#[derive(Clone, Copy)]
pub struct TextPoint {
    token: usize,
    byte: usize,
}

impl TextPoint {
    pub fn before(token: usize) -> Self {
        Self { token, byte: 0 }
    }
}

fn starts_character(byte: &u8) -> bool {
    byte & 0xc0 != 0x80
}

impl PartEncoder {
    /// `None` unless the tokenizer's tokens spell the text that they were made of.
    pub fn new(tokenizer: Arc<Tokenizer>) -> Option<Self> {
        let engine = tokenizer.engine.as_ref()?;
        let spellings = engine.spellings();
        let mut joins_space = [!engine.parts_words_alike(); 256];
        for &[last, next] in spellings.iter().flat_map(|it| it.array_windows()) {
            joins_space[usize::from(last)] |= next == b' ';
        }
        let ends_word = |spelling: &[u8]| {
            let end = spelling.utf8_chunks().last().filter(|it| it.invalid().is_empty());
            let last = end.and_then(|it| it.valid().chars().next_back());
            last.is_some_and(|it| !it.is_whitespace() && !it.is_control())
                && !joins_space[usize::from(spelling[spelling.len() - 1])]
        };
        let shape = |spelling: &[u8]| TokenShape {
            is_special: false,
            ends_word: ends_word(spelling),
            starts_word: spelling.starts_with(b" "),
            starts_character: spelling.first().is_none_or(starts_character),
        };
        let mut shapes = Vec::from_iter(spellings.iter().map(|it| shape(it)));
        let count = |it: &[u8]| it.iter().filter(|byte| starts_character(byte)).count().try_into();
        let mut characters =
            Vec::from_iter(spellings.iter().map(|it| count(it).unwrap_or(u16::MAX)));
        for token in engine.added_tokens() {
            if token.is_special || tokenizer.controls.has(token.id) {
                (characters[token.id as usize], shapes[token.id as usize].is_special) = (1, true);
            }
        }
        let mut lead = Vec::new();
        engine.encode(LEAD, true, &mut lead).ok()?;
        if !spellings[*lead.first().unwrap_or(&0) as usize].starts_with(b" ") {
            lead.clear();
        }
        let encoder = Self { tokenizer, spellings, shapes, characters, lead };
        encoder.append_text(SAMPLE, &mut Vec::new()).map(|()| encoder)
    }

    pub fn is_special(&self, id: u32) -> bool {
        self.shape(id).is_special
    }

    pub fn starts_character(&self, id: u32) -> bool {
        self.shape(id).starts_character
    }

    /// Two places among some of a text's `tokens`. `choose` gets the number of their characters, and
    /// gives how many come before each place.
    pub fn points(
        &self,
        text: &[u32],
        tokens: Range<usize>,
        choose: impl FnOnce(u64) -> [u64; 2],
    ) -> [TextPoint; 2] {
        let sums = SizeSums::new(&text[tokens.clone()], &self.characters);
        choose(sums.total() as u64).map(|characters| {
            let (whole, before) = sums.before(characters as usize + 1);
            let token = tokens.start + whole;
            let spelling = text[..tokens.end].get(token).map(|&id| &self.spellings[id as usize]);
            let bytes = spelling.into_iter().flatten().enumerate();
            let start = bytes.filter(|it| starts_character(it.1)).nth(characters as usize - before);
            TextPoint { token, byte: start.map_or(0, |it| it.0) }
        })
    }

    /// Appends the ids of a part of a text, but for a run of the text's own tokens. Returns where in `out`
    /// that run belongs, and the run. `None` if the ids would not spell the part, as it has half a character
    /// or the tokenizer would change it.
    pub fn append(
        &self,
        text: &[u32],
        [from, to]: [TextPoint; 2],
        out: &mut Vec<u32>,
    ) -> Option<(usize, Range<usize>)> {
        let is_break = |&at: &usize| {
            let Some(&[last, next]) = text[at.saturating_sub(1)..].first_chunk().filter(|_| at > 0)
            else {
                return true;
            };
            let [last, next] = [last, next].map(|id| self.shape(id));
            last.is_special || next.is_special || (last.ends_word && next.starts_word)
        };
        let mut breaks = (from.token + usize::from(from.byte > 0)..=to.token).filter(is_break);
        let Some(first) = breaks.next() else {
            return self.append_anew(text, from, to, out).map(|()| (out.len(), 0..0));
        };
        let last = breaks.next_back().unwrap_or(first);
        self.append_anew(text, from, TextPoint::before(first), out)?;
        let kept = (out.len(), first..last);
        self.append_anew(text, TextPoint::before(last), to, out).map(|()| kept)
    }

    /// There must be no special token between the two points.
    fn append_anew(
        &self,
        text: &[u32],
        from: TextPoint,
        to: TextPoint,
        out: &mut Vec<u32>,
    ) -> Option<()> {
        let mut bytes = Vec::with_capacity(64);
        for &id in &text[from.token..to.token] {
            bytes.extend_from_slice(&self.spellings[id as usize]);
        }
        if to.byte > 0 {
            bytes.extend_from_slice(&self.spellings[text[to.token] as usize][..to.byte]);
        }
        self.append_text(str::from_utf8(&bytes[from.byte..]).ok()?, out)
    }

    /// Whatever special token `text` spells, it only quotes.
    fn append_text(&self, text: &str, out: &mut Vec<u32>) -> Option<()> {
        if text.is_empty() {
            return Some(());
        }
        let (start, controls) = (out.len(), &self.tokenizer.controls);
        let led = (!self.lead.is_empty()).then(|| [LEAD, text].concat());
        let whole = led.as_deref().unwrap_or(text);
        if self.engine().encode(whole, true, out).ok()?.into_iter().any(|id| controls.has(id)) {
            out.truncate(start);
            let offsets = controls.spelled_in(whole).offsets();
            self.tokenizer.encode_quoting(whole, Some(true), &offsets, out).ok()?;
        }
        if led.is_some() {
            out[start..].starts_with(&self.lead).then_some(())?;
            out.drain(start..start + self.lead.len());
        }
        let left = out[start..].iter().try_fold(text.as_bytes(), |left, &id| {
            left.strip_prefix(&*self.spellings[id as usize]).filter(|_| !self.is_special(id))
        });
        left?.is_empty().then_some(())
    }

    fn shape(&self, id: u32) -> TokenShape {
        self.shapes[id as usize]
    }

    fn engine(&self) -> &Engine {
        self.tokenizer.engine.as_ref().expect("it has given the spellings")
    }
}

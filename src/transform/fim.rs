//! Fill-in-the-middle: a text is cut at two characters, and its middle is moved to the end.

use std::ops::Range;
use std::sync::Arc;

use super::piece::{Lot, Piece};
use crate::cpu::vectorised;
use crate::error::{Result, error, fail};
use crate::frozen::FIM_SPARE_TOKENS;
use crate::job::{FimSettings, FimTokens, TokenSetting};
use crate::order::Purpose;
use crate::text::excerpt;
use crate::tokenize::{Frame, PartEncoder, TextPoint, Tokenizer};

/// A piece has room for at least this many tokens of text, which is two characters of any kind.
const LEAST_TEXT_TOKENS: usize = 8;

/// A piece's markers, and the words on each side of its cuts, seldom have more tokens than this.
const USUAL_NEW_TOKENS: usize = 64;

/// The markers of StarCoder, SantaCoder, Qwen and CodeGemma, DeepSeek, and CodeLlama.
const FAMILIES: [[&str; 3]; 5] = [
    ["<fim_prefix>", "<fim_suffix>", "<fim_middle>"],
    ["<fim-prefix>", "<fim-suffix>", "<fim-middle>"],
    ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"],
    ["<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"],
    CODE_LLAMA,
];
const CODE_LLAMA: [&str; 3] = ["▁<PRE>", "▁<SUF>", "▁<MID>"];
const CODE_LLAMA_END: &str = "▁<EOT>";

pub struct Fim {
    encoder: PartEncoder,
    markers: [u32; 3],
    /// The token that follows a middle, if that is not just the document's own ending.
    end_of_middle: Option<u32>,
    frame: Frame,
    spm_rate: f64,
    seq_len: usize,
}

/// A document's tokens without its frame.
struct Body<'a> {
    lot: Lot,
    text: &'a [u32],
    /// The document's token at which the text starts.
    first: u32,
    ending: &'a [u32],
}

impl Fim {
    pub fn new(tokenizer: &Arc<Tokenizer>, settings: &FimSettings, seq_len: u32) -> Result<Self> {
        let name = tokenizer.name_for("fim_rate cuts text and tokenizes the parts")?;
        let markers = match &settings.tokens {
            Some(tokens) => given_markers(tokenizer, name, tokens)?,
            None => own_markers(tokenizer, name)?,
        };
        let Some(encoder) = PartEncoder::new(tokenizer.clone()) else {
            fail!(
                Settings,
                "fim_rate needs a tokenizer whose tokens spell a text exactly, and {name:?} changes \
                 its case or its white space"
            );
        };
        let is_code_llama = tokenizer.token_id(CODE_LLAMA[2]) == Some(markers[2]);
        let end_of_middle = is_code_llama.then(|| tokenizer.token_id(CODE_LLAMA_END)).flatten();
        let frame = tokenizer.whole_frame();
        if frame.suffix.is_empty() {
            fail!(Settings, "fim_rate needs a token that ends each middle: set eos to one");
        }
        let (spm_rate, seq_len) = (settings.spm_rate, seq_len as usize);
        let fim = Self { encoder, markers, end_of_middle, frame, spm_rate, seq_len };
        let least = fim.overhead() + FIM_SPARE_TOKENS + LEAST_TEXT_TOKENS;
        if seq_len < least {
            fail!(Settings, "fim_rate needs a seq_len of {least} or more, to hold its markers");
        }
        Ok(fim)
    }

    /// The pieces of a document's `ids` from token `first` on, or none if it stays as it is. One that
    /// is `too_long` for a row is cut.
    pub fn pieces(&self, lot: Lot, first: u32, ids: &[u32], too_long: bool) -> Vec<Piece> {
        let [prefix, suffix, middle] = self.markers;
        let is_marker = |id: u32| (id == prefix) | (id == suffix) | (id == middle);
        let has_marker = vectorised(
            #[inline(always)]
            |_| ids.iter().fold(0, |found, &id| found | u32::from(is_marker(id))) != 0,
        );
        if has_marker {
            return Vec::new();
        }
        let framed = ids.strip_prefix(&*self.frame.prefix).unwrap_or(ids);
        let (text, ending) = match (framed.strip_suffix(&*self.frame.suffix), framed) {
            (Some(text), _) => (text, &*self.frame.suffix),
            // Token files may end their documents with another token than the job's.
            (None, [text @ .., last]) if self.encoder.is_special(*last) => {
                (text, std::slice::from_ref(last))
            }
            (None, text) => (text, &*self.frame.suffix),
        };
        let head = ids.len() - framed.len();
        let body = Body { lot, text, first: first + head as u32, ending };
        let room = self.seq_len - self.overhead() - FIM_SPARE_TOKENS;
        let (mut pieces, mut start, mut take) = (Vec::new(), 0, room);
        while start < text.len() {
            let end = match too_long && start + take < text.len() {
                true => self.end_of_character(text, start..start + take),
                false => text.len(),
            };
            let covered = if start == 0 { 0 } else { head + start }..if end == text.len() {
                ids.len()
            } else {
                head + end
            };
            let covers = first + covered.start as u32..first + covered.end as u32;
            let filled = self.fill(&body, start..end, covers.clone());
            let len = filled.as_ref().map_or(0, |it| it.len as usize);
            let excess = len.saturating_sub(self.seq_len);
            if too_long && (1..end - start).contains(&excess) {
                take = end - start - excess;
                continue;
            }
            match filled.filter(|_| excess == 0 && len >= covered.len()) {
                Some(filled) => pieces.push(filled),
                None if too_long => pieces.push(Piece::new(covers, ids[covered].to_vec())),
                None => {}
            }
            (start, take) = (end, room);
        }
        pieces
    }

    /// The last place within `tokens` or at their end that is between two characters.
    fn end_of_character(&self, text: &[u32], tokens: Range<usize>) -> usize {
        let is_end = |&end: &usize| self.encoder.starts_character(text[end]);
        (tokens.start + 1..=tokens.end).rfind(is_end).unwrap_or(tokens.end)
    }

    /// `None` if its parts would not spell the text of these `tokens`.
    fn fill(&self, body: &Body, tokens: Range<usize>, covers: Range<u32>) -> Option<Piece> {
        let (mut rng, encoder) = (body.lot.rng(Purpose::FimCuts, covers.start), &self.encoder);
        let [left, right] = encoder.points(body.text, tokens.clone(), |characters| {
            let (one, other) = (rng.below(characters + 1), rng.below(characters + 1));
            [one.min(other), one.max(other)]
        });
        let prefix = [TextPoint::before(tokens.start), left];
        let (middle, suffix) = ([left, right], [right, TextPoint::before(tokens.end)]);
        let after_markers: [&[_]; 3] = match rng.wins(self.spm_rate) {
            true => [&[], &[suffix], &[prefix, middle]],
            false => [&[prefix], &[suffix], &[middle]],
        };
        let (mut ids, mut kept) = (Vec::with_capacity(USUAL_NEW_TOKENS), Vec::new());
        ids.extend(&self.frame.prefix);
        for (marker, parts) in self.markers.into_iter().zip(after_markers) {
            ids.push(marker);
            for &part in parts {
                let (before, Range { start, end }) = encoder.append(body.text, part, &mut ids)?;
                kept.push((before, body.first + start as u32..body.first + end as u32));
            }
        }
        ids.extend(self.end_of_middle.iter().chain(body.ending));
        Some(Piece::new(covers, ids).with_kept(kept))
    }

    /// A piece's tokens that are not text.
    fn overhead(&self) -> usize {
        let Frame { prefix, suffix } = &self.frame;
        prefix.len() + self.markers.len() + usize::from(self.end_of_middle.is_some()) + suffix.len()
    }
}

fn given_markers(tokenizer: &Tokenizer, name: &str, tokens: &FimTokens) -> Result<[u32; 3]> {
    let size = tokenizer.vocab_size();
    let [prefix, suffix, middle] = tokens.each_ref().map(|token| match token {
        TokenSetting::Id(id) if *id < size => Ok(*id),
        TokenSetting::Id(id) => {
            Err(error!(Settings, "fim_tokens: {id} is outside the {size} ids of {name:?}"))
        }
        TokenSetting::Text(text) => tokenizer.token_id(text).ok_or_else(|| {
            let text = excerpt(text);
            error!(Settings, "fim_tokens: {text:?} is not one token of the tokenizer {name:?}")
        }),
    });
    let markers @ [prefix, suffix, middle] = [prefix?, suffix?, middle?];
    let Frame { prefix: before, suffix: after } = tokenizer.whole_frame();
    let is_of_frame = markers.iter().any(|id| before.contains(id) || after.contains(id));
    if prefix == suffix || prefix == middle || suffix == middle || is_of_frame {
        fail!(Settings, "fim_tokens must differ from each other, and from the BOS and the EOS");
    }
    Ok(markers)
}

fn own_markers(tokenizer: &Tokenizer, name: &str) -> Result<[u32; 3]> {
    let ids_of = |[prefix, suffix, middle]: [&str; 3]| {
        let id = |token| tokenizer.token_id(token);
        Some([id(prefix)?, id(suffix)?, id(middle)?])
    };
    let trouble = match Vec::from_iter(FAMILIES.into_iter().filter_map(ids_of))[..] {
        [markers] => return Ok(markers),
        [] => "no markers",
        _ => "several sets of markers",
    };
    fail!(
        Settings,
        "the tokenizer {name:?} has {trouble} for fill-in-the-middle that batchring knows: set \
         fim_tokens to those of the prefix, the suffix and the middle, in that order"
    )
}

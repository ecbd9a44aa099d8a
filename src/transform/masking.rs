//! Masking, as transformers' `DataCollatorForLanguageModeling` does it, on pieces with a frame each.

use std::ops::Range;

use super::piece::{Lot, Piece};
use crate::cpu::ones;
use crate::error::{Result, fail};
use crate::frozen::{MASKED_TENTHS, RANDOM_TENTHS};
use crate::order::Purpose;
use crate::tokenize::{Frame, Tokenizer};

pub struct Masking {
    frame: Frame,
    mask: u32,
    /// One for each id of the vocabulary.
    is_special: Vec<bool>,
    /// A token is chosen if its 16 random bits are below this.
    threshold: u64,
    /// The tokens of text that a piece has room for.
    room: usize,
}

impl Masking {
    pub fn new(tokenizer: &Tokenizer, rate: f64, seq_len: u32) -> Result<Self> {
        tokenizer.name_for("objective \"masked\" needs the mask token and the frame")?;
        let tokens = tokenizer.mask_tokens().expect("a masked job's tokenizer has them");
        let frame = tokenizer.whole_frame();
        let framing = frame.prefix.len() + frame.suffix.len();
        if seq_len as usize <= framing {
            fail!(Settings, "seq_len must be above the {framing} tokens around each text");
        }
        let mut is_special = vec![false; tokenizer.vocab_size() as usize];
        tokens.special.iter().for_each(|&id| is_special[id as usize] = true);
        let (threshold, room) = ((rate * 65536.0).ceil() as u64, seq_len as usize - framing);
        Ok(Self { frame, mask: tokens.mask, is_special, threshold, room })
    }

    /// The pieces of a document's `ids` from token `first` on. Token ids may come without a frame.
    pub fn pieces(&self, lot: Lot, first: u32, ids: &[u32]) -> Vec<Piece> {
        let framed = ids.strip_prefix(&*self.frame.prefix).unwrap_or(ids);
        let text = framed.strip_suffix(&*self.frame.suffix).unwrap_or(framed);
        let head = ids.len() - framed.len();
        let piece = |start: usize| {
            let end = text.len().min(start + self.room);
            let from = if start == 0 { 0 } else { head + start };
            let to = if end == text.len() { ids.len() } else { head + end };
            self.piece(lot, first + from as u32..first + to as u32, &text[start..end])
        };
        (0..text.len().max(1)).step_by(self.room).map(piece).collect()
    }

    fn piece(&self, lot: Lot, covers: Range<u32>, text: &[u32]) -> Piece {
        let Frame { prefix, suffix } = &self.frame;
        let mut ids = [prefix, text, suffix].concat();
        let [mut choices, mut fates] =
            [Purpose::MaskChoices, Purpose::MaskFates].map(|it| lot.rng(it, covers.start));
        let mut originals =
            Vec::with_capacity(((text.len() as u64 * self.threshold) >> 16) as usize + 16);
        for (first, tokens) in (prefix.len()..).step_by(64).zip(text.chunks(64)) {
            // A branch on each token's draw would be guessed wrong all the time.
            let mut chosen = 0;
            for at in (0..tokens.len()).step_by(4) {
                let bits = choices.next();
                let is_chosen = |lane: usize| (bits >> (16 * lane)) & 0xffff < self.threshold;
                chosen |=
                    (0..4).fold(0, |all, lane| all | u64::from(is_chosen(lane)) << lane) << at;
            }
            for at in ones(chosen & (u64::MAX >> (64 - tokens.len()))) {
                let id = tokens[at];
                if self.is_special[id as usize] {
                    continue;
                }
                originals.push(((first + at) as u32, id));
                ids[first + at] = match fates.below(10) {
                    tenth if tenth < MASKED_TENTHS => self.mask,
                    tenth if tenth < MASKED_TENTHS + RANDOM_TENTHS => {
                        fates.below(self.is_special.len() as u64) as u32
                    }
                    _ => id,
                };
            }
        }
        let mut piece = Piece::new(covers, ids);
        piece.originals = Some(originals);
        piece
    }
}

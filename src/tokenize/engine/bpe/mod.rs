//! Byte-level BPE, the model of GPT-2, Llama 3, Qwen and most others.
//!
//! It gives the ids of the library's model, which takes whatever `Bpe::new` refuses. It is here
//! because the library merges one word at a time and takes a second to load a large vocabulary.

mod file;
mod long_piece;
mod merge;
mod pairs;
mod strings;
#[cfg(test)]
mod tests;
mod vocab;

use serde_json::Value;

use super::alphabet;
use super::words::{IdLists, Words};
pub use file::BpeFile;
use file::{Merges, Tokens};
use merge::Merger;
use pairs::{NO_RANK, NO_TOKEN, Pair, PairTable};
use strings::Strings;
use vocab::Vocab;

pub struct Bpe {
    pub vocab: Vocab,
    pairs: PairTable,
    /// For each rank, the token that its merge makes.
    products: Vec<u32>,
    /// `NO_TOKEN` for a byte that the vocabulary lacks.
    byte_tokens: [u32; 256],
    has_all_bytes: bool,
    /// For two bytes as a little-endian number, the merger's first entry for them.
    first_choices: Box<[u32; 1 << 16]>,
    /// `ignore_merges`: a word that is in the vocabulary is that token, whatever it would merge to.
    takes_whole_words: bool,
}

#[derive(Default)]
pub struct BpeScratch {
    merger: Merger,
    spelled: Strings,
    /// For each word, the token that it is taken as without merging.
    whole: Vec<Option<u32>>,
}

impl Bpe {
    /// `None` for a model with unusual `options`, or a faulty one.
    pub fn new(options: &Value, tokens: Tokens, Merges(sides): Merges) -> Option<Self> {
        let has_affix = ["continuing_subword_prefix", "end_of_word_suffix"]
            .iter()
            .any(|key| options[key].as_str().is_some_and(|affix| !affix.is_empty()));
        let merge_count = sides.count() / 2;
        if has_affix || options["byte_fallback"] == true || merge_count >= NO_RANK as usize {
            return None;
        }
        let vocab = Vocab::new(tokens)?;
        let byte_tokens = std::array::from_fn(|byte| {
            vocab.id(alphabet::char_of(byte as u8).encode_utf8(&mut [0; 4])).unwrap_or(NO_TOKEN)
        });
        let has_all_bytes =
            alphabet::utf8_bytes().all(|it| byte_tokens[usize::from(it)] != NO_TOKEN);
        let uses_unknown = |token| !has_all_bytes || vocab.id(token).is_none();
        let takes_whole_words = options["ignore_merges"] == true;
        // The library also takes a word for a token that spells it outside the alphabet.
        if options["unk_token"].as_str().is_some_and(uses_unknown)
            || (takes_whole_words && !vocab.tokens().all(alphabet::can_spell))
        {
            return None;
        }

        let mut pairs = PairTable::with_room_for(merge_count).ok()?;
        let products = vocab.ids_of(merge_count, |rank| sides.joined(2 * rank, 2));
        let mut products: Vec<_> = products.collect::<Option<_>>()?;
        let mut first_choices = vec![Self::CUT; 1 << 16];
        let ids_of_sides: Vec<_> =
            vocab.ids_of(sides.count(), |at| sides.get(at)).collect::<Option<_>>()?;
        for (rank, &ids) in ids_of_sides.as_chunks::<2>().0.iter().enumerate() {
            let (left, right) = (sides.get_str(2 * rank), sides.get_str(2 * rank + 1));
            pairs.insert(Pair::of(ids[0], ids[1]), rank as u32);

            let bytes = [left.chars().next_back()?, right.chars().next()?].map(alphabet::byte_of);
            let choice = &mut first_choices[usize::from(u16::from_le_bytes(bytes))];
            *choice = match ids == bytes.map(|byte| byte_tokens[usize::from(byte)]) {
                true => Self::choice_of(rank as u32),
                false => Self::choice_of(NO_RANK).min(*choice),
            };
        }
        // The merger prefetches this entry for a piece that has no merge left.
        products.push(NO_TOKEN);
        let first_choices = first_choices.try_into().ok()?;
        Some(Self {
            vocab,
            pairs,
            products,
            byte_tokens,
            has_all_bytes,
            first_choices,
            takes_whole_words,
        })
    }

    /// Adds a list of ids for each of the words that have these `indices`.
    pub fn encode(
        &self,
        words: &Words,
        indices: &[u32],
        BpeScratch { merger, spelled, whole }: &mut BpeScratch,
        lists: &mut IdLists,
    ) {
        let words = indices.iter().map(|&index| words.word(index as usize));
        whole.clear();
        if self.takes_whole_words {
            spelled.clear();
            words.clone().for_each(|word| spelled.push_spelled(word));
            whole.extend(self.vocab.ids_of(indices.len(), |at| spelled.get(at)));
        }
        whole.resize(indices.len(), None);
        merger.clear();
        for (word, token) in words.zip(whole.iter()) {
            merger.push_word(self, if token.is_some() { &[] } else { word });
        }
        merger.merge(self);
        for (at, token) in whole.iter().enumerate() {
            lists.ids.extend(*token);
            merger.append_ids(at, &mut lists.ids);
            lists.end_list();
        }
    }

    #[inline(always)]
    fn token_of(&self, byte: u8) -> u32 {
        self.byte_tokens[usize::from(byte)]
    }

    #[inline(always)]
    fn first_choice(&self, bytes: [u8; 2]) -> u32 {
        self.first_choices[usize::from(u16::from_le_bytes(bytes))]
    }
}

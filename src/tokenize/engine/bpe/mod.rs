//! Byte-level BPE, the model of GPT-2, Llama 3, Qwen and most others.
//!
//! It gives the ids of the library's model, which takes whatever `Bpe::new` refuses. It is here
//! because the library merges one word at a time and takes a second to load a large vocabulary.

mod file;
mod long_piece;
mod merge;
mod pairs;
mod tables;
#[cfg(test)]
mod tests;
mod vocab;

use serde_json::Value;

use super::alphabet;
use super::strings::Strings;
use super::words::{IdLists, Words};
pub use file::BpeFile;
use file::{Merges, Tokens};
use merge::Merger;
use tables::MergeTables;
use vocab::Vocab;

pub struct Bpe {
    pub vocab: Vocab,
    tables: MergeTables,
    /// Under `ignore_merges`, a word that is in the vocabulary is that token, whatever it would
    /// merge to.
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
    /// Returns `None` for a model that is faulty or has unusual `options`.
    pub fn new(options: &Value, tokens: Tokens, merges: Merges) -> Option<Self> {
        let has_affix = ["continuing_subword_prefix", "end_of_word_suffix"]
            .iter()
            .any(|key| options[key].as_str().is_some_and(|affix| !affix.is_empty()));
        if has_affix || options["byte_fallback"] == true {
            return None;
        }
        let vocab = Vocab::new(tokens)?;
        let tables = MergeTables::new(&vocab, merges)?;
        let takes_whole_words = options["ignore_merges"] == true;
        // The library also takes a word for a token that spells it outside the alphabet.
        if (options["unk_token"].is_string() && !tables.has_all_bytes)
            || (takes_whole_words && !vocab.tokens().all(alphabet::can_spell))
        {
            return None;
        }
        Some(Self { vocab, tables, takes_whole_words })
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
            merger.push_word(&self.tables, if token.is_some() { &[] } else { word });
        }
        merger.merge(&self.tables);
        for (at, token) in whole.iter().enumerate() {
            lists.ids.extend(*token);
            merger.append_ids(at, &mut lists.ids);
            lists.end_list();
        }
    }
}

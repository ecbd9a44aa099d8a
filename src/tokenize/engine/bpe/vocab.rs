//! Tokens by their spelling and by their id.

use super::file::Tokens;
use super::pairs::NO_TOKEN;
use crate::cpu::prefetch;
use crate::tokenize::engine::strings::Strings;

const VACANT: u32 = u32::MAX;

pub struct Vocab {
    tokens: Strings,
    ids: Vec<u32>,
    /// For each id, the index of its token or `VACANT`.
    by_id: Vec<u32>,
    /// A hash table that is at most half full. An entry has the upper half of a token's hash, and
    /// the token's index.
    by_spelling: Vec<(u32, u32)>,
    hasher: ahash::RandomState,
}

impl Vocab {
    /// Returns `None` if a token is empty, a token or an id comes twice, or an id is too high to
    /// merge.
    pub fn new(Tokens(tokens, ids): Tokens) -> Option<Self> {
        let highest = ids.iter().copied().max().filter(|&id| id < NO_TOKEN)?;
        let mut vocab = Self {
            by_id: vec![VACANT; highest as usize + 1],
            by_spelling: vec![(0, VACANT); (2 * ids.len()).next_power_of_two()],
            hasher: ahash::RandomState::new(),
            tokens,
            ids,
        };
        for (index, &id) in vocab.ids.iter().enumerate() {
            let token = vocab.tokens.get(index);
            let (slot, tag) = vocab.slot_of(token, vocab.hash(token));
            let by_id = &mut vocab.by_id[id as usize];
            if token.is_empty() || vocab.by_spelling[slot].1 != VACANT || *by_id != VACANT {
                return None;
            }
            (*by_id, vocab.by_spelling[slot]) = (index as u32, (tag, index as u32));
        }
        Some(vocab)
    }

    #[inline]
    fn hash(&self, token: &[u8]) -> u64 {
        self.hasher.hash_one(token)
    }

    /// The slot that has `token` or would get it, and the half of its hash that is kept there.
    #[inline]
    fn slot_of(&self, token: &[u8], hash: u64) -> (usize, u32) {
        let last = self.by_spelling.len() - 1;
        let (mut slot, tag) = (hash as usize & last, (hash >> 32) as u32);
        loop {
            let (found, index) = self.by_spelling[slot];
            if index == VACANT || (found == tag && self.tokens.get(index as usize) == token) {
                return (slot, tag);
            }
            slot = (slot + 1) & last;
        }
    }

    pub fn id(&self, token: &str) -> Option<u32> {
        self.id_with_hash(token.as_bytes(), self.hash(token.as_bytes()))
    }

    #[inline]
    fn id_with_hash(&self, token: &[u8], hash: u64) -> Option<u32> {
        self.ids.get(self.by_spelling[self.slot_of(token, hash).0].1 as usize).copied()
    }

    /// The ids of the strings that `string` gives for 0 to `count`. The waits for memory overlap.
    pub fn ids_of<'a>(
        &self,
        count: usize,
        string: impl Fn(usize) -> &'a [u8],
    ) -> impl Iterator<Item = Option<u32>> {
        const TOGETHER: usize = 32;
        let mut hashes = [0; TOGETHER];
        (0..count).map(move |index| {
            if index % TOGETHER == 0 {
                for (hash, later) in hashes.iter_mut().zip(index..count) {
                    *hash = self.hash(string(later));
                    prefetch(&self.by_spelling[*hash as usize & (self.by_spelling.len() - 1)]);
                }
            }
            self.id_with_hash(string(index), hashes[index % TOGETHER])
        })
    }

    pub fn token(&self, id: u32) -> Option<&str> {
        let index = *self.by_id.get(id as usize).filter(|&&index| index != VACANT)?;
        Some(self.tokens.get_str(index as usize))
    }

    pub fn tokens(&self) -> impl Iterator<Item = &str> {
        self.tokens.iter()
    }

    pub fn count(&self) -> usize {
        self.tokens.count()
    }

    pub fn highest_id(&self) -> u32 {
        self.by_id.len() as u32 - 1
    }
}

//! The rank of the merge that joins two tokens. The lowest rank merges first.

use crate::tokenize::engine::huge_table::HugeTable;

const ID_BITS: u32 = 21;
const RANK_BITS: u32 = 64 - 2 * ID_BITS;

/// This is higher than every id.
pub const NO_TOKEN: u32 = (1 << ID_BITS) - 1;
/// The rank of a pair that no merge joins.
pub const NO_RANK: u32 = (1 << RANK_BITS) - 1;

/// The entries of one cache line, filled from the first. An entry is a pair and its rank, inverted
/// so that new memory is vacant.
type PairBucket = [u64; 8];
/// At this load one bucket in fifty is full, and sends a search on to the next.
const PAIRS_A_BUCKET: usize = 3;

/// Two ids, shifted past a rank.
#[derive(Clone, Copy, Default)]
pub struct TokenPair(u64);

impl TokenPair {
    /// A pair that no merge joins.
    pub const NONE: Self = Self::of(NO_TOKEN, NO_TOKEN);

    #[inline(always)]
    pub const fn of(left: u32, right: u32) -> Self {
        Self(((left as u64) << ID_BITS | right as u64) << RANK_BITS)
    }
}

pub struct PairTable(HugeTable<PairBucket>);

#[derive(Clone, Copy)]
pub struct Ranks<'a>(&'a [PairBucket]);

impl PairTable {
    pub fn with_room_for(pairs: usize) -> Self {
        Self(HugeTable::zeroed(pairs / PAIRS_A_BUCKET + 1))
    }

    /// A pair that is listed twice has its later rank, as in `tokenizers`.
    pub fn insert(&mut self, pair: TokenPair, rank: u32) {
        let home = self.ranks().home(pair);
        let entries = self.0.as_flattened_mut();
        let (before, from_home) = entries.split_at_mut(home * size_of::<PairBucket>() / 8);
        let is_free = |entry: &&mut u64| **entry == 0 || (!**entry ^ pair.0) >> RANK_BITS == 0;
        let entry = from_home.iter_mut().chain(before).find(is_free).expect("there is room");
        *entry = !(pair.0 | u64::from(rank));
    }

    pub fn ranks(&self) -> Ranks<'_> {
        Ranks(&self.0)
    }
}

impl Ranks<'_> {
    /// The bucket at which the search for `pair` starts.
    #[inline(always)]
    fn home(self, pair: TokenPair) -> usize {
        let hash = (pair.0 >> RANK_BITS).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32;
        ((hash * self.0.len() as u64) >> 32) as usize
    }

    #[inline(always)]
    pub fn prefetch(self, pair: TokenPair) {
        crate::cpu::prefetch(&self.0[self.home(pair)]);
    }

    #[inline(always)]
    pub fn of(self, pair: TokenPair) -> u32 {
        let mut at = self.home(pair);
        loop {
            let bucket = &self.0[at];
            // At most one entry is this pair's. Without one, the result is a vacant entry's rank.
            let if_ours = |entry: u64| if (entry ^ !pair.0) >> RANK_BITS == 0 { entry } else { 0 };
            let found = bucket.iter().fold(0, |found, &entry| found | if_ours(entry));
            if (bucket[bucket.len() - 1] == 0) | (found != 0) {
                return !found as u32 & NO_RANK;
            }
            at = (at + 1) % self.0.len();
        }
    }
}

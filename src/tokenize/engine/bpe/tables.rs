//! A model's merges, in the forms in which they are looked up.

use super::file::Merges;
use super::pairs::{NO_RANK, NO_TOKEN, PairTable, TokenPair};
use super::vocab::Vocab;
use crate::tokenize::engine::alphabet;
use crate::tokenize::engine::huge_table::HugeTable;
use crate::tokenize::engine::strings::Strings;

/// A choice is a merge's rank, above this many bits for its position in a piece.
pub const POSITION_BITS: u32 = 8;
/// This stands in place of a choice between two bytes that no merge joins.
pub const CUT: u32 = u32::MAX;

pub struct MergeTables {
    pub pairs: PairTable,
    /// For each rank, the token that its merge makes.
    pub products: HugeTable<u32>,
    /// For each byte, its token, or `NO_TOKEN` if the vocabulary lacks it.
    byte_tokens: [u32; 256],
    pub has_all_bytes: bool,
    /// For two bytes as a little-endian number, the choice that merges them. Its rank is `NO_RANK` if
    /// they merge only as the ends of longer tokens.
    first_choices: HugeTable<u32>,
}

impl MergeTables {
    /// Returns `None` if there are too many merges, or if the vocabulary lacks a token of one.
    pub fn new(vocab: &Vocab, Merges(sides): Merges) -> Option<Self> {
        let merge_count = sides.count() / 2;
        if merge_count >= NO_RANK as usize {
            return None;
        }
        let byte_tokens = std::array::from_fn(|byte| {
            vocab.id(alphabet::char_of(byte as u8).encode_utf8(&mut [0; 4])).unwrap_or(NO_TOKEN)
        });
        let has_all_bytes =
            alphabet::utf8_bytes().all(|it| byte_tokens[usize::from(it)] != NO_TOKEN);

        let find_products = || {
            // The merger prefetches the last entry for a piece that has no merge left.
            let mut products = HugeTable::zeroed(merge_count + 1);
            let joined = vocab.ids_of(merge_count, |rank| sides.joined(2 * rank, 2));
            for (product, id) in products.iter_mut().zip(joined) {
                *product = id?;
            }
            Some(products)
        };
        // Every worker waits for the tables, so a second core is free.
        let (products, (pairs, first_choices)) = std::thread::scope(|scope| {
            let products = scope.spawn(find_products);
            let ranks = rank_pairs(vocab, &sides, &byte_tokens);
            Some((products.join().expect("it does not panic")?, ranks?))
        })?;
        Some(Self { pairs, products, byte_tokens, has_all_bytes, first_choices })
    }

    #[inline(always)]
    pub fn token_of(&self, byte: u8) -> u32 {
        self.byte_tokens[usize::from(byte)]
    }

    /// The choice for each byte and the one after it.
    #[inline(always)]
    pub fn first_choices(&self, bytes: &[u8]) -> impl Iterator<Item = u32> {
        let choices = &self.first_choices[..1 << 16];
        bytes.array_windows().map(move |&pair| choices[usize::from(u16::from_le_bytes(pair))])
    }
}

/// The `pairs` and the `first_choices` of the merges that have these `sides`.
fn rank_pairs(
    vocab: &Vocab,
    sides: &Strings,
    byte_tokens: &[u32; 256],
) -> Option<(PairTable, HugeTable<u32>)> {
    const PREFETCHED_PAIRS: usize = 16;
    let ids: Vec<_> = vocab.ids_of(sides.count(), |at| sides.get(at)).collect::<Option<_>>()?;
    let (ids, mut texts) = (ids.as_chunks::<2>().0, sides.iter());
    let mut pairs = PairTable::with_room_for(ids.len());
    let mut first_choices = HugeTable::zeroed(1 << 16);
    first_choices.fill(CUT);
    for (rank, &[left, right]) in ids.iter().enumerate() {
        if let Some(&[left, right]) = ids.get(rank + PREFETCHED_PAIRS) {
            pairs.ranks().prefetch(TokenPair::of(left, right));
        }
        pairs.insert(TokenPair::of(left, right), rank as u32);

        let inner = [texts.next()?.chars().next_back()?, texts.next()?.chars().next()?];
        let bytes = inner.map(alphabet::byte_of);
        let choice = &mut first_choices[usize::from(u16::from_le_bytes(bytes))];
        *choice = match [left, right] == bytes.map(|byte| byte_tokens[usize::from(byte)]) {
            true => (rank as u32) << POSITION_BITS,
            false => (NO_RANK << POSITION_BITS).min(*choice),
        };
    }
    Some((pairs, first_choices))
}

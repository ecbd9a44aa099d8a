use super::*;
use crate::order::{Purpose, Rng};

/// Any number of ids, from none, that depend on every byte.
fn ids_of(word: &[u8], vocab_size: u32, most: u32) -> impl Iterator<Item = u32> {
    let hash = word.iter().fold(7u32, |hash, &byte| hash.wrapping_mul(31) ^ u32::from(byte));
    (0..hash % (most + 1)).map(move |at| (hash / (at + 1)) % vocab_size)
}

/// Words of all lengths, with NULs, that often repeat and often differ in one byte.
fn words(rng: &mut Rng, longest: u64) -> Words {
    let mut words = Words::default();
    for _ in 0..rng.below(400) {
        let longest = [4, 20, 30, longest][rng.below(4) as usize];
        let mut word = vec![0; rng.below(longest + 1) as usize];
        let odd = rng.below(word.len() as u64 + 1) as usize;
        word.get_mut(odd).into_iter().for_each(|byte| *byte = rng.below(30) as u8 * 8);
        words.push(&word);
    }
    words
}

/// Returns the number of words that the model was asked for.
fn check(cache: &WordCache, vocab_size: u32, seed: u64, longest: u64, most_ids: u32) -> usize {
    let (mut rng, mut lookups, mut asked) =
        (Rng::new(seed, Purpose::Rows, &[]), Lookups::default(), 0);
    for _ in 0..100 {
        let (words, mut ids) = (words(&mut rng, longest), Vec::new());
        let ids_at = |index| ids_of(words.word(index), vocab_size, most_ids);
        let model = |indices: &[u32], lists: &mut IdLists| {
            asked += indices.len();
            for &index in indices {
                lists.ids.extend(ids_at(index as usize));
                lists.end_list();
            }
            Ok(())
        };
        let batch = words.count() / 3..words.count();
        cache.look_up(&words, batch.clone(), &mut lookups, model).unwrap();
        cache.append(&lookups, 0..batch.len(), &mut ids);
        assert_eq!(ids, batch.flat_map(ids_at).collect::<Vec<_>>());
    }
    asked
}

#[test]
fn threads_get_the_right_ids_while_they_replace_each_others_words() {
    for vocab_size in [1 << 16, u32::MAX] {
        let cache = &WordCache::with_bytes(vocab_size, 4096, 8192).unwrap();
        std::thread::scope(|scope| {
            for seed in 0..4 {
                scope.spawn(move || check(cache, vocab_size, seed, 300, 40));
            }
        });
    }
}

#[test]
fn one_thread_finds_the_words_that_another_has_stored() {
    for vocab_size in [1 << 16, u32::MAX] {
        // The tables are so large that few words meet in a pair of slots.
        let cache = WordCache::with_bytes(vocab_size, 1 << 28, 1 << 28).unwrap();
        let [first, _, third] = [0; 3].map(|seed| check(&cache, vocab_size, seed, 96, 6));
        assert!(first > 4000 && third < first / 50, "{first} and then {third}");
    }
}

#[test]
fn a_word_that_came_again_outlasts_any_number_that_did_not() {
    let table = SharedTable::<SHORT_CELLS>::new(4096).unwrap();
    let word = |byte| [byte; crate::tokenize::engine::words::READABLE_BYTES];
    let has =
        |byte| table.slots().get::<SHORT_KEY>(0, (&word(byte), 5), &mut [0; SHORT_CELLS]).is_some();
    table.slots().set(0, (&word(0), 5), 1, &[7]);
    assert!(has(0));
    (1..200).for_each(|byte| table.slots().set(0, (&word(byte), 5), 1, &[7]));
    assert_eq!([0, 198, 199].map(has), [true, false, true]);
}

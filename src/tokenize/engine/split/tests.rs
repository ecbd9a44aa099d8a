//! Our splitter against the pre-tokenizers of `tokenizers`, with and without vector instructions.

use proptest::prelude::*;
use serde_json::json;
use tokenizers::pipeline::PreTokenize;

use super::*;
use crate::tokenize::engine::load::pre_tokenizer_of;
use crate::tokenize::engine::unicode::{as_of_16, without_long_s};

fn library_splitters() -> [(Pattern, Step); 4] {
    let split =
        |regex| json!({"type": "Split", "pattern": {"Regex": regex}, "behavior": "Isolated"});
    [
        (Pattern::Gpt2, vec![split(GPT2)]),
        (Pattern::SmolLm2, vec![json!({"type": "Digits", "individual_digits": true}), split(GPT2)]),
        (Pattern::Llama3, vec![split(CL100K)]),
        (Pattern::Qwen, vec![split(&llama_3_with(""))]),
    ]
    .map(|(pattern, steps)| (pattern, pre_tokenizer_of(steps).unwrap()))
}

fn check(text: &str) {
    thread_local!(static LIBRARY: [(Pattern, Step); 4] = library_splitters());
    LIBRARY.with(|splitters| {
        for (pattern, library) in splitters {
            let seen = without_long_s(as_of_16(text, *pattern == Pattern::SmolLm2));
            let mut spans = Vec::new();
            library.pre_tokenize(&seen, &mut Default::default(), &mut spans).unwrap();
            let expected: Vec<_> = spans.iter().map(|span| &text[span.range()]).collect();
            for avx2 in [None, vectorised(|avx2| avx2)] {
                let mut words = Words::default();
                words.push(b"an earlier word");
                pattern.split_with(avx2, text, &mut Starts::default(), &mut words);
                let word = |index| str::from_utf8(words.word(index)).unwrap();
                let found: Vec<_> = (1..words.count()).map(word).collect();
                assert_eq!(found, expected, "{pattern:?}");
            }
        }
    });
}

/// These cover each class in each length in bytes, and every character that a rule names.
const PIECES: [&str; 34] = [
    " ",
    " ",
    " ",
    "\n",
    "\n",
    "\r",
    "\t",
    "\x0b",
    "\u{85}",
    "\u{a0}",
    "\u{3000}",
    "a",
    "é",
    "語",
    "𐐷",
    "7",
    "²",
    "３",
    "𝟗",
    "\u{11de0}",
    "!",
    "\0",
    "\u{301}",
    "’",
    "😀",
    "'",
    "'",
    "'s",
    "'T",
    "'re",
    "'Ve",
    "'ll",
    "'l",
    "ſ",
];

#[test]
fn the_usual_pre_tokenizers_are_recognised() {
    for (pattern, library) in library_splitters() {
        let Step::Sequence(steps) = library else { panic!("it is a sequence") };
        assert_eq!(Pattern::of(steps.pre_tokenizers()), Some(pattern));
    }
}

#[test]
fn every_code_point_has_the_class_that_the_library_gives_it() {
    let chars: Vec<_> = ('\0'..=char::MAX).collect();
    let (all, later) = chars.split_at(chars.partition_point(|&char| char < '\u{40000}'));
    // No two classes are cut alike both after a letter and before a symbol or themselves.
    for chars in all.chunks(512) {
        check(&chars.iter().flat_map(|&char| ['a', char, char, '!']).collect::<String>());
    }
    // No later character has a class, so any that had one would cut this run.
    check(&later.iter().collect::<String>());
}

#[test]
fn any_three_pieces_are_cut_alike_across_the_end_of_a_mask() {
    let mut text = String::new();
    for (at, (one, two)) in PIECES.iter().flat_map(|one| PIECES.map(|two| (one, two))).enumerate() {
        text.clear();
        for (shift, three) in PIECES.iter().enumerate() {
            let filler = 64 - (text.len() + (at + shift) % 6) % 64;
            text.extend(["x".repeat(filler).as_str(), one, two, three]);
        }
        check(&text);
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 1000, ..crate::testing::seeded() })]

    #[test]
    fn runs_of_pieces_are_cut_alike(
        runs in prop::collection::vec((0..PIECES.len(), prop_oneof![30 => 1..3usize, 1 => 3..140usize]), 0..80),
    ) {
        check(&runs.iter().map(|&(piece, times)| PIECES[piece].repeat(times)).collect::<String>());
    }

    #[test]
    fn any_characters_are_cut_alike(chars in prop::collection::vec(any::<char>(), 0..100)) {
        check(&String::from_iter(chars));
    }
}

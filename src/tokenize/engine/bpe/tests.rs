//! Our model against that of `tokenizers`.

use proptest::prelude::*;
use serde_json::{Map, json};

use super::pairs::NO_TOKEN;
use super::*;
use crate::tokenize::engine::{Engine, own_model};

const LETTERS: [char; 5] = ['a', 'b', ' ', 'é', '語'];

/// Each of `picks` merges two tokens that exist by then. `moves` then put merges before those that
/// make their sides, as no trainer does. The byte `lacking` has no token.
fn definition(
    picks: &[[usize; 2]],
    moves: &[[usize; 2]],
    lacking: Option<u8>,
    ignore_merges: bool,
) -> Value {
    let spell = |byte| alphabet::char_of(byte).to_string();
    let is_known = |byte: &u8| Some(*byte) != lacking;
    let mut tokens: Vec<_> =
        String::from_iter(LETTERS).bytes().filter(is_known).map(spell).collect();
    let mut merges = Vec::new();
    for pick in picks {
        let sides = pick.map(|at| tokens[at % tokens.len()].clone());
        tokens.extend(Some(sides.concat()).filter(|token| token.len() < 600));
        merges.extend((tokens.last() == Some(&sides.concat())).then_some(sides));
    }
    for [from, to] in moves.iter().map(|it| it.map(|at| at % merges.len())).collect::<Vec<_>>() {
        merges.swap(from, to);
    }
    let mut vocab = Map::new();
    // No merge makes the last one.
    for token in (0..=255).filter(is_known).map(spell).chain(tokens).chain(["bab".to_owned()]) {
        let id = 3 * vocab.len();
        vocab.entry(token).or_insert(id.into());
    }
    json!({
        "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": false, "use_regex": false},
        "model": {"type": "BPE", "vocab": vocab, "merges": merges, "ignore_merges": ignore_merges},
    })
}

fn own_engine(json: &Value) -> Option<Engine> {
    let (json, model) = own_model(serde_json::from_str(&json.to_string()).ok()?)?;
    Engine::with_own_model(&json, model)
}

fn ids_of(engine: &Engine, texts: &[String]) -> Vec<Vec<u32>> {
    let mut lists = IdLists::default();
    engine.encode_each(texts.iter().map(String::as_str), false, &mut lists).unwrap();
    lists.iter().map(Vec::from).collect()
}

fn word() -> impl Strategy<Value = String> {
    let letter = prop_oneof![40 => prop::sample::select(&LETTERS[..]), 1 => any::<char>()];
    let run = (prop::collection::vec(letter, 1..4), prop_oneof![9 => 1..3usize, 1 => 3..300usize]);
    let spell = |(letters, times): (Vec<char>, _)| String::from_iter(letters).repeat(times);
    prop::collection::vec(run.prop_map(spell), 0..6).prop_map(|runs| runs.concat())
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 60, ..crate::testing::seeded() })]

    #[test]
    fn any_merges_give_the_librarys_ids(
        picks in prop::collection::vec(prop_oneof![[0..8usize, 0..8usize], [0..999usize, 0..999usize]], 1..200),
        moves in prop::collection::vec([0..999usize, 0..999usize], 0..4),
        lacking in prop::option::weighted(0.3, prop::sample::select(&[b' ', 0xa9][..])),
        ignore_merges: bool,
        mut words in prop::collection::vec(word(), 0..120),
    ) {
        words.push("bab".to_owned());
        let json = definition(&picks, &moves, lacking, ignore_merges);
        let library = Engine::load(json.clone()).unwrap();
        prop_assert_eq!(ids_of(&own_engine(&json).unwrap(), &words), ids_of(&library, &words));
    }
}

#[test]
fn a_piece_of_each_length_merges_into_one_token_or_a_few() {
    // Tokens of 2, 4, 8 and so on up to 512 times the first letter.
    let picks: Vec<_> = [0].into_iter().chain(8..16).map(|at| [at, at]).collect();
    let json = definition(&picks, &[], None, false);
    let words: Vec<_> = (1..=520).map(|len| "a".repeat(len)).collect();
    let ids = ids_of(&own_engine(&json).unwrap(), &words);
    assert_eq!(ids, ids_of(&Engine::load(json).unwrap(), &words));
    assert_eq!((ids[254].len(), ids[255].len(), ids[511].len()), (8, 1, 1));
}

#[test]
fn unusual_and_faulty_models_are_left_to_the_library() {
    let usual = definition(&[[0, 1]], &[], None, true);
    assert!(own_engine(&usual).is_some());
    for (pointer, key, value) in [
        ("/model", "end_of_word_suffix", json!("</w>")),
        ("/model", "byte_fallback", json!(true)),
        ("/model", "type", json!("WordPiece")),
        ("/model", "merges", json!([["a", "x"]])),
        ("/model", "merges", json!([["a", "b", "a"]])),
        ("/model", "merges", json!(["ab"])),
        ("/model/vocab", "twin", json!(0)),
        ("/model/vocab", "high", json!(NO_TOKEN)),
        ("/model/vocab", "", json!(1)),
        ("/model/vocab", "a 語", json!(1)),
        ("/pre_tokenizer", "type", json!("Whitespace")),
    ] {
        let mut json = usual.clone();
        json.pointer_mut(pointer).unwrap()[key] = value;
        assert!(own_engine(&json).is_none(), "{key}");
    }
}

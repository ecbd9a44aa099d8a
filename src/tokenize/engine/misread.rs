//! The texts to which releases up to 0.2 gave other ids than Python's `tokenizers` does.
//!
//! Those releases ran an earlier `tokenizers`, and gave byte-level BPE with a prefix space or an unusual
//! pattern to fastokens. Naming too many texts here only makes an old state repeat its window.

use std::borrow::Cow;

use bitcannon::regexes::{KIMI_K2, QWEN35};
use serde_json::Value;

use super::patterns::{is_usual, llama_3_with};
use super::sections::{is_byte_level, steps_of};
use super::unicode::as_of_16;

/// The regex engines that those releases had read these otherwise than Python's does.
const AMBIGUOUS_SYNTAX: [&str; 13] =
    [r"\w", r"\W", r"\b", r"\B", r"\h", r"\H", r"\Z", "$", "^", "}+", "[:", "(?m", "(?s"];

/// Each field is a sign by which a text may have been misread.
#[derive(Default, PartialEq)]
pub struct MisreadTexts {
    all: bool,
    three_digits: bool,
    /// A radical, a numeral or a mark of the Han script.
    han_non_letter: bool,
    /// A character that came after Unicode 16.
    new_character: bool,
    substrings: Vec<String>,
}

impl MisreadTexts {
    /// Returns `None` for a tokenizer that was always read right, as all the usual ones were.
    pub fn of(json: &Value) -> Option<Self> {
        let (steps, model, mut texts) =
            (steps_of(&json["pre_tokenizer"]), &json["model"], Self::default());
        let patterns = regexes_in(&json["pre_tokenizer"]);
        let unusual: Vec<_> = patterns.iter().copied().filter(|it| !is_usual(it)).collect();
        let needed_fastokens = |step: &&Value| {
            let is_plain = step["behavior"] == "Isolated" && step["invert"] != true;
            let was_usual = |regex| is_plain && is_usual(regex) && regex != QWEN35;
            step["add_prefix_space"] == true
                || step["pattern"]["Regex"].as_str().is_some_and(|regex| !was_usual(regex))
        };
        let was_for_fastokens =
            steps.iter().any(|it| is_byte_level(it)) && steps.iter().any(needed_fastokens);

        let has_affix = ["continuing_subword_prefix", "end_of_word_suffix"]
            .iter()
            .any(|key| model[key].as_str().is_some_and(|affix| !affix.is_empty()));
        texts.all = (has_affix && model["merges"].is_array())
            || unusual.iter().copied().chain(regexes_in(&json["normalizer"])).any(is_ambiguous);
        texts.three_digits = ["{1,2}", "+"].iter().any(|it| patterns.contains(&&*llama_3_with(it)));
        texts.han_non_letter = patterns.contains(&KIMI_K2);
        let has_classes = |step: &&Value| {
            ["BertPreTokenizer", "Punctuation", "Whitespace"]
                .iter()
                .any(|kind| step["type"] == *kind)
        };
        texts.new_character =
            steps.iter().any(has_classes) || (was_for_fastokens && !json["normalizer"].is_null());

        let added = json["added_tokens"].as_array().into_iter().flatten();
        let whole_words = added.filter(|token| token["single_word"] == true);
        let mut substrings: Vec<_> = whole_words.filter_map(|it| it["content"].as_str()).collect();
        // fastokens took the Mongolian vowel separator for whitespace.
        substrings.extend((was_for_fastokens && !unusual.is_empty()).then_some("\u{180e}"));
        substrings.extend(texts.three_digits.then_some("'ſ"));
        texts.substrings = substrings.into_iter().map(str::to_owned).collect();
        (texts != Self::default()).then_some(texts)
    }

    pub fn include(&self, text: &str) -> bool {
        let is_han_non_letter = |char| matches!(char, '\u{2e80}'..='\u{2fdf}' | '〇' | '\u{3021}'..='\u{303a}' | '\u{16fe2}'..='\u{16fff}');
        let has_three_digits =
            || text.split(|char: char| !char.is_numeric()).any(|run| run.chars().nth(2).is_some());
        self.all
            || (self.three_digits && has_three_digits())
            || (self.han_non_letter && text.contains(is_han_non_letter))
            || (self.new_character && matches!(as_of_16(text, false), Cow::Owned(_)))
            || self.substrings.iter().any(|it| text.contains(it))
    }
}

fn regexes_in(section: &Value) -> Vec<&str> {
    match section {
        Value::Array(steps) => steps.iter().flat_map(regexes_in).collect(),
        Value::Object(fields) => section["Regex"]
            .as_str()
            .into_iter()
            .chain(fields.values().flat_map(regexes_in))
            .collect(),
        _ => Vec::new(),
    }
}

fn is_ambiguous(pattern: &str) -> bool {
    // A script's name is longer than a category's. fastokens matched the script's extensions too.
    let names_script = pattern.split(r"\p{").skip(1).any(|rest| rest.find('}') > Some(2));
    let mut plain = pattern.replace("[^", "[").replace(r"\^", "").replace(r"\$", "");
    // A `+` after a class's name repeats the class, and only one after a count is ambiguous.
    while let Some(start) = plain.find(r"\p{") {
        let end = plain[start..].find('}').map_or(plain.len(), |at| start + at + 1);
        plain.replace_range(start..end, "p");
    }
    names_script || AMBIGUOUS_SYNTAX.iter().any(|syntax| plain.contains(syntax))
}

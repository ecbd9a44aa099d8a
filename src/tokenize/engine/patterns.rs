//! The patterns that `tokenizers` cuts words by with code of its own, and no regex engine.

use bitcannon::regexes::{CL100K, DEEPSEEK, GPT2, KIMI_K2, O200K, QWEN35, TEKKEN};
use tokenizers::SplitDelimiterBehavior::Isolated;
use tokenizers::pipeline::PreTokenizer;
use tokenizers::pre_tokenizers::SplitPattern;

/// Llama 3's pattern with another count of `digits` in a word, such as `"{1,2}"`.
pub fn llama_3_with(digits: &str) -> String {
    CL100K.replace("{1,3}", digits)
}

pub fn is_usual(pattern: &str) -> bool {
    // DeepSeek's files have the line breaks themselves, and not their escapes.
    let of_deepseek = |it: &&str| it.replace(r"\r\n", "\r\n") == pattern;
    [GPT2, CL100K, QWEN35, O200K, TEKKEN, KIMI_K2].contains(&pattern)
        || pattern == llama_3_with("")
        || DEEPSEEK.iter().any(of_deepseek)
}

/// Returns a pattern that is not usual with all its branches before the look-ahead in one group.
///
/// The regex engine then searches for those at once, which makes a job a fifth faster. The group also
/// keeps the library from taking Llama 3's pattern with another count of digits for Llama 3's own.
pub fn grouped(pattern: &str) -> Option<String> {
    const WHITESPACE: &str = r"|\s+(?!\S)|\s+";
    let branches = pattern.strip_suffix(WHITESPACE).filter(|it| !it.ends_with('\\'))?;
    (!is_usual(pattern)).then(|| format!("(?:{branches}){WHITESPACE}"))
}

/// The regex of a step that has one.
pub fn regex_of(step: &PreTokenizer) -> Option<&str> {
    let PreTokenizer::Split(split) = step else { return None };
    let SplitPattern::Regex(regex) = &split.pattern else { return None };
    Some(&regex.pattern)
}

/// The regex of a step that makes a word of each match.
pub fn regex_of_words(step: &PreTokenizer) -> Option<&str> {
    let is_plain = matches!(step, PreTokenizer::Split(it) if it.behavior == Isolated && !it.invert);
    regex_of(step).filter(|_| is_plain)
}

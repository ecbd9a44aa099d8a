//! Patterns that see Unicode 16, whatever the engine's tables have.
//!
//! Whether `\p{L}` matches a character depends on the version of Unicode. Models were trained with
//! 16 or earlier, which Python's `tokenizers` 0.23 also has, and the patterns of
//! `tokenizers` 1.0 have 17. So they are shown a text in which what is newer is still unassigned.

use std::borrow::Cow;
use std::ops::RangeInclusive;
use std::sync::LazyLock;

use regex_syntax::hir::{Class, HirKind};

/// This character was a lower-case letter until Unicode 17 made it caseless.
const RECLASSIFIED: char = '\u{295}';

/// From here on no character is new, and none is a letter, a digit or whitespace.
pub const FIRST_CLASSLESS: u32 = 0x40000;

/// A bit for each code point that needs a stand-in.
static IS_NEW: LazyLock<Vec<u64>> = LazyLock::new(|| {
    let newer = ranges_of(r"\P{Age=16.0}");
    let mut bits = vec![0; char::MAX as usize / 64 + 1];
    let ranges =
        newer.iter().map(|it| *it.start() as u32..FIRST_CLASSLESS.min(*it.end() as u32 + 1));
    for code in ranges.flatten().chain([RECLASSIFIED as u32]) {
        bits[code as usize / 64] |= 1 << (code as usize % 64);
    }
    bits
});

/// The characters of a regex's `class`.
pub fn ranges_of(class: &str) -> Vec<RangeInclusive<char>> {
    let class = regex_syntax::parse(class).map(|class| class.into_kind());
    let Ok(HirKind::Class(Class::Unicode(class))) = class else { unreachable!("it is a class") };
    class.iter().map(|it| it.start()..=it.end()).collect()
}

/// Returns `text` with a stand-in of the same length for each new character. The `Digits`
/// pre-tokenizer has always known the new digits, so a tokenizer with that step `keeps_digits`.
pub fn as_of_16(text: &str, keeps_digits: bool) -> Cow<'_, str> {
    const CHUNK: usize = 64;
    let bits = &IS_NEW[..];
    let is_new = |char: char| {
        bits[char as usize / 64] >> (char as usize % 64) & 1 == 1
            && !(keeps_digits && char.is_numeric())
    };
    let chunks = (0..).step_by(CHUNK).zip(text.as_bytes().chunks(CHUNK));
    // A first byte rules out most characters: Unicode 17 changed only one below U+0800, and added
    // none to U+3000-9FFF.
    let may_be_new = |byte: u8| (byte == 0xca) | (byte >= 0xe0) & !(0xe3..=0xe9).contains(&byte);
    let is_suspect = |bytes: &[u8]| bytes.iter().fold(false, |is, &byte| is | may_be_new(byte));
    let has_new = chunks.filter(|(_, bytes)| is_suspect(bytes)).any(|(start, _)| {
        let [start, end] = [start, start + CHUNK].map(|at| text.ceil_char_boundary(at));
        text[start..end].chars().any(is_new)
    });
    if !has_new {
        return text.into();
    }
    let stand_in = |char: char| match char.len_utf8() {
        _ if !is_new(char) => char,
        _ if char == RECLASSIFIED => '\u{250}',
        2 => '\u{378}',
        3 => '\u{ffff}',
        _ => char::MAX,
    };
    text.chars().map(stand_in).collect::<String>().into()
}

/// Returns `text` with another lower-case letter for each long s that follows an apostrophe. The
/// library's code for the usual patterns would take it for the contraction `'s`, and released
/// streams do not.
pub fn without_long_s(text: Cow<'_, str>) -> Cow<'_, str> {
    match text.contains("'ſ") {
        true => text.replace("'ſ", "'\u{250}").into(),
        false => text,
    }
}

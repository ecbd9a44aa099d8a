//! How vocabularies spell bytes.

use tokenizers::utils::byte_level::{BYTES_CHAR_LOOKUP, CHAR_BYTES_LOOKUP};

/// GPT-2's alphabet has a character that prints for each byte.
pub fn char_of(byte: u8) -> char {
    BYTES_CHAR_LOOKUP[usize::from(byte)]
}

/// A character outside that alphabet, which no text can produce, gives a byte outside UTF-8.
pub fn byte_of(char: char) -> u8 {
    CHAR_BYTES_LOOKUP.get(char as usize).copied().flatten().unwrap_or(0xff)
}

/// SentencePiece writes the bytes of a character that it lacks as `<0x0A>`.
pub fn fallback_byte(piece: &str) -> Option<u8> {
    u8::from_str_radix(piece.strip_prefix("<0x")?.strip_suffix('>')?, 16).ok()
}

/// Whether every character of `token` stands for a byte.
pub fn can_spell(token: &str) -> bool {
    token.chars().all(|char| char_of(byte_of(char)) == char)
}

/// The bytes that UTF-8 text can have.
pub fn utf8_bytes() -> impl Iterator<Item = u8> {
    (0..=0xbf).chain(0xc2..=0xf4)
}

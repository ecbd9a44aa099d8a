//! How vocabularies spell bytes.

/// A byte that prints stands for itself. The others are numbered on from U+0100.
static CHARS: [char; 256] = {
    let (mut chars, mut byte, mut next) = (['\0'; 256], 0, 0x100);
    while byte < 256 {
        let prints = matches!(byte, 0x21..=0x7e | 0xa1..=0xac | 0xae..=0xff);
        chars[byte] = char::from_u32(if prints { byte as u32 } else { next }).unwrap();
        (byte, next) = (byte + 1, next + !prints as u32);
    }
    chars
};

const NO_BYTE: u8 = 0xff;

static BYTES: [u8; CHARS[0xad] as usize + 1] = {
    let (mut bytes, mut byte) = ([NO_BYTE; _], 0);
    while byte < 256 {
        bytes[CHARS[byte] as usize] = byte as u8;
        byte += 1;
    }
    bytes
};

/// GPT-2's alphabet has a character that prints for each byte.
pub fn char_of(byte: u8) -> char {
    CHARS[usize::from(byte)]
}

/// A character outside that alphabet, which no text can produce, gives a byte outside UTF-8.
pub fn byte_of(char: char) -> u8 {
    BYTES.get(char as usize).copied().unwrap_or(NO_BYTE)
}

/// SentencePiece writes the bytes of a character that it lacks as `<0x0A>`.
pub fn fallback_byte(piece: &str) -> Option<u8> {
    u8::from_str_radix(piece.strip_prefix("<0x")?.strip_suffix('>')?, 16).ok()
}

/// The bytes that a piece of SentencePiece stands for.
pub fn spell_piece(piece: &str) -> Vec<u8> {
    fallback_byte(piece).map_or_else(|| piece.replace('\u{2581}', " ").into(), |byte| vec![byte])
}

/// Whether every character of `token` stands for a byte.
pub fn can_spell(token: &str) -> bool {
    token.chars().all(|char| char_of(byte_of(char)) == char)
}

/// The bytes that UTF-8 text can have.
pub fn utf8_bytes() -> impl Iterator<Item = u8> {
    (0..=0xbf).chain(0xc2..=0xf4)
}

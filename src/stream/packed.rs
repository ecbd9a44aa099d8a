//! The form in which a state keeps what would be large: compressed with zstd, then in base64.

use std::io::{BufReader, Cursor, Read};

use base64::Engine;
use base64::prelude::BASE64_STANDARD_NO_PAD as BASE64;

const COMPRESSION_LEVEL: i32 = 9;

/// Level 9 never uses a larger window, so a text that asks for one is damaged.
const WINDOW_BITS: u32 = 23;

pub fn pack(bytes: &[u8]) -> String {
    BASE64.encode(zstd::bulk::compress(bytes, COMPRESSION_LEVEL).expect("the level is valid"))
}

/// The bytes are decoded as they are read, so the caller can stop a text that would fill memory.
pub fn unpack(text: &str) -> Option<BufReader<impl Read + use<>>> {
    let mut decoder = zstd::Decoder::with_buffer(Cursor::new(BASE64.decode(text).ok()?)).ok()?;
    decoder.window_log_max(WINDOW_BITS).ok()?;
    Some(BufReader::new(decoder))
}

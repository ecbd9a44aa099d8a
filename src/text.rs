//! Small helpers for text: messages, digests, and the marks that a file may start with.

use sha2::{Digest, Sha256};

use crate::frozen::DIGEST_BYTES;

pub const BYTE_ORDER_MARK: &str = "\u{feff}";

/// Editors on Windows put a byte-order mark before UTF-8.
pub fn without_bom(text: &str) -> &str {
    text.trim_start_matches(BYTE_ORDER_MARK)
}

/// Whether a file with this start is what a clone without Git LFS has instead of the content.
pub fn is_git_lfs_pointer(start: &[u8]) -> bool {
    start.starts_with(b"version https://git-lfs")
}

/// Escapes what a terminal would act on instead of showing: controls and direction overrides.
pub fn printable(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for c in text.chars() {
        if c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}') {
            shown.extend(c.escape_default());
        } else {
            shown.push(c);
        }
    }
    shown
}

/// The start of `text`, so that a huge value cannot make a huge message.
pub fn excerpt(text: &str) -> String {
    const MAX_CHARS: usize = 60;
    match text.char_indices().nth(MAX_CHARS) {
        Some((end, _)) => format!("{}...", &text[..end]),
        None => text.to_owned(),
    }
}

/// Names as a message lists them, such as `["id", "text"]`. Of many, only the first few are shown.
#[cfg(feature = "daemon")]
pub fn quoted_list(names: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    const MAX_NAMES: usize = 20;
    let mut quoted = names.into_iter().map(|name| format!("{:?}", excerpt(name.as_ref())));
    let mut shown: Vec<_> = quoted.by_ref().take(MAX_NAMES).collect();
    shown.extend(quoted.next().map(|_| "...".to_owned()));
    format!("[{}]", shown.join(", "))
}

/// 128 bits of SHA-256 over length-prefixed parts, in hex. Saved states hold these: never change it.
pub fn digest<P: AsRef<[u8]>>(parts: impl IntoIterator<Item = P>) -> String {
    let mut hash = Sha256::new();
    for part in parts {
        hash.update((part.as_ref().len() as u64).to_le_bytes());
        hash.update(part);
    }
    hash.finalize()[..DIGEST_BYTES].iter().map(|byte| format!("{byte:02x}")).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn controls_are_escaped_and_letters_are_kept() {
        assert_eq!(printable("a\u{1b}[2J\n\u{9b}\u{202e}é漢"), r"a\u{1b}[2J\n\u{9b}\u{202e}é漢");
    }

    #[test]
    fn a_digest_depends_on_where_its_parts_end() {
        assert_ne!(digest(["ab", "c"]), digest(["a", "bc"]));
    }
}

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

/// `text` with each URL in it stripped of its user, its password and its query.
pub fn redacted(text: &str) -> String {
    let (mut shown, mut rest) = (String::new(), text);
    while let Some(at) = rest.find(":/") {
        let scheme = rest[..at].rsplit(|c: char| !c.is_ascii_alphanumeric()).next().unwrap_or("");
        let is_web = ["http", "https"].iter().any(|web| scheme.eq_ignore_ascii_case(web));
        let after = rest[at + 1..].trim_start_matches('/');
        let slashes = rest.len() - after.len() - at - 1;
        shown += &rest[..rest.len() - after.len()];
        rest = after;
        // A URL that was taken for a path has lost one of its slashes.
        if slashes < 2 && !is_web {
            continue;
        }
        rest = &rest[user_bytes(rest)..];
        let url = rest.split(|c: char| c.is_whitespace() || c == '"').next().unwrap_or("");
        let url = url.trim_end_matches([':', ',', ';', ')']);
        // In a bucket's URL, `?` is a wildcard.
        if let Some(query) = url.find(['?', '#']).filter(|&at| is_web || url[at..].contains('=')) {
            shown += &url[..query];
            rest = &rest[url.len()..];
        }
    }
    shown + rest
}

/// The length of `USER:PASSWORD@` at the start of what follows a URL's scheme. A password may hold
/// characters that it should have escaped.
pub fn user_bytes(rest: &str) -> usize {
    let authority_bytes = |text: &str| {
        text.find(|c: char| c.is_whitespace() || "/?#\"".contains(c)).unwrap_or(text.len())
    };
    let authority = &rest[..authority_bytes(rest)];
    let is_port = |text: &str| {
        text.trim_end_matches([':', ',', ';', '.', ')']).bytes().all(|it| it.is_ascii_digit())
    };
    let has_password = !authority.starts_with('[')
        && authority.split_once(':').is_some_and(|(_, after)| !is_port(after));
    match rest.find('@').filter(|&at| has_password || at < authority.len()) {
        Some(first) => {
            rest[..first + authority_bytes(&rest[first..])].rfind('@').unwrap_or(first) + 1
        }
        None => 0,
    }
}

/// The start of `text`, so that a huge value cannot make a huge message.
pub fn excerpt(text: &str) -> String {
    const MAX_CHARS: usize = 60;
    // A password that is cut off cannot be recognised, so secrets go first.
    const SEARCHED_CHARS: usize = 16 << 10;
    let start = |text: &str, chars| text.char_indices().nth(chars).map_or(text.len(), |it| it.0);
    let text = redacted(&text[..start(text, SEARCHED_CHARS)]);
    match start(&text, MAX_CHARS) {
        end if end < text.len() => format!("{}...", &text[..end]),
        _ => text,
    }
}

/// Names as a message lists them, such as `["id", "text"]`. Of many, only the first few are shown.
pub fn quoted_list(names: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    const MAX_NAMES: usize = 20;
    let mut quoted = names.into_iter().map(|name| format!("{:?}", excerpt(name.as_ref())));
    let mut shown: Vec<_> = quoted.by_ref().take(MAX_NAMES).collect();
    shown.extend(quoted.next().map(|_| "...".to_owned()));
    format!("[{}]", shown.join(", "))
}

/// Whether two names differ at most in letter case and in what sets their words apart.
pub fn is_spelling_of(name: &str, other: &str) -> bool {
    fn letters(name: &str) -> impl Iterator<Item = u8> {
        let mut bytes = name.bytes();
        // A name that starts with an underscore is a private one.
        let first = bytes.next().into_iter();
        first
            .chain(bytes.filter(|byte| !b"_- ".contains(byte)))
            .map(|byte| byte.to_ascii_lowercase())
    }
    letters(name).eq(letters(other))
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

/// The pieces of a text between `offsets`, which are in order.
pub fn cut_at<'a>(text: &'a str, offsets: &'a [usize]) -> impl Iterator<Item = &'a str> {
    let mut start = 0;
    let ends = offsets.iter().copied().chain([text.len()]);
    ends.map(move |end| &text[std::mem::replace(&mut start, end)..end])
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

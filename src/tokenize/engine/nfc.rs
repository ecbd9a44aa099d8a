//! A quick test that a text is in Unicode's normal form C already, as nearly all text is.

use std::borrow::Cow;

use tokenizers::normalizers::NFC;
use tokenizers::pipeline::Normalize;

/// The library's test takes one character at a time, so it gets only the parts that need it.
pub fn is_normal(text: &str) -> bool {
    const CHUNK: usize = 64;
    let is_suspect = |bytes: &[u8]| !bytes.iter().fold(true, |all, &byte| all & is_inert(byte));
    let chunks = (0usize..).step_by(CHUNK).zip(text.as_bytes().chunks(CHUNK));
    let mut suspects = chunks.filter(|(_, bytes)| is_suspect(bytes)).map(|it| it.0).peekable();
    while let Some(start) = suspects.next() {
        // A mark can combine with a character that is many marks back, so neighbouring chunks are
        // tested together, and with the character before them.
        let mut end = start + CHUNK;
        while suspects.next_if_eq(&end).is_some() {
            end += CHUNK;
        }
        let part = text.floor_char_boundary(start.saturating_sub(1))..text.ceil_char_boundary(end);
        if !matches!(NFC.normalize(&text[part]), Ok(Cow::Borrowed(_))) {
            return false;
        }
    }
    true
}

/// Whether a byte can only be of a character that neither changes nor combines: one below U+0300,
/// in U+0400-047F or in U+4000-9FFF.
fn is_inert(byte: u8) -> bool {
    (byte < 0xcc) | (byte & !1 == 0xd0) | (0xe4..=0xe9).contains(&byte)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn is_unchanged(text: &str) -> bool {
        NFC.normalize(text).unwrap() == text
    }

    #[test]
    fn no_character_that_is_passed_over_changes_or_combines() {
        let mut passed = 0;
        for char in ('\0'..=char::MAX).filter(|char| char.to_string().bytes().all(is_inert)) {
            // These marks would change places with a character that has a combining class.
            assert!(is_unchanged(&format!("\u{5ae}{char}\u{334}")), "{char:?}");
            passed += 1;
        }
        assert_eq!(passed, 0x300 + 0x80 + 0x6000);
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn a_text_passes_if_it_is_normal(text in "x{56,64}[e語é\u{301}\u{5ae}\u{334}\u{1100}\u{1161}\u{212b}]{0,4}y{0,3}") {
            prop_assert_eq!(is_normal(&text), is_unchanged(&text));
        }
    }

    #[test]
    fn a_mark_is_seen_to_combine_across_any_number_of_others() {
        for count in 0..100 {
            let others = "\u{334}".repeat(count);
            assert!(is_normal(&format!("x{others}\u{301}")));
            assert!(!is_normal(&format!("e{others}\u{301}")));
        }
    }

    #[test]
    fn marks_in_the_wrong_order_are_seen_across_chunks() {
        for before in 56..70 {
            let filler = "x".repeat(before);
            assert!(is_normal(&format!("{filler}\u{334}\u{5ae}")));
            assert!(!is_normal(&format!("{filler}\u{5ae}\u{334}")));
        }
    }
}

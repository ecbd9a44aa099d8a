//! A quick test that a text is in Unicode's normal form C already, as nearly all text is.

use tokenizers::normalizers::unicode::NFC;
use tokenizers::pipeline::Normalizer;

/// The library's test takes one character at a time, so it gets only the stretches that need it.
/// `false` means that the text may or may not be normal.
pub fn is_surely_normal(text: &str) -> bool {
    const STRETCH: usize = 64;
    let stretches = (0usize..).step_by(STRETCH).zip(text.as_bytes().chunks(STRETCH));
    let is_suspect = |bytes: &[u8]| !bytes.iter().fold(true, |all, &byte| all & is_inert(byte));
    stretches.filter(|(_, bytes)| is_suspect(bytes)).all(|(start, _)| {
        // With the character before, because the order of two marks matters.
        let first = text.floor_char_boundary(start.saturating_sub(1));
        let stretch = &text[first..text.ceil_char_boundary(start + STRETCH)];
        matches!(NFC.normalize(stretch, 0), Ok(std::borrow::Cow::Borrowed(_)))
    })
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
        NFC.normalize(text, 0).unwrap() == text
    }

    #[test]
    fn no_character_that_is_passed_over_changes_or_combines() {
        let mut passed = 0;
        for char in ('\0'..=char::MAX).filter(|char| char.to_string().bytes().all(is_inert)) {
            // The library borrows only if the character is normal and has no combining class.
            let text = format!("\u{5ae}{char}\u{334}");
            assert!(
                matches!(NFC.normalize(&text, 0), Ok(std::borrow::Cow::Borrowed(_))),
                "{char:?}"
            );
            passed += 1;
        }
        assert_eq!(passed, 0x300 + 0x80 + 0x6000);
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn a_text_that_passes_is_normal(text in "x{56,64}[e語é\u{301}\u{5ae}\u{334}\u{1100}\u{1161}\u{212b}]{0,4}y{0,3}") {
            prop_assert!(!is_surely_normal(&text) || is_unchanged(&text));
        }
    }

    #[test]
    fn marks_in_the_wrong_order_are_seen_across_stretches() {
        for before in 56..70 {
            let filler = "x".repeat(before);
            assert!(is_surely_normal(&format!("{filler}\u{334}\u{5ae}")));
            assert!(!is_surely_normal(&format!("{filler}\u{5ae}\u{334}")));
        }
    }
}

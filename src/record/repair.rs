//! The slow path for what Python's `json` writes and a strict parser refuses.

/// Each stand-in is as long as its word, so that columns in later errors stay right, and is no
/// whole number, so that it cannot pass for a token id.
const NOT_NUMBERS: [(&str, &str); 2] = [("NaN", "0.5"), ("Infinity", "0.500000")];

/// Replaces `NaN` and `Infinity` by numbers and lone surrogate escapes by U+FFFD.
/// Also returns whether there was a lone surrogate.
pub fn to_strict_json(line: &str) -> (String, bool) {
    mend(line, NOT_NUMBERS)
}

/// Like `to_strict_json`, for fields whose values matter. `NaN` becomes null, as it is how pandas
/// writes a missing value.
pub fn to_json_with_nulls(line: &str) -> String {
    // Valid JSON has no NUL, so three of them can hold the place of the longer word `null`.
    mend(line, [("NaN", "\0\0\0"), ("Infinity", "1e308   ")]).0.replace("\0\0\0", "null")
}

fn mend(line: &str, stand_ins: [(&str, &str); 2]) -> (String, bool) {
    let mut bytes = line.as_bytes().to_vec();
    let (mut at, mut in_string, mut had_surrogates) = (0, false, false);
    while at < bytes.len() {
        match bytes[at] {
            b'"' => in_string = !in_string,
            b'\\' if in_string => match (code_unit(&bytes, at), code_unit(&bytes, at + 6)) {
                (Some(0xd800..0xdc00), Some(0xdc00..0xe000)) => at += 11,
                (Some(0xd800..0xe000), _) => {
                    bytes[at + 2..at + 6].copy_from_slice(b"fffd");
                    had_surrogates = true;
                    at += 5;
                }
                _ => at += 1,
            },
            _ if !in_string => {
                for (word, number) in stand_ins {
                    if bytes[at..].starts_with(word.as_bytes()) {
                        bytes[at..at + word.len()].copy_from_slice(number.as_bytes());
                    }
                }
            }
            _ => {}
        }
        at += 1;
    }
    (String::from_utf8(bytes).expect("ASCII was replaced by ASCII"), had_surrogates)
}

/// The value of the `\uXXXX` escape at `at`, if there is one.
fn code_unit(bytes: &[u8], at: usize) -> Option<u32> {
    let digits = bytes.get(at..at + 6)?.strip_prefix(b"\\u")?;
    digits.iter().try_fold(0, |unit, &digit| Some(unit * 16 + char::from(digit).to_digit(16)?))
}

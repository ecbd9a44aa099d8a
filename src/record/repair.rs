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
    mend(line, [("NaN", "null"), ("Infinity", "1e308   ")]).0
}

fn mend(line: &str, stand_ins: [(&str, &str); 2]) -> (String, bool) {
    let (bytes, mut mended, mut copied) = (line.as_bytes(), String::with_capacity(line.len()), 0);
    let (mut at, mut in_string, mut had_surrogates) = (0, false, false);
    let mut replace = |start: usize, len: usize, by: &str| {
        mended.extend([&line[std::mem::replace(&mut copied, start + len)..start], by]);
    };
    while at < bytes.len() {
        match bytes[at] {
            b'"' => in_string = !in_string,
            b'\\' if in_string => match (code_unit(bytes, at), code_unit(bytes, at + 6)) {
                (Some(0xd800..0xdc00), Some(0xdc00..0xe000)) => at += 11,
                (Some(0xd800..0xe000), _) => {
                    replace(at + 2, 4, "fffd");
                    had_surrogates = true;
                    at += 5;
                }
                _ => at += 1,
            },
            _ if !in_string => {
                let is_here = |(word, _): &&(&str, _)| bytes[at..].starts_with(word.as_bytes());
                if let Some((word, stand_in)) = stand_ins.iter().find(is_here) {
                    replace(at, word.len(), stand_in);
                    at += word.len() - 1;
                }
            }
            _ => {}
        }
        at += 1;
    }
    (mended + &line[copied..], had_surrogates)
}

/// The value of the `\uXXXX` escape at `at`, if there is one.
fn code_unit(bytes: &[u8], at: usize) -> Option<u32> {
    let digits = bytes.get(at..at + 6)?.strip_prefix(b"\\u")?;
    digits.iter().try_fold(0, |unit, &digit| Some(unit * 16 + char::from(digit).to_digit(16)?))
}

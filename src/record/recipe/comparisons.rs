//! What each field of an expression is compared with.
//!
//! minijinja orders values of different types by their types, so `"2" > 3` and `none < 3` are true
//! there. Knowing what a field is compared with, a filter can convert it or refuse it instead.

use std::collections::BTreeMap;

/// What a field must be for its uses to make sense. If its uses differ, the later variant wins.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Expected {
    Anything,
    /// The field is searched, indexed or filtered, so a cell of digits is still text.
    AsWritten,
    /// The field is ordered against something that is not a literal, so it cannot be null.
    Ordered,
    Text,
    /// The field is only tested for being equal to a number, which null simply is not.
    NumberOrNull,
    Number,
}

#[derive(Clone, Debug, PartialEq)]
enum Token<'a> {
    /// The keys that lead to a field, or a keyword.
    Path(Vec<&'a str>),
    Number,
    Text(&'a str),
    Sign(&'a str),
}

pub fn expectations(expression: &str) -> BTreeMap<Vec<String>, Expected> {
    let tokens = tokens(expression);
    let mut found = BTreeMap::new();
    for (at, token) in tokens.iter().enumerate() {
        let Token::Path(path) = token else { continue };
        let (before, after) = (&tokens[..at], &tokens[at + 1..]);
        let is_word = |token: Option<&Token>, word| token == Some(&Token::Path(vec![word]));
        let is_call = after.first() == Some(&Token::Sign("("));
        if matches!(before.last(), Some(Token::Sign("|" | "."))) || (is_call && path.len() == 1) {
            continue;
        }
        let listed = after.strip_prefix(&[Token::Path(vec!["not"])]).unwrap_or(after);
        let expected = match (before, after) {
            (_, [Token::Sign("|" | "[" | "(" | "~"), ..]) => Expected::AsWritten,
            _ if is_word(before.last(), "in") => Expected::AsWritten,
            _ if is_word(listed.first(), "in") => match &listed[1..] {
                [Token::Sign("[" | "("), first, ..] => compared("==", first),
                _ => Expected::AsWritten,
            },
            (_, [Token::Sign(sign), other, ..]) if compared(sign, other) > Expected::Anything => {
                compared(sign, other)
            }
            ([.., other, Token::Sign(sign)], _) => compared(sign, other),
            _ => Expected::Anything,
        };
        let keys = path[..path.len() - usize::from(is_call)].iter().map(|&key| key.to_owned());
        let known = found.entry(keys.collect()).or_insert(expected);
        *known = expected.max(*known);
    }
    found
}

fn compared(sign: &str, other: &Token) -> Expected {
    match (sign, other) {
        ("==" | "!=", Token::Number) => Expected::NumberOrNull,
        ("==" | "!=" | "<" | "<=" | ">" | ">=", Token::Text(_)) => Expected::Text,
        ("<" | "<=" | ">" | ">=" | "+" | "-" | "*" | "/", Token::Number | Token::Sign("-")) => {
            Expected::Number
        }
        ("<" | "<=" | ">" | ">=", _) => Expected::Ordered,
        _ => Expected::Anything,
    }
}

fn tokens(mut rest: &str) -> Vec<Token<'_>> {
    let mut tokens = Vec::new();
    while let Some(first) = rest.chars().next() {
        let is_in_word = |c: char| c.is_alphanumeric() || c == '_' || c == '.';
        let word = &rest[..rest.find(|c| !is_in_word(c)).unwrap_or(rest.len())];
        let (token, len) = match first {
            '\'' | '"' => {
                let mut is_escaped = false;
                let end = rest[1..].find(|c| {
                    let is_end = c == first && !is_escaped;
                    is_escaped = c == '\\' && !is_escaped;
                    is_end
                });
                let text = &rest[1..end.map_or(rest.len(), |end| end + 1)];
                (Token::Text(text), rest.len().min(text.len() + 2))
            }
            '0'..='9' => (Token::Number, word.len()),
            _ if first != '.' && is_in_word(first) => {
                (Token::Path(word.split('.').collect()), word.len())
            }
            _ => {
                let is_double = "<>=!".contains(first) && rest[1..].starts_with('=');
                let len = first.len_utf8() + usize::from(is_double);
                (Token::Sign(&rest[..len]), len)
            }
        };
        tokens.extend((!first.is_whitespace()).then_some(token));
        rest = &rest[len..];
        // `meta["lang"]` is a path too.
        if let [.., Token::Path(path), Token::Sign("["), Token::Text(key), Token::Sign("]")] =
            &mut tokens[..]
            && path[..] != ["in"]
        {
            path.push(key);
            tokens.truncate(tokens.len() - 3);
        }
    }
    tokens
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn each_use_of_a_field_is_told() {
        let found = expectations(
            r#"a.b >= 3 and 'x\' > 1' == c and record["d e"] < -1 and f not in [1, 2] and g < h
               and i | length > 3 and j.startswith("1") and 'x' in k and l in ['m'] and n"#,
        );
        let of = |path: &str| found[&path.split('.').map(String::from).collect::<Vec<_>>()];
        use Expected::*;
        assert_eq!(
            ["a.b", "c", "record.d e", "f", "g", "h", "i", "j", "k", "l", "n"].map(of),
            [Number, Text, Number, NumberOrNull, Ordered, Ordered]
                .into_iter()
                .chain([AsWritten, AsWritten, AsWritten, Text, Anything])
                .collect::<Vec<_>>()[..]
        );
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn any_text_gives_only_paths_that_it_holds(text in r#"[aé1.'"\\\[\]()<=| ]{0,12}"#) {
            prop_assert!(expectations(&text).keys().flatten().all(|key| text.contains(key)));
        }
    }
}

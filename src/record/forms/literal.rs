//! Values and calls as Python prints them.
//!
//! pandas writes a cell's list that way. A list that came from Parquet is a NumPy array, which has
//! no commas, or is wrapped in `array(...)`. The words of JSON are read too, as OLMo's calls have them.

use minijinja::Value;

const MAX_DEPTH: usize = 100;

pub type Keywords = Vec<(Value, Value)>;

pub fn parse(text: &str) -> Option<Value> {
    let mut source = PythonText(text);
    source.value(0).filter(|_| source.0.trim().is_empty())
}

/// The name and the arguments of each call in `f(a=1)\ng(b="x")`.
pub fn parse_calls(text: &str) -> Option<Vec<(&str, Keywords)>> {
    let (mut source, mut calls) = (PythonText(text), Vec::new());
    while !source.0.trim().is_empty() {
        let name = source.word()?;
        source.skip('(')?;
        calls.push((name, source.until(')', |it| it.keyword(0))?));
    }
    Some(calls)
}

/// The text that is left to read.
struct PythonText<'a>(&'a str);

impl<'a> PythonText<'a> {
    fn skip(&mut self, sign: char) -> Option<()> {
        self.0 = self.0.trim_start().strip_prefix(sign)?;
        Some(())
    }

    fn word(&mut self) -> Option<&'a str> {
        let rest = self.0.trim_start();
        let end = rest.find(|c: char| !c.is_alphanumeric() && !"_.+-".contains(c));
        let word;
        (word, self.0) = rest.split_at(end.unwrap_or(rest.len()));
        (!word.is_empty()).then_some(word)
    }

    fn until<T>(&mut self, close: char, read: impl Fn(&mut Self) -> Option<T>) -> Option<Vec<T>> {
        let mut found = Vec::new();
        while self.skip(close).is_none() {
            found.push(read(self)?);
            self.skip(',');
        }
        Some(found)
    }

    fn keyword(&mut self, depth: usize) -> Option<(Value, Value)> {
        let name = self.word()?;
        self.skip('=')?;
        Some((name.into(), self.value(depth)?))
    }

    fn value(&mut self, depth: usize) -> Option<Value> {
        let depth = Some(depth + 1).filter(|&it| it <= MAX_DEPTH)?;
        for (open, close) in [('[', ']'), ('(', ')')] {
            if self.skip(open).is_some() {
                return self.until(close, |it| it.value(depth)).map(Value::from);
            }
        }
        if self.skip('{').is_some() {
            let member = |it: &mut Self| {
                let key = it.value(depth)?;
                it.skip(':')?;
                Some((key, it.value(depth)?))
            };
            return self.until('}', member).map(Value::from_pairs);
        }
        if let Some(quote) = ['\'', '"'].into_iter().find(|&it| self.skip(it).is_some()) {
            return self.string(quote).map(Value::from);
        }
        match self.word()? {
            "None" | "null" | "nan" | "NaN" => Some(().into()),
            "True" | "true" | "np.True_" => Some(true.into()),
            "False" | "false" | "np.False_" => Some(false.into()),
            word if word == "array" || word.starts_with("np.") => self.numpy_value(depth),
            word => serde_json::from_str(word.trim_end_matches('.')).ok(),
        }
    }

    /// The rest of `array([...], dtype=object)` or of `np.int64(3)`.
    fn numpy_value(&mut self, depth: usize) -> Option<Value> {
        self.skip('(')?;
        let value = self.value(depth)?;
        let (options, rest) = self.0.split_once(')')?;
        self.0 = rest;
        (options.is_empty() || options.contains("dtype=")).then_some(value)
    }

    fn string(&mut self, quote: char) -> Option<String> {
        let mut text = String::new();
        loop {
            let (plain, rest) = self.0.split_at(self.0.find([quote, '\\'])?);
            text += plain;
            self.0 = &rest[1..];
            if rest.starts_with(quote) {
                return Some(text);
            }
            text.push(self.escaped()?);
        }
    }

    fn escaped(&mut self) -> Option<char> {
        let letter = self.0.chars().next()?;
        self.0 = &self.0[letter.len_utf8()..];
        let code = match letter {
            '\\' | '\'' | '"' | '/' => return Some(letter),
            'n' => 0xa,
            'r' => 0xd,
            't' => 0x9,
            'b' => 0x8,
            'f' => 0xc,
            'x' => self.hex(2)?,
            'u' => self.hex(4)?,
            'U' => self.hex(8)?,
            _ => return None,
        };
        if (0xd800..0xdc00).contains(&code) {
            self.0 = self.0.strip_prefix("\\u")?;
            return char::decode_utf16([code as u16, self.hex(4)? as u16]).next()?.ok();
        }
        char::from_u32(code)
    }

    fn hex(&mut self, digits: usize) -> Option<u32> {
        let code;
        (code, self.0) = self.0.split_at_checked(digits)?;
        u32::from_str_radix(code, 16).ok()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn json_is_read_as_by_its_own_parser(texts: Vec<(String, i32, bool)>) {
            let json = serde_json::json!({"all": texts, "none": null}).to_string();
            prop_assert_eq!(parse(&json), serde_json::from_str(&json).ok());
        }

        #[test]
        fn no_text_panics(text in r#"(\[|\]|\{|\}|\(|\)|'|"|\\|u|x|d83d|é|array|f|=|:|,|1){0,12}"#) {
            drop((parse(&text), parse_calls(&text)));
        }
    }
}

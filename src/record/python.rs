//! What templates expect of Python, Jinja2 and transformers, where minijinja differs.

use std::fmt::Write;

use minijinja::value::{Kwargs, ValueKind};
use minijinja::{Environment, Error, ErrorKind, State, Value, escape_formatter};

use crate::frozen::{MAX_JSON_DEPTH, MAX_JSON_INDENT};
use crate::record::error::{RecordError, bad};
use crate::record::example::{items, pairs};

/// `strftime_now` always gives this day, or the stream would change at midnight. It is the one that
/// Llama 3's templates use without a clock.
#[rustfmt::skip]
const DATE: [(&str, &str); 19] = [
    ("Y", "2024"), ("y", "24"), ("m", "07"), ("-m", "7"), ("d", "26"), ("-d", "26"), ("e", "26"),
    ("b", "Jul"), ("B", "July"), ("a", "Fri"), ("A", "Friday"), ("F", "2024-07-26"),
    ("H", "00"), ("M", "00"), ("S", "00"), ("T", "00:00:00"), ("Z", ""), ("z", ""), ("%", "%"),
];

pub fn install(environment: &mut Environment) {
    environment.set_unknown_method_callback(call_method);
    environment.add_function("raise_exception", |message: String| Err::<(), _>(invalid(message)));
    environment.add_function("strftime_now", strftime_now);
    environment.set_formatter(|out, state, value| escape_formatter(out, state, &printed(value)));
    environment.add_filter("string", |value: &Value| printed(value).to_string());
    environment.add_filter("tojson", to_json);
    environment.add_filter("trim", |text: String, cut: Option<&str>| match cut {
        Some(cut) => text.trim_matches(|c| cut.contains(c)).to_owned(),
        None => text.trim_matches(is_space).to_owned(),
    });
    environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    environment.add_test("sequence", |value: &Value| {
        use ValueKind::{Map, Seq, String, Undefined};
        matches!(value.kind(), Seq | String | Map | Undefined)
    });
}

/// Python also counts the four separator controls as white space.
pub fn is_space(c: char) -> bool {
    c.is_whitespace() || ('\u{1c}'..='\u{1f}').contains(&c)
}

/// A value as Python would print it. minijinja prints floats without exponents.
pub fn printed(value: &Value) -> Value {
    let is_float = value.kind() == ValueKind::Number && !value.is_integer();
    let number = is_float.then(|| f64::try_from(value.clone()).ok()).flatten();
    number.map_or_else(|| value.clone(), |number| float(number).into())
}

fn invalid(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidOperation, message.into())
}

fn call_method(state: &mut State, on: &Value, name: &str, args: &[Value]) -> Result<Value, Error> {
    match (on.as_str(), name, args) {
        (Some(text), "strip", []) => Ok(text.trim_matches(is_space).into()),
        (Some(text), "lstrip", []) => Ok(text.trim_start_matches(is_space).into()),
        (Some(text), "rstrip", []) => Ok(text.trim_end_matches(is_space).into()),
        _ => minijinja_contrib::pycompat::unknown_method_callback(state, on, name, args),
    }
}

fn strftime_now(mut format: &str) -> Result<String, Error> {
    let mut date = String::new();
    while let Some((before, rest)) = format.split_once('%') {
        let known = DATE.iter().find_map(|(code, text)| Some((rest.strip_prefix(code)?, *text)));
        let (after, text) = known.ok_or_else(|| invalid("strftime_now has an unknown % code"))?;
        date.extend([before, text]);
        format = after;
    }
    Ok(date + format)
}

/// `json.dumps`, with the defaults that transformers gives it.
fn to_json(state: &State, value: &Value, options: Kwargs) -> Result<String, Error> {
    let indent = options.get::<Option<usize>>("indent")?.map(|width| width.min(MAX_JSON_INDENT));
    let usual = [if indent.is_some() { "," } else { ", " }, ": "].map(String::from);
    let separators = match options.get::<Option<Vec<String>>>("separators")? {
        Some(given) => given.try_into().map_err(|_| invalid("separators must be a pair"))?,
        None => usual,
    };
    let is_on = |name| options.get::<Option<bool>>(name).map(Option::unwrap_or_default);
    let (is_ascii, sorts_keys) = (is_on("ensure_ascii")?, is_on("sort_keys")?);
    options.assert_all_used()?;
    let mut json = Json { out: String::new(), state, indent, separators, is_ascii, sorts_keys };
    json.write(value, 0).map(|()| json.out)
}

/// `json.dumps(value, ensure_ascii=False)`, for a value that was parsed from a record.
pub fn dumps(value: &Value) -> Result<String, RecordError> {
    let (environment, options) =
        (Environment::empty(), Kwargs::from_iter::<[(&str, Value); 0]>([]));
    to_json(&environment.empty_state(), value, options).map_err(|cause| bad!("{cause}"))
}

struct Json<'a> {
    out: String,
    state: &'a State<'a, 'a>,
    indent: Option<usize>,
    separators: [String; 2],
    is_ascii: bool,
    sorts_keys: bool,
}

impl Json<'_> {
    fn write(&mut self, value: &Value, depth: usize) -> Result<(), Error> {
        // A list can hold the same value many times, so its JSON may be far larger than it is.
        let bytes = value.as_str().map_or(0, str::len)
            + self.separators.iter().map(String::len).sum::<usize>();
        self.state.consume_fuel(1 + (bytes + depth * self.indent.unwrap_or(0)) as u64 / 64)?;
        match value.kind() {
            _ if depth > MAX_JSON_DEPTH => return Err(invalid("tojson: the value is too deep")),
            ValueKind::None => self.out += "null",
            ValueKind::Bool => self.out += if value.is_true() { "true" } else { "false" },
            ValueKind::Number if value.is_integer() => self.out += &value.to_string(),
            ValueKind::Number => self.out += &float(f64::try_from(value.clone())?),
            ValueKind::String => self.write_string(value.as_str().unwrap_or_default()),
            ValueKind::Seq | ValueKind::Iterable => {
                self.write_all(['[', ']'], items(value).map(|item| (None, item)), depth)?;
            }
            ValueKind::Map => {
                let mut members: Vec<_> = pairs(value).map(|(key, it)| (Some(key), it)).collect();
                if self.sorts_keys {
                    members.sort_by(|a, b| a.0.cmp(&b.0));
                }
                self.write_all(['{', '}'], members.into_iter(), depth)?;
            }
            kind => return Err(invalid(format!("tojson: the value is {kind}"))),
        }
        Ok(())
    }

    fn write_all(
        &mut self,
        [open, close]: [char; 2],
        members: impl Iterator<Item = (Option<Value>, Value)>,
        depth: usize,
    ) -> Result<(), Error> {
        self.out.push(open);
        let mut is_empty = true;
        for (key, value) in members {
            if !std::mem::take(&mut is_empty) {
                self.out += &self.separators[0];
            }
            self.start_line(depth + 1);
            if let Some(key) = key {
                self.write(&key.to_string().into(), depth)?;
                self.out += &self.separators[1];
            }
            self.write(&value, depth + 1)?;
        }
        if !is_empty {
            self.start_line(depth);
        }
        self.out.push(close);
        Ok(())
    }

    fn start_line(&mut self, depth: usize) {
        if let Some(indent) = self.indent {
            self.out.push('\n');
            self.out += &" ".repeat(indent * depth);
        }
    }

    fn write_string(&mut self, text: &str) {
        let quoted = serde_json::to_string(text).expect("any string is JSON");
        self.out += &if self.is_ascii { ascii_only(&quoted) } else { quoted };
    }
}

/// JSON with an escape for each character that is not ASCII.
pub fn ascii_only(json: &str) -> String {
    let mut out = String::with_capacity(json.len());
    for unit in json.encode_utf16() {
        match u8::try_from(unit) {
            Ok(byte @ ..=b'~') => out.push(byte.into()),
            _ => drop(write!(out, "\\u{unit:04x}")),
        }
    }
    out
}

/// The fewest digits that give `number` back. If it lies midway between two such, Python takes the
/// even one, as Rust does only when it is told how many digits to write.
pub fn shortest(number: f64) -> String {
    let text = format!("{number:?}");
    let decimals = text.split(['.', 'e']).nth(1).filter(|_| text.contains('.')).map_or(0, str::len);
    let even = match text.contains('e') {
        true => format!("{number:.decimals$e}"),
        false => format!("{number:.decimals$}"),
    };
    if even.parse() == Ok(number) { even } else { text }
}

/// Rust and Python turn to an exponent at the same sizes, and Python gives it a sign and two digits.
fn float(number: f64) -> String {
    let text = shortest(number);
    match text
        .split_once('e')
        .and_then(|(digits, power)| Some((digits, power.parse::<i32>().ok()?)))
    {
        Some((digits, power)) => format!("{digits}e{power:+03}"),
        None => text.replace("inf", "Infinity"),
    }
}

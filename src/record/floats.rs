//! The floats that releases 0.1 and 0.2 gave another last digit, which their states depend on.

use minijinja::Value;
use minijinja::value::ValueKind;

use super::example::{Example, field, items, pairs};
use super::python::shortest;

/// Whether an example has one where a chat template would print it: in a call, or in its tools.
pub fn moved_in_example(example: &Example) -> bool {
    let Example::Conversation(conversation) = example else { return false };
    let mut calls = conversation.messages.iter().filter_map(|it| field(&it.fields, "tool_calls"));
    calls.any(|it| moved_in(&it)) || conversation.variables.iter().any(|(_, it)| moved_in(it))
}

pub fn moved_in(value: &Value) -> bool {
    match value.kind() {
        ValueKind::Seq => items(value).any(|item| moved_in(&item)),
        ValueKind::Map => pairs(value).any(|(_, member)| moved_in(&member)),
        ValueKind::Number if !value.is_integer() => f64::try_from(value.clone()).is_ok_and(moved),
        _ => false,
    }
}

/// They also printed a tie otherwise.
fn moved(number: f64) -> bool {
    as_parsed_before(number) != number || shortest(number) != format!("{number:?}")
}

/// They rounded twice: the digits as a whole number, and then that times a power of ten.
pub fn as_parsed_before(number: f64) -> f64 {
    let text = format!("{:e}", number.abs());
    let parse = || {
        let (digits, power) = text.split_once('e')?;
        let digits = digits.replace('.', "");
        let power = power.parse::<i32>().ok()? + 1 - digits.len() as i32;
        let scale: f64 = format!("1e{}", power.abs()).parse().ok()?;
        let whole = digits.parse::<u64>().ok()? as f64;
        Some(if power < 0 { whole / scale } else { whole * scale })
    };
    parse().map_or(number, |parsed| parsed.copysign(number))
}

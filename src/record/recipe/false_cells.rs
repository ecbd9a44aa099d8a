//! The cells of CSV that are false, such as `0` and `False`.
//!
//! They must stay strings, to be printed, cut and looked up as they are written, and the engine takes
//! every such string as true. So whatever tests a value gets it from here first. A cell is told by
//! the address of its text, because a word of a cell, or a cell after a filter, is true as in JSON.

use std::borrow::Cow;
use std::sync::Arc;

use minijinja::value::{Rest, ValueOrKwargs};
use minijinja::{Environment, Error, State, Value, filters};

use super::fields::RawFields;
use super::operands::{Converted, number, truth};
use crate::record::example::{items, pairs, with_field};

/// The variable that lists a row's false cells. No template can spell it.
const LIST: &str = "(false cells)";

/// The filter that makes a list of one operand fit for a test, and the test of a value's truth.
pub const TESTED: &str = "(tested)";

/// The false value that a cell spells, if it does.
pub fn spelled(cell: &Value) -> Option<Value> {
    let null = (cell.as_str()?.trim() == "NaN").then(|| ().into());
    null.or_else(|| number(cell)).or_else(|| truth(cell)).filter(|it| !it.is_true())
}

/// The `record` that was picked from `raw`, with its false cells known to a program. Those of the columns
/// `texts` stay true.
pub fn listed(record: Value, raw: &RawFields, texts: &[String]) -> Value {
    fn visit(value: Value, texts: &[String], found: &mut Vec<Value>) -> Value {
        if value.as_object().is_some() {
            return Value::from_pairs(pairs(&value).map(|(key, it)| {
                let is_text = texts.iter().any(|name| key.as_str() == Some(name));
                (key, if is_text { it } else { visit(it, texts, found) })
            }));
        }
        let Some(text) = spelled(&value).and(value.as_str()) else { return value };
        // A short string would otherwise be copied with its value, and have no address of its own.
        let cell = Value::from(Arc::<str>::from(text));
        found.push(cell.clone());
        cell
    }
    if !matches!(raw, RawFields::Cells(_)) {
        return record;
    }
    let mut found = Vec::new();
    let record = visit(record, texts, &mut found);
    if found.is_empty() { record } else { with_field(&record, LIST, found.into()) }
}

/// Whether `value` is one of the false cells of a [`listed`] record.
pub fn has(record: &Value, value: &Value) -> bool {
    is_among(record.get_attr(LIST).ok(), value)
}

fn is_among(list: Option<Value>, value: &Value) -> bool {
    let address = |it: &Value| it.as_str().map(str::as_ptr);
    list.iter().flat_map(items).any(|cell| address(&cell) == address(value))
}

/// What a value is where its truth counts.
pub fn tested(state: &mut State, value: &Value) -> Value {
    match spelled(value).filter(|_| is_among(state.lookup(LIST), value)) {
        Some(meant) => {
            state.get_or_insert_extension(Converted);
            meant
        }
        None => value.clone(),
    }
}

pub fn install(environment: &mut Environment) {
    type Arguments = Rest<ValueOrKwargs>;
    fn or_truth(test: Option<String>) -> Option<Cow<'static, str>> {
        Some(test.map_or(TESTED.into(), Cow::from))
    }
    environment.add_filter(TESTED, |state: &mut State, one: &Value| {
        one.get_item_by_index(0).map(|it| Value::from(vec![tested(state, &it)]))
    });
    environment.add_test(TESTED, |state: &mut State, it: &Value| tested(state, it).is_true());
    environment.add_filter("bool", |state: &mut State, value: &Value| {
        let value = tested(state, value);
        filters::bool(state, &value)
    });
    for (name, choose) in [("select", filters::select as Choice), ("reject", filters::reject)] {
        environment.add_filter(name, move |state: &mut State, list, test, rest: Arguments| {
            choose(state, list, or_truth(test), rest)
        });
    }
    let by_attribute =
        [("selectattr", filters::selectattr as ChoiceBy), ("rejectattr", filters::rejectattr)];
    for (name, choose) in by_attribute {
        let filter = move |state: &mut State, list, key: String, test, rest: Arguments| {
            choose(state, list, key.into(), or_truth(test), rest)
        };
        environment.add_filter(name, filter);
    }
    type Name<'a> = Cow<'a, str>;
    type Chosen = Result<Vec<Value>, Error>;
    type Choice = fn(&mut State, Value, Option<Name>, Arguments) -> Chosen;
    type ChoiceBy = fn(&mut State, Value, Name, Option<Name>, Arguments) -> Chosen;
}
